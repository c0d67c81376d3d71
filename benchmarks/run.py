"""Measures onnxops against onnxruntime and OpenVINO, and prints the tables of docs/performance.md."""

from __future__ import annotations

import argparse
import json
import os
import platform
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

import tables
from sections import CPU_ONLY, ENGINES, SECTIONS, SMALL, Suite

import onnxops
from onnxops.cli.arguments import whole
from onnxops.cli.output import to_json
from onnxops.core.options import Options
from onnxops.engine.cpu import target
from onnxops.system import limits
from onnxops.validation import peers

HERE = Path(__file__).absolute().parent


def parse_arguments() -> argparse.Namespace:
    models = SECTIONS["steady"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help="measure only these sections "
        f"({', '.join(SECTIONS)}) and models ({', '.join(models)}), keeping the other results",
    )
    parser.add_argument("--zoo", type=Path, default=HERE / "models", help="the models' folder; missing ones are built")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build/bench", help="for the results and the logs")
    parser.add_argument("--device", help="a tinygrad device for onnxops; the others stay on the CPU")
    parser.add_argument("--threads", type=whole(1), default=2)
    parser.add_argument("--rounds", type=whole(1), default=9, help="turns that each engine takes")
    parser.add_argument("--show", action="store_true", help="measure nothing, and print the results that were kept")
    parser.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in (*SECTIONS, *models)]:
        parser.error(f"no section or model is called {unknown[0]!r}")
    if missing := [name for name in ENGINES[1:] if not peers.installed(name)]:
        parser.error(f"it needs `pip install {' '.join(missing)}`")
    try:
        args.device = Options(args.device).choose_device()
    except onnxops.InputError as error:
        parser.error(str(error))
    return args


def choose_work(args: argparse.Namespace) -> list[tuple[str, str]]:
    sections = [section for section in SECTIONS if section in args.names] or SECTIONS
    models = set(args.names) - set(SECTIONS)
    can_pin = hasattr(os, "sched_setaffinity") and limits.cpu_count() > 1
    skipped = CPU_ONLY if args.device != "CPU" else [] if can_pin else ["threads"]
    return [
        (section, model)
        for section in sections
        for model in SECTIONS[section]
        if section not in skipped and (model in models or not models) and not args.show
    ]


def describe_setup(args: argparse.Namespace) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    versions = {name: metadata.version(name) for name in (*ENGINES[1:], "tinygrad", "numpy")}
    return {
        "cpu": cpu,
        "kernels": target.best().name,
        "threads": args.threads,
        "device": args.device,
        "versions": {"onnxops": onnxops.__version__, **versions, "Python": platform.python_version()},
    }


def build_missing(zoo: Path, models: list[str]) -> list[str]:
    """Returns those that could not be built."""
    if missing := [model for model in models if not (zoo / model).exists()]:
        subprocess.run([sys.executable, HERE / "zoo.py", zoo, *missing], stdout=sys.stderr)
    return [model for model in missing if not (zoo / model).exists()]


def save(results: dict[str, Any], out: Path) -> None:
    results["targets"] = [asdict(row) for row in tables.targets(results)]
    (out / "results.json").write_text(to_json(results, indent=1) + "\n")
    (out / "results.md").write_text(tables.markdown(results))


def main() -> int:
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    args = parse_arguments()
    work, results = choose_work(args), {"about": describe_setup(args)}
    with suppress(FileNotFoundError):
        # JSON holds an infinite error as a string.
        kept = json.loads((args.out / "results.json").read_text().replace('"inf"', "Infinity"))
        if args.show or args.names and kept["about"] == results["about"]:
            results = kept
    starts_are_timed = any(section in ("cold", "warm") for section, _ in work)
    needed = {model for _, model in work} | ({SMALL[0]} if starts_are_timed else set())
    absent = build_missing(args.zoo, sorted(needed))
    (args.out / "logs").mkdir(parents=True, exist_ok=True)
    if os.environ.pop("PYTHONDONTWRITEBYTECODE", None):  # pip gives every package bytecode, so starts are timed with it
        os.environ["PYTHONPYCACHEPREFIX"] = str(args.out.absolute() / "bytecode")
    began = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="caches-", dir=args.out) as caches:  # /tmp may be memory
        suite = Suite(
            args.zoo.absolute(), args.out / "logs", Path(caches).absolute(), args.device, args.threads, args.rounds
        )
        if starts_are_timed and SMALL[0] not in absent:
            suite.warm_up()
        for section, model in work:
            if model not in absent:
                print(f"{time.monotonic() - began:4.0f} s  {section} {model}", file=sys.stderr, flush=True)
                results.setdefault(section, {})[model] = getattr(suite, section)(model)
                save(results, args.out)
    save(results, args.out)
    print((args.out / ("results.json" if args.json else "results.md")).read_text(), end="")
    ours_failed = any(not label.startswith(tuple(ENGINES[1:])) for _, _, label, _ in tables.problems(results))
    return int(bool(absent) or ours_failed)


if __name__ == "__main__":
    sys.exit(main())
