"""An ONNX model as a module of torch's own ops."""

from __future__ import annotations

import copyreg
import functools
import inspect
import keyword
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..arguments.options import Ops
from ..errors import OnnxError
from ..frameworks.conversion import Conversion, Parts, take_apart
from ..frameworks.retyping import saturated
from ..parse.graph import Value, leaves
from .tensors import DTYPES, by_name, copied, numpy_dtype, regrouped
from .walk import TorchWalk, is_readable

# By a token that no other process has used, since torch.compile takes only plain values into its graph.
_CONVERSIONS: weakref.WeakValueDictionary[str, Conversion] = weakref.WeakValueDictionary()


def convert(source: Any, *, outputs: Sequence[str] | None = None, ops: Ops | None = None) -> Converted:
    """A trainable module, in eval mode. `source` is a `Model`, or what `load` takes. `ops` get torch's tensors."""
    return Converted(take_apart(source, outputs, ops, DTYPES))


class Converted(nn.Module):
    """Its parameters and buffers have the names of the model's initializers. Stored pickles name this class."""

    def __init__(self, parts: Parts) -> None:
        super().__init__()
        self._device, self._float_type = torch.device("cpu"), None  # what `.to()` last asked for
        self._paths: dict[str, tuple[str, ...]] = {}
        self._conversion, self._literals = parts.conversion, tuple(parts.literals)
        self._register()
        with torch.inference_mode(False):
            for name, array in (parts.parameters | parts.buffers | parts.literals).items():
                tensor = copied(array, None).contiguous()
                self._hold(name, nn.Parameter(tensor) if name in parts.parameters else tensor)
        self.eval()

    def _hold(self, name: str, tensor: Tensor) -> None:
        """A name with dots becomes nested modules, so `state_dict` has the keys of the model that was exported."""
        path, owner = name.split("."), self
        while len(path) > 1 and path[0] in owner._modules:
            owner = owner._modules[path.pop(0)]
        is_taken = hasattr(type(owner), path[0]) or hasattr(owner, path[0])  # the class first, as `weights` is computed
        if is_taken or not all(path) or any(hasattr(_Group(), part) for part in path[1:]):
            owner, path = self, [name.replace(".", "_") + "_"]
            while hasattr(self, path[0]):
                path[0] += "_"
            self._paths[name] = tuple(path)
        for part in path[:-1]:
            owner.add_module(part, _Group())
            owner = owner._modules[part]
        if isinstance(tensor, nn.Parameter):
            owner.register_parameter(path[-1], tensor)
        else:
            owner.register_buffer(path[-1], tensor, persistent=name not in self._literals)
        self._paths.setdefault(name, tuple(name.split(".")))

    def _register(self) -> None:
        self._token, self._input_names = os.urandom(12).hex(), tuple(self._conversion.model.inputs)
        _CONVERSIONS[self._token] = self._conversion
        self.__class__ = _with_signature(self._input_names)

    def __reduce__(self) -> tuple[Any, ...]:
        return copyreg._reconstructor, (Converted, object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _apply(self, function: Callable[[Tensor], Tensor], recurse: bool = True) -> Converted:
        """Behind `.to()`, `.half()` and their like, which the model's constants must follow too."""
        probes = [function(torch.empty(0, dtype=dtype, device=self._device)) for dtype in (torch.float, torch.double)]
        self._device = probes[0].device
        if probes[0].dtype == probes[1].dtype:
            self._float_type = probes[0].dtype
        largest = torch.finfo(probes[1].dtype).max
        for buffer in self.buffers():  # a mask's fill stays finite
            if buffer.is_floating_point() and largest < torch.finfo(buffer.dtype).max:
                buffer.data = buffer.where(buffer.isinf(), buffer.clamp(-largest, largest))
        super()._apply(function, recurse)
        for name in self._literals:  # no `state_dict` has them, so after `to_empty` only we can fill them
            buffer, array = functools.reduce(getattr, self._paths[name], self), self._conversion.literals[name]
            if buffer.is_floating_point():
                array = saturated(array, numpy_dtype(buffer.dtype))
            buffer.data = copied(array, buffer.device).contiguous()
        return self

    def _held(self) -> dict[str, Tensor]:
        return {name: functools.reduce(getattr, path, self) for name, path in self._paths.items()}

    @property
    def weights(self) -> dict[str, Value]:
        """Each initializer's current value, by its name."""
        held = self._held()
        constants = {name: copied(array, None) for name, array in self._conversion.constants.items()}
        return {name: held[name] for name in self._conversion.held} | constants

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes inputs in graph order or by name. Returns the one output, or a tuple in graph order."""
        if hasattr(torch.jit, "trace") and torch.jit.is_tracing():  # it turns sizes into tensors
            raise OnnxError("torch.jit cannot trace a converted model: use torch.export")
        inputs, held = by_name(self._input_names, args, kwargs), self._held()
        is_plain = all(isinstance(x, Tensor) for x in inputs.values())
        run = _run_in_graph if is_plain else _run_outside_graph
        results = run(self._token, inputs, held, self._device, self._float_type)
        return results[0] if len(results) == 1 else tuple(results)

    def walk(self, inputs: dict[str, Value], **options: Any) -> list[Value]:
        """As `forward`, for `Module`. `options` are those of `Conversion.call`."""
        return _walk(self._token, inputs, self._held(), **options)

    def extra_repr(self) -> str:
        return f"{list(self._input_names)} -> {list(self._conversion.outputs)}"


@functools.cache
def _with_signature(names: tuple[str, ...]) -> type[Converted]:
    """A subclass whose `forward` shows these inputs to `inspect`, by which `torch.export` reads `dynamic_shapes`."""

    def forward(self: Converted, /, *args: Any, **kwargs: Any) -> Any:
        return Converted.forward(self, *args, **kwargs)

    def unused(name: str) -> str:
        return unused(name + "_") if name in names else name

    shown = [
        name if name.isidentifier() and not keyword.iskeyword(name) else unused(f"input{at}")
        for at, name in enumerate(names)
    ]
    own, others = (
        inspect.Parameter(unused("self"), inspect.Parameter.POSITIONAL_ONLY),
        inspect.Parameter(unused("kwargs"), inspect.Parameter.VAR_KEYWORD),
    )
    inputs = (inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD, default=None) for name in shown)
    forward.__signature__ = inspect.Signature([own, *inputs, others])  # type: ignore[attr-defined]
    return type("Converted", (Converted,), {"forward": forward})


class _Group(nn.Module):
    """The weights whose names start alike. Stored pickles name this class."""


def _walk(
    token: str,
    inputs: dict[str, Value],
    held: dict[str, Tensor],
    device: torch.device | None = None,
    float_type: torch.dtype | None = None,
    **options: Any,
) -> list[Value]:
    conversion = _CONVERSIONS[token]
    tensors = [x for x in (*held.values(), *leaves(list(inputs.values()))) if isinstance(x, Tensor)]
    retyped = conversion.retyped(held, lambda dtype: dtype, float_type and numpy_dtype(float_type))
    readable = is_readable([*tensors[:1], *leaves(list(inputs.values()))])
    options.setdefault("draws", conversion.model._instance.draws)
    results = conversion.call(
        TorchWalk,
        inputs,
        held=held,
        place=tensors[0].device if tensors else device or torch.device("cpu"),
        retyped=retyped,
        for_tinygrad=conversion.for_tinygrad.values(),
        readable=readable,
        **options,
    )
    return _unshared(list(results.values()), tensors) if readable else list(results.values())


def _unshared(results: list[Value], others: Sequence[Tensor]) -> list[Value]:
    """So that writing to an output changes no weight, no input and no other output."""

    def memory(x: Tensor) -> int:
        return torch.func.debug_unwrap(x).untyped_storage()._cdata

    def own(x: Value) -> Value:
        if isinstance(x, Tensor):
            x = x.clone() if memory(x) in taken else x
            taken.add(memory(x))
        return x

    taken = set(map(memory, others))
    return regrouped(results, map(own, leaves(results)))


_run_outside_graph = torch.compiler.disable(_walk)


@torch.compiler.allow_in_graph
def _run_in_graph(*args: Any) -> list[Value]:
    """torch.compile does not read the walk's Python. It runs it on fake tensors, and records the ops."""
    return _run_outside_graph(*args)
