"""`load(unpad=...)`: runs the rows of a padded batch without their padding.

Rows of equal length run together. No row is padded to join others, so nothing relies on the model heeding its mask.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, NodeError
from ..parse.graph import Definition, Graph, Value, describe
from .mask_axes import BATCH, LENGTH, Axes, Shape, check_mask, declared_axes, input_axes, misfit, sized, tried_axes

Values = dict[str, Value]
Compute = Callable[[Values], Values]


class Group(NamedTuple):
    """Rows that are cut to one length."""

    rows: np.ndarray
    length: int

    @property
    def sizes(self) -> Shape:
        return len(self.rows), self.length

    def selection(self, axes: Axes) -> tuple[Any, ...]:
        """The index of its part of an input or an output."""
        return tuple([self.rows if role == BATCH else slice(self.length if role == LENGTH else None) for role in axes])

    def part(self, feeds: Values, cut: Mapping[str, Axes]) -> Values:
        return feeds | {name: np.ascontiguousarray(feeds[name][self.selection(axes)]) for name, axes in cut.items()}


class Unpadder:
    def __init__(self, graph: Graph, mask: str, custom_ops: Collection[str]) -> None:
        self._mask, self._custom_ops = check_mask(graph, mask), custom_ops
        self._outputs = {info.name: info for info in graph.outputs}
        self._axes: dict[object, tuple[dict[str, Axes], dict[str, Axes]]] = {}  # of inputs and of outputs

    def is_full(self, inputs: Mapping[str, Any]) -> bool:
        """A quick test, on unchecked inputs, that there is nothing to cut."""
        mask = inputs.get(self._mask.name)
        return type(mask) is np.ndarray and np.count_nonzero(mask) == mask.size

    def groups(self, feeds: Values) -> list[Group]:
        """Empty if no row is cut. The largest comes first, since plans are tuned for the call that compiles them."""
        if self._mask.name not in feeds:
            raise InputError(f"missing input {self._mask.name!r}, which unpad needs")
        if (mask := feeds[self._mask.name]) is None or self.is_full(feeds):
            return []
        if mask.ndim != 2:
            raise InputError(f"unpad needs a mask of shape [batch, length], and got {describe(mask)}")
        full = mask.shape[LENGTH]
        ones = (mask == 1).sum(LENGTH)
        is_padded = (ones > 0) & (mask == (np.arange(full) < ones[:, None])).all(LENGTH)
        lengths = np.where(is_padded, ones, full)
        if lengths.min() == full:
            return []
        groups = [Group(np.flatnonzero(lengths == length), length) for length in sorted(set(lengths.tolist()))]
        return sorted(groups, key=lambda group: -len(group.rows) * group.length)

    def run(
        self, definition: Definition, feeds: Values, groups: list[Group], compute: Compute, trial: Compute
    ) -> Values:
        """The outputs of the whole batch. `trial` computes as `compute` does, but unseen by the caller."""
        sizes, outputs = feeds[self._mask.name].shape, Values()
        cut, known = self._axes_for(definition, feeds)
        filled = dict(known)
        for group in groups:
            results = compute(group.part(feeds, cut))
            if group is groups[0]:
                if not filled.keys() >= results.keys():
                    filled |= self._output_axes(results, groups, sizes, lambda group: trial(group.part(feeds, cut)))
                outputs = {name: _zeros(x, sized(x.shape, filled[name], sizes)) for name, x in results.items()}
            for name, output in outputs.items():
                if getattr(results[name], "shape", None) != sized(output.shape, filled[name], group.sizes):
                    first = output[groups[0].selection(filled[name])]
                    raise misfit(name, {groups[0].sizes: first, group.sizes: results[name]})
                output[group.selection(filled[name])] = results[name]
        known |= filled  # only now that every group has confirmed them
        return outputs

    def _axes_for(self, definition: Definition, feeds: Values) -> tuple[dict[str, Axes], dict[str, Axes]]:
        """The axes of the inputs, and those of the outputs as far as they are known.

        They depend only on which dims equal the mask's, or are empty or broadcast.
        """
        shapes = {name: x.shape for name, x in feeds.items() if isinstance(x, np.ndarray)}
        notable = (*shapes[self._mask.name], 0, 1)
        key = tuple([(name, *[size == x for size in shape for x in notable]) for name, shape in shapes.items()])
        if key not in self._axes:
            cut = input_axes(definition, self._custom_ops, self._mask, shapes)
            if twice := [name for name, axes in cut.items() if axes.count(BATCH) > 1]:
                raise InputError(f"unpad cannot split the input {twice[0]!r}, which has the batch dim twice")
            self._axes[key] = cut, {}
        return self._axes[key]

    def _output_axes(
        self, results: Values, groups: list[Group], sizes: Shape, trial: Callable[[Group], Values]
    ) -> dict[str, Axes]:
        """`results` are those of the first group."""
        declared = {
            name: declared_axes(self._mask, self._outputs.get(name), x, groups[0].sizes) for name, x in results.items()
        }
        found = {name: axes for name, axes in declared.items() if axes is not None}
        batch_varies = True
        if len(found) < len(results) or len(groups) == 1:  # a false declaration may be true of one length
            trials = self._trials(min(groups, key=lambda group: group.length), sizes, trial)
            found = {name: tried_axes(name, {size: x[name] for size, x in trials.items()}) for name in results}
            batch_varies = any(batch > 1 for batch, _ in trials)
        for name, axes in found.items():
            has_batch = axes.count(BATCH) == 1 if batch_varies else (1, None) in zip(results[name].shape, axes)
            if not has_batch:
                raise InputError(
                    f"unpad needs the batch dim once in each output, and {name!r} is {describe(results[name])} for a "
                    f"mask of {list(groups[0].sizes)}"
                )
        return found

    def _trials(self, shortest: Group, sizes: Shape, trial: Callable[[Group], Values]) -> dict[Shape, Values]:
        """Results by the mask's sizes. Very short rows expose a dim such as min(length, 2), and the full one a dim such
        as ceil(length / 8)."""
        row, (batch, full), trials = shortest.rows[:1], sizes, dict[Shape, Values]()
        for length in 1, 2:
            with suppress(NodeError):  # the model may need a longer row
                trials[1, length] = trial(Group(row, length))
        if not trials:
            trials[1, shortest.length] = trial(Group(row, shortest.length))
        if not self._mask.shape or self._mask.shape[BATCH] != 1:
            try:
                return trials | {(2, full): trial(Group(row.repeat(2), full))}
            except NodeError:  # some exports take only one row, whatever they declare
                if batch > 1:
                    raise
        return trials | {(1, full): trial(Group(row, full))}

    def samples(self, definition: Definition, feeds: Values) -> Iterator[Values]:
        """For compiling ahead: parts of `feeds` with one row or two, and one position or more."""
        if (mask := feeds[self._mask.name]) is None or not mask.size:
            return
        cut, _ = self._axes_for(definition, feeds)
        for count in {1, min(len(mask), 2)}:
            for length in {1, min(mask.shape[LENGTH], 3), mask.shape[LENGTH]}:
                yield Group(np.arange(count), length).part(feeds, cut)


def _zeros(like: np.ndarray, shape: Any) -> np.ndarray:
    return np.full(shape, "", object) if like.dtype.hasobject else np.zeros(shape, like.dtype)
