"""Rewrites, Graph -> Graph, that leave the engine fewer and larger ops. Every output keeps its name and value."""

from __future__ import annotations

from collections import Counter

from ...parse.graph import Graph
from ...registry import Operators
from ...runtime.constants import Constants
from ...system.records import record
from . import activation, convolution, normalize, quantized
from .clean import drop_dead, simplify
from .facts import Facts
from .pattern import rewrite
from .strings import code_strings

FLOAT_RULES = (*normalize.RULES, *activation.RULES, *convolution.RULES)
RULES = (*FLOAT_RULES, *quantized.RULES)


@record()
class Fused:
    graph: Graph
    fusions: Counter[str]
    assumed: frozenset[str]  # the keys of the constants whose values the rewrites relied on
    first_on_host: int = 0  # as in `Stage`


def fuse(graph: Graph, constants: Constants, operators: Operators) -> Fused:
    """`graph` must be bound to `operators`. Its inputs are not constants, even those that are initializers."""
    if any(node.op == "Gradient" for node in graph.all_nodes()):  # it names inner values in its attributes
        return Fused(graph, Counter(), frozenset())
    facts = Facts(graph, constants, operators)
    graph, fusions = rewrite(drop_dead(simplify(graph, facts)), RULES, facts)
    graph, first_on_host = code_strings(drop_dead(graph) if fusions else graph, facts)
    return Fused(graph, fusions, frozenset(facts.assumed), first_on_host)
