"""Einsum, as sums and matrix products."""

from __future__ import annotations

import math
import re
from collections import Counter

from ..parse.graph import Value
from ..primitives.builder import Builder
from ..registry import op
from .lib.common import in_float32, like
from .lib.primitives import positions
from .shape import broadcast_shapes


def _labels(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """A label for each dim of the inputs and of the output. Those under an ellipsis are numbered from its end."""

    def spell(term: str, rank: int) -> list[str]:
        head, dots, tail = term.partition("...")
        hidden = rank - len(head + tail)
        if not re.fullmatch("[a-zA-Z]*", head + tail) or hidden < 0 or hidden and not dots:
            raise ValueError(f"'{term}' does not fit rank {rank}")
        return [*head, *map(str, range(hidden, 0, -1)), *tail]

    left, arrow, right = "".join(equation.split()).partition("->")
    if left.count(",") + 1 != len(ranks):
        raise ValueError(f"'{equation}' does not have {len(ranks)} inputs")
    inputs = [spell(term, rank) for term, rank in zip(left.split(","), ranks)]
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = spell(right, len(right) + (sum(map(str.isdigit, counts)) - 3 if "..." in right else 0))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"'{right}' repeats a label, or has one that no input has")
    return inputs, output


def _without_repeats(b: Builder, x: Value, labels: list[str]) -> tuple[Value, list[str]]:
    """`x` and its labels, with a diagonal taken for each label that is repeated."""
    for axis in reversed(range(x.ndim)):
        if (first := labels.index(labels[axis])) != axis:
            if x.shape[first] != x.shape[axis]:
                raise ValueError(f"the dims labelled '{labels[axis]}' differ in size")
            diagonal = b.Equal(*(positions(x, x.shape[axis], at, x.ndim) for at in (first, axis)))
            x = b.ReduceSum(b.Where(diagonal, x, like(0, x)), [axis], keepdims=0)
            labels = labels[:axis] + labels[axis + 1 :]
    return x, labels


@op("Einsum")
@in_float32
def einsum(b: Builder, *operands: Value, equation: str) -> Value:
    given, output = _labels(equation, [x.ndim for x in operands])
    xs, inputs = zip(*(_without_repeats(b, x, labels) for x, labels in zip(operands, given)))
    sizes: dict[str, int] = {}
    for x, labels in zip(xs, inputs):
        for label, size in zip(labels, x.shape):
            (sizes[label],) = broadcast_shapes([sizes.get(label, 1)], [size])

    def arranged(x: Value, labels: list[str], wanted: list[str]) -> Value:
        """`x` summed over the labels that are not `wanted`, with the others in that order."""
        if x.shape != (shape := tuple(sizes[label] for label in labels)):
            x = b.Expand(x, list(shape))
        if extra := [axis for axis, label in enumerate(labels) if label not in wanted]:
            x, labels = b.ReduceSum(x, extra, keepdims=0), [label for label in labels if label in wanted]
        return b.Transpose(x, perm=[labels.index(label) for label in wanted])

    def matrices(x: Value, labels: list[str], batch: list[str], rows: list[str], columns: list[str]) -> Value:
        shape = [*map(sizes.get, batch), *(math.prod(sizes[label] for label in side) for side in (rows, columns))]
        return b.Reshape(arranged(x, labels, batch + rows + columns), shape, allowzero=1)

    result, held = xs[0], inputs[0]
    for index, (x, labels) in enumerate(zip(xs[1:], inputs[1:]), 2):
        needed, shared = set(output).union(*inputs[index:]), [label for label in held if label in labels]
        batch = [label for label in shared if label in needed]
        summed = [label for label in shared if label not in needed]
        rows, columns = ([label for label in own if label in needed and label not in shared] for own in (held, labels))
        result = b.MatMul(matrices(result, held, batch, rows, summed), matrices(x, labels, batch, summed, columns))
        held = batch + rows + columns
        result = b.Reshape(result, [sizes[label] for label in held], allowzero=1)
    return arranged(result, held, output)
