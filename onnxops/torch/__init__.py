"""An ONNX model as a `torch.nn.Module`."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..arguments.inputs import from_torch
from ..errors import InputError, OnnxError, UnsupportedError
from ..loading import load
from ..model import Model
from ..parse.graph import Value, leaves
from ..system.imports import importing
from . import compiling
from .tensors import as_array, device_of, to_torch

if TYPE_CHECKING:
    from .gradients import Tape

__all__ = ["Module"]


class Module(torch.nn.Module):
    """Takes a `Model`, or the arguments of `load`. It has no parameters.

    Gradients flow to the inputs, unless `gradients=False`.
    """

    def __init__(self, source: Any, *, gradients: bool | None = True, **options: Any) -> None:
        super().__init__()
        if not isinstance(gradients, bool | None):
            raise InputError(f"gradients must be True or False, got {gradients!r}")
        if isinstance(source, Model) and options:
            raise InputError(f"the Model is loaded already, so it takes no {', '.join(options)}")
        self.model = source if isinstance(source, Model) else load(source, **options)
        self.gradients = gradients is not False
        self.eval()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"gradients": state.get("gradients") is not False})
        self._register()

    def _register(self) -> None:
        """What torch.compile needs, as plain values."""
        self._token, self._names = os.urandom(12).hex(), tuple(compiling.input_names(self.model))
        self._positional, self._is_op = len(self.model.inputs), compiling.has_only_tensors(self.model)
        compiling.MODULES[self._token] = self

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes inputs in graph order or by name. Returns the one output, or a tuple in graph order."""
        if hasattr(torch.jit, "trace") and torch.jit.is_tracing():
            raise OnnxError("torch cannot trace an onnxops Module: the trace would hold its results as constants")
        if not torch.compiler.is_compiling():
            return self._run(args, kwargs)
        if torch.compiler.is_exporting():
            raise OnnxError("torch cannot export an onnxops Module: the program would not hold the model")
        tensors, named = [*args, *kwargs.values()], self._names[len(args) :]
        fits = len(args) <= self._positional and all(name in named for name in kwargs)
        if not (self._is_op and fits and tensors and all(isinstance(x, torch.Tensor) for x in tensors)):
            return torch.compiler.disable(self._run)(args, kwargs)
        draws = compiling.may_draw(self._token)
        if draws and self.gradients and torch.is_grad_enabled() and any(x.requires_grad for x in tensors):
            return torch.compiler.disable(self._run)(args, kwargs)  # the op's backward would draw other numbers
        places = [*range(len(args)), *(self._names.index(name) for name in kwargs)]
        tensors = tensors if self.gradients else [x.detach() for x in tensors]
        *results, _ = compiling.run(tensors, places, self._token, torch.rand(0) if draws else None)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = dict(zip(self.model.inputs, args))
        if len(inputs) < len(args):
            raise InputError(f"got {len(args)} inputs, and the model takes {list(self.model.inputs)}")
        if twice := [name for name in kwargs if name in inputs]:
            raise InputError(f"got input {', '.join(map(repr, twice))} both by position and by name")
        inputs |= kwargs
        device = device_of(inputs.values())
        if self.gradients and (wanted := [name for name, value in inputs.items() if _wants_gradient(value)]):
            results = _differentiable(
                self.model, inputs, wanted, device, repeatable=not compiling.may_draw(self._token)
            )
        else:
            arrays = self.model.arrays({name: as_array(value) for name, value in inputs.items()})
            results = [to_torch(value, device) for value in arrays.values()]
        return results[0] if len(results) == 1 else tuple(results)

    def extra_repr(self) -> str:
        return f"{list(self.model.inputs)} -> {list(self.model.outputs)}"


def _wants_gradient(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return any(map(_wants_gradient, value))
    return isinstance(value, torch.Tensor) and (
        value.requires_grad
        and torch.is_grad_enabled()
        or torch.autograd.forward_ad.unpack_dual(value).tangent is not None
    )


def _differentiable(
    model: Model, inputs: dict[str, Any], wanted: list[str], device: Any, repeatable: bool
) -> list[Value]:
    with importing():
        from .gradients import Tape
    tape = Tape(model, inputs, wanted)
    results = tape.forward(repeatable)
    given = [leaf for name in wanted for leaf in leaves(inputs[name])]
    made = iter(_Walked.apply(tape, results, device, *given))
    return [_regrouped(value, made) for value in results.values()]


def _regrouped(like: Value, items: Iterator[Value]) -> Value:
    return [_regrouped(item, items) for item in like] if isinstance(like, list) else next(items)


class _Walked(torch.autograd.Function):
    """A tape as one step of torch's graph, which sees tensors only outside of lists."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, results: dict[str, Value], device: Any, *given: Value) -> tuple[Value, ...]:
        ctx.set_materialize_grads(False)  # an output that is not used needs no gradient
        ctx.tape, ctx.devices = tape, [getattr(leaf, "device", "cpu") for leaf in given]
        ctx.counts = {name: len(leaves(value)) for name, value in results.items()}
        return tuple(to_torch(leaf, device) for leaf in leaves(list(results.values())))

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise UnsupportedError("an onnxops Module has no gradients of gradients, so it refuses create_graph=True")
        arrays = (None if seed is None else from_torch(seed) for seed in seeds)
        by_output = {name: [next(arrays) for _ in range(count)] for name, count in ctx.counts.items()}
        found = ctx.tape.backward({name: own for name, own in by_output.items() if any(a is not None for a in own)})
        gradients = zip(leaves(list(found.values())), ctx.devices, ctx.needs_input_grad[3:])
        return None, None, None, *(to_torch(array, device) if needed else None for array, device, needed in gradients)
