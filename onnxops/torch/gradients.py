"""Gradients of a model's inputs, by the walk: right, or an error that names the node where they would be lost."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from tinygrad import Tensor

from .. import tiny
from ..core import dtypes
from ..core.graph import Node, Value, detached, leaves
from ..core.runner import RunBody, Walk
from ..engine.engine import Call
from ..errors import OnnxError, UnsupportedError, printable
from ..model import Model, inner_of
from ..tiny.gradients import Watched, reached

# Zero is the true gradient of these ops' inputs, from this position on.
_FLAT = dict.fromkeys(
    [
        "Bernoulli",
        "Binarizer",
        "Ceil",
        "EyeLike",
        "Floor",
        "Hardmax",
        "OneHotEncoder",
        "RandomNormalLike",
        "RandomUniformLike",
        "Round",
        "Shape",
        "Sign",
        "Size",
    ],
    0,
) | {"CastLike": 1}


@dataclass
class _Step:
    """A node as it ran."""

    node: Node
    args: Sequence[Value]
    results: Sequence[Value]
    structural: bool  # it hands values on as they are
    watched_args: list[Watched]
    watched_results: list[Watched]

    def links(self) -> Iterator[tuple[str, str, bool]]:
        """An output, a value that it varies with, and whether tinygrad has the gradient between the two."""
        node = self.node
        if node.graphs:  # any value may come round to any other; the nodes inside have steps of their own
            first = 2 if node.op == "Loop" else 0  # past its counter and condition
            inner = [info.name for body in node.graphs.values() for info in body.inputs[first:]]
            sources = [*node.inputs, *(info.name for body in node.graphs.values() for info in body.outputs)]
            yield from ((name, source, True) for name in (*node.outputs, *inner) for source in sources)
            return
        flows = reached(self.watched_results, self.watched_args)
        for source, arg, watched, flow in zip(node.inputs[: _FLAT.get(node.op)], self.args, self.watched_args, flows):
            for name, result, made in zip(node.outputs, self.results, self.watched_results):
                if _is_empty(arg) or _is_empty(result):
                    continue
                if _is_whole(arg) or not watched.uops:  # if it varies with an input, the break lies before here
                    yield name, source, True
                elif "Quantize" in node.op or node.op == "BitCast":  # their integers stand for the floats
                    yield name, source, False
                elif not _is_whole(result):
                    lazy = self.structural or flow and not isinstance(result, np.ndarray)
                    yield name, source, lazy and watched.is_intact() and made.is_intact()


def _is_empty(value: Value) -> bool:
    return value is None or 0 in getattr(value, "shape", ())


def _is_whole(value: Value) -> bool:
    if not isinstance(value, Tensor | np.ndarray):
        return False
    dtype = tiny.numpy_dtype(value.dtype) if isinstance(value, Tensor) else value.dtype
    return dtype == dtypes.BOOL or "int" in dtype.name


@dataclass
class _RecordedWalk(Walk):
    steps: list[_Step] = field(default_factory=list)

    def apply(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        before = [Watched(arg) for arg in args]
        # tinygrad would try to pass gradients through integers and bools.
        results = [
            result.detach() if isinstance(result, Tensor) and (_is_whole(result) or _FLAT.get(node.op) == 0) else result
            for result in super().apply(node, args, run_body)
        ]
        self.steps.append(
            _Step(
                node,
                args,
                results,
                self.operators[node].main.structural,
                before,
                [Watched(result) for result in results],
            )
        )
        return results


class Tape:
    """One call, kept lazy, so that its gradients see the same weights, branches and random draws as its results."""

    def __init__(self, model: Model, inputs: Mapping[str, Value], wanted: Collection[str]) -> None:
        inner = inner_of(model)
        self._cache, self._device, self._wanted = inner.shared.cache, inner.device, wanted
        self._walk = _RecordedWalk(**vars(inner.new_walk(inner.open(), inner.new_call(), lazy=True)))
        feeds = inner.interface.check(inputs, inner.interface.outputs)
        self._feeds = {name: detached(value) for name, value in feeds.items()}
        self.results = inner.record(self._forward)

    def _forward(self, call: Call) -> dict[str, Value]:
        graph = self._walk.model
        with tiny.session(self._cache), tiny.keeping_gradients():
            before = tiny.kernels_compiled()
            self._feeds |= {name: tiny.to_tensor(self._feeds[name], self._device) for name in self._wanted}
            self._outputs = dict(zip((info.name for info in graph.outputs), self._walk.run(graph, self._feeds)))
            results = detached(tiny.to_numpy(list(self._outputs.values())))
            call.compiled, call.placement = tiny.kernels_compiled() > before, self._walk.placement
        return dict(zip(self._outputs, results))

    def backward(self, seeds: Mapping[str, Sequence[np.ndarray | None]]) -> dict[str, list[np.ndarray | None]]:
        """From the gradients of some outputs to those of the wanted inputs. Each has one for each of its `leaves`."""
        with tiny.session(self._cache), tiny.keeping_gradients():
            self._check(seeds)
            terms = [
                (output * tiny.to_tensor(seed, output.device)).sum()
                for name, given in seeds.items()
                for output, seed in zip(leaves(self._outputs[name]), given)
                if isinstance(output, Tensor) and seed is not None
            ]
            inputs = {name: leaves(self._feeds[name]) for name in self._wanted}
            targets = [x for xs in inputs.values() for x in xs if isinstance(x, Tensor) and x.is_floating_point()]
            try:
                found = sum(terms[1:], terms[0]).gradient(*targets) if terms and targets else []
                arrays = {id(x): tiny.to_numpy(gradient) for x, gradient in zip(targets, found)}
            except OnnxError:
                raise
            except Exception as error:
                reason = printable(str(error).partition("\n")[0])
                raise UnsupportedError(f"tinygrad cannot compute this model's gradient: {reason}") from error
        return {name: [arrays.get(id(x)) for x in xs] for name, xs in inputs.items()}

    def _check(self, outputs: Collection[str]) -> None:
        """Follows the links back from `outputs`, and raises if one to a wanted input is broken."""
        links: dict[str, set[tuple[str, Node | None]]] = defaultdict(set)
        for step in self._walk.steps:
            for name, source, whole in step.links():
                links[name].add((source, None if whole else step.node))
        pending: list[tuple[str, Node | None]] = [(name, None) for name in outputs]
        seen = set[tuple[str, bool]]()
        while pending:
            name, broken = pending.pop()
            if name in self._wanted and (broken or _is_on_host(self._feeds[name])):
                place = f"through {broken}" if broken else "of its type"
                raise UnsupportedError(f"input {name!r} wants a gradient, and there is none {place}: detach the input")
            if name and (name, bool(broken)) not in seen:
                seen.add((name, bool(broken)))
                pending += [(source, node or broken) for source, node in links[name]]


def _is_on_host(value: Value) -> bool:
    return not all(isinstance(leaf, Tensor) for leaf in leaves(value))
