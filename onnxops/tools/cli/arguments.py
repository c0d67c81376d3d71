"""The options that commands share, and the model and inputs that they stand for."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ...arguments.options import PRECISIONS
from ...errors import InputError
from ...loading import load, load_compiled
from ...model import Model
from ...parse.graph import Definition, Value
from ...system.source import model_in
from ..validation import datasets


def whole(least: int) -> Callable[[str], int]:
    """An argparse type for whole numbers from `least` up."""

    def convert(text: str) -> int:
        if not text.isdecimal() or not least <= int(text) < 2**63:
            raise argparse.ArgumentTypeError(f"expected a whole number from {least} up, got {text!r}")
        return int(text)

    return convert


def destination(text: str) -> str:
    """An argparse type for a file to write. A bad path is refused now, and not after the work is done."""
    if os.path.isdir(text) or not text:
        raise argparse.ArgumentTypeError(f"expected a file's path, and {text!r} is a folder")
    if not os.path.isdir(os.path.dirname(text) or "."):
        raise argparse.ArgumentTypeError(f"there is no folder {os.path.dirname(text)!r}")
    return text


def check_distinct(source: str, *files: str | None) -> None:
    """Refuses to write over the model."""
    model = model_in(source)
    for file in files:
        if file and os.path.exists(file) and os.path.exists(model) and os.path.samefile(file, model):
            raise InputError(f"{file} is the model itself: name another file to write")


def _dim(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name:
        raise argparse.ArgumentTypeError(f"expected NAME=SIZE, got {text!r}")
    return name, whole(0)(size)


def add_repeated(parser: argparse.ArgumentParser, *flags: str, help: str, **options: Any) -> None:
    """An option that collects its values in a list."""
    parser.add_argument(*flags, action="append", default=[], help=f"{help}; may be repeated", **options)


def add_source(parser: argparse.ArgumentParser, compiled: bool = False) -> None:
    parser.add_argument("source", metavar="MODEL", help="a file, a folder that holds one, a URL or hf://org/repo/file")
    parser.set_defaults(compiled=False, unpad=None)
    if compiled:
        parser.add_argument(
            "--compiled",
            action="store_true",
            help="MODEL is a file from `onnxops compile`: machine code, which you must trust",
        )


def add_running(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="a tinygrad device (default: DEV, else the CPU)")
    parser.add_argument("--threads", type=whole(1), metavar="N", help="CPU threads (default: the fast physical cores)")
    parser.add_argument("--precision", choices=PRECISIONS[1:], help="(default: as the model says)")
    files = "NAME=FILE (.npy, .pb or .json), an .npz or a test_data_set_N folder"
    add_repeated(parser, "-i", "--input", dest="inputs", metavar="[NAME=]PATH", help=files)
    add_repeated(
        parser,
        "--dim",
        dest="dims",
        type=_dim,
        metavar="NAME=SIZE",
        help="the size of a named dim, in inputs that are made up",
    )
    parser.add_argument("--seed", type=whole(0), default=0, metavar="N", help="for made-up inputs and random ops")


def add_unpad(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--unpad", metavar="MASK", help="run each row without the padding that this input marks")


def add_tolerance(parser: argparse.ArgumentParser) -> None:
    for name, kind in ("rtol", "relative"), ("atol", "absolute"):
        parser.add_argument(
            f"--{name}",
            type=float,
            metavar="X",
            help=f"the {kind} tolerance (default: tolerance.json's, else by the type)",
        )


def check_computes(model: Model) -> None:
    if model._instance.device.startswith("NULL"):
        raise InputError("the NULL device computes nothing: it serves only to count kernels, with `onnxops compile`")


def load_options(args: argparse.Namespace) -> dict[str, Any]:
    return {"device": args.device, "threads": args.threads, "precision": args.precision, "seed": args.seed}


def load_model(args: argparse.Namespace, **options: Any) -> Model:
    if not args.compiled:
        return load(args.source, unpad=args.unpad, **load_options(args) | options)
    for name in "precision", "unpad":
        if getattr(args, name):
            raise InputError(f"a compiled file has its {name} built in: pass --{name} to `onnxops compile`")
    return load_compiled(args.source, device=args.device, threads=args.threads, seed=args.seed)


def given_inputs(args: argparse.Namespace, definition: Definition) -> datasets.DataSet:
    """What `-i` names. It has expected outputs only if that is one data set's folder and nothing else."""
    inputs: dict[str, Value] = {}
    names = [info.name for info in (*definition.graph.inputs, *definition.overridable)]
    for text in args.inputs:
        # Names and paths may both hold "=".
        name = max((name for name in names if text.startswith(name + "=")), key=len, default=None)
        if name is not None:
            inputs[name] = datasets.read_value(Path(text[len(name) + 1 :]).expanduser(), definition, name)
        elif Path(text).is_dir():
            data = datasets.read_data_set(Path(text), definition)
            if len(args.inputs) == 1:
                return data
            inputs |= data.inputs
        elif "=" in text and not Path(text).exists():
            raise InputError(
                f"the model has no input {text.partition('=')[0]!r}: it takes {', '.join(map(repr, names)) or 'none'}"
            )
        else:
            inputs |= datasets.read_inputs(Path(text), definition)
    return datasets.DataSet("given inputs" if inputs else "made-up inputs", inputs)


def load_data(args: argparse.Namespace, definition: Definition) -> datasets.DataSet:
    """Every input: those given, else those of the model folder's first data set, and made-up ones for the rest."""
    stored = [] if args.inputs or args.dims else datasets.data_sets_in(args.source)
    data = datasets.read_data_set(stored[0], definition) if stored else given_inputs(args, definition)
    return data.completed(definition, dict(args.dims), args.seed)
