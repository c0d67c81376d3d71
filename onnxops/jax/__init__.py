"""An ONNX model as a pure function in JAX."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from ..arguments.interface import Inputs
from ..arguments.options import Ops
from ..errors import InputError, UnsupportedError
from ..frameworks.conversion import take_apart
from ..parse.graph import Value, describe
from ..system.imports import importing

with importing():
    from .primitives import from_host
    from .walk import JaxWalk

__all__ = ["convert"]


def convert(
    source: Any, *, outputs: Sequence[str] | None = None, ops: Ops | None = None
) -> tuple[Callable[..., dict[str, Value]], dict[str, Value]]:
    """`apply(params, inputs, *, key=None)`, and the trainable weights by name. `source` is a `Model`, or what `load`
    takes. `ops` get JAX's arrays."""
    parts = take_apart(source, outputs, ops)
    conversion = parts.conversion(parts.parameters)
    if conversion.for_tinygrad:
        raise UnsupportedError(
            f"the Model's ops {list(conversion.for_tinygrad)} take tinygrad's Tensors: give convert their JAX versions"
        )

    def apply(params: Mapping[str, Value], inputs: Inputs, *, key: Value = None) -> dict[str, Value]:
        """The outputs by name. A model that draws random numbers needs `key`."""
        _check(params, {name: shape for name, (_, shape) in conversion.held.items()})
        return conversion.call(JaxWalk, inputs, held=params, key=key)

    return apply, {name: from_host(array.copy()) for name, array in parts.parameters.items()}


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
