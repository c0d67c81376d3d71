"""The command line. Each command is a module with `add_arguments(parser)` and `run(args) -> exit status`."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import NoReturn

from ...errors import InputError, NodeError, OnnxError, printable
from ...system.imports import naming_missing_packages
from ...system.platforms import HERE
from ...system.version import __version__

COMMANDS = {
    "inspect": "show a model's inputs, outputs, weights and ops, and what is unsupported",
    "run": "run a model, and summarise or save its outputs",
    "validate": "check a model's results, and name the node where they go wrong",
    "bench": "time a model, beside other runtimes or its own variants",
    "profile": "show where the time goes, by node and by op",
    "compile": "compile a model ahead of time, to one file",
    "cache": "show or clear the cache",
}
OK, FAILED, BAD_USE = 0, 1, 2
_INTERRUPTED, _PIPE_CLOSED = 130, 141  # as a shell reports SIGINT and SIGPIPE


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def main(argv: Sequence[str] | None = None) -> int:
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # a name may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        with naming_missing_packages():
            status = _dispatch(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return _INTERRUPTED
    except (OnnxError, OSError, MemoryError) as error:
        if HERE.is_closed_pipe(error):
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
            return _PIPE_CLOSED
        print(f"onnxops: {explain(error)}", file=sys.stderr)
        return FAILED if isinstance(error, NodeError) else BAD_USE


def explain(error: BaseException) -> str:
    """An error as one line that is safe to print."""
    named = isinstance(error, OSError) and error.filename
    text = f"{error.filename}: {error.strerror}" if isinstance(error, OSError) and named else str(error)
    return printable(" ".join(text.split()) or type(error).__name__)


def _dispatch(argv: list[str]) -> int:
    parser = _Parser(prog="onnxops", description="Runs ONNX models on tinygrad, and shows what they do.")
    parser.add_argument("--version", action="version", version=f"onnxops {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary[0].upper() + summary[1:] + ".")
        if argv[:1] == [name]:  # only the chosen one is imported
            module = import_module(f".{name}", __name__)
            module.add_arguments(command)
            command.add_argument("--json", action="store_true", help="print JSON alone")
    try:
        args = parser.parse_args(argv)
    except SystemExit:  # after --help or --version
        return OK
    return module.run(args)
