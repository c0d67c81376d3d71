"""What a call may give a model and ask of it: its inputs, checked, and the part of the graph for its outputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import InputError
from ..parse.graph import Definition, Graph, Value
from .inputs import Keep, check_inputs
from .options import output_names

Inputs = Mapping[str, Any] | Sequence[Any]  # by name, or in graph order
_MAX_SELECTIONS = 32


class Interface:
    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self.inputs = frozenset(info.name for info in definition.graph.inputs)
        self.outputs = tuple(dict.fromkeys(info.name for info in definition.graph.outputs))
        self._selections: dict[tuple[str, ...], Graph] = {}

    def names(self, outputs: Sequence[str] | None) -> tuple[str, ...]:
        return self.outputs if outputs is None else output_names(outputs)

    def select(self, names: tuple[str, ...]) -> Graph:
        """The nodes that these values need."""
        if not (graph := self._selections.get(names)):
            whole = self.definition.graph
            known = {*self.inputs, *self.definition.weights, *(name for node in whole.nodes for name in node.outputs)}
            if unknown := [name for name in names if not name or name not in known]:
                raise InputError(
                    f"the model has no value {', '.join(map(repr, unknown))}: its outputs are "
                    f"{', '.join(map(repr, self.outputs))}"
                )
            if len(self._selections) >= _MAX_SELECTIONS:
                self._selections = {}
            graph = self._selections[names] = whole.select(names)
        return graph

    def check(self, inputs: Inputs, names: tuple[str, ...], keep: Keep | None = None) -> dict[str, Value]:
        needed = None if names == self.outputs else self.select(names).last_use
        return check_inputs(self.definition, inputs, needed, keep)
