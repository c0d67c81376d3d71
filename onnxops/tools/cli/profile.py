"""`onnxops profile`: where a call's time goes, as tables, a trace or a page."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any

from ...errors import printable
from ...parse.graph import describe
from ...system.chrome_trace import trace_event
from . import OK, arguments, output
from .profile_timing import Run, measure, summarise


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser, compiled=True)
    arguments.add_running(parser)
    arguments.add_unpad(parser)
    parser.add_argument("--iterations", type=arguments.whole(1), metavar="N", help="(default: up to 50, in about 2 s)")
    parser.add_argument(
        "--top",
        type=arguments.whole(0),
        default=20,
        metavar="N",
        help="how many of the slowest nodes to print (default: 20; 0 for all)",
    )
    parser.add_argument("--trace", type=arguments.destination, metavar="FILE", help="write a trace for Perfetto")
    parser.add_argument("--html", type=arguments.destination, metavar="FILE", help="write a self-contained page")


def run(args: argparse.Namespace) -> int:
    arguments.check_distinct(args.source, args.trace, args.html)
    model = arguments.load_model(args)
    arguments.check_computes(model)
    data = arguments.load_data(args, model._instance.definition)
    runs = measure(model, data.inputs, args.iterations)
    facts = {
        "model": output.short_name(args.source),
        "device": model._instance.device,
        "threads": model._instance.threads,
        "path": "compiled" if model._instance.device == "CPU" else "walk",
        "inputs": {name: describe(value) for name, value in data.inputs.items()},
        **summarise(runs),
    }
    if args.trace:
        Path(args.trace).write_text(output.to_json(_trace(sorted(runs, key=lambda run: run.seconds)[len(runs) // 2])))
    if args.html:
        output.write_page(args.html, "profile", facts)
    if args.json:
        output.print_json(facts)
    else:
        _show(facts, args.top or None)
    return OK


def _show(facts: dict[str, Any], top: int | None) -> None:
    def cost(row: dict[str, Any]) -> list[str]:
        rate = row["gflops_per_second"]
        return [
            output.duration(row["seconds"]),
            f"{row['seconds'] / (facts['node_seconds'] or 1):.1%}",
            f"{rate:.1f}" if rate else "",
        ]

    columns = [">time", ">share", ">GFLOP/s"]
    output.table(["op", ">launches", *columns], [(row["op"], row["launches"], *cost(row)) for row in facts["ops"]])
    slowest = sorted(facts["nodes"], key=lambda row: -row["seconds"])[:top]
    output.table(
        ["node", "ops", *columns, "fused with"],
        [
            (
                row["name"],
                "+".join(row["ops"]) + " (host)" * (row["kernel"] == "host"),
                *cost(row),
                _others(row["nodes"]),
            )
            for row in slowest
        ],
    )
    if len(slowest) < len(facts["nodes"]):
        output.say(f"These are the slowest {len(slowest)} of {len(facts['nodes']):,}. --top 0 prints them all.")
    if facts["path"] == "walk":
        output.say(f"On {facts['device']} each node is timed by itself, with nothing fused and with Python's overhead.")
    output.say(
        f"A call takes {output.duration(facts['seconds'])}, and these nodes "
        f"{output.duration(facts['node_seconds'])} (medians of {facts['iterations']})."
    )


def _others(labels: tuple[str, ...]) -> str:
    """The nodes after the first, without the scope that they share with it."""
    scope = labels[0][: labels[0].rfind("/") + 1]
    return ", ".join(label.removeprefix(scope) for label in labels[1:])


def _trace(run: Run) -> dict[str, Any]:
    """The events of one call, end to end."""
    events, clock = [], 0
    for event in run.events:
        duration = round(event.seconds * 1e9)
        details = {"nodes": event.nodes, "ops": event.ops, "kernel": event.kernel, "flops": event.flops}
        events.append(trace_event(printable(event.op), printable(event.nodes[0]), clock, duration, **details))
        clock += duration
    return {"traceEvents": events, "displayTimeUnit": "ms"}
