"""Sizes that are computed through floats stay in one plan, and are rounded as onnxruntime rounds them."""

import numpy as np
import pytest
from onnx.parser import parse_node
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, normal, place_of

import onnxops

pytestmark = pytest.mark.skipif(bool(DEVICE), reason="other devices have no plans")
CONSTANTS = {"one": 1, "two": 2, "three": 3, "half": 0.5, "tenth": 0.1, "most": 0.7, "many": 50}
LENGTHS = [37, 10, 11, 30, 49, 50, 70, 90, 121, 170]  # 10 * 0.7 is 7 in float32, and under 7 in exact arithmetic

# From the length `n` as a float, to a float `m`
FORMULAS = {
    "frames": ["a = Sub(n, two)", "b = Div(a, three)", "c = Add(b, one)", "d = Ceil(c)", "m = Mul(d, three)"],
    "scaled": ["a = Mul(n, most)", "m = Floor(a)"],
    "truncated": ["a = Mul(n, tenth)", "b = Neg(a)", "m = Add(b, n)"],
    "inverse": ["a = Reciprocal(n)", "b = Mul(a, n)", "m = Mul(b, n)"],
    "root": ["m = Sqrt(n)"],
    "power": ["m = Pow(n, half)"],
    "bounded": ["a = Mul(n, most)", "m = Min(a, many)"],
    "chosen": ["a = Mul(n, tenth)", "b = Less(a, three)", "m = Where(b, n, a)"],
}


def check_lengths(lines, dtype=np.float32, lengths=LENGTHS, **weights):
    """Returns the model, after a call for each length."""
    start = ["s = Shape<start=2>(x)", f"n = Cast<to={1 if dtype == np.float32 else 11}>(s)"]
    weights |= {name: np.array(value, dtype) for name, value in CONSTANTS.items()}
    model = make_model(list(map(parse_node, start + lines)), {"x": normal(1, 2, 9)}, weights=weights, dynamic=True)
    run = onnxops.load(model, cache=True)
    for length in lengths:
        feeds = {"x": normal(1, 2, length)}
        assert_same(run.arrays(feeds)["y"], by_onnxruntime(model, feeds)[0], what=f"length {length}")
    return run


def assert_one_stage(run, most_compiles=2):
    assert place_of(run) == "compiled" and run.report().compiles <= most_compiles
    assert not any(plan.rest for plan in run._instance.open().plans())


PAD = ["k = Cast<to=7>(m)", "pads = Concat<axis=0>(zeros, k)", "y = Pad(x, pads)"]


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_padding(name, dtype):
    assert_one_stage(check_lengths(FORMULAS[name] + PAD, dtype, zeros=ints(0, 0, 0, 0, 0)), 3)


def test_a_range_of_floats():
    lines = ["end = Squeeze(n)", "r = Range(half, end, most)", "y = Sin(r)"]
    assert_one_stage(check_lengths(lines, np.float64))


def test_scales_that_follow_from_a_size():
    lines = ["a = Div(many, n)", "scales = Concat<axis=0>(ones, a)", 'y = Resize<mode="linear">(x, , scales)']
    assert_one_stage(check_lengths(lines, ones=np.ones(2, np.float32)), 3)


def test_a_size_that_is_no_number_for_some_lengths():
    lines = ["a = Sub(n, many)", "b = Sqrt(a)", "c = Greater(b, one)", "m = Where(c, b, two)"]
    check_lengths(lines + PAD, lengths=[90, 10, 170, 11], zeros=ints(0, 0, 0, 0, 0))


def test_an_update_of_a_factor_is_followed():
    run = check_lengths(FORMULAS["scaled"] + PAD, lengths=[10], zeros=ints(0, 0, 0, 0, 0))
    run.update_weights({"most": np.array(1.5, np.float32)})
    assert run.arrays({"x": normal(1, 2, 10)})["y"].shape == (1, 2, 25)
