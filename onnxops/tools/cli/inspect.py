from __future__ import annotations

import argparse
from collections import Counter
from typing import Any

import numpy as np

from ...ops import Operators
from ...parse.dtypes import stored_bits
from ...parse.graph import Definition, ValueInfo, type_name
from ...parse.model import parse
from ...system.source import cache_root, resolve
from . import OK, arguments, output


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_source(parser)


def run(args: argparse.Namespace) -> int:
    operators = Operators()
    definition = parse(
        resolve(args.source, cache_root()), lambda *key: operators.find(*key) is not None, read_weights=False
    )
    facts = _facts(definition, operators)
    if args.json:
        output.print_json(facts)
    else:
        _show(facts)
    return OK


def _facts(definition: Definition, operators: Operators) -> dict[str, Any]:
    graph, metadata = definition.graph, definition.metadata
    counts = Counter(f"{node.domain}:{node.op}" if node.domain else node.op for node in graph.all_nodes())
    # Some exporters keep weights in Constant nodes.
    attributes = [value for node in graph.all_nodes() for value in node.attrs.values()]
    weights = [*definition.weights.values(), *(x for x in attributes if isinstance(x, np.ndarray) and x.size > 64)]
    types: dict[str, Counter[str]] = {}
    for array in weights:
        nbytes = -(-array.size * stored_bits(array.dtype) // 8)
        types.setdefault(type_name(array.dtype), Counter()).update(parameters=array.size, bytes=nbytes)
    total = sum(types.values(), Counter[str]())
    return {
        "producer": f"{metadata['producer_name']} {metadata['producer_version']}".strip(),
        "ir_version": metadata["ir_version"],
        "opsets": {domain or "ai.onnx": version for domain, version in definition.opsets.items()},
        "metadata": metadata["properties"],
        "inputs": [*map(_declared, graph.inputs)],
        "outputs": [*map(_declared, graph.outputs)],
        "nodes": counts.total(),
        "ops": dict(counts.most_common()),
        "parameters": total["parameters"],
        "parameter_bytes": total["bytes"],
        "parameters_by_type": types,
        "unsupported": operators.missing(graph),
    }


def _declared(info: ValueInfo) -> dict[str, object]:
    dtype = None if info.dtype is None else type_name(info.dtype)
    return {"name": info.name, "type": str(info), "dtype": dtype, "shape": info.shape}


def _show(facts: dict[str, Any]) -> None:
    output.table(
        ["", ""],
        [
            ("producer", facts["producer"] or "unknown"),
            ("IR version", facts["ir_version"]),
            ("opsets", ", ".join(f"{domain} {version}" for domain, version in facts["opsets"].items())),
            ("nodes", f"{facts['nodes']:,}"),
            ("parameters", f"{facts['parameters']:,} ({output.size(facts['parameter_bytes'])})"),
            *((key, value if len(value) <= 80 else value[:77] + "...") for key, value in facts["metadata"].items()),
        ],
    )
    for role in "input", "output":
        output.table([role, "type"], [(info["name"], info["type"]) for info in facts[role + "s"]])
    output.table(
        ["weights", ">parameters", ">size"],
        [
            (name, f"{count['parameters']:,}", output.size(count["bytes"]))
            for name, count in facts["parameters_by_type"].items()
        ],
    )
    output.table(["op", ">nodes"], facts["ops"].items())
    output.table(["unsupported"], [(output.Styled(problem, "red"),) for problem in facts["unsupported"]])
    if not facts["unsupported"]:
        output.say(output.Styled("Every op is supported.", "green"))
