"""What needs the model as protobuf: options that edit it, and inferred types. Most sessions never import this."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterator
from dataclasses import replace

import onnx
from google.protobuf.message import DecodeError, EncodeError, Message
from onnx import external_data_helper

from ..core.graph import ValueInfo, describe
from ..core.parse.files import Files
from ..core.parse.tensors import read_tensor, write_tensor
from ..core.parse.values import read_type
from ..core.parse.wire import without_large_data
from ..system.source import Source
from . import errors
from .options import SessionOptions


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
    return replace(source, path=None, content=model.SerializeToString())


def save(source: Source, path: str) -> None:
    """Writes the model with its data inside, as a client that asks for an optimised model loads it later."""
    model = _read(source)
    try:
        with Files(source) as files:  # ONNX's own reader refuses links, of which a Hugging Face cache is made
            for tensor in _tensors(model):
                if tensor.data_location == tensor.EXTERNAL:
                    tensor.CopyFrom(write_tensor(read_tensor(tensor, files), tensor.name))
        onnx.save(model, path, "protobuf")
    except (OSError, ValueError, EncodeError) as error:
        raise errors.Fail(f"cannot write optimized_model_filepath: {error}") from error


def _tensors(message: Message) -> Iterator[onnx.TensorProto]:
    """Wherever they are: in subgraphs, functions and attributes too."""
    if isinstance(message, onnx.TensorProto):
        yield message
        return
    for field, value in message.ListFields():
        if field.message_type:
            for inner in [value] if isinstance(value, Message) else value:
                yield from _tensors(inner)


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
