"""Reads and checks the attributes of a tree ensemble, in either of their layouts, and makes a `Forest` of them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import numpy as np

from ..lib.common import check_choice
from .forest import Forest

MODES = ("BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER", "LEAF")
LEQ, LT, GTE, GT, EQ, NEQ, MEMBER, LEAF = range(8)
AGGREGATES = ("AVERAGE", "SUM", "MIN", "MAX")


def _pairs(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Pairs as complex numbers, which numpy sorts and searches by their first part and then their second."""
    return np.stack([first, second], 1, dtype=np.float64).view(np.complex128).ravel()


def read_forest(attrs: Mapping[str, Any]) -> Forest:
    return _from_positions(attrs) if "tree_roots" in attrs else _from_ids(attrs)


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
    check_choice("aggregate_function", aggregate, AGGREGATES)
    targets = int(vote_target.max(initial=0)) + 1 if targets is None else targets
    if not 0 < targets < 2**31:
        raise ValueError(f"it cannot have {targets} targets")
    feature = _within(feature * (mode != LEAF), 2**31 - 1, "nodes_featureids")

    unequal = mode == NEQ
    mode, nan_is_true = np.where(unequal, EQ, mode), (nan_is_true ^ unequal) & (mode != LEAF)
    children = np.where(unequal[:, None], children[:, ::-1], children)
    # A test of a set, or of "equal or NaN", keeps only its test for NaN. New branches test for the values.
    sets = {at: [threshold[at]] for at in np.flatnonzero((mode == EQ) & nan_is_true).tolist()}
    sets |= _sets(member_node, member_value)
    mode[list(sets)] = MEMBER
    (low, high), added = _bounds(mode, threshold), _Searches(len(mode))
    for at, values in sets.items():
        children[at, 0] = added.search(sorted(values), feature[at], *children[at])

    more = np.array(added.branches, np.float64).reshape(-1, 5)
    children = np.concatenate([children, more[:, 3:].astype(np.int64)])
    order = np.argsort(vote_leaf, kind="stable")
    return Forest(
        roots,
        _heights(children, np.append(mode != LEAF, np.ones(len(more), bool)))[roots],
        np.append(feature, more[:, 0].astype(np.int64)),
        np.append(low, more[:, 1]),
        np.append(high, more[:, 2]),
        np.pad(nan_is_true, (0, len(more))),
        children,
        vote_leaf[order],
        _within(vote_target, targets, "the list of targets")[order],
        vote_weight[order],
        targets,
        aggregate,
    )


def _sets(nodes: np.ndarray, values: np.ndarray) -> dict[int, list[float]]:
    sets = defaultdict(list)
    for node, value in zip(nodes.tolist(), values.tolist()):
        sets[node].append(value)
    return sets


def _bounds(mode: np.ndarray, threshold: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest number that pass each test. Where none does, one of them is NaN."""
    with np.errstate(all="ignore"):
        above, below = (np.where(threshold == end, np.nan, np.nextafter(threshold, end)) for end in (np.inf, -np.inf))
    low = np.select([mode <= LT, mode == GT, mode <= EQ], [-np.inf, above, threshold], np.nan)
    return low, np.select([(mode == GTE) | (mode == GT), mode == LT], [np.inf, below], threshold)


class _Searches:
    """Binary searches, as branches that are numbered from `first`: a feature, two bounds and two children each."""

    def __init__(self, first: int) -> None:
        self.first = first
        self.branches: list[tuple[int, float, float, int, int]] = []

    def search(self, values: list[float], feature: int, absent: int, present: int) -> int:
        """The branch that starts a search among sorted `values`."""
        if half := len(values) // 2:
            lower, upper = (self.search(part, feature, absent, present) for part in (values[:half], values[half:]))
            self.branches.append((feature, -np.inf, values[half - 1], upper, lower))
        else:
            self.branches.append((feature, values[0], values[0], absent, present))
        return self.first + len(self.branches) - 1


def _heights(children: np.ndarray, inner: np.ndarray) -> np.ndarray:
    """The most branches on a way down from each node."""
    parents = np.bincount(children[inner].ravel(), minlength=len(inner))
    levels, level = [], np.flatnonzero(parents == 0)
    while len(level):  # it peels off the nodes that nothing leads to, so only a cycle can be left
        levels.append(level[inner[level]])
        below, edges = np.unique(children[levels[-1]], return_counts=True)
        parents[below] -= edges
        level = below[parents[below] == 0]
    if parents.any():
        raise ValueError("a tree has a cycle")
    heights = np.zeros(len(inner), np.int64)
    for level in reversed(levels):
        heights[level] = heights[children[level]].max(1) + 1
    return heights
