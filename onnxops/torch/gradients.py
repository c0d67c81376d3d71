"""Gradients of a model's inputs, by the walk: right, or an error that names the node where they would be lost."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

import numpy as np
from tinygrad import Tensor

from ..embedding.paths import new_walk
from ..errors import OnnxError, UnsupportedError, printable
from ..model import Model
from ..parse.graph import Value, detached, leaves
from ..runtime.engine import Call
from ..tensors import tiny
from ..tensors.tiny.gradients import LostGradient, of_sum


class Tape:
    """One call, with what its gradients need: its inputs, its weights and its random draws."""

    def __init__(self, model: Model, inputs: Mapping[str, Value], wanted: Collection[str]) -> None:
        self._instance = instance = model._instance
        self._engine, self._wanted = instance.open(), wanted
        feeds = instance.interface.check(inputs, instance.interface.outputs)
        self._feeds = {name: detached(value) for name, value in feeds.items()}
        self._walk = new_walk(instance.new_call(), instance, self._engine).fresh()
        self._outputs: dict[str, Value] | None = None

    def forward(self, repeatable: bool) -> dict[str, Value]:
        """The results. If a second run gives the same, they are compiled, and only `backward` walks the model."""
        call = self._instance.new_call()
        if repeatable and not call.node_by_node:
            return self._instance.run(self._feeds, None, call, engine=self._engine)
        return self._instance.record(call, self._walked)

    def _walked(self, call: Call) -> dict[str, Value]:
        with tiny.keeping_gradients(self._walk.cache):
            before, outputs = tiny.kernels_compiled(), self._lazy_outputs()
            results = detached(tiny.to_numpy(list(outputs.values())))
            call.compiled, call.placement = tiny.kernels_compiled() > before, self._walk.placement
        return dict(zip(outputs, results))

    def _lazy_outputs(self) -> dict[str, Value]:
        if self._outputs is None:
            graph = self._walk.model
            self._feeds |= {name: tiny.to_tensor(self._feeds[name], self._walk.device) for name in self._wanted}
            self._outputs = dict(zip((info.name for info in graph.outputs), self._walk.run(graph, self._feeds)))
        return self._outputs

    def backward(self, seeds: Mapping[str, Sequence[np.ndarray | None]]) -> dict[str, list[np.ndarray | None]]:
        """From the gradients of some outputs to those of the wanted inputs. Each has one for each of its `leaves`."""
        with tiny.keeping_gradients(self._walk.cache):
            outputs = self._lazy_outputs()
            if name := next((name for name in self._wanted if _is_on_host(self._feeds[name])), None):
                raise _lost(name, "of its type")
            terms = [
                (output * tiny.to_tensor(seed, output.device)).sum()
                if isinstance(output, Tensor)
                else self._walk.guard.mark_of(name)
                for name, given in seeds.items()
                for output, seed in zip(leaves(outputs[name]), given)
                if seed is not None
            ]
            inputs = {name: leaves(self._feeds[name]) for name in self._wanted}
            try:
                arrays = iter(tiny.to_numpy(of_sum(terms, leaves(list(inputs.values())))))
            except LostGradient as lost:
                name = next(name for name, xs in inputs.items() if any(x is lost.target for x in xs))
                raise _lost(name, f"through {lost.place}") from None
            except OnnxError:
                raise
            except Exception as error:
                reason = printable(str(error).partition("\n")[0])
                raise UnsupportedError(f"tinygrad cannot compute this model's gradient: {reason}") from error
        return {name: [next(arrays) for _ in xs] for name, xs in inputs.items()}


def _lost(name: str, place: str) -> UnsupportedError:
    return UnsupportedError(f"input {name!r} wants a gradient, and there is none {place}: detach the input")


def _is_on_host(value: Value) -> bool:
    return not all(isinstance(leaf, Tensor) for leaf in leaves(value))
