"""Inputs and expected outputs in files: .npy, .npz, .pb, .json and ONNX's test folders. Nothing is ever unpickled."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from ...arguments.inputs import check_inputs
from ...arguments.samples import sample_inputs
from ...errors import InputError, OnnxError, printable
from ...parse.graph import Definition, Value, ValueInfo
from ...system.imports import naming_missing_packages
from ...system.source import Source


@dataclass(frozen=True)
class DataSet:
    name: str
    inputs: dict[str, Value]
    outputs: dict[str, Value] = field(default_factory=dict)  # those expected, where they are known

    def completed(self, definition: Definition, dims: Mapping[str, int] | None = None, seed: int = 0) -> DataSet:
        """With its inputs checked, and the missing ones made up to fit them. A language model's past is empty."""
        given = check_inputs(definition, self.inputs, needed=())
        missing = [info for info in definition.graph.inputs if info.name not in self.inputs and not info.optional]
        if not missing and not dims:
            return replace(self, inputs=given)
        shapes = {name: value.shape for name, value in given.items() if isinstance(value, np.ndarray)}
        made = sample_inputs(definition, dims, given=shapes, seed=seed, past=0)
        inputs = check_inputs(definition, given | {info.name: made[info.name] for info in missing})
        return DataSet(self.name, inputs, {} if missing else self.outputs)


def is_folder(source: object) -> TypeGuard[str | os.PathLike[str]]:
    return isinstance(source, str | os.PathLike) and os.path.isdir(source)


def check_empty(folder: str | os.PathLike[str]) -> None:
    """Refuses a folder to write to, unless it is new or empty."""
    if os.path.lexists(folder) and (not os.path.isdir(folder) or os.listdir(folder)):
        raise InputError(printable(f"{folder} exists already: name a new or empty folder"))


def data_sets_in(source: object) -> list[Path]:
    return list(_numbered(Path(source), "test_data_set_", "").values()) if is_folder(source) else []


def _numbered(folder: Path, prefix: str, suffix: str) -> dict[int, Path]:
    matches = [(re.fullmatch(f"{prefix}([0-9]+){re.escape(suffix)}", path.name), path) for path in folder.iterdir()]
    return dict(sorted((int(match[1]), path) for match, path in matches if match))


def read_data_set(folder: Path, definition: Definition) -> DataSet:
    """Each file is matched to an input or output by the name inside it, or else by its number."""

    def read(role: str, infos: Sequence[ValueInfo]) -> dict[str, Value]:
        values, names = {}, {info.name for info in infos}
        for number, path in _numbered(folder, f"{role}_", ".pb").items():
            with _reading(path):
                name, value = _read_proto(path, infos[number] if number < len(infos) else None)
                if name not in names and number >= len(infos):
                    raise ValueError(f"the model has no {role} {name or number!r}")
                values[name if name in names else infos[number].name] = value
        return values

    graph = definition.graph
    data = DataSet(folder.name, read("input", graph.inputs + definition.overridable), read("output", graph.outputs))
    if not data.inputs and not data.outputs:
        raise InputError(printable(f"{folder} holds no input_N.pb or output_N.pb"))
    return data


def read_inputs(path: Path, definition: Definition) -> dict[str, Value]:
    """Inputs by name, from an .npz or a JSON object. Any file will do for a model that has one input."""
    names = [info.name for info in definition.graph.inputs]
    if path.suffix.lower() == ".npz":
        with _reading(path), Source(path).open() as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as archive:
            return dict(archive)
    if (
        path.suffix.lower() == ".json"
        and isinstance(content := read_json(path), dict)
        and not (len(names) == 1 and definition.graph.inputs[0].kind == "map" and list(content) != names)
    ):
        return {name: _from_json(value, _declared(definition, name)) for name, value in content.items()}
    if len(names) != 1:
        raise InputError(printable(f"say which input {path} is for, as NAME=FILE: the model takes {names}"))
    return {names[0]: read_value(path, definition, names[0])}


def read_value(path: Path, definition: Definition, name: str) -> Value:
    """The value for one input."""
    info, suffix = _declared(definition, name), path.suffix.lower()
    if suffix == ".json":
        return _from_json(read_json(path), info)
    with _reading(path):
        if suffix == ".pb":
            return _read_proto(path, info)[1]
        if suffix != ".npy":
            raise ValueError("one input's file must be .npy, .pb or .json")
        with Source(path).open() as file:
            return np.lib.format.read_array(file, allow_pickle=False)


def read_json(path: Path) -> object:
    """Given bytes, `json` tells UTF-8, UTF-16 and UTF-32 apart, with or without a byte-order mark."""
    with _reading(path):
        try:
            return json.loads(Source(path).read())
        except ValueError as error:
            raise ValueError(f"it is not valid JSON: {error}") from None


def _declared(definition: Definition, name: str) -> ValueInfo:
    infos = definition.graph.inputs + definition.overridable
    return next((info for info in infos if info.name == name), ValueInfo(name))


def _from_json(value: object, info: ValueInfo) -> Value:
    if isinstance(value, dict) and "map(int" in info.notation:  # JSON's keys are all strings
        return {int(key) if re.fullmatch("-?[0-9]{1,19}", key) else key: item for key, item in value.items()}
    return value


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with naming_missing_packages():
            yield
    except OnnxError:
        raise
    except Exception as error:  # numpy, zipfile, json and protobuf each have errors of their own
        raise InputError(printable(f"cannot read {path}: {error or type(error).__name__}")) from error


def _read_proto(path: Path, likely: ValueInfo | None) -> tuple[str, Value]:
    """A .pb file does not say what message it holds, so the declared type decides."""
    import onnx
    from google.protobuf.message import DecodeError
    from google.protobuf.unknown_fields import UnknownFieldSet

    from ...parse.files import Files
    from ...parse.tensors import read_tensor

    def convert(proto: Any) -> Value:
        if isinstance(proto, onnx.TensorProto):
            return read_tensor(proto, files)
        if isinstance(proto, onnx.MapProto):
            return dict(zip(proto.keys or [key.decode() for key in proto.string_keys], convert(proto.values)))
        held = [value for part, value in proto.ListFields() if part.message_type]
        if isinstance(proto, onnx.OptionalProto):
            return convert(held[0]) if held else None
        return [convert(item) for items in held for item in items]

    kinds = ["optional"] * likely.optional + [likely.kind] if likely else ["tensor"]
    source = Source(path, folder=path.absolute().parent)
    for kind in kinds:
        with suppress(DecodeError):
            proto = getattr(onnx, f"{kind.capitalize()}Proto").FromString(source.read())
            if kind == "tensor" or not len(UnknownFieldSet(proto)):  # any message parses as an empty container
                with Files(source) as files:
                    return proto.name, convert(proto)
    raise ValueError(f"it is not an ONNX {kinds[-1]}")
