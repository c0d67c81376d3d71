"""What `run` writes: the outputs in one .npz file, or every value in a folder."""

from __future__ import annotations

import json
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ...errors import InputError
from ...parse import dtypes
from ...parse.graph import Value, describe
from ..validation.datasets import check_empty

if TYPE_CHECKING:  # running a saved file needs no debugger
    from ...debug import Step, Watch


def portable(array: np.ndarray) -> np.ndarray:
    """The array in a dtype that numpy reads back by itself, and without pickle."""
    if array.dtype.hasobject:
        return array.astype(str)
    if array.dtype.type.__module__ == "numpy":
        return array
    return array.astype(np.float32 if dtypes.is_float(array.dtype) else np.int8)


def _flattened(name: str, value: Value) -> Iterator[tuple[str, np.ndarray]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}.{index}", item)
    elif isinstance(value, dict):
        yield f"{name}.keys", np.array(list(value))
        yield f"{name}.values", np.array(list(value.values()))
    elif value is not None:
        yield name, portable(value)


def save(path: str, results: Mapping[str, Value]) -> None:
    """`np.savez` would take an output named "file" for its own argument, and add ".npz" to the path."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in (part for item in results.items() for part in _flattened(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)


@contextmanager
def dumping(folder: Path, inputs: Mapping[str, Value], patterns: Sequence[str]) -> Iterator[Watch]:
    """A watcher that saves values in numbered files, since names may be anything. The index is written even if a
    node fails, as the values before it are the ones that matter."""
    check_empty(folder)
    folder.mkdir(parents=True, exist_ok=True)
    index: list[dict[str, object]] = []

    def add(name: str, value: Value, step: Step | None) -> None:
        words = [name, step.name, step.op] if step else [name]
        if patterns and not any(word == one or fnmatchcase(word, one) for word in words for one in patterns):
            return
        source = {"node": step.name, "op": step.op, "index": step.index, "path": step.path} if step else {}
        for part, array in _flattened(name, value):
            np.save(folder / (file := f"{len(index):05}.npy"), array, allow_pickle=False)
            index.append({"file": file, "name": part, "type": describe(value if part == name else array), **source})

    def watch(step: Step) -> None:
        for name, value in step.outputs.items():
            add(name, value, step)

    try:
        for name, value in inputs.items():
            add(name, value, None)
        yield watch
    finally:
        (folder / "index.json").write_text("[\n" + ",\n".join(map(json.dumps, index)) + "\n]\n")
    if not index:
        raise InputError(f"no op, node or value matches {' or '.join(map(repr, patterns))}, so nothing was saved")
