"""Measures onnxops against its peers, and prints the tables of docs/performance.md."""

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
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import installing
import pages
from catalog import BASELINE, ENGINES, OURS, builder_of, model_of
from sections import SECTIONS, starts
from suite import Suite
from targets import verdicts

import onnxops
from onnxops.arguments.options import Options
from onnxops.runtime import target
from onnxops.system import limits
from onnxops.tools.cli.arguments import whole
from onnxops.tools.cli.output import to_json
from onnxops.tools.validation import peers

HERE = Path(__file__).absolute().parent


def parse_arguments() -> argparse.Namespace:
    cases = [case for section in SECTIONS.values() for case in section.cases]
    models = dict.fromkeys(map(model_of, cases))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="NAME",
        help=f"measure only these sections ({', '.join(SECTIONS)}) and models ({', '.join(models)}), keeping the "
        "other results; a name such as chat_int4:64 is one case of a model",
    )
    parser.add_argument("--zoo", type=Path, default=HERE / "models", help="the models' folder; missing ones are built")
    parser.add_argument("--out", type=Path, default=HERE.parent / "build/bench", help="for the results and the logs")
    parser.add_argument("--device", help="a tinygrad device for onnxops; the others stay on the CPU")
    parser.add_argument("--threads", type=whole(1), default=2)
    parser.add_argument("--rounds", type=whole(1), default=9, help="turns that each engine takes")
    parser.add_argument("--baseline", type=Path, metavar="PATH", help="another checkout of onnxops, to compare with")
    parser.add_argument("--cpu", metavar="NAME", help="what to call this CPU, where the system's name says too little")
    parser.add_argument("--write", action="store_true", help="put the complete tables and the chart in the docs")
    parser.add_argument("--show", action="store_true", help="measure nothing, and print the results that were kept")
    parser.add_argument("--json", action="store_true", help="print JSON in place of Markdown")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in (*SECTIONS, *models, *cases)]:
        parser.error(f"no section or model is called {unknown[0]!r}")
    if args.baseline and not (args.baseline / "onnxops/__init__.py").is_file():
        parser.error(f"{args.baseline} is no checkout of onnxops: it has no onnxops/__init__.py")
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
    return [
        (section, case)
        for section in sections
        if not (SECTIONS[section].off_cpu if args.device == "CPU" else SECTIONS[section].cpu_only)
        if can_pin or section != "threads"
        for case in SECTIONS[section].cases
        if not models or {case, model_of(case)} & models
    ]


def describe_setup(args: argparse.Namespace) -> dict[str, Any]:
    cpu = platform.processor() or platform.machine()
    with suppress(OSError, IndexError):
        cpu = Path("/proc/cpuinfo").read_text().split("model name")[1].splitlines()[0].strip("\t: ")
    packages = *ENGINES[1:], *(["llama-cpp-python"] if find_spec("llama_cpp") else []), "tinygrad", "numpy"
    versions = {name: metadata.version(name) for name in packages}
    return {
        "cpu": cpu,
        "kernels": target.best().name,
        "threads": args.threads,
        "device": args.device,
        "versions": {"onnxops": onnxops.__version__, **versions, "Python": platform.python_version()},
    }


def build_missing(zoo: Path, models: list[str]) -> list[str]:
    """Returns those that could not be built."""
    missing = [model for model in models if not (zoo / model).exists()]
    for script in sorted(set(map(builder_of, missing))):
        own = [model for model in missing if builder_of(model) == script]
        subprocess.run([sys.executable, HERE / script, zoo, *own], stdout=sys.stderr)
    return [model for model in missing if not (zoo / model).exists()]


def save(results: dict[str, Any], out: Path) -> None:
    results["targets"] = [asdict(row) for row in verdicts(results)]
    (out / "results.json").write_text(to_json(results, indent=1) + "\n")
    (out / "results.md").write_text(pages.report(results))


def measure(args: argparse.Namespace, results: dict[str, Any]) -> list[str]:
    """Adds to the results, and saves them after each case. Returns the models that could not be built."""
    began, work, installed = time.monotonic(), choose_work(args), args.out / "installed"

    def announce(what: str) -> None:
        print(f"{time.monotonic() - began:4.0f} s  {what}", file=sys.stderr, flush=True)

    starts_cold = any(SECTIONS[section].starts_cold for section, _ in work)
    starts_are_timed = starts_cold or any(section == "warm" for section, _ in work)
    needed = {model_of(case) for section, case in work if SECTIONS[section].uses_zoo}
    needed |= {starts.WARM_UP} if starts_are_timed else set()
    absent = build_missing(args.zoo, sorted(needed))
    if starts_cold and not installing.is_current(installed):
        announce("building a wheel")
        installing.install(installed)
    package = installed if starts_cold or installing.is_current(installed) else installing.CHECKOUT
    (args.out / "logs").mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="caches-", dir=args.out) as caches:  # /tmp may be memory
        baseline = args.baseline and args.baseline.absolute()
        folders = args.zoo.absolute(), args.out / "logs", Path(caches), package, baseline
        suite = Suite(*folders, args.device, args.threads, args.rounds)
        if starts_are_timed and starts.WARM_UP not in absent:
            starts.warm_up(suite)
        for section, case in work:
            if model_of(case) not in absent:
                announce(f"{section} {case}")
                results.setdefault(section, {})[case] = SECTIONS[section].measure(suite, case)
                save(results, args.out)
    announce("done")
    return absent


def main() -> int:
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # pip gives every package bytecode, so starts are timed with it
    args = parse_arguments()
    args.out = args.out.absolute()
    args.out.mkdir(parents=True, exist_ok=True)
    results = {"about": describe_setup(args)}
    with suppress(FileNotFoundError):
        # JSON holds an infinite error as a string.
        kept = json.loads((args.out / "results.json").read_text().replace('"inf"', "Infinity"))
        if args.show or args.names and kept["about"] == results["about"]:
            results = kept
    if args.cpu:
        results["cpu_name"] = args.cpu
    absent = [] if args.show else measure(args, results)
    save(results, args.out)
    print((args.out / ("results.json" if args.json else "results.md")).read_text(), end="")
    if args.write and (stale := pages.write(HERE.parent, results)):
        print(f"these tables keep their earlier figures: {', '.join(stale)}", file=sys.stderr)
    failed = [row["engine"] for _, _, label, row in pages.problems(results) if label != BASELINE]
    return int(bool(absent) or any(engine.startswith(OURS) for engine in failed))


if __name__ == "__main__":
    sys.exit(main())
