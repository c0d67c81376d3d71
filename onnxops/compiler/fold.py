"""Constant folding: a node whose inputs are all constants is computed once, and not in each call."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ..parse.graph import Node
from ..registry import Op
from ..runtime.constants import Constants


class Folded(NamedTuple):
    keys: list[str]  # of its outputs, which are computed when they are first needed
    shaped_by: set[str]  # the keys of the inputs whose values decide the outputs' shapes


def fold(node: Node, op: Op, keys: Sequence[str | None], constants: Constants) -> Folded | None:
    """`keys` are those of its inputs that are constants. None if it must run in each call."""
    if node.graphs or not op.foldable or not all(key or not name for name, key in zip(node.inputs, keys)):
        return None
    by_value = op.prefers_host and node.domain != "onnxops"  # such as NonZero
    shaped_by = {key for at, key in enumerate(keys) if key and (by_value or op.const(at))}
    return Folded(constants.define(node, [key or "" for key in keys]), shaped_by)
