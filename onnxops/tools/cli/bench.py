"""`onnxops bench`: times a model, beside other runtimes or its own variants."""

from __future__ import annotations

import argparse
import shutil
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ...arguments.options import Options
from ...errors import InputError, OnnxError, printable, without_secrets
from ...parse.graph import Value
from ...parse.model import parse
from ...system.progress import working
from ...system.source import cache_root, model_in, resolve
from ..validation import datasets, peers
from ..validation.comparison import Tolerance, mask_unspecified, tolerance_for
from . import FAILED, OK, explain
from .arguments import add_repeated, add_running, add_source, add_tolerance, load_data, load_model, whole
from .bench_rounds import Contestant, Job, turns
from .output import STATUSES, Styled, duration, print_json, say, size, table

ROUNDS = 10
_IN_8_BITS = Tolerance(atol=1e30, l2=0.25)  # single values stray too far for a bound on each
_REFUSALS = ("ModelError", "UnsupportedError", "InputError")


@dataclass
class _Variant:
    name: str
    source: str
    contestants: list[Contestant] = field(default_factory=list)  # onnxops, then the peers
    oracle: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source(parser, compiled=True)
    add_running(parser)
    parser.add_argument("--iterations", type=whole(1), metavar="N", help="calls to time (default: a second's worth)")
    parser.add_argument(
        "--against",
        type=lambda text: list(dict.fromkeys(text.split(","))),
        default=[],
        metavar="NAMES",
        help=f"other runtimes to time, between commas: {','.join(peers.PACKAGES)}",
    )
    add_repeated(
        parser,
        "--variant",
        metavar="NAME",
        help="where MODEL is a folder of variants (MODEL/NAME/*.onnx), only this one",
    )
    add_tolerance(parser)
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="for each process's log (default: a temporary one)")


def run(args: argparse.Namespace) -> int:
    _check_usage(args)
    found = _find_variants(args)
    variants = found or [_Variant(Path(without_secrets(args.source)).name, args.source)]
    options = Options(args.device, args.threads)
    threads, device = options.choose_threads(), options.choose_device()
    job = Job("onnxops", "", threads, device=device, precision=args.precision, seed=args.seed, compiled=args.compiled)
    logs = args.logs or Path(tempfile.mkdtemp(prefix="onnxops-bench-"))
    logs.mkdir(parents=True, exist_ok=True)
    keep = bool(args.logs)
    try:
        rows = _measure(variants, args, job, logs, alone=not found)
        keep = keep or bool(found) or any(row["status"] == "failed" for row in rows)
    finally:
        if not keep:
            shutil.rmtree(logs)
    results = rows if keep else [row | {"log": None} for row in rows]
    report = {"device": device, "threads": threads, "logs": logs if keep else None, "results": results}
    (print_json if args.json else _show)(report)
    return FAILED if any(row["engine"] == "onnxops" and row["problem"] for row in rows) else OK


def _check_usage(args: argparse.Namespace) -> None:
    tolerance_for(None, args.rtol, args.atol)
    if args.compiled and args.against:
        raise InputError("other runtimes cannot open a compiled file: give --against the model itself")
    if missing := [peers.PACKAGES[name] for name in args.against if not peers.installed(name)]:
        raise InputError(f"--against needs `pip install {' '.join(missing)}`")


def _find_variants(args: argparse.Namespace) -> list[_Variant]:
    """The variants that `--variant` names, or else all. A single model has none."""
    root, folders = Path(args.source), {}
    if datasets.is_folder(args.source) and not any(root.glob("*.onnx")) and not args.compiled:
        folders = {path.parent.name: path.parent for path in sorted(root.glob("[!.]*/*.onnx"))}
    if unknown := [name for name in args.variant if name not in folders]:
        shown = without_secrets(args.source)
        raise InputError(printable(f"{shown} has no variant {unknown[0]!r}: it has {list(folders) or 'none'}"))
    return [_Variant(name, str(folders[name])) for name in dict.fromkeys(args.variant) or folders]


def _measure(
    variants: list[_Variant], args: argparse.Namespace, job: Job, logs: Path, alone: bool
) -> list[dict[str, Any]]:
    engines, rounds = ["onnxops", *args.against], min(ROUNDS, args.iterations or ROUNDS)
    with ExitStack() as stack, working("measuring", len(variants) * len(engines) * (1 + rounds)) as bar:
        for variant in variants:
            for engine in engines:
                log = logs / f"{variant.name[:100]}.{engine}.log"
                variant.contestants.append(stack.enter_context(Contestant(replace(job, engine=engine), log)))
            try:
                _start(variant, args, stack, bar.advance, alone)
            except (OnnxError, OSError, MemoryError) as error:
                if alone:
                    raise
                for contestant in variant.contestants:
                    contestant.fail(explain(error))
        everyone = [contestant for variant in variants for contestant in variant.contestants]
        for index, contestant in turns(everyone, rounds):
            contestant.time_round(args.iterations and (args.iterations + index) // rounds)
            bar.advance()
    first = next((contestant for contestant in everyone if not contestant.error), everyone[0])
    return [
        {
            "variant": variant.name,
            **contestant.summary(),
            "relative": contestant.ratio_to(first),
            "oracle": variant.oracle,
        }
        for variant in variants
        for contestant in variant.contestants
    ]


def _start(
    variant: _Variant, args: argparse.Namespace, stack: ExitStack, advance: Callable[[], None], alone: bool
) -> None:
    """Takes each engine to its first result, one after another, and checks that result."""
    own = argparse.Namespace(**vars(args) | {"source": variant.source})
    ours, source = variant.contestants[0], str(model_in(variant.source))
    if args.compiled:
        with load_model(own) as model:
            definition, file, precision = model._instance.definition, None, model._instance.options.precision
    else:
        local, precision = resolve(source, cache_root()), args.precision
        definition, file = parse(local, lambda *key: key[2] > 0, read_weights=False), local.path
        if not file:  # it was downloaded, and there is no cache to hold it
            file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "model.onnx")
            file.write_bytes(local.content)
    data = load_data(own, definition)
    stated = variant.source if Path(variant.source, "tolerance.json").exists() else args.source
    tolerance = tolerance_for(stated, args.rtol, args.atol, precision)
    expected, variant.oracle = data.outputs, data.name if data.outputs else None
    if not expected and file and (expected := _ask_oracle(ours, file, data.inputs)):
        variant.oracle = "onnxruntime"
    expected = mask_unspecified(definition, data.inputs, expected)
    for contestant in variant.contestants:
        contestant.job = replace(contestant.job, source=source if contestant is ours else str(file))
        contestant.start(data.inputs)
        if alone and ours.error_class in _REFUSALS:
            raise InputError(ours.error)
        is_rounded = contestant is ours and precision == "int8" and args.rtol is args.atol is None
        contestant.check(expected, _IN_8_BITS if is_rounded else tolerance)
        advance()


def _ask_oracle(ours: Contestant, file: Path, feeds: dict[str, Value]) -> dict[str, Value]:
    if not peers.installed("onnxruntime"):
        return {}
    job = Job("onnxruntime", str(file), ours.job.threads, as_written=True)
    with Contestant(job, ours.log.with_suffix(".oracle.log")) as oracle:
        oracle.start(feeds)
        return oracle.ask("prepare") or {}


def _show(report: dict[str, Any]) -> None:
    rows = report["results"]
    say(f"device {report['device']}, threads {report['threads']}")
    times = {">load": "load_seconds", ">first call": "first_call_seconds", ">median": "median_seconds"}
    if report["device"] != "CPU":
        times[">enqueue"] = "enqueue_seconds"
    table(
        ["model", "engine", "outputs", *times, ">spread", ">relative", ">memory"],
        [
            [
                row["variant"],
                row["engine"],
                STATUSES[row["status"]],
                *(duration(row[key]) if key in row else None for key in times.values()),
                row.get("calls") and f"{(row['p90_seconds'] - row['p10_seconds']) / row['median_seconds']:.0%}",
                row["relative"] and f"{row['relative']:.2f}",
                row.get("peak_bytes") and size(row["peak_bytes"]),
            ]
            for row in rows
        ],
    )
    table(
        ["model", "checked against", ">compiles", "placement", "fusions"],
        [
            [
                row["variant"],
                row["oracle"] or "nothing",
                row["compiles"],
                _counts(row["placement"]),
                _counts(row["fusions"]),
            ]
            for row in rows
            if "fusions" in row
        ],
    )
    for row in rows:
        if row["problem"]:
            say(Styled(f"{row['variant']} on {row['engine']}:", "red"), row["problem"])
    if report["logs"]:
        say("logs:", report["logs"])


def _counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items()) or "none"
