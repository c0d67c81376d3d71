"""ai.onnx.ml. A kernel walks a tree ensemble; the labels and transforms, which are cheap, stay in numpy."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from ....core.dtypes import FLOAT32
from ....core.graph import Graph, Node, Value, ValueInfo
from ....ops.ml import trees
from ....ops.ml.forest import LEAF, MEMBER, forest_of
from ...trace.tracer import Tracer, lowers
from ...trace.views import View
from ...units import Unit

_PASSING = np.array([0b011, 0b001, 0b110, 0b100, 0b010, 0b101, 0, 0], np.uint32)  # for each of forest.MODES


def ensemble(t: Tracer, x: View, **attrs: Any) -> Value:
    node, forest = t.node, forest_of(t.node)
    if x.dtype != FLOAT32 or x.ndim != 2 or x.shape[1] < max(forest.features, 1) or forest.features >= 1 << 28:
        return NotImplemented
    if (
        forest.aggregate not in ("SUM", "AVERAGE")
        or (forest.mode == MEMBER).any()
        or not len(forest.roots)
        or not np.array_equal(forest.threshold, forest.threshold.astype(FLOAT32))
    ):
        return NotImplemented
    scores, *outputs = (f"{name}\0{step}" for step, name in enumerate([node.outputs[0], *node.outputs]))
    step = replace(node, domain="onnxops", attrs={"ensemble": node}, name=node.label)
    return Graph(
        (
            replace(step, op="TreeScores", outputs=(scores,)),
            replace(step, op="TreeOutputs", inputs=(scores,), outputs=tuple(outputs)),
        ),
        (),
        tuple(map(ValueInfo, outputs)),
    )


for _function in trees.ENSEMBLES:
    lowers(_function)(ensemble)


@lowers(trees.tree_scores_array)
def tree_scores(t: Tracer, x: View, *, ensemble: Node) -> View:
    forest = forest_of(ensemble)
    test = forest.feature.astype(np.uint32) << 4 | _PASSING[forest.mode] | forest.nan_is_true.astype(np.uint32) << 3
    nodes = np.column_stack([forest.threshold.astype(FLOAT32).view(np.uint32), test, forest.children.view(np.uint32)])
    only = {(0b011,): "<=", (0b001,): "<"}.get(tuple(np.unique(test[forest.mode != LEAF] & 15).tolist()))
    counts = forest.vote_weight != 0
    starts = np.append(0, counts.cumsum())[forest.vote_start].astype(np.int32)
    scores = t.new((x.shape[0], forest.targets), np.dtype(np.float64))
    t.call(
        Unit.of("forest", ONLY_TEST=only) if only else Unit.of("forest"),
        dict(
            rows=x.shape[0],
            features=x.shape[1],
            trees=len(forest.roots),
            targets=forest.targets,
            x=t.dense(x),
            roots=t.literal(forest.roots),
            nodes=t.literal(nodes),
            vote_start=t.literal(starts),
            vote_target=t.literal(forest.vote_target[counts]),
            vote_weight=t.literal(forest.vote_weight[counts]),
            scores=scores,
        ),
        [scores],
    )
    return t.Div(scores, np.float64(len(forest.roots))) if forest.aggregate == "AVERAGE" else scores
