"""The parts of ai.onnx.ml that standard ops cannot express: trees, look-ups, and an SVM's probabilities."""

from __future__ import annotations

import numpy as np

from ...ops.lib import keys as lookup
from ...ops.ml import svm, trees
from ...ops.ml.forest import Forest
from ...parse.dtypes import FLOAT64, INT64
from ...parse.graph import Value
from ...runtime.replay import SCRATCH_BYTES
from ...runtime.units import Unit
from ..codegen import c_type
from ..trace.tracer import Tracer, lowers
from ..trace.views import View

_WALKS = 8  # as in forest.c, like the next two lines
_ADD_ROWS, _TALLIES = 0, {"SUM": 1, "AVERAGE": 1, "MIN": 2, "MAX": 3}
_VOTE = np.dtype([("weight", np.float64), ("target", np.int32), ("more", np.int32)])


@lowers(trees.tree_scores)
def tree_scores(t: Tracer, x: View, *, forest: Forest) -> Value:
    columns = np.unique(forest.feature[~forest.is_leaf])
    if len(columns) * _WALKS * x.dtype.itemsize > SCRATCH_BYTES or max(len(forest.feature), len(forest.roots)) >> 27:
        return NotImplemented
    tally, first_vote, votes = _votes(forest)
    roots, nodes = _nodes(forest, x.dtype, columns, first_vote)
    x = x if x.buffer.dtype == x.dtype and x.row_stride is not None else t.dense(x)
    scores = t.new((x.shape[0], forest.targets), FLOAT64)
    t.call(
        Unit.of("forest", T=c_type(x.dtype), KEY=c_type(nodes.dtype)),
        dict(
            rows=x.shape[0],
            stride=x.row_stride,
            features=len(columns),
            tree_count=len(roots),
            targets=forest.targets,
            tally=tally,
            steps=int(forest.depths.sum()),
            x=x,
            columns=t.literal(columns),
            trees=t.literal(np.column_stack([roots, forest.depths]), np.int32),
            nodes=t.literal(nodes),
            votes=t.literal(votes),
            scores=scores,
        ),
        [scores],
    )
    return scores


def _nodes(
    forest: Forest, dtype: np.dtype, columns: np.ndarray, first_vote: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Where each root is, and forest.c's nodes: a pair for each branch, with copies of its children; then the roots."""
    branches, roots = np.flatnonzero(~forest.is_leaf), np.pad(forest.roots, (0, len(forest.roots) % 2))
    copied = np.concatenate([forest.children[branches], roots.reshape(-1, 2)])
    places = 8 * np.arange(len(copied))[:, None] + [0, 1]
    start, span = _passing_keys(forest, dtype)
    is_leaf = forest.is_leaf[copied]
    fields = [
        np.where(is_leaf, first_vote[copied].astype(start.dtype), start[copied]),
        span[copied],
        _WALKS * np.searchsorted(columns, forest.feature[copied]),
        np.where(is_leaf, places, 8 * np.searchsorted(branches, copied)),
    ]
    return places[len(branches) :].ravel()[: len(forest.roots)], np.stack(
        fields, 1, dtype=start.dtype, casting="unsafe"
    )


def _passing_keys(forest: Forest, dtype: np.dtype) -> tuple[np.ndarray, np.ndarray]:
    """For each node, the first key that passes its test, and how many do: see `key_of` in forest.c."""
    unsigned = np.dtype(f"u{dtype.itemsize}")
    nan = unsigned.type(1 << 8 * dtype.itemsize - 1)

    def key_of(x: np.ndarray) -> np.ndarray:
        return np.where(np.signbit(x), nan - x.view(unsigned), x.view(unsigned))

    with np.errstate(all="ignore"):
        low, high = forest.low.astype(dtype), forest.high.astype(dtype)
        low = np.where(low < forest.low, np.nextafter(low, np.inf), low)
        high = np.where(high > forest.high, np.nextafter(high, -np.inf), high)
    empty, from_lowest = ~(low <= high), forest.low == -np.inf
    first = np.where(forest.nan_is_true & (empty | from_lowest), nan, key_of(low))
    last = np.where(forest.nan_is_true & (empty | ~from_lowest), nan, key_of(high))
    return first, np.where(empty & ~forest.nan_is_true, 0, last - first + 1)


def _votes(forest: Forest) -> tuple[int, np.ndarray, np.ndarray]:
    """How forest.c is to tally them, where each node's begin, and the votes."""
    counts = forest.vote_weight != 0 if forest.adds else slice(None)
    voter, target, weight = forest.vote_leaf[counts], forest.vote_target[counts], forest.vote_weight[counts]
    leaves, nodes = np.flatnonzero(forest.is_leaf), np.arange(len(forest.feature))
    cast = forest.is_leaf[voter]
    voter, target, weight = voter[cast], target[cast], weight[cast]
    if forest.adds and len(voter) > len(leaves) * max(forest.targets / 16, 1.1):  # then vectors beat a loop over them
        first = np.searchsorted(leaves, nodes) * forest.targets
        return _ADD_ROWS, first, np.bincount(first[voter] + target, weight, len(leaves) * forest.targets)
    votes = np.zeros(len(voter) + 1, _VOTE)  # the last is for leaves that have none
    votes["weight"][:-1], votes["target"] = weight, np.append(target, 0 if forest.adds else -1)
    votes["more"][:-2] = voter[1:] == voter[:-1]
    first = np.where(np.isin(nodes, voter), np.searchsorted(voter, nodes), len(voter))
    return _TALLIES[forest.aggregate], first, votes.view(INT64)


@lowers(lookup.search)
def search(t: Tracer, x: View, keys: View, values: View) -> View:
    if keys.size == 0:
        return t.positions(x.shape, start=-1)
    found = t.new(x.shape, INT64)
    t.call(
        Unit.of("search", T=c_type(x.dtype)),
        dict(count=x.size, key_count=keys.size, x=t.dense(x), keys=t.dense(keys), values=t.dense(values), found=found),
        [found],
    )
    return found


@lowers(svm.couple)
def couple(t: Tracer, duels: View, *, classes: int) -> Value:
    if classes * (classes + 1) * 8 > SCRATCH_BYTES:
        return NotImplemented
    p = t.new((duels.shape[0], classes), FLOAT64)
    t.call(Unit.of("couple"), dict(rows=duels.shape[0], classes=classes, duels=t.dense(duels), p=p), [p])
    return p
