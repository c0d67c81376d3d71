"""An ONNX model as a `torch.nn.Module`."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from ..core.graph import Value, leaves
from ..errors import InputError, OnnxError, UnsupportedError
from ..loading import load
from ..model import Model
from ..system import forking
from . import compiling
from .tensors import as_array, device_of, to_torch

if TYPE_CHECKING:
    from .gradients import Tape

__all__ = ["Module"]


class Module(torch.nn.Module):
    """Takes a `Model`, or the arguments of `load`. It has no parameters.

    With `gradients=True` they flow to the inputs. With False none do; nor with None, which warns if one is wanted.
    """

    gradients: bool | None = None  # here, for a Module that was pickled without them
    _warned = False

    def __init__(self, source: Any, *, gradients: bool | None = None, **options: Any) -> None:
        super().__init__()
        if not isinstance(gradients, bool | None):
            raise InputError(f"gradients must be True, False or None, got {gradients!r}")
        if isinstance(source, Model) and options:
            raise InputError(f"the Model is loaded already, so it takes no {', '.join(options)}")
        self.model = source if isinstance(source, Model) else load(source, **options)
        self.gradients = gradients
        self.eval()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._register()

    def _register(self) -> None:
        """What torch.compile needs, as plain values."""
        self._token, self._names = os.urandom(12).hex(), tuple(compiling.input_names(self.model))
        self._positional, self._is_op = len(self.model.inputs), compiling.has_only_tensors(self.model)
        if self.gradients and compiling.may_draw(self.model):  # the op's backward would draw other numbers
            self._is_op = False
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
        places = [*range(len(args)), *(self._names.index(name) for name in kwargs)]
        wanted = [place for place, x in zip(places, tensors) if x.requires_grad and torch.is_grad_enabled()]
        tensors = tensors if self.gradients else [x.detach() for x in tensors]
        results = compiling.run(tensors, places, self._token, wanted[0] if wanted and self.gradients is None else -1)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = dict(zip(self.model.inputs, args))
        if len(inputs) < len(args):
            raise InputError(f"got {len(args)} inputs, and the model takes {list(self.model.inputs)}")
        if twice := [name for name in kwargs if name in inputs]:
            raise InputError(f"got input {', '.join(map(repr, twice))} both by position and by name")
        inputs |= kwargs
        device = device_of(inputs.values())
        if wanted := self._wanted(inputs):
            results = _differentiable(self.model, inputs, wanted, device)
        else:
            arrays = self.model.arrays({name: as_array(value) for name, value in inputs.items()})
            results = [to_torch(value, device) for value in arrays.values()]
        return results[0] if len(results) == 1 else tuple(results)

    def _wanted(self, inputs: dict[str, Any]) -> list[str]:
        """The inputs that are to get gradients."""
        if self.gradients is False or self._warned and not self.gradients:
            return []
        wanted = [name for name, value in inputs.items() if _wants_gradient(value)]
        if wanted and not self.gradients:
            self._warn_of_gradient(wanted[0])
        return wanted if self.gradients else []

    def _warn_of_gradient(self, name: str) -> None:
        if not self._warned:
            warnings.warn(
                f"input {name!r} wants a gradient, and this onnxops Module passes none: make it with "
                "gradients=True to pass them, or with gradients=False to say that none is needed",
                stacklevel=7,  # past torch's frames, to the caller's
            )
            self._warned = True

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


def _differentiable(model: Model, inputs: dict[str, Any], wanted: list[str], device: Any) -> list[Value]:
    with forking.postponed():
        from .gradients import Tape
    tape = Tape(model, inputs, wanted)
    given = [leaf for name in wanted for leaf in leaves(inputs[name])]
    made = iter(_Walked.apply(tape, device, *given))
    return [_regrouped(value, made) for value in tape.results.values()]


def _regrouped(like: Value, items: Iterator[Value]) -> Value:
    return [_regrouped(item, items) for item in like] if isinstance(like, list) else next(items)


class _Walked(torch.autograd.Function):
    """A tape as one step of torch's graph, which sees tensors only outside of lists."""

    @staticmethod
    def forward(ctx: Any, tape: Tape, device: Any, *given: Value) -> tuple[Value, ...]:
        ctx.set_materialize_grads(False)  # an output that is not used needs no gradient
        ctx.tape, ctx.devices = tape, [getattr(leaf, "device", "cpu") for leaf in given]
        return tuple(to_torch(leaf, device) for leaf in leaves(list(tape.results.values())))

    @staticmethod
    def backward(ctx: Any, *seeds: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        from ..core.inputs import from_torch

        if torch.is_grad_enabled():
            raise UnsupportedError("an onnxops Module has no gradients of gradients, so it refuses create_graph=True")
        arrays = (None if seed is None else from_torch(seed) for seed in seeds)
        by_output = {name: [next(arrays) for _ in leaves(value)] for name, value in ctx.tape.results.items()}
        found = ctx.tape.backward({name: own for name, own in by_output.items() if any(a is not None for a in own)})
        gradients = zip(leaves(list(found.values())), ctx.devices, ctx.needs_input_grad[2:])
        return None, None, *(to_torch(array, device) if needed else None for array, device, needed in gradients)
