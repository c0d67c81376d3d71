from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, redirect_stdout
from pathlib import Path
from typing import Any

import numpy as np

from ...errors import InputError
from ...parse.graph import Value, describe
from . import OK, arguments, output
from .saving import dumping, portable, save

_SHOWN = 4  # how many of an output's elements the table shows
_LISTED = 64  # the JSON holds the elements of outputs up to this size


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser, compiled=True)
    arguments.add_running(parser)
    arguments.add_unpad(parser)
    parser.add_argument("-o", dest="file", type=arguments.destination, metavar="FILE.npz", help="save the outputs")
    arguments.add_repeated(
        parser, "--output", dest="outputs", metavar="NAME", help="compute this value, which may be an inner one"
    )
    parser.add_argument(
        "--debug",
        type=int,
        choices=range(5),
        default=0,
        metavar="N",
        help="print each node as it runs, in more detail from 1 to 4",
    )
    parser.add_argument("--limit", metavar="NODE", help="stop after the node with this name, or this index from 0")
    parser.add_argument("--dump", type=Path, metavar="FOLDER", help="save every value there, with an index")
    arguments.add_repeated(
        parser, "--only", metavar="PATTERN", help="dump just the values of this op, node or name, where * is any text"
    )


def run(args: argparse.Namespace) -> int:
    if args.outputs and args.limit is not None:
        raise InputError("--limit and --output both choose what to compute: give only one")
    if args.only and not args.dump:
        raise InputError("--only chooses what --dump saves, and there is no --dump")
    arguments.check_distinct(args.source, args.file)
    model = arguments.load_model(args)
    arguments.check_computes(model)
    data = arguments.load_data(args, model._instance.definition)
    dump = dumping(args.dump, data.inputs, args.only) if args.dump else nullcontext()
    with _limited(args.limit), redirect_stdout(sys.stderr if args.json else sys.stdout), dump as watch:
        results = model.arrays(data.inputs, outputs=args.outputs or None, debug=args.debug, watch=watch)
    if args.file:
        save(args.file, results)
    summaries = {name: _summary(value) for name, value in results.items()}
    inputs = {name: describe(value) for name, value in data.inputs.items()}
    if args.json:
        output.print_json({"data": data.name, "inputs": inputs, "outputs": summaries, "saved": args.file})
        return OK
    output.table([f"input ({data.name})", "type"], inputs.items())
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
    if args.dump:
        output.say(f"Saved the values in {args.dump}, and their names in its index.json")
    return OK


@contextmanager
def _limited(limit: str | None) -> Iterator[None]:
    before = os.environ.get("ONNXLIMIT", "")
    os.environ["ONNXLIMIT"] = before if limit is None else limit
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
    array = portable(value)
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
    first = portable(value.ravel()[:_SHOWN]).tolist()
    shown = " ".join(repr(item)[:40] if isinstance(item, str) else _short(item) for item in first)
    return f"{shown} ..." if value.size > _SHOWN else shown
