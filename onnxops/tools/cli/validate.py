from __future__ import annotations

import argparse

from ...system.progress import working
from ..validation.datasets import check_empty
from ..validation.verdict import ORACLES, Validation, Validator
from . import FAILED, OK, arguments, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)
    arguments.add_running(parser)
    arguments.add_tolerance(parser)
    parser.add_argument("--against", choices=ORACLES, help="(default: a folder's stored outputs, else onnxruntime)")
    parser.add_argument("--save", metavar="FOLDER", help="save the faulty node and its inputs as a test folder")


def run(args: argparse.Namespace) -> int:
    if args.save:
        check_empty(args.save)
    validator = Validator(args.source, args.rtol, args.atol, args.against, arguments.load_options(args))
    arguments.check_computes(validator.model)
    given = arguments.given_inputs(args, validator.definition) if args.inputs else None
    with working("Validating", len(validator.definition.graph.nodes)) as bar:
        validator.on_node = bar.advance
        result = validator.check(given, dict(args.dims))
    saved = args.save if args.save and result.can_save else None
    if saved:
        result.save(saved)
    if args.json:
        checks = [
            {
                "data": one.data,
                "output": one.output,
                "oracle": one.oracle,
                "ok": one.difference.ok,
                **vars(one.difference),
            }
            for one in result.checks
        ]
        finding = {name: getattr(result, name) for name in ("ok", "node", "nodes", "kind", "reason")}
        output.print_json({**finding, "checks": checks, "notes": result.notes, "saved": saved})
    else:
        _show(result)
        if saved:
            output.say(f"Saved that, with the oracle's inputs and outputs, in {saved}")
    return OK if result.ok else FAILED


def _show(result: Validation) -> None:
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
