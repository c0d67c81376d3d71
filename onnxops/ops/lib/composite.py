"""Ops that are written once, in terms of standard ops.

A composite's first parameter is a builder. On the walk, the builder calls the functions of the standard ops, so the
node stays one node. The compiled path passes its own builder to `form.function.expansion`, and gets its own kernels.
"""
from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
from tinygrad import Tensor

from ... import tiny
from ...core import dtypes
from ...core.graph import NEWEST, Node, Value
from ...core.registry import Context, Form, Operators, op

_F = TypeVar("_F", bound=Callable[..., Any])
# These read an element many times, and tinygrad would compute it anew each time, in a kernel that is slow to compile.
_REREADING = ("Gather", "GatherElements", "LogSoftmax", "MatMul", "Softmax")


class Builder(Protocol):
    """`b.OpName(*inputs, **attrs)` applies a standard op at the newest opset; `outputs=n` asks for several results.

    An input is a value, None, an array, or an int or a list of ints, which stand for int64. Values have `shape` and
    `ndim`. Their dims may be symbolic: those support + - * // and comparisons, and go wherever an int does.
    """

    def dtype(self, value: Value) -> np.dtype: ...

    def __getattr__(self, op: str) -> Callable[..., Value]: ...


def composite(*names: str, since: int = 1, domain: str = "") -> Callable[[_F], _F]:
    """Registers `function(builder, *inputs, **attrs)` as an op, and returns it for other composites to call."""
    def register(function: _F) -> _F:
        @functools.wraps(function)
        def on_tensors(*inputs: Value, **attrs: Any) -> Value:
            device = next((str(value.device) for value in inputs if isinstance(value, Tensor)), "CPU")
            return function(_TensorBuilder(device), *inputs, **attrs)

        signature = inspect.signature(function)
        without_builder = signature.replace(parameters=list(signature.parameters.values())[1:])
        vars(on_tensors).update(expansion=function, __signature__=without_builder)
        op(*names, since=since, domain=domain)(on_tensors)
        return function
    return register


def like(b: Builder, number: Any, value: Value) -> np.ndarray:
    """`number` as a constant of `value`'s dtype."""
    return np.array(number, b.dtype(value))


def cast(b: Builder, value: Value, dtype: np.dtype) -> Value:
    """`value` in `dtype`. An omitted input stays omitted."""
    if value is None or b.dtype(value) == dtype:
        return value
    return b.Cast(value, to=next(code for code, known in dtypes.BY_CODE.items() if known == dtype))


def widen(b: Builder, value: Value) -> Value:
    """`value` in float32, if it is in half precision."""
    return cast(b, value, dtypes.FLOAT32) if value is not None and b.dtype(value) in dtypes.HALVES else value


def in_range(b: Builder, indices: Value, size: Value, what: str) -> Value:
    """`indices`, checked to lie in [0, size), for an op in which none counts from the end."""
    return b.InRange(indices, size, domain="onnxops", what=what)


def check_shape(name: str, value: Value, *shapes: Sequence[object]) -> None:
    """Raises unless `value` is omitted or has one of `shapes`, in which None stands for any size.

    The standard ops in a composite broadcast, and would find an answer for inputs that do not belong together.
    """
    def fits(shape: Sequence[object]) -> bool:
        return value.ndim == len(shape) and all(want is None or size == want for size, want in zip(value.shape, shape))

    if value is not None and not any(map(fits, shapes)):
        wanted = (f"[{', '.join('?' if size is None else str(size) for size in shape)}]" for shape in shapes)
        raise ValueError(f"{name} must have shape {' or '.join(dict.fromkeys(wanted))}, and has {list(value.shape)}")


class _TensorBuilder:
    """Runs each op as the walk would: in numpy if its data is on the host or cannot be a Tensor."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._operators = Operators()

    def dtype(self, value: Value) -> np.dtype:
        return tiny.numpy_dtype(value.dtype) if isinstance(value, Tensor) else value.dtype

    def __getattr__(self, name: str) -> Callable[..., Value]:
        return functools.partial(self._apply, name)

    def _apply(self, name: str, *inputs: Value, outputs: int = 1, domain: str = "", **attrs: Any) -> Value:
        args = [np.array(value, np.int64) if isinstance(value, int | list) else value for value in inputs]
        if name in _REREADING:
            args = [arg.contiguous() if isinstance(arg, Tensor) else arg for arg in args]
        node = Node(name, tuple("" if arg is None else "input" for arg in args), ("output",) * outputs, attrs, domain,
                    NEWEST)
        found = self._operators[node]
        data = [arg for position, arg in enumerate(args) if not found.main.const(position)]
        on_host = not any(isinstance(arg, Tensor) for arg in data) or any(
            isinstance(arg, np.ndarray) and arg.dtype not in dtypes.NATIVE for arg in data)
        results: Any = NotImplemented
        if found.tensor and not (found.host and on_host):
            results = self._call(found.tensor, node, args, lambda value: tiny.to_tensor(value, self._device))
        if results is NotImplemented:
            if not found.host:
                raise TypeError(f"{name} has no form for these types")
            with np.errstate(all="ignore"):
                results = self._call(found.host, node, args, tiny.to_numpy)
        results = [np.asarray(result) if isinstance(result, np.generic) else tiny.isolated(result)
                   for result in results]
        return results[0] if outputs == 1 else tuple(results[:outputs])

    def _call(self, form: Form, node: Node, args: list[Value], move: Callable[[Value], Value]) -> Any:
        def prepare(position: int, value: Value) -> Value:
            if value is not None and (convert := form.const(position)):
                return convert(tiny.to_numpy(value))
            return value if form.structural else move(value)

        extra = {"ctx": Context(node, self._device, _unavailable, _unavailable)} if "ctx" in form.parameters else {}
        return form.call(node, [prepare(position, value) for position, value in enumerate(args)], extra)


def _unavailable(*args: Any) -> Any:
    raise TypeError("a composite op cannot draw random numbers or take gradients")
