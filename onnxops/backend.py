"""ONNX's standard backend interface. The module serves as the backend, as does its class `Backend`."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import helper
from onnx.backend import base

from .errors import InputError, ModelError, UnsupportedError
from .loading import devices, load
from .model import Model
from .parse.tensors import element_type

__all__ = ["Backend", "Prepared", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class Prepared(base.BackendRep):
    """A loaded model. Its results are indexed by position or by name."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self._results = base.namedtupledict("Outputs", list(model.outputs))

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in graph order, a mapping by name, or the one array of a model with one input."""
        results = self.model.arrays([inputs] if isinstance(inputs, np.ndarray) else inputs)
        return self._results(*results.values())


class Backend(base.Backend):
    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> Prepared:
        """Takes `load`'s sources and options, such as `jit=False`. `device` is any of tinygrad's."""
        options = {key: value for key, value in kwargs.items() if key not in ("rtol", "atol")}  # ONNX's runner's own
        return Prepared(load(model, device=device, **options))

    @classmethod
    def is_compatible(cls, model: Any, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            cls.prepare(model, device, **kwargs)
        except (ModelError, UnsupportedError):
            return False
        return True

    @classmethod
    def run_node(
        cls, node: onnx.NodeProto, inputs: Any, device: str = "CPU", outputs_info: Any = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`inputs` has a value for each input that the node names. `opset_version` defaults to the newest."""
        names = [name for name in node.input if name]
        if not isinstance(inputs, Mapping):
            keys = next((keys for keys in (node.input, names, dict.fromkeys(names)) if len(keys) == len(inputs)), None)
            if keys is None:
                raise InputError(f"the node has {len(names)} inputs, got {len(inputs)}")
            inputs = {name: value for name, value in zip(keys, inputs) if name}
        graph = helper.make_graph(
            [node],
            "node",
            [_declare(name, value) for name, value in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in node.output if name],
        )
        newest = {"": onnx.defs.onnx_opset_version(), "ai.onnx.ml": onnx.defs.onnx_ml_opset_version()}
        newest["ai.onnx"] = newest[""]
        opset = helper.make_opsetid(node.domain, kwargs.pop("opset_version", newest.get(node.domain, 1)))
        return cls.run_model(helper.make_model(graph, opset_imports=[opset]), inputs, device, **kwargs)

    @classmethod
    def supports_device(cls, device: str) -> bool:
        kind = device.partition(":")[0]
        return kind == "CPU" or kind in devices()


def _declare(name: str, value: Any) -> onnx.ValueInfoProto:
    """An input of the value's dtype, and of any shape."""
    sequence = isinstance(value, list) and all(isinstance(item, np.ndarray) for item in value)
    dtype = np.asarray(next(iter(value), np.float32(0)) if sequence else value).dtype
    declare = helper.make_tensor_sequence_value_info if sequence else helper.make_tensor_value_info
    return declare(name, element_type(dtype), None)


prepare, is_compatible, supports_device = Backend.prepare, Backend.is_compatible, Backend.supports_device
run_model, run_node = Backend.run_model, Backend.run_node
