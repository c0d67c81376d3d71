"""A seeded sample of ONNX's suites that touches every op in them, and the backend interface itself."""

import random
from functools import cache

import numpy as np
import pytest
from support import PATHS, make_model, node, normal
from support.older import OLD_ONNX, WRONG_CASES, needs_new_onnx

import onnxops
from devtools.conformance import FRAMEWORKS, known_failures, load_suite, run_case
from onnxops import backend

SHARDS = 12  # the suites take seconds to build, so tests are not collected by case


@cache
def sample():
    """For each op, one of the cases with the fewest nodes; and a few models of many nodes."""
    rng, failing = random.Random(0), {name for name, _ in known_failures()}
    cases = [case for suite in ("node", "simple") for name, case in load_suite(suite).items() if name not in failing]
    rng.shuffle(cases)
    by_op = {}
    for case in sorted(cases, key=lambda case: len(case.model.graph.node)):
        for one in case.model.graph.node:
            by_op.setdefault((one.domain, one.op_type), case)
    larger = [case for case in cases if 3 < len(case.model.graph.node) < 40][:8]
    chosen = {case.name: case for case in [*by_op.values(), *larger]}
    return [case for name, case in chosen.items() if not (OLD_ONNX and name in WRONG_CASES)]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("shard", range(SHARDS))
def test_sample(shard, path):
    problems = {case.name: run_case(case, path)[0] for case in sample()[shard::SHARDS]}
    assert problems
    assert not {name: problem for name, problem in problems.items() if problem}


@pytest.mark.embed
@pytest.mark.parametrize("path", FRAMEWORKS)
@pytest.mark.parametrize("shard", range(2))
def test_sample_in_each_framework(shard, path):
    cases = sample()[shard::2]
    assert cases
    assert not {case.name: problem for case in cases if (problem := run_case(case, path)[0])}


@needs_new_onnx
def test_known_failures_name_real_cases():
    names = {name for suite in ("node", "simple", "real") for name in load_suite(suite)}
    assert {name for name, _ in known_failures()} <= names


def test_results_by_position_and_name():
    x = normal(2, 3)
    model = make_model([node("Neg", "x", "0"), node("Abs", "x", "b")], {"x": x}, ["0", "b"])
    for inputs in (x, [x], {"x": x}):
        results = backend.run_model(model, inputs, jit=False)
        np.testing.assert_array_equal(results[0], -x)
        np.testing.assert_array_equal(results["0"], -x)
        np.testing.assert_array_equal(results.b, abs(x))


def test_run_node():
    x = normal(2, 3)
    clipped = backend.run_node(node("Clip", ["x", "", "top"]), [x, np.float32(0)])
    np.testing.assert_array_equal(clipped[0], x.clip(max=0))
    np.testing.assert_array_equal(backend.run_node(node("Add", "x x"), [x, x])[0], x + x)
    old = backend.run_node(node("Unsqueeze", "x", axes=[0]), [x], opset_version=11)
    np.testing.assert_array_equal(old.y, x[None])
    with pytest.raises(onnxops.InputError, match="2 inputs, got 1"):
        backend.run_node(node("Add", "a b"), [x])


def test_compatibility():
    assert backend.is_compatible(make_model([node("Neg", "x")], {"x": normal(1)}))
    assert not backend.is_compatible(make_model([node("NoSuchOp", "x")], {"x": normal(1)}))
    assert backend.supports_device("CPU")
    assert not backend.supports_device("NO_SUCH_DEVICE")
