"""Reads a model's file and its external data. Nothing is memory-mapped, so a file may change once it is loaded."""

from __future__ import annotations

import functools
import os
import posixpath
import re
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path, PureWindowsPath
from typing import BinaryIO

import numpy as np
from google.protobuf.message import DecodeError

from ..errors import ModelError, NotAModel, printable
from ..system import limits
from ..system.allocation import aligned
from ..system.model_file import Source
from ..system.parallel import Backlog
from ..system.platforms import HERE
from .protos import ModelProto, StringStringEntryProto, TensorProto
from .values import text
from .wire import LARGE, without_large_data

_PIECE = 32 << 20  # bytes that a thread reads at a time
_CUT = "its file was cut short while it was being read"
_MAX_OPEN = 16  # files; a model may have one for each tensor
# What a failed download leaves in place of a model or of its data
_PLACEHOLDERS = {
    rb"version https://git-lfs": "a Git LFS pointer; run `git lfs pull` to get the model",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|!--)": "an HTML page; download the raw file, not its page",
}
_OTHER_FORMATS = _PLACEHOLDERS | {
    rb"(?s)PK\x03\x04.*data\.pkl": "a PyTorch checkpoint (a zip archive); export it with torch.onnx.export",
    rb"\x80[\x02-\x05]": "a pickle, such as a PyTorch checkpoint; export the model to ONNX",
    rb"PK\x03\x04|PK\x05\x06": "a zip archive; unpack it first",
    rb"\x1f\x8b": "a gzip archive; unpack it first",
    rb"(?s).{257}ustar": "a tar archive; unpack it first",
    rb"(?s).{4}\0{4}\{\"": "a safetensors file, which holds weights and no graph",
    rb"(?s).{4}ORTM": "in onnxruntime's own .ort format",
    rb"(?s).{4}TFL3": "a TensorFlow Lite model",
    rb"GGUF": "a GGUF file",
    rb"\x89HDF": "an HDF5 file",
    rb"(?i)onnxops": "a compiled model; open it with load_compiled, if you trust it",
    rb"[\t\n\r -~]+\Z": "text",
}


class Files:
    """The files of one load. Each is checked for changes after it is read, so that two versions are never mixed."""

    def __init__(self, source: Source) -> None:
        self._itself = os.urandom(16).hex()  # stands for the model's own file; random, so no model can name it
        self._model = source
        self._sources = {self._itself: source}
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._reserved = 0
        self._reads, self._failures = Backlog(), list[OSError]()
        self._open_files: dict[Source, tuple[BinaryIO, int]] = {}  # those that are being read in the background
        self._closing = ExitStack()

    def __enter__(self) -> Files:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._reads.finish()
        with suppress(ModelError):  # there is an error already, or `wait` has closed them
            self._closing.close()
        if isinstance(error, ModelError):
            for source in self._sources.values():
                source.discard()

    @property
    def external_paths(self) -> list[str]:
        return [str(source.path) for source in self._sources.values() if source.path and source is not self._model]

    def reserve(self, nbytes: int) -> None:
        """A small file can describe many large tensors, so it is their sum that must fit."""
        self._reserved += nbytes
        limits.check_allocation(self._reserved)

    def read_model(self) -> ModelProto:
        title = printable(self._model.path if self._model.path and not self._model.downloaded else "the source")
        with self._open(self._model) as (file, size):
            if not size:
                raise ModelError(f"{title} is empty")
            head = file.read(512)
            try:
                model = ModelProto.FromString(without_large_data(file, 0, size, self._reference))
                if model.HasField("graph"):
                    return model
                problem = "holds no graph: it is cut short, or not an ONNX model"
            except EOFError as error:
                problem = f"is cut short (truncated), or not an ONNX model: {error}"
            except (ValueError, DecodeError) as error:
                problem = f"is damaged, or not an ONNX model: {error}"
                if re.search("(?i)depth|nest|recursion", str(error)):  # protobuf has only one error class
                    raise ModelError(
                        f"{title} is nested deeper than the limit of {limits.MAX_DEPTH} subgraphs"
                    ) from None
        other = _recognise(head, _OTHER_FORMATS)
        raise NotAModel(f"{title} is not an ONNX model: it is {other}" if other else f"{title} {problem}")

    def _reference(self, offset: int, size: int) -> bytes:
        """A field that says where a tensor's raw data lies in the model's own file."""
        entry = StringStringEntryProto(key=self._itself, value=f"{offset} {size}")
        return TensorProto(external_data=[entry]).SerializeToString()

    def holds(self, tensor: TensorProto) -> bool:
        """Whether the tensor's data is in a file, and not in the message. External data wins over raw data."""
        return tensor.data_location == TensorProto.EXTERNAL or any(
            entry.key == self._itself for entry in tensor.external_data
        )

    def read_data(self, tensor: TensorProto, nbytes: int) -> np.ndarray:
        entries = {entry.key: text(entry.value) for entry in tensor.external_data}
        if tensor.data_location != TensorProto.EXTERNAL:
            entries = dict(zip(("offset", "length"), entries[self._itself].split()), location=self._itself)
        location, offset = entries.get("location", ""), _count(entries, "offset")
        if (length := _count(entries, "length") or nbytes) != nbytes:
            raise ValueError(f"its shape {list(tensor.dims)} needs {nbytes} bytes, and it holds {length}")
        if location not in self._sources:
            self._add_data(location)
        source = self._sources[location]
        ahead = source.path and nbytes >= LARGE and hasattr(os, "preadv")
        if ahead and source not in self._open_files and len(self._open_files) < _MAX_OPEN:
            self._open_files[source] = self._closing.enter_context(self._open(source))
        with (
            nullcontext(self._open_files[source]) if source in self._open_files else self._open(source) as (file, size)
        ):
            if offset + nbytes > size:
                raise ValueError(
                    f"external data '{location}' is too short: it has {size:,} bytes, and the tensor "
                    f"ends at {offset + nbytes:,}"
                )
            limits.check_allocation(self._reserved + nbytes)
            data = aligned([nbytes])
            if ahead and source in self._open_files:
                for start in range(0, nbytes, _PIECE):
                    self._reads.add(
                        functools.partial(self._read_piece, file.fileno(), data[start : start + _PIECE], offset + start)
                    )
            else:
                file.seek(offset)
                if file.readinto(data) != nbytes:  # type: ignore[attr-defined]
                    raise ValueError(_CUT)
        return data

    def _add_data(self, location: str) -> None:
        source = self._sources[location] = _find_data(self._model, location)
        with self._open(source) as (file, _):
            if (other := _recognise(head := file.read(512), _PLACEHOLDERS)) and b"\0" not in head:
                raise ValueError(f"external data '{location}' is {other}")
            if source.path and not source.downloaded:
                HERE.watch_mappings(file.fileno())  # so that an edit from here on is seen, by us and by the cache

    def _read_piece(self, descriptor: int, data: np.ndarray, offset: int) -> None:
        try:
            if os.preadv(descriptor, [data], offset) != len(data):  # type: ignore[list-item]
                raise OSError(_CUT)
        except OSError as error:
            self._failures.append(error)

    def wait(self) -> None:
        """Until this has returned, large arrays from `read_data` may not have their elements yet."""
        self._reads.finish()
        self._open_files.clear()
        self._closing.close()
        if self._failures:
            raise ModelError(printable(f"cannot read the model's weights: {self._failures[0]}"))

    @contextmanager
    def _open(self, source: Source) -> Iterator[tuple[BinaryIO, int]]:
        try:
            with source.open() as file:
                self._check_unchanged(source, file)
                size = file.seek(0, os.SEEK_END)
                file.seek(0)
                yield file, size
                self._check_unchanged(source, file)
        except OSError as error:
            raise ModelError(printable(f"cannot read {source.path}: {error}")) from error

    def _check_unchanged(self, source: Source, file: BinaryIO) -> None:
        if source.path and not source.downloaded:  # another process may put the same download there again
            status = os.fstat(file.fileno())
            stamp = status.st_ino, status.st_size, status.st_mtime_ns
            if self._stamps.setdefault(source.path, stamp) != stamp:
                raise ModelError(printable(f"{source.path} changed while it was being read"))


def _recognise(head: bytes, formats: dict[bytes, str]) -> str | None:
    return next((what for pattern, what in formats.items() if re.match(pattern, head)), None)


def _count(entries: dict[str, str], key: str) -> int:
    if not re.fullmatch(r"[0-9]{0,19}", value := entries.get(key, "").strip()):
        raise ValueError(f"its external data has '{value}' for its {key}")
    return int(value or 0)


def _find_data(model: Source, location: str) -> Source:
    relative = posixpath.normpath(location.replace("\\", "/"))
    outside = ValueError(f"external data '{location}' lies outside the model's folder")
    if relative == "." or "\0" in relative:
        raise ValueError("its external data has no valid location")
    if PureWindowsPath(relative).anchor or relative.split("/")[0] == "..":
        raise outside
    if model.fetch:
        return model.fetch(relative)
    if not model.folder:
        raise ValueError(f"its external data is in '{location}', and a model in memory has no folder: load it by path")
    # If the model is a link, its data may lie beside the link or beside the file.
    folders = [Path(os.path.realpath(model.folder))]
    folders += [Path(os.path.realpath(model.path)).parent] if model.path else []
    if not (path := next((folder / relative for folder in folders if os.path.lexists(folder / relative)), None)):
        raise ValueError(f"external data '{location}' is missing from {model.folder}")
    # A Hugging Face cache links each file of a snapshot to a blob, which is the repository's or shared by all.
    snapshots = [parent for parent in folders[0].parents if parent.name == "snapshots"]
    folders += [owner / "blobs" for parent in snapshots for owner in parent.parents[:2]]
    if not any(Path(os.path.realpath(path)).is_relative_to(folder) for folder in folders):
        raise outside
    return Source(path)
