"""A tree ensemble as flat arrays: built and checked once from a node's attributes, then evaluated in numpy."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ...core.graph import Node
from ...system import limits
from ..lib.memo import once

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
MEMBER, LEAF = 6, 7
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")
_TESTS = (np.less_equal, np.less, np.greater_equal, np.greater, np.equal, np.not_equal)
_BATCH = 1 << 16  # pairs of a row and a tree that descend together; their arrays fit the cache


@dataclass(frozen=True, eq=False)
class Forest:
    """The arrays from `mode` to `children` have an entry for each node of every tree, leaves included."""

    roots: np.ndarray  # int32
    mode: np.ndarray  # uint8, a place in MODES
    feature: np.ndarray  # int32; 0 at a leaf
    threshold: np.ndarray  # float64, which holds a float32 exactly
    nan_is_true: np.ndarray  # bool
    children: np.ndarray  # int32 [nodes, 2]: where to go if the test is false, and if true; a leaf names itself
    member_node: np.ndarray  # int32, ascending: BRANCH_MEMBER nodes, once for each value in their sets
    member_value: np.ndarray  # float64
    vote_start: np.ndarray  # int32 [nodes + 1]: leaf i casts the votes from vote_start[i] up to vote_start[i + 1]
    vote_target: np.ndarray  # int32
    vote_weight: np.ndarray  # float64
    targets: int
    aggregate: str  # one of AGGREGATES

    @cached_property
    def features(self) -> int:
        """The fewest columns that an input may have."""
        return int(self.feature[self.mode != LEAF].max(initial=-1)) + 1

    @cached_property
    def voted(self) -> np.ndarray:
        """The targets that any leaf votes for."""
        return np.unique(self.vote_target)

    @cached_property
    def never_negative(self) -> bool:
        return bool((self.vote_weight >= 0).all())

    def evaluate(self, x: np.ndarray) -> np.ndarray:
        """For each row and target, the aggregate of its leaves' votes, as float64; 0 where there are none."""
        if x.shape[1] < self.features:
            raise IndexError(f"the trees read {self.features} features, and the input has {x.shape[1]}")
        limits.check_allocation(len(x) * self.targets * 8)
        x = x if x.dtype == np.float64 else x.astype(np.float32, copy=False)
        scores, step = np.zeros((len(x), self.targets)), max(_BATCH // max(len(self.roots), 1), 1)
        for start in range(0, len(x) if len(self.roots) else 0, step):
            scores[start : start + step] = self._tally(self._leaves(x[start : start + step]))
        return scores

    def _leaves(self, x: np.ndarray) -> np.ndarray:
        """The leaf that each row reaches in each tree."""
        leaves, values = np.tile(self.roots, len(x)), x.ravel()
        walking = np.flatnonzero(self.mode[leaves] != LEAF)
        nodes, row_start = leaves[walking], walking // len(self.roots) * x.shape[1]
        while len(nodes):
            passed = self._test(nodes, values.take(row_start + self.feature.take(nodes)))
            nodes = self.children.take(2 * nodes + passed)
            if not (inner := self.mode.take(nodes) != LEAF).all():
                leaves[walking] = nodes
                walking, nodes, row_start = walking[inner], nodes[inner], row_start[inner]
        return leaves.reshape(len(x), len(self.roots))

    @cached_property
    def _branch_modes(self) -> list[int]:
        return np.unique(self.mode[self.mode != LEAF]).tolist()

    def _test(self, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        passed, thresholds = np.zeros(len(nodes), bool), self.threshold.take(nodes)
        for mode in self._branch_modes:
            result = self._contains(nodes, values) if mode == MEMBER else _TESTS[mode](values, thresholds)
            passed |= result if len(self._branch_modes) == 1 else result & (self.mode.take(nodes) == mode)
        missing = np.isnan(values)
        return np.where(missing, self.nan_is_true.take(nodes), passed) if missing.any() else passed

    @cached_property
    def _members(self) -> np.ndarray:
        return np.sort(np.append(_pairs(self.member_node, self.member_value), np.inf))

    def _contains(self, nodes: np.ndarray, values: np.ndarray) -> np.ndarray:
        wanted = _pairs(nodes, values)
        return self._members.take(np.searchsorted(self._members, wanted), mode="clip") == wanted

    def _tally(self, leaves: np.ndarray) -> np.ndarray:
        starts = self.vote_start.take(leaves.ravel())
        counts = self.vote_start.take(leaves.ravel() + 1) - starts
        votes = np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)
        slots = np.repeat(np.arange(len(leaves)) * self.targets, counts.reshape(leaves.shape).sum(1))
        slots, weights = slots + self.vote_target.take(votes), self.vote_weight.take(votes)
        if self.aggregate in ("SUM", "AVERAGE"):
            scores: np.ndarray = np.bincount(slots, weights, len(leaves) * self.targets)
            scores = scores / len(self.roots) if self.aggregate == "AVERAGE" else scores
        else:
            scores = np.zeros(len(leaves) * self.targets)
            scores[slots] = weights
            (np.minimum if self.aggregate == "MIN" else np.maximum).at(scores, slots, weights)
        return scores.reshape(len(leaves), self.targets)


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pairs as complex numbers, which numpy sorts and searches by their first part and then their second."""
    return np.stack([first, second], 1, dtype=np.float64).view(np.complex128).ravel()


def forest_of(node: Node) -> Forest:
    """The trees of a TreeEnsemble, TreeEnsembleRegressor or TreeEnsembleClassifier node."""
    return once(node, lambda: (_from_positions if "tree_roots" in node.attrs else _from_ids)(node.attrs))


def column(attrs: Mapping[str, Any], name: str, dtype: Any, count: int | None = None) -> np.ndarray:
    """An attribute as a vector, whether it is a list or a tensor."""
    values = np.asarray(attrs.get(f"{name}_as_tensor", attrs.get(name, ())), dtype).ravel()
    if count not in (None, len(values)):
        raise ValueError(f"{name} has {len(values)} entries, and needs {count}")
    return values


def _within(values: np.ndarray, end: Any, name: str) -> np.ndarray:
    if (wrong := (values < 0) | (values >= end)).any():
        raise ValueError(f"{name} holds {values[wrong][0]}, which is out of range")
    return values


def _nan_is_true(attrs: Mapping[str, Any], count: int) -> np.ndarray:
    name = "nodes_missing_value_tracks_true"
    return column(attrs, name, bool, count) if attrs.get(name) else np.zeros(count, bool)


def _from_ids(attrs: Mapping[str, Any]) -> Forest:
    """The older layout, in which nodes and votes name a tree and a node by arbitrary ids."""
    if unknown := set(attrs.get("nodes_modes", ())) - {*MODES[:MEMBER], "LEAF"}:
        raise ValueError(f"node mode '{min(unknown)}' is unknown")
    mode = np.array([MODES.index(name) for name in attrs.get("nodes_modes", ())], np.uint8)
    count, inner = len(mode), mode != LEAF
    trees = column(attrs, "nodes_treeids", np.int64, count)
    keys, order = np.unique(_pairs(trees, column(attrs, "nodes_nodeids", np.int64, count)), return_index=True)
    if len(keys) != count or not count:
        raise ValueError("it needs nodes, each with an id of its own in its tree")

    def find(tree_ids: np.ndarray, node_ids: np.ndarray, name: str) -> np.ndarray:
        wanted = _pairs(tree_ids, node_ids)
        at = np.searchsorted(keys, wanted).clip(max=count - 1)
        if (lost := keys[at] != wanted).any():
            raise ValueError(f"{name} names node {node_ids[lost][0]}, which tree {tree_ids[lost][0]} lacks")
        return order[at]

    children = np.repeat(np.arange(count)[:, None], 2, 1)
    for side, name in enumerate(["nodes_falsenodeids", "nodes_truenodeids"]):
        children[inner, side] = find(trees[inner], column(attrs, name, np.int64, count)[inner], name)
    orphans = np.setdiff1d(np.arange(count), children[inner])
    labels = attrs.get("classlabels_int64s") or attrs.get("classlabels_strings")
    kind = "class" if labels else "target"
    targets = column(attrs, f"{kind}_ids", np.int64)
    voters = [column(attrs, f"{kind}_{name}", np.int64, len(targets)) for name in ("treeids", "nodeids")]
    return _checked(
        roots=orphans[np.unique(trees[orphans], return_index=True)[1]],
        mode=mode,
        children=children,
        feature=column(attrs, "nodes_featureids", np.int64, count),
        nan_is_true=_nan_is_true(attrs, count),
        threshold=column(attrs, "nodes_values", np.float64, count),
        member_node=np.empty(0),
        member_value=np.empty(0),
        vote_leaf=find(voters[0], voters[1], f"{kind}_nodeids"),
        vote_target=targets,
        vote_weight=column(attrs, f"{kind}_weights", np.float64, len(targets)),
        targets=len(labels) if labels else attrs.get("n_targets"),
        aggregate=attrs.get("aggregate_function", "SUM"),
    )


def _from_positions(attrs: Mapping[str, Any]) -> Forest:
    """TreeEnsemble's layout, in which branches and leaves are listed apart."""
    mode = _within(column(attrs, "nodes_modes", np.int64), LEAF, "nodes_modes")
    weights = column(attrs, "leaf_weights", np.float64)
    count, leaves = len(mode), len(mode) + np.arange(len(weights))
    sides = []
    for side in ("false", "true"):
        is_leaf, name = column(attrs, f"nodes_{side}leafs", bool, count), f"nodes_{side}nodeids"
        ids = _within(column(attrs, name, np.int64, count), np.where(is_leaf, len(leaves), count), name)
        sides.append(np.append(ids + count * is_leaf, leaves))
    members = column(attrs, "membership_values", np.float64)
    owners, ends = np.flatnonzero(mode == MEMBER), np.isnan(members)
    if ends[:-1].sum() + bool(len(members)) != len(owners):
        raise ValueError(f"membership_values must hold {len(owners)} sets")

    def with_leaves(values: np.ndarray, fill: int = 0) -> np.ndarray:
        return np.pad(values, (0, len(leaves)), constant_values=fill)

    return _checked(
        roots=_within(column(attrs, "tree_roots", np.int64), count, "tree_roots"),
        mode=with_leaves(mode, LEAF),
        children=np.stack(sides, 1),
        feature=with_leaves(column(attrs, "nodes_featureids", np.int64, count)),
        nan_is_true=with_leaves(_nan_is_true(attrs, count)),
        threshold=with_leaves(column(attrs, "nodes_splits", np.float64, count)),
        member_node=owners[ends.cumsum()[~ends]],
        member_value=members[~ends],
        vote_leaf=leaves,
        vote_weight=weights,
        vote_target=column(attrs, "leaf_targetids", np.int64, len(leaves)),
        targets=attrs.get("n_targets"),
        aggregate=dict(enumerate(AGGREGATES)).get(code := attrs.get("aggregate_function", 1), code),
    )


def _checked(
    *,
    roots: np.ndarray,
    mode: np.ndarray,
    feature: np.ndarray,
    threshold: np.ndarray,
    nan_is_true: np.ndarray,
    children: np.ndarray,
    member_node: np.ndarray,
    member_value: np.ndarray,
    vote_leaf: np.ndarray,
    vote_target: np.ndarray,
    vote_weight: np.ndarray,
    targets: int | None,
    aggregate: str,
) -> Forest:
    if aggregate not in AGGREGATES:
        raise ValueError(f"aggregate_function '{aggregate}' is unknown")
    inner, order = mode != LEAF, np.argsort(vote_leaf, kind="stable")
    _refuse_cycles(children, inner)
    targets = int(vote_target.max(initial=0)) + 1 if targets is None else targets
    if not 0 < targets < 2**31:
        raise ValueError(f"it cannot have {targets} targets")
    return Forest(
        roots.astype(np.int32),
        mode.astype(np.uint8),
        _within(feature * inner, 2**31 - 1, "nodes_featureids").astype(np.int32),
        threshold,
        nan_is_true,
        children.astype(np.int32),
        member_node.astype(np.int32),
        member_value,
        np.searchsorted(vote_leaf[order], np.arange(len(mode) + 1)).astype(np.int32),
        _within(vote_target, targets, "the list of targets")[order].astype(np.int32),
        vote_weight[order],
        targets,
        aggregate,
    )


def _refuse_cycles(children: np.ndarray, inner: np.ndarray) -> None:
    """Peels off the nodes that nothing leads to, level by level. Only a cycle can be left."""
    parents = np.bincount(children[inner].ravel(), minlength=len(inner))
    level = np.flatnonzero(parents == 0)
    while len(level):
        below, edges = np.unique(children[level[inner[level]]], return_counts=True)
        parents[below] -= edges
        level = below[parents[below] == 0]
    if parents.any():
        raise ValueError("a tree has a cycle")
