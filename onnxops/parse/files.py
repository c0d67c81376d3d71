"""Reads a model's file and its external data. Nothing is memory-mapped, so a file may change once it is loaded."""
from __future__ import annotations

from contextlib import ExitStack

import numpy as np
import onnx
from google.protobuf.message import DecodeError

from ..errors import ModelError
from ..source import Source


class Files(ExitStack):
    def __init__(self, source: Source) -> None:
        super().__init__()
        self._source = source

    def read_model(self) -> onnx.ModelProto:
        try:
            return onnx.ModelProto.FromString(self._source.read())
        except DecodeError as error:
            raise ModelError(str(error)) from None

    def read_data(self, tensor: onnx.TensorProto, nbytes: int) -> np.ndarray:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        return np.fromfile(self._source.folder / entries["location"], np.uint8, nbytes,
                           offset=int(entries.get("offset", 0)))

    def external_paths(self) -> list[str]:
        return []
