from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence

from ...system.progress import working
from ..validation.datasets import check_empty
from ..validation.result import Layer, Validation
from ..validation.verdict import ORACLES, Validator
from . import FAILED, OK, arguments, output

_BAR = 20  # characters


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_running(parser)
    arguments.add_tolerance(parser)
    parser.add_argument(
        "--against",
        metavar="REFERENCE",
        help=f"the model that this one came from, to compare layer by layer; or one of {', '.join(ORACLES)} "
        "(default: a folder's stored outputs, else onnxruntime)",
    )
    parser.add_argument(
        "--html", type=arguments.destination, metavar="FILE", help="write a page with a chart of the errors"
    )
    parser.add_argument("--save", metavar="FOLDER", help="save the faulty node and its inputs as a test folder")


def run(args: argparse.Namespace) -> int:
    if args.save:
        check_empty(args.save)
    for model in filter(None, (args.source, args.against)):
        arguments.check_distinct(model, args.html)
    validator = Validator(args.source, args.rtol, args.atol, args.against, arguments.load_options(args))
    arguments.check_computes(validator.model)
    given = arguments.given_inputs(args, validator.definition) if args.inputs else None
    with working("Validating", len(validator.definition.graph.nodes)) as bar:
        validator.on_node = bar.advance
        result = validator.check(given, dict(args.dims))
    saved = args.save if args.save and result.can_save else None
    if saved:
        result.save(saved)
    facts = {name: getattr(result, name) for name in ("ok", "node", "nodes", "kind", "reason", "layers", "notes")}
    facts["checks"] = [
        {"data": one.data, "output": one.output, "oracle": one.oracle, "ok": one.difference.ok, **vars(one.difference)}
        for one in result.checks
    ]
    if args.html:
        against = args.against or next((check.oracle for check in result.checks), "none")
        names = {"model": output.short_name(args.source), "against": output.short_name(against)}
        output.write_page(args.html, "validate", facts | names)
    if args.json:
        output.print_json(facts | {"saved": saved})
    else:
        _show(result)
        if saved:
            output.say(f"Saved that, with the oracle's inputs and outputs, in {saved}")
    return OK if result.ok else FAILED


def _show_layers(layers: Sequence[Layer]) -> None:
    """The bars are logarithmic, over the powers of ten that the errors span."""
    powers = [math.log10(layer.error) for layer in layers if 0 < layer.error < math.inf]
    top = math.ceil(max(powers, default=0))
    bottom = max(min(math.floor(min(powers, default=0)), top - 2), top - 9)
    block = "█" if (sys.stdout.encoding or "").lower().startswith("utf") else "#"

    def row(layer: Layer) -> list[object]:
        share = min(max(math.log10(layer.error) - bottom, 0) / (top - bottom), 1) if layer.error else 0
        style, mark = ("bold red", "  <- the error enters here") if layer.jump else ("", "")
        bar, name = output.Styled(block * round(_BAR * share), style or "blue"), output.Styled(layer.node + mark, style)
        return [f"{layer.error:.1e}", f"{layer.local_error:.1e}", bar, layer.op, name]

    output.table([">error", ">local", f"1e{bottom} to 1e{top}", "op", "node"], map(row, layers))


def _show(result: Validation) -> None:
    _show_layers(result.layers)
    output.table(
        ["data", "output", "against", ">max error", ">L2 error", "result"],
        [
            (
                check.data,
                check.output,
                check.oracle,
                f"{check.difference.error:.2g}",
                f"{check.difference.l2:.2g}",
                output.STATUSES["ok" if check.difference.ok else "wrong"],
            )
            for check in result.checks
        ],
    )
    for note in result.notes:
        output.say(note)
    if failed := next((check for check in result.checks if not check.difference.ok), None):
        output.say(f"In '{failed.output}', {failed.difference.problem}.")
    if result.ok:
        output.say(output.Styled("Passed.", "green"))
    else:
        output.say(output.Styled("Failed:", "bold red"), f"{result.reason}.")
