from __future__ import annotations

import argparse
import os
import re
from pathlib import Path
from typing import Any

from ...loading import load_compiled
from ...model import Model
from ...store.saved import check_name
from ...system.files import draft_beside
from ...system.progress import working
from ..validation import datasets
from ..validation.comparison import compare_outputs, tolerance_for
from . import FAILED, OK, arguments, output

_LIMITS = {"kernels": "kernels", "image_reads": "image reads", "gated_image_reads": "gated image reads"}


def _range(text: str) -> tuple[str, tuple[int, int]]:
    if not (match := re.fullmatch(r"(.+)=([0-9]{1,18}):([0-9]{1,18})", text)):
        raise argparse.ArgumentTypeError(f"expected NAME=LEAST:MOST, got {text!r}")
    return match[1], (int(match[2]), int(match[3]))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_running(parser)
    arguments.add_unpad(parser)
    arguments.add_tolerance(parser)
    parser.add_argument("-o", dest="file", required=True, type=arguments.destination, metavar="FILE")
    arguments.add_repeated(
        parser,
        "--range",
        dest="ranges",
        type=_range,
        metavar="NAME=LEAST:MOST",
        help="the sizes to expect of a named dim",
    )
    for key, title in _LIMITS.items():
        parser.add_argument(
            f"--max-{key.replace('_', '-')}",
            type=arguments.whole(0),
            metavar="N",
            help=f"fail if a call takes more than N {title}",
        )


def run(args: argparse.Namespace) -> int:
    arguments.check_distinct(args.source, args.file)
    check_name(os.fspath(args.file))
    model = arguments.load_model(args)
    data = arguments.load_data(args, model._instance.definition)
    if args.ranges:
        model.compile(dims=dict(args.ranges))
    model.compile(data.inputs)
    facts = _counts(model)
    problems = _over_limits(args, facts)
    # A build that fails leaves no file, and leaves an earlier one as it was.
    file = Path(os.path.realpath(args.file))
    with draft_beside(file) as empty:
        empty.close()  # `save` replaces this file, and keeps its permissions
        draft = Path(empty.name)
        if not problems:
            model.save(draft)
            facts["file_bytes"] = draft.stat().st_size
            if not facts["device"].startswith("NULL"):
                facts["max_error"], problems = _check(args, draft, data)
        if not problems:
            draft.replace(file)
    if args.json:
        output.print_json({"ok": not problems, "file": None if problems else args.file, **facts, "problems": problems})
    else:
        _show(args.file, facts, problems)
    return FAILED if problems else OK


def _counts(model: Model) -> dict[str, Any]:
    report = model.report()
    sources = [kernel.source for kernel in report.kernels] if model._instance.device != "CPU" else []
    return {
        "device": model._instance.device,
        "nodes": report.nodes,
        "kernels": len(report.kernels),
        "image_reads": sum(len(re.findall(r"\bread_image\w*\(", source)) for source in sources),
        "gated_image_reads": sum(len(re.findall(r"[?:]\s*read_image\w*\(", source)) for source in sources),
        "placement": report.placement,
        "fusions": report.fusions,
        "weight_bytes": sum(array.nbytes for array in model.weights.arrays.values()),
        "code_bytes": sum(map(len, model._instance.shared.binaries.values())) + sum(map(len, set(sources))),
        "file_bytes": None,
        "max_error": None,
    }


def _over_limits(args: argparse.Namespace, facts: dict[str, Any]) -> list[str]:
    limits = {key: limit for key in _LIMITS if (limit := getattr(args, f"max_{key}")) is not None}
    if limits and facts["device"] != "CPU" and "compiled" not in facts["placement"] and facts["nodes"]:
        return [f"its kernels cannot be counted: on {facts['device']} it needs the host between them, and is walked"]
    return [
        f"it takes {facts[key]} {_LIMITS[key]}, and the limit is {limit}"
        for key, limit in limits.items()
        if facts[key] > limit
    ]


def _check(args: argparse.Namespace, file: Path, data: datasets.DataSet) -> tuple[float, list[str]]:
    """The largest error of the saved file against the walk, and what is wrong with it."""
    walk = arguments.load_model(args, jit=False)
    tolerance = tolerance_for(args.source, args.rtol, args.atol, args.precision, walk._instance.definition)
    with working("Checking the file against the walk"):
        saved = load_compiled(file, device=args.device, threads=args.threads, seed=args.seed)
        outputs, reference = saved.arrays(data.inputs), "the walk"
        differences = compare_outputs(outputs, walk.arrays(data.inputs), tolerance)
        error = max((difference.error for difference in differences.values()), default=0.0)
        if args.precision == "int8" and args.rtol is args.atol is None:  # the walk does not round
            fresh = arguments.load_model(args).arrays(data.inputs)
            differences, reference = compare_outputs(outputs, fresh, tolerance), "the compiled model"
    problems = [
        f"'{name}' is not what {reference} gives: {difference.problem}"
        for name, difference in differences.items()
        if not difference.ok
    ]
    if saved._instance.device == "CPU" and saved.report().compiles:
        problems.append("the saved file had to compile again")
    return error, problems


def _show(file: str, facts: dict[str, Any], problems: list[str]) -> None:
    rows = [("device", facts["device"]), ("nodes", f"{facts['nodes']:,}")]
    rows += [(title, f"{facts[key]:,}") for key, title in _LIMITS.items() if key == "kernels" or facts["image_reads"]]
    sizes = {"weights": facts["weight_bytes"], "code": facts["code_bytes"], "file": facts["file_bytes"]}
    rows += [(title, output.size(count)) for title, count in sizes.items() if count is not None]
    error = facts["max_error"]
    output.table(["", ""], [*rows, ("against the walk", "not checked" if error is None else f"max error {error:.2g}")])
    for problem in problems:
        output.say(output.Styled("Failed:", "bold red"), f"{problem}.")
    if not problems:
        output.say(f"Saved {file}")
        if facts["device"] != "CPU":
            output.say(f"It holds no kernels for {facts['device']}: those are compiled at its first call.")
