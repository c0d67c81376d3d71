from __future__ import annotations

import argparse
import os
import sys
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.graph import Value, describe
from ..errors import InputError
from ..model import inner_of
from . import OK, arguments, output

_SHOWN = 4  # elements in a table
_LISTED = 64  # and in JSON


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser, compiled=True)
    arguments.add_running(parser)
    parser.add_argument("-o", dest="file", type=arguments.destination, metavar="FILE.npz", help="save the outputs")
    parser.add_argument(
        "--output",
        action="append",
        dest="outputs",
        metavar="NAME",
        help="compute this value, which may be an inner one; may be repeated",
    )
    parser.add_argument(
        "--debug",
        type=int,
        choices=range(5),
        default=0,
        metavar="N",
        help="print each node as it runs, in more detail from 1 to 4",
    )
    parser.add_argument("--limit", type=arguments.whole(0), metavar="N", help="stop after node N, counted from 0")


def run(args: argparse.Namespace) -> int:
    if args.outputs and args.limit is not None:
        raise InputError("--limit and --output both choose what to compute: give only one")
    arguments.check_distinct(args.source, args.file)
    model = arguments.load_model(args)
    arguments.check_computes(model)
    data = arguments.load_data(args, inner_of(model).definition)
    with _limited(args.limit), redirect_stdout(sys.stderr if args.json else sys.stdout):
        results = model.arrays(data.inputs, outputs=args.outputs, debug=args.debug)
    if args.file:
        _save(args.file, results)
    summaries = {name: _summary(value) for name, value in results.items()}
    if args.json:
        output.print_json(
            {
                "data": data.name,
                "inputs": {name: describe(value) for name, value in data.inputs.items()},
                "outputs": summaries,
                "saved": args.file,
            }
        )
        return OK
    output.table([f"input ({data.name})", "type"], [(name, describe(value)) for name, value in data.inputs.items()])
    output.table(
        ["output", "type", ">min", ">max", ">mean", ">NaN", ">Inf", "values"],
        [
            (
                name,
                summary["type"],
                *(_short(summary.get(key)) for key in ("min", "max", "mean", "nan", "inf")),
                _preview(results[name]),
            )
            for name, summary in summaries.items()
        ],
    )
    if args.file:
        output.say(f"Saved the outputs in {args.file}")
    return OK


@contextmanager
def _limited(limit: int | None) -> Iterator[None]:
    before = os.environ.get("ONNXLIMIT", "")
    os.environ["ONNXLIMIT"] = before if limit is None else str(limit)
    try:
        yield
    finally:
        os.environ["ONNXLIMIT"] = before
        if not before:
            del os.environ["ONNXLIMIT"]


def _summary(value: Value) -> dict[str, Any]:
    """The range and the mean are those of the finite elements."""
    summary: dict[str, Any] = {"type": describe(value)}
    if isinstance(value, list):
        return summary | {"items": [_summary(item) for item in value[:_LISTED]]}
    if not isinstance(value, np.ndarray):
        return summary | {"values": value}
    summary |= {"dtype": summary["type"].partition("[")[0], "shape": value.shape}
    array = _portable(value)
    if array.size and array.dtype.kind in "biuf":
        finite, nans = array[np.isfinite(array)], np.count_nonzero(np.isnan(array))
        summary |= {"nan": nans, "inf": array.size - finite.size - nans}
        if finite.size:
            summary |= {"min": finite.min(), "max": finite.max(), "mean": finite.mean(dtype=np.float64)}
    return summary | ({"values": array} if array.size <= _LISTED else {})


def _short(number: object) -> str:
    return "" if number is None else f"{number:.5g}" if isinstance(number, float | np.floating) else str(number)


def _preview(value: Value) -> str:
    if not isinstance(value, np.ndarray):
        return ""
    first = _portable(value.ravel()[:_SHOWN]).tolist()
    return " ".join(repr(item)[:40] if isinstance(item, str) else _short(item) for item in first) + " ..." * (
        value.size > _SHOWN
    )


def _portable(array: np.ndarray) -> np.ndarray:
    """In a type that numpy reads back by itself, and without pickle."""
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
        yield name, _portable(value)


def _save(path: str, results: Mapping[str, Value]) -> None:
    """`np.savez` would take an output named "file" for its own argument, and add ".npz" to the path."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in (part for item in results.items() for part in _flattened(*item)):
            with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, array, allow_pickle=False)
