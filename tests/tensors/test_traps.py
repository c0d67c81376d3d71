"""Cases that tinygrad's own ops crash on or get wrong."""

import math

import numpy as np
import pytest
from onnx import TensorProto as Types
from support import DEVICE, assert_same, check, ints, make_model, node
from support.batches import INF, NAN, case, check_cases, check_refused, floats
from tinygrad import Tensor

import onnxops


def check_nodes(nodes, x, want, **weights):
    check(make_model(nodes, {"x": x}, weights=weights), {"x": x}, oracle=[want], rtol=0, atol=0)


def test_a_slice_may_start_off_alignment():
    x = np.arange(16, dtype=np.float32)
    check_nodes(
        [node("Slice", "x start end", "part"), node("Add", "part part")], x, x[1:9] * 2, start=ints(1), end=ints(9)
    )


@pytest.mark.parametrize("op", ["Div", "Mod"])
def test_a_zero_divisor_is_an_error_and_not_a_signal(op):
    check_refused(case(op, np.int32([1, 2]), np.int32([0, 1])), "division by zero")


def test_the_lowest_integer_over_minus_one_wraps():
    lowest, minus_one = ints(-(2**63)), ints(-1)
    check_cases([case("Div", lowest, minus_one, want=lowest), case("Mod", lowest, minus_one, want=ints(0))])


def test_whole_powers_are_exact():
    check_cases(
        [
            case("Pow", ints(3, 7, 3), ints(5, 2, 39), want=ints(243, 49, 3**39)),
            case("Pow", floats(3, 1), floats(5, NAN), want=floats(243, 1)),
        ],
        rtol=0,
        atol=0,
    )


def test_division_by_a_constant_is_exact():
    check_nodes([node("Div", "x c", "q"), node("Floor", "q")], floats(41), floats(1), c=np.float32(41))
    check_nodes([node("ReduceMean", "x")], np.ones(41, np.float32), floats(1))


def test_a_narrowing_cast_is_not_undone():
    for to, x, want in [
        (Types.FLOAT16, floats(70000, 2049), floats(INF, 2048)),
        (Types.INT8, np.uint8([200]), floats(-56)),
    ]:
        check_nodes([node("Cast", "x", "short", to=to), node("Cast", "short", to=Types.FLOAT)], x, want)


def test_short_integers_wrap_between_nodes():
    check_nodes([node("Add", "x x", "sum"), node("Div", "sum c")], np.uint8([200]), np.uint8([48]), c=np.uint8(3))


def test_two_negations_are_not_a_decrement():
    check_nodes([node("Neg", "x", "minus"), node("Neg", "minus")], floats(3), floats(3))
    check_nodes([node("Neg", "x", "minus"), node("Sub", "c minus")], floats(3), floats(4), c=floats(1))


def test_a_result_that_may_be_nan_can_be_cast_to_an_integer():
    check_nodes([node("ReduceMax", "x", "top"), node("Cast", "top", to=Types.INT64)], floats(1, 2.5), ints(2))


def test_floats_are_not_real_numbers():
    x = floats(INF, NAN, 1)
    check_nodes([node("Sub", "x x")], x, floats(NAN, NAN, 0))
    check_nodes([node("Div", "x x")], x, floats(NAN, NAN, 1))
    check_nodes([node("Mul", "x c")], x, floats(NAN, NAN, 0), c=np.float32(0))
    check_nodes([node("Add", "x c", "sum"), node("Sub", "sum c")], x, floats(INF, NAN, 0), c=np.float32(1e8))


def test_nan_is_unordered_and_spreads():
    x, one = np.float32([[1, NAN, 3], [NAN, 1, 3]]), np.float32(1)
    check_cases(
        [
            case("GreaterOrEqual", x, one, want=x >= 1),
            case("LessOrEqual", x, one, want=x <= 1),
            case("Max", one, x, want=x),
            case("Relu", x, want=x),
            case("Clip", x, one, np.float32(9), want=x),
            case("ReduceMax", x, ints(1), keepdims=0, want=floats(NAN, NAN)),
            case("ArgMax", x, axis=1, keepdims=0, want=ints(1, 0)),
        ]
    )


def test_long_sums_do_not_drift():
    count = 10_000_019
    check_cases([case("ReduceSum", np.full(count, 0.1, np.float32), want=floats(count / 10))])


def test_long_products_do_not_drift():
    check_cases(
        [
            case(
                "MatMul",
                np.full((2, 300_007), 0.1, np.float32),
                np.ones((300_007, 1), np.float32),
                want=np.full((2, 1), 30000.7, np.float32),
            )
        ]
    )


def test_functions_hold_at_the_extremes():
    """test_ops_math has the inverse and hyperbolic functions, and float64."""
    check_cases(
        [
            case("Softplus", floats(INF, -INF, -30), want=floats(INF, 0, math.exp(-30))),
            case("ReduceLogSumExp", floats(-INF, -INF), want=floats(-INF)),
            case("Cos", floats(1e6, 1e15), want=np.cos(floats(1e6, 1e15))),
        ],
        atol=0,
    )


def test_results_have_the_types_of_the_spec():
    big = ints(2**53 + 1, 2**40)
    check_cases([case("ArgMin", big), case("Div", big, ints(1)), case("ReduceSum", big, want=ints(big.sum()))])


@pytest.mark.parametrize(
    ("op", "inputs", "x", "want"),
    [
        ("Softmax", "x", floats(-INF, -INF), floats(0, 0)),
        ("ReduceMax", "x", floats(1, NAN), floats(0)),
        ("Acosh", "x", floats(0, 1), floats(0, 0)),
        ("Pow", "x half", floats(-1, 1), floats(0, 1)),
    ],
)
def test_a_nan_that_an_op_makes_is_seen_by_the_next(op, inputs, x, want):
    """PyTorch's attention zeroes its fully masked rows in this way."""
    model = make_model(
        [node(op, inputs, "made"), node("IsNaN", "made", "bad"), node("Where", "bad zero made")],
        {"x": x},
        weights={"half": np.float32(0.5), "zero": np.float32(0)},
    )
    run = check(model, {"x": x}, oracle=[want])
    assert_same((run({"x": Tensor(x, device=DEVICE or "CPU")})["y"] * 2).numpy(), want * 2)


def test_a_constant_nan_differs_from_itself():
    model = make_model([node("Neg", "x", "made"), node("IsNaN", "made")], {"x": floats(1, -1)})
    run = onnxops.load(model, jit=False, device=DEVICE, ops={"Neg": lambda x: (x < 0).where(NAN, x)})
    assert run.arrays([floats(1, -1)])["y"].tolist() == [False, True]
