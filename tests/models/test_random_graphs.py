"""Small random graphs with dynamic dims: in float32 against onnxruntime, and in any type against typed_graphs.py.

TEST_GRAPHS sets how many of each, as in 500, or which seeds, as in 100:150. `make fuzz-graphs` tries 500.
"""

import os

import numpy as np
import pytest
from support import DEVICE, check, make_model, typed_graphs
from support.random_graphs import RandomGraph
from support.typed_graphs import TypedGraph

import onnxops

pytestmark = pytest.mark.unoptimised
SEEDS = range(*map(int, os.environ.get("TEST_GRAPHS", "16").split(":")))
WALK_EVERY = 100  # the walk compiles its kernels again for each shape
SIZES = [
    {"n": 3, "m": 5},
    {"n": 1, "m": 4},
    {"n": 6, "m": 1},
    {"n": 2, "m": 19},
    {"n": 1, "m": 1},
    {"n": 4, "m": 4},
    {"n": 7, "m": 37},
]


def in_both_orders(model, calls):
    """The model and the calls to make of it, twice: a plan may rely on what the first call happened to be."""
    for name, order in (("forward", calls), ("backward", calls[::-1])):
        model.graph.name = name  # so that no cache has its plans
        yield model, order


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_graph_at_several_shapes(seed):
    graph = RandomGraph(seed)
    feeds = [graph.feeds(SIZES[index]) for index in graph.rng.permutation(len(SIZES))]
    model = make_model(graph.nodes, feeds[0], graph.outputs, graph.weights, dynamic=True)
    for renamed, order in in_both_orders(model, feeds):
        check(renamed, *order, rtol=1e-3, atol=1e-4, paths=["compiled"])
    if seed % WALK_EVERY == 0:
        check(model, feeds[0], rtol=1e-3, atol=1e-4, paths=["walk"])


def check_within_bounds(graph, feeds):
    """Returns the share of the results whose bounds were tight."""
    tight = []
    for model, order in in_both_orders(graph.model(), feeds):
        run = onnxops.load(model, device=DEVICE)
        for one in order:
            tight += graph.check(one, run.arrays(one))
    return np.mean(tight)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_typed_graph_on_ordinary_and_odd_values(seed):
    graph = TypedGraph(seed)
    sizes = graph.rng.permutation(len(typed_graphs.SIZES))
    feeds = [graph.feeds(index, odd) for index in sizes for odd in (False, True, True)]
    if check_within_bounds(graph, feeds) <= 0.5:  # bounds widen along a chain, and an output closes them again
        graph.outputs = [step.name for step in graph.steps]
        assert check_within_bounds(graph, feeds) > 0.5, "the bounds are too wide to tell much"
    if seed % WALK_EVERY == 0:
        run = onnxops.load(graph.model(), jit=False, device=DEVICE)
        for one in feeds[:3]:
            graph.check(one, run.arrays(one))
