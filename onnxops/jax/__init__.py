"""An ONNX model as a pure function in JAX."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..arguments.interface import Inputs
from ..arguments.options import Ops
from ..errors import InputError, UnsupportedError
from ..frameworks.conversion import Conversion, take_apart
from ..parse.graph import Value, describe
from ..system.imports import importing

with importing():
    from jax import numpy as jnp

    from .primitives import actual_type, from_host
    from .walk import JaxWalk

__all__ = ["convert"]


def convert(
    source: Any, *, outputs: Sequence[str] | None = None, ops: Ops | None = None
) -> tuple[Callable[..., dict[str, Value]], dict[str, Value]]:
    """`apply(params, inputs, *, key=None)`, and the trainable weights by name. `source` is a `Model`, or what `load`
    takes. `ops` get JAX's arrays."""
    parts = take_apart(source, outputs, ops)
    if own := list(parts.conversion.for_tinygrad):
        raise UnsupportedError(f"the Model's ops {own} take tinygrad's Tensors: give convert their JAX versions")
    params = {name: from_host(array.copy()) for name, array in parts.parameters.items()}
    return functools.partial(_apply, parts.conversion), params


def _apply(
    conversion: Conversion, params: Mapping[str, Value], inputs: Inputs, *, key: Value = None
) -> dict[str, Value]:
    """The outputs by name. A model that draws random numbers needs `key`. Stored pickles name this function."""
    _check(params, {name: shape for name, (_, shape) in conversion.held.items()})
    held = {name: jnp.asarray(x) for name, x in params.items()}
    return conversion.call(JaxWalk, inputs, held=held, retyped=conversion.retyped(held, actual_type), key=key)


def _check(params: Any, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not isinstance(params, Mapping):
        raise InputError(f"params must be a mapping by name, got {type(params).__name__}")
    if params.keys() != shapes.keys():
        missing, unknown = sorted(shapes.keys() - params.keys()), [name for name in params if name not in shapes]
        raise InputError(f"params must be those that convert gave: missing {missing}, unknown {unknown}")
    for name, shape in shapes.items():
        if getattr(params[name], "shape", None) != shape:
            given = describe(params[name]) if hasattr(params[name], "shape") else type(params[name]).__name__
            raise InputError(f"parameter {name!r} must have shape {list(shape)}, got {given}")
