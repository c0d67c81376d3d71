"""A compiled model as a `torch.nn.Module`."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import torch

from ..errors import InputError, OnnxError
from ..loading import load
from ..model import Model
from . import compiling
from .gradients import differentiable, wants_any_gradient
from .tensors import as_array, by_name, device_of, to_torch


class Module(torch.nn.Module):
    """Takes a `Model`, or the arguments of `load`. It has no parameters.

    Gradients flow to the inputs, unless `gradients=False`.
    """

    def __init__(
        self, source: Any, *, outputs: Sequence[str] | None = None, gradients: bool | None = True, **options: Any
    ) -> None:
        super().__init__()
        if not isinstance(gradients, bool | None):
            raise InputError(f"gradients must be True or False, got {gradients!r}")
        if isinstance(source, Model) and options:
            raise InputError(f"the Model is loaded already, so it takes no {', '.join(options)}")
        self.model = source if isinstance(source, Model) else load(source, **options)
        self.outputs = None if outputs is None else self.model._instance.interface.names(outputs)
        self.model._instance.interface.select(self.outputs or ())  # to refuse an unknown name now
        self.gradients = gradients is not False
        self.eval()
        self._register()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"outputs": None} | state | {"gradients": state.get("gradients") is not False})
        self._register()

    def _register(self) -> None:
        """What torch.compile needs, as plain values."""
        self._token, self._names = os.urandom(12).hex(), tuple(compiling.input_names(self.model))
        self._positional, self._is_op = len(self.model.inputs), compiling.has_only_tensors(self)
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
        inputs = by_name(self.model.inputs, args, kwargs)
        device = device_of(inputs.values())
        if self.gradients and wants_any_gradient(inputs.values()):
            results = differentiable(self.model, inputs, self.outputs, device, compiling.may_draw(self._token))
        else:
            arrays = {name: as_array(value) for name, value in inputs.items()}
            results = [to_torch(value, device) for value in self.model.arrays(arrays, outputs=self.outputs).values()]
        return results[0] if len(results) == 1 else tuple(results)

    def extra_repr(self) -> str:
        return f"{list(self.model.inputs)} -> {list(self.outputs or self.model.outputs)}"
