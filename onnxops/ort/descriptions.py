"""What a session says of its model."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from ..parse.graph import ValueInfo
from ..system.imports import importing
from ..system.source import Source


def with_onnx() -> ModuleType:
    """The part of the stand-in that needs the onnx package."""
    with importing():
        from . import protos as module
    return module


class NodeArg:
    """An input or an output. Reading the type or shape of one that declares too little runs `infer`."""

    def __init__(self, info: ValueInfo, infer: Callable[[], Mapping[str, ValueInfo]] = dict) -> None:
        self.name, self._info, self._infer = info.name, info, infer

    @property
    def type(self) -> str:
        return self._info.notation or self._infer().get(self.name, self._info).notation

    @property
    def shape(self) -> list[int | str | None]:
        info = self._info
        if info.kind == "tensor" and (info.shape is None or not all(isinstance(size, int) for size in info.shape)):
            inferred = self._infer().get(self.name, info)
            if info.shape is None or inferred.shape is None:
                info = inferred
            else:
                return [new or old for old, new in zip(info.shape, inferred.shape)]
        return list(info.shape or ()) if info.kind == "tensor" else []

    def __repr__(self) -> str:
        return f"NodeArg(name={self.name!r}, type={self.type!r}, shape={self.shape})"


def describe_outputs(outputs: Iterable[ValueInfo], source: Source) -> list[NodeArg]:
    @functools.cache
    def infer() -> Mapping[str, ValueInfo]:
        with suppress(Exception):  # the file or onnx is missing, or onnx rejects the model: declared types stand
            return with_onnx().inferred_outputs(source)
        return {}

    return [NodeArg(info, infer) for info in outputs]


@dataclass
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


def describe_model(metadata: Mapping[str, Any]) -> ModelMetadata:
    texts = {
        key: metadata[key] for key in ("producer_name", "graph_name", "domain", "description", "graph_description")
    }
    return ModelMetadata(**texts, version=metadata["model_version"], custom_metadata_map=dict(metadata["properties"]))
