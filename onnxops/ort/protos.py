"""What needs the model as protobuf: options that edit it, and inferred types. Most sessions never import this."""

from __future__ import annotations

import os
import posixpath
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError, EncodeError
from onnx import external_data_helper

from ..model import Model
from ..parse.graph import ValueInfo, describe
from ..parse.tensors import write_tensor
from ..parse.values import read_type
from ..parse.wire import without_large_data
from ..system.files import replacing
from ..system.source import Source
from . import errors
from .options import SessionOptions

_EXTERNAL = "session.optimized_model_external_initializers"


def edited(source: Source, options: SessionOptions) -> Source:
    """The model with the options' sizes for free dims, and their data for external initializers."""
    model = _read(source)
    for dim in (dim for info in model.graph.input for dim in info.type.tensor_type.shape.dim):
        for key in ("denotation", dim.denotation.lower()), ("dim_param", dim.dim_param):
            if (size := options._dims.get(key)) is not None:
                if size < 0 or dim.dim_value > 0 and dim.dim_value != size:
                    raise errors.InvalidArgument(f"the dim {key[1]!r} cannot be given the size {size}")
                dim.dim_value = size

    external = {tensor.name: tensor for tensor in model.graph.initializer if tensor.data_location == tensor.EXTERNAL}
    for name, value in options._external.items():
        if (tensor := external.pop(name, None)) is None:
            raise errors.Fail(f"the model has no initializer {name!r} with external data")
        if (value.element_type(), value.shape()) != (tensor.data_type, list(tensor.dims)):
            raise errors.Fail(f"the initializer {name!r} differs in type or shape from {describe(value.numpy())}")
        tensor.CopyFrom(write_tensor(value.numpy(), name))
    files = {posixpath.normpath(name): data for name, data in options._files.items()}
    for tensor in external.values():
        place = external_data_helper.ExternalDataInfo(tensor)
        if (data := files.get(posixpath.normpath(place.location))) is not None:
            tensor.raw_data = bytes(data[place.offset :][: place.length])
            tensor.ClearField("external_data")
            tensor.ClearField("data_location")
    in_memory = source.in_memory or bool(options._external or options._files)
    return replace(source, path=None, content=model.SerializeToString(), in_memory=in_memory)


def save(runner: Model, source: Source, options: SessionOptions) -> None:
    """Writes `optimized_model_filepath`, as a client that asks for an optimised model loads it later."""
    model, path = runner.to_onnx(), Path(os.fsdecode(options.optimized_model_filepath))
    location = options._entries.get(f"{_EXTERNAL}_file_name")
    try:
        least = int(options._entries.get(f"{_EXTERNAL}_min_size_in_bytes", 1024))
        if location and (Path(location).anchor or ".." in Path(location).parts or Path(location) == Path(path.name)):
            raise ValueError(f"{location!r} must name another file in the model's folder")
        with ExitStack() as stack:
            file = stack.enter_context(_replacing(path))
            data = stack.enter_context(_replacing(path.parent / location)) if location else None
            if data and location:
                is_other = os.path.realpath(path) != os.path.realpath(source.path or "")
                loaded = map(os.path.realpath, runner._instance.definition.metadata["external_files"])
                if is_other and os.path.realpath(path.parent / location) in loaded:
                    raise ValueError(f"{location!r} holds the data of the model that is being loaded")
                for tensor in model.graph.initializer:
                    _move_data(tensor, data, location, least)
            file.write(model.SerializeToString())
    except (OSError, ValueError, EncodeError) as error:
        raise errors.Fail(f"cannot write optimized_model_filepath: {error}") from error


def _replacing(path: Path) -> AbstractContextManager[BinaryIO]:
    """A link is followed, and a device such as /dev/null is written to as it is."""
    return open(path, "wb") if path.exists() and not path.is_file() else replacing(Path(os.path.realpath(path)))


def _move_data(tensor: onnx.TensorProto, file: BinaryIO, location: str, least: int) -> None:
    """Moves the tensor's data to the end of `file`, if it has at least `least` bytes."""
    if len(raw := tensor.raw_data) >= max(least, 1):
        external_data_helper.set_external_data(tensor, location, file.tell(), file.write(raw))
        tensor.ClearField("raw_data")


def inferred_outputs(source: Source) -> dict[str, ValueInfo]:
    """The outputs' types, with what ONNX's shape inference adds to the declared ones."""
    elsewhere = onnx.TensorProto(data_location=onnx.TensorProto.EXTERNAL).SerializeToString()
    with source.open() as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        skeleton = without_large_data(file, 0, size, lambda offset, size: elsewhere)
    outputs = onnx.shape_inference.infer_shapes(bytes(skeleton)).graph.output
    for dim in (dim for info in outputs for dim in info.type.tensor_type.shape.dim):
        if dim.dim_param.startswith("unk__"):  # a name that the inference made up
            dim.Clear()
    return {info.name: read_type(info.name, info.type) for info in outputs}


def _read(source: Source) -> onnx.ModelProto:
    try:
        return onnx.ModelProto.FromString(source.read())
    except DecodeError as error:
        raise errors.InvalidProtobuf(f"the source is not an ONNX model: {error}") from error
