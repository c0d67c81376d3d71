"""A tree ensemble as flat arrays, in which every branch makes the same kind of test; and its evaluation in numpy."""

from __future__ import annotations

from functools import cached_property

import numpy as np

from ...system import limits
from ...system.records import record

_BATCH = 1 << 16  # pairs of a row and a tree that descend together; their arrays fit the cache


@record(eq=False)
class Forest:
    """The arrays from `feature` to `children` have an entry for each node of every tree, leaves included.

    A branch tests `low <= x <= high`. One that NaN passes has an infinite bound, or lets nothing else pass.
    """

    roots: np.ndarray
    depths: np.ndarray  # of each tree, in branches
    feature: np.ndarray  # 0 at a leaf
    low: np.ndarray  # float64, which holds a float32 exactly
    high: np.ndarray
    nan_is_true: np.ndarray
    children: np.ndarray  # [nodes, 2]: where to go if the test is false, and if true; a leaf names itself
    vote_leaf: np.ndarray  # ascending
    vote_target: np.ndarray
    vote_weight: np.ndarray  # float64
    targets: int
    aggregate: str  # "SUM", "AVERAGE", "MIN" or "MAX"

    @cached_property
    def is_leaf(self) -> np.ndarray:
        return self.children[:, 0] == np.arange(len(self.children))

    @cached_property
    def features(self) -> int:
        """The fewest columns that an input may have."""
        return int(self.feature[~self.is_leaf].max(initial=-1)) + 1

    @cached_property
    def voted(self) -> list[int]:
        """The targets that any leaf votes for."""
        return np.unique(self.vote_target).tolist()

    @cached_property
    def never_negative(self) -> bool:
        return bool((self.vote_weight >= 0).all())

    @cached_property
    def adds(self) -> bool:
        return self.aggregate in ("SUM", "AVERAGE")

    @cached_property
    def _vote_start(self) -> np.ndarray:
        return np.searchsorted(self.vote_leaf, np.arange(len(self.children) + 1))

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """For each row and target, the sum or extreme of its leaves' votes, as float64; 0 where there are none."""
        limits.check_allocation(len(x) * self.targets * 8)
        scores, step = np.zeros((len(x), self.targets)), max(_BATCH // max(len(self.roots), 1), 1)
        for start in range(0, len(x) if len(self.roots) else 0, step):
            scores[start : start + step] = self._tally(self._leaves(x[start : start + step]))
        return scores

    def _leaves(self, x: np.ndarray) -> np.ndarray:
        """The leaf that each row reaches in each tree."""
        leaves, flat = np.tile(self.roots, len(x)), x.ravel()
        walking = np.flatnonzero(~self.is_leaf[leaves])
        nodes, row_start = leaves[walking], walking // len(self.roots) * x.shape[1]
        while len(nodes):
            values = flat.take(row_start + self.feature.take(nodes))
            passed = (self.low.take(nodes) <= values) & (values <= self.high.take(nodes))
            passed |= np.isnan(values) & self.nan_is_true.take(nodes)
            nodes = self.children.take(2 * nodes + passed)
            if not (inner := ~self.is_leaf.take(nodes)).all():
                leaves[walking] = nodes
                walking, nodes, row_start = walking[inner], nodes[inner], row_start[inner]
        return leaves.reshape(len(x), len(self.roots))

    def _tally(self, leaves: np.ndarray) -> np.ndarray:
        starts = self._vote_start.take(leaves.ravel())
        counts = self._vote_start.take(leaves.ravel() + 1) - starts
        votes = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        slots = np.repeat(np.arange(len(leaves)) * self.targets, counts.reshape(leaves.shape).sum(1))
        slots, weights = slots + self.vote_target.take(votes), self.vote_weight.take(votes)
        if self.adds:
            scores: np.ndarray = np.bincount(slots, weights, len(leaves) * self.targets)
        else:
            scores = np.zeros(len(leaves) * self.targets)
            scores[slots] = weights
            (np.minimum if self.aggregate == "MIN" else np.maximum).at(scores, slots, weights)
        return scores.reshape(len(leaves), self.targets)
