"""The tree ensembles of ai.onnx.ml: what each makes of its forest's raw scores."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from ...parse.dtypes import FLOAT32, FLOAT64
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.objects import class_labels
from ...registry import Context, host_op, op
from ..lib.common import once
from ..lib.primitives import beside, cast, dtype_of
from .forest import Forest
from .layouts import column, read_forest
from .scores import ML, TRANSFORMS, as_rows, best_label, for_two_classes, second_label_if, transformed

Ensemble = Callable[[Builder, Value, Forest, Mapping[str, Any]], Value]
_SHARED = (
    "post_transform nodes_modes nodes_featureids nodes_truenodeids nodes_falsenodeids nodes_hitrates "
    "nodes_missing_value_tracks_true "
)
_BY_IDS = (
    "nodes_treeids nodes_nodeids nodes_values nodes_values_as_tensor nodes_hitrates_as_tensor base_values "
    "base_values_as_tensor {0}_treeids {0}_nodeids {0}_ids {0}_weights {0}_weights_as_tensor "
)


def _ensemble(name: str, attributes: str, since: int = 1) -> Callable[[Ensemble], Ensemble]:
    """Registers an op that takes `attributes`. Its function gets their forest, and all of them in one mapping."""

    def register(function: Ensemble) -> Ensemble:
        def run(b: Builder, x: Value, *, ctx: Context, **_: object) -> Value:
            return function(b, as_rows(x), once(ctx.node, lambda: read_forest(ctx.node.attrs)), ctx.node.attrs)

        b, x, ctx, _ = inspect.signature(run).parameters.values()
        keywords = [ctx.replace(name=key, default=None) for key in (_SHARED + attributes).split()]
        run.__signature__ = inspect.Signature([b, x, ctx, *keywords])  # type: ignore[attr-defined]
        op(name, since=since, domain=ML)(run)
        return function

    return register


@host_op("TreeScores", domain="onnxops")
def tree_scores(x: np.ndarray, *, forest: Forest) -> np.ndarray:
    return forest.evaluate(x)


def _scores(b: Builder, x: Value, forest: Forest, attrs: Mapping[str, Any]) -> Value:
    """In float64, with the base values added."""
    if x.shape[1] < forest.features:
        raise IndexError(f"the trees read {forest.features} features, and the input has {x.shape[1]}")
    base = column(attrs, "base_values", FLOAT64)
    if len(base) not in (0, 1, forest.targets):
        raise ValueError(f"base_values has {len(base)} entries, and needs {forest.targets}")
    scores = b.TreeScores(x if dtype_of(x) == FLOAT64 else cast(x, FLOAT32), domain="onnxops", forest=forest)
    if forest.aggregate == "AVERAGE":
        scores = scores / max(len(forest.roots), 1)
    return scores + beside(scores, np.pad(base, (0, forest.targets - len(base)))) if len(base) else scores


@_ensemble(
    "TreeEnsemble",
    "aggregate_function n_targets tree_roots nodes_splits nodes_trueleafs nodes_falseleafs "
    "leaf_targetids leaf_weights membership_values",
    since=5,
)
def ensemble(b: Builder, x: Value, forest: Forest, attrs: Mapping[str, Any]) -> Value:
    code = attrs.get("post_transform", 0)
    return cast(transformed(b, _scores(b, x, forest, attrs), dict(enumerate(TRANSFORMS)).get(code, code)), dtype_of(x))


@_ensemble("TreeEnsembleRegressor", _BY_IDS.format("target") + "aggregate_function n_targets")
def regressor(b: Builder, x: Value, forest: Forest, attrs: Mapping[str, Any]) -> Value:
    return cast(transformed(b, _scores(b, x, forest, attrs), attrs.get("post_transform", "NONE")), FLOAT32)


@_ensemble("TreeEnsembleClassifier", _BY_IDS.format("class") + "classlabels_int64s classlabels_strings")
def classifier(b: Builder, x: Value, forest: Forest, attrs: Mapping[str, Any]) -> tuple[Value, Value]:
    labels = class_labels(attrs.get("classlabels_int64s"), attrs.get("classlabels_strings"))
    scores, transform = cast(_scores(b, x, forest, attrs), FLOAT32), attrs.get("post_transform", "NONE")
    if len(labels) != 2 or len(forest.voted) != 1:
        return best_label(b, labels, scores), transformed(b, scores, transform)
    # With two classes and votes for only one, they speak for the second. If none is negative, they are a probability.
    score = b.Slice(scores, forest.voted, [forest.voted[0] + 1], [1])
    winners = second_label_if(b, labels, score > (0.5 if forest.never_negative else 0))
    if forest.voted == [1]:
        return winners, transformed(b, scores, transform)
    return winners, for_two_classes(b, score, transform, int(forest.never_negative))
