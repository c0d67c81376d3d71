"""The shape rules that several families of ops share. An op names its rule in `@op(..., shape=rule)`.

A rule gets the `Equations`, the node, and what is `Known` of each input; it returns what is known of the outputs. It
may raise where it knows too little, and its outputs are then unknown.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace

from ..parse.graph import Node
from .equations import OMITTED, Equations, Known, Rule, Size, computed, is_just, listed


def ints_of(node: Node, name: str, given: Known) -> list[int]:
    """What is an attribute in old opsets, and an input in new ones."""
    return list(node.attrs.get(name, ())) if given is OMITTED else given.ints


def unchanged(e: Equations, node: Node, x: Known, *_: Known) -> Known:
    return x


def same_shape(e: Equations, node: Node, x: Known, *_: Known) -> Known:
    return Known(x.shape, width=x.width)


def broadcast_known(e: Equations, *xs: Known) -> Known:
    """An open dim is taken to equal what it is broadcast against, though 1 would do too."""

    def joined(sizes: Sequence[Size]) -> Size:
        return functools.reduce(e.equate, [size for size in sizes if not is_just(size, 1)] or [1])

    if any(x.shape is None for x in xs):
        return Known(width=joined([x[-1] for x in xs if x.shape != ()]))
    columns = itertools.zip_longest(*(x.dims[::-1] for x in xs), fillvalue=1)
    return Known(tuple(map(joined, columns))[::-1])


def elementwise(e: Equations, node: Node, *xs: Known) -> Known:
    return broadcast_known(e, *xs)


def arithmetic(function: Callable[..., Size]) -> Rule:
    """As `elementwise`, and it computes the elements of small integer inputs, which may be shapes."""

    def rule(e: Equations, node: Node, *xs: Known) -> Known:
        y = broadcast_known(e, *xs)
        if not (xs[0].items and xs[1].items):
            return y
        a, b = (x.items * (len(listed(y)) // len(x.items) if y.shape else 1) for x in xs if x.items)
        return replace(y, items=tuple(computed(function, *pair) for pair in zip(a, b)))

    return rule


def comparison(e: Equations, node: Node, a: Known, b: Known) -> Known:
    if all(is_just(size, 1) for x in (a, b) for size in x.shape or ()):
        e.thresholds.update(item for x in (a, b) for item in x.items or () if isinstance(item, int))
    return broadcast_known(e, a, b)
