"""What a model says about itself."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field

from ..errors import printable
from ..parse.branches import entering
from ..parse.graph import Graph, ValueInfo
from .engine import Call
from .plan import Kernel
from .shared import Shared

_SHOWN = 4  # inputs or outputs in a `repr`


@dataclass(frozen=True)
class Report:
    """What `run.report()` returns: see docs/api.md."""

    nodes: int
    kernels: list[Kernel] = field(repr=False)
    fusions: dict[str, int]
    placement: dict[str, int]
    compiles: int


def make_report(shared: Shared, call: Call | None, compiles: int) -> Report:
    """Describes the last call; before any, the code that was loaded for all the outputs."""
    graph = shared.definition.graph
    if call:
        program, plans = call.program, list(call.plans)
        compiled = sum(plan.nodes * runs for plan, runs in call.plans.items())
        if program:  # a node that a rewrite made needless counts as compiled
            given = [cache.input for cache in program.caches]
            compiled += len(entering(graph, given).select(program.root.outputs, given).nodes)
            compiled -= sum(len(node.fused) or node.domain != "onnxops" for node in program.root.nodes)
        placement = Counter(call.placement) + Counter(compiled=compiled)
    else:
        outputs = tuple(dict.fromkeys(info.name for info in graph.outputs))
        program = next((p for p in reversed(shared.code.programs) if p.root.outputs == outputs), None)
        plans, placement = program.plans() if program else [], Counter()
    fusions = Counter(program.fusions if program else call.fusions if call else ())
    for plan in plans:
        fusions.update(plan.fusions)
    kernels = [kernel for part in (*plans, call) if part for kernel in part.kernels]
    return Report(sum(1 for _ in graph.all_nodes()), kernels, dict(fusions), dict(placement), compiles)


def signature(graph: Graph) -> str:
    def listing(infos: tuple[ValueInfo, ...]) -> str:
        shown = [f"{printable(info.name)}: {info}" for info in infos[:_SHOWN]]
        return ", ".join(shown + [f"and {len(infos) - _SHOWN} more"] * (len(infos) > _SHOWN))

    return f"({listing(graph.inputs)}) -> ({listing(graph.outputs)})"


def table(graph: Graph, caption: str) -> str:
    from html import escape  # only notebooks need it

    def row(tag: str, cells: Iterable[object]) -> str:
        return "<tr>" + "".join(f"<{tag}>{escape(printable(cell))}</{tag}>" for cell in cells) + "</tr>"

    rows = [
        row("td", (role, info.name, info))
        for role, infos in (("input", graph.inputs), ("output", graph.outputs))
        for info in infos
    ]
    return f"<table><caption>{escape(caption)}</caption>{row('th', ('', 'name', 'type'))}{''.join(rows)}</table>"
