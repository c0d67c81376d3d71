"""How ops become our kernels, one file a family. An op that is not here still compiles: see trace/tracer.py."""

from . import (  # noqa: F401
    blocks,
    conv,
    index,
    integer,
    integer_weights,
    matmul,
    ml,
    norm,
    pad,
    pool,
    power,
    recurrent,
    reduce,
    resize,
    roi,
    select,
    shape,
    windows,
    winograd,
)
