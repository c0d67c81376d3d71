"""An ONNX model as a `torch.nn.Module`, for inference."""
from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .errors import InputError, OnnxError
from .graph import Value
from .loading import load
from .model import Model

__all__ = ["Module"]


class Module(torch.nn.Module):
    """Takes a `Model`, or the arguments of `load`. It has no parameters, and no gradient flows through it."""

    def __init__(self, source: Any, **options: Any) -> None:
        super().__init__()
        if isinstance(source, Model) and options:
            raise InputError(f"the Model is loaded already, so it takes no {', '.join(options)}")
        self.model = source if isinstance(source, Model) else load(source, **options)
        self.eval()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        """Takes inputs in graph order or by name. Returns the one output, or a tuple in graph order."""
        if hasattr(torch.jit, "trace") and torch.jit.is_tracing():
            raise OnnxError("torch cannot trace an onnxops Module: the trace would hold its results as constants")
        run = torch.compiler.disable(self._run) if torch.compiler.is_compiling() else self._run
        return run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = dict(zip(self.model.inputs, args))
        if len(inputs) < len(args):
            raise InputError(f"got {len(args)} inputs, and the model takes {list(self.model.inputs)}")
        if twice := [name for name in kwargs if name in inputs]:
            raise InputError(f"got input {', '.join(map(repr, twice))} both by position and by name")
        inputs |= kwargs
        device = next((value.device for value in inputs.values() if isinstance(value, torch.Tensor)), "cpu")
        results = tuple(_to_torch(value, device) for value in self.model.arrays(inputs).values())
        return results[0] if len(results) == 1 else results

    def extra_repr(self) -> str:
        return f"{list(self.model.inputs)} -> {list(self.model.outputs)}"


def _to_torch(value: Value, device: Any) -> Value:
    """A tensor on the array's own memory. Strings, and types that torch cannot compute in, stay arrays."""
    if isinstance(value, list):
        return [_to_torch(item, device) for item in value]
    if not isinstance(value, np.ndarray) or value.dtype.hasobject:
        return value
    if value.dtype.type.__module__ == "numpy":
        return torch.from_numpy(value).to(device)
    if value.dtype.name.startswith(("bfloat16", "float8")) and hasattr(torch, value.dtype.name):
        return torch.from_numpy(value.view(f"i{value.itemsize}")).view(getattr(torch, value.dtype.name)).to(device)
    return value
