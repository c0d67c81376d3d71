"""The nodes that a plan leaves to Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from ..errors import NodeError, OnnxError
from ..evaluators.draws import Draws
from ..parse.graph import Graph, Node, Value
from ..primitives import objects
from .plan import Fault
from .shared import Shared

if TYPE_CHECKING:
    from ..walk import RunBody

Function = Callable[..., Sequence[Value]]
HostFunction = Callable[[dict[str, Value]], None]  # it adds a node's outputs to the values


def _decoder(vocabulary: np.ndarray) -> Function:
    return lambda codes: (vocabulary[codes, ...],)


def _zipper(classlabels_int64s: list[int] | None = None, classlabels_strings: list[str] | None = None) -> Function:
    return lambda x: (objects.zip_rows(x, objects.class_labels(classlabels_int64s, classlabels_strings)),)


# Between Python's objects and the numbers that kernels read. These import no op, so a warm start stays quick, and
# their results are new objects.
_CONVERSIONS: dict[tuple[str, str], Callable[..., Function]] = {
    ("onnxops", "EncodeStrings"): objects.encoder,
    ("onnxops", "DecodeStrings"): _decoder,
    ("ai.onnx.ml", "ZipMap"): _zipper,
}


def is_conversion(node: Node, shared: Shared) -> bool:
    return (node.domain, node.op) in _CONVERSIONS and not (shared.custom_ops and shared.operators[node].custom)


def is_counted(node: Node) -> bool:
    """Whether the report counts a host node. The conversions that the compiler adds are not the model's."""
    return node.domain != "onnxops" or (node.domain, node.op) not in _CONVERSIONS


def shaped_like_inputs(prologue: Sequence[Node], inputs: Iterable[str]) -> set[str]:
    """The `inputs`, and the results of a prologue that have their shapes."""
    found = set(inputs)
    for node in prologue:
        if node.op == "EncodeStrings" and found.issuperset(node.inputs):
            found.update(node.outputs)
    return found


def as_function(node: Node, shared: Shared) -> HostFunction | None:
    """None if the node needs something of the call: its subgraphs, its random draws or the weights."""
    if is_conversion(node, shared):
        function = _CONVERSIONS[node.domain, node.op](**node.attrs)
    elif node.graphs or "" in node.outputs or not shared.operators[node].foldable:
        return None
    else:
        function = functools.partial(_by_its_op, shared.host_walk({}, Draws(None)).bound(node), node)
    inputs, outputs = node.inputs, node.outputs

    def run(values: dict[str, Value]) -> None:
        try:
            values.update(zip(outputs, function(*map(values.get, inputs))))
        except OnnxError:
            raise
        except Exception as error:
            raise node.error([*map(values.get, inputs)], error) from error

    return run


def _by_its_op(compute: Callable[[Sequence[Value]], Sequence[Value]], node: Node, *args: Value) -> Sequence[Value]:
    node.check_results(results := compute(args))
    return list(map(laid_out, results))


def appending_in_place(node: Node, run_body: RunBody) -> RunBody:
    """For one run of a Loop. A body that only appends to a sequence is shown just its last item, or it would copy all
    of them at each trip."""
    body, own = node.graphs["body"], dict[int, list[Value]]()
    pairs = enumerate(zip(body.inputs[2:], body.outputs[1:]), 1)
    appended = {at: old.name for at, (old, new) in pairs if only_appends(body, old.name, new.name)}

    def run(body: Graph, feeds: dict[str, Value]) -> list[Value]:
        lists = {at: name for at, name in appended.items() if isinstance(feeds[name], list)}
        results = run_body(body, feeds | {name: feeds[name][-1:] for name in lists.values()})
        for at, name in lists.items():
            if own.get(at) is not feeds[name]:
                own[at] = feeds[name].copy()
            own[at] += results[at][bool(feeds[name]) :]
            results[at] = own[at]
        return results

    return run if appended else run_body


def only_appends(body: Graph, name: str, result: str) -> bool:
    nodes = sole_readers(body, name, result)
    return bool(nodes) and all(node.op == "SequenceInsert" and not any(node.inputs[2:]) for node in nodes)


def sole_readers(body: Graph, name: str, result: str) -> list[Node]:
    """The nodes, but for Identity, that lead from an input of `body` to an output by their first inputs. There are
    none if anything else sees a value on the way."""
    outputs, nodes = [info.name for info in body.outputs], []
    for node in body.nodes:
        if name in node.reads:
            if node.domain or name in (*node.inputs[1:], *outputs) or body.nodes[body.last_use[name]] is not node:
                return []
            nodes += [node] * (node.op != "Identity")
            name = node.outputs[0]
    return nodes if name == result and outputs.count(result) == 1 else []


def laid_out(value: Value) -> Value:
    """As kernels read it."""
    if type(value) is np.ndarray and (flags := value.flags).c_contiguous and flags.aligned:
        return value
    return np.array(value, order="C") if isinstance(value, np.ndarray | np.generic) else value


def explain_fault(
    error: NodeError, shared: Shared, weights: Mapping[str, np.ndarray], feeds: Mapping[str, Value]
) -> None:
    """A kernel that meets an unknown category knows only its code, so its node is run again on the strings.

    The caller raises any other `error` again. Raised from here, it would hold itself and the call's arrays in a cycle.
    """
    graph = shared.definition.graph
    for node in graph.nodes:
        if isinstance(error.fault, Fault) and node.attrs.get("cats_strings") and str(node) == error.fault.node:
            try:
                shared.host_walk(weights, Draws(None)).run(graph.select(node.outputs), feeds)
            except NodeError as better:
                raise better from None
