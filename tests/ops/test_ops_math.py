"""Element-wise arithmetic, comparisons and bit ops."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16
from support import ints, make_model, node, normal
from support.batches import INF, NAN, SEEDS, case, check_cases, check_refused, draw, draw_shape, floats, narrowed, pick
from tinygrad import Tensor

import onnxops

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
UNARY = {
    "Abs": np.abs,
    "Neg": np.negative,
    "Sign": np.sign,
    "Ceil": np.ceil,
    "Floor": np.floor,
    "Round": np.rint,
    "Reciprocal": np.reciprocal,
    "Sqrt": np.sqrt,
    "Exp": np.exp,
    "Expm1": np.expm1,
    "Log": np.log,
    "Log1p": np.log1p,
    "Sin": np.sin,
    "Cos": np.cos,
    "Tan": np.tan,
    "Asin": np.arcsin,
    "Acos": np.arccos,
    "Atan": np.arctan,
    "Sinh": np.sinh,
    "Cosh": np.cosh,
    "Tanh": np.tanh,
    "Asinh": np.arcsinh,
    "Acosh": np.arccosh,
    "Atanh": np.arctanh,
    "Erf": np.vectorize(math.erf),
}
SIZES = [
    0,
    1e-30,
    1e-6,
    0.49999997,
    0.5,
    0.9999,
    1,
    1.0001,
    1.5,
    1.5707964,
    2.5,
    3.1415927,
    30,
    88,
    1000,
    INF,
    NAN,
    *np.geomspace(1e-3, 8, 60),
]


@pytest.mark.parametrize("dtype, rtol", [(np.float32, 1e-5), (np.float64, 1e-12)])
def test_unary_ops_keep_relative_accuracy(dtype, rtol):
    cases = []
    for op, function in UNARY.items():
        sizes = SIZES if op in ("Sin", "Cos", "Tan") else [*SIZES, 8388609, 1e30]
        x = np.concatenate([sizes, np.negative(sizes)]).astype(dtype)
        cases.append(case(op, x, want=function(x.astype(np.float64)).astype(dtype)))
    check_cases(cases, opset=29, rtol=rtol, atol=float(np.finfo(dtype).tiny))


@pytest.mark.parametrize("seed", SEEDS)
def test_binary_ops_on_drawn_shapes_and_types(seed):
    rng = np.random.default_rng(seed)
    numbers = [np.float32, np.float64, np.float16, np.int8, np.uint8, np.int16, np.int32, np.int64, np.uint64]
    families = [
        (
            numbers,
            {
                "Add": np.add,
                "Sub": np.subtract,
                "Mul": np.multiply,
                "Max": np.maximum,
                "Min": np.minimum,
                "Div": lambda a, b: (a / b).astype(a.dtype),
                "Mod": np.mod,
                "Equal": np.equal,
                "Less": np.less,
                "Greater": np.greater,
                "LessOrEqual": np.less_equal,
                "GreaterOrEqual": np.greater_equal,
            },
        ),
        (numbers[3:], {"BitwiseAnd": np.bitwise_and, "BitwiseOr": np.bitwise_or, "BitwiseXor": np.bitwise_xor}),
        ([bool], {"And": np.logical_and, "Or": np.logical_or, "Xor": np.logical_xor}),
    ]
    cases = []
    for types, functions in families:
        for op, function in functions.items():
            shape, dtype = draw_shape(rng), pick(rng, types)
            a, b = (draw(rng, narrowed(rng, shape), dtype) for _ in range(2))
            cases.append(case(op, a, b, want=function(a, b)))
    check_cases(cases, opset=28)


def test_variadic_ops_clip_and_where_broadcast():
    xs = normal(2, 1, 3), normal(4, 1), normal()
    halves = np.full(2, 60000, np.float16)
    check_cases(
        [
            *(case(op, *xs) for op in ("Sum", "Mean", "Max")),
            case("Min", xs[0]),
            case("Add", normal(0, 3), normal(3)),
            case("Mean", halves, halves, want=halves),
            case("Clip", xs[0], None, xs[2]),
            case("Clip", ints(1, 5), 4, 2),
            case("Where", xs[1] > 0, xs[0], np.float32(-INF)),
            case("Add", *[floats(1, 2, dtype=bfloat16)] * 2, want=floats(2, 4, dtype=bfloat16)),
        ]
    )


def test_old_opsets_broadcast_from_an_axis():
    a, b = normal(2, 3, 3), normal(3)
    check_cases(
        [
            case("Sub", a, b, broadcast=1, axis=1, consumed_inputs=[0, 0], want=a - b[:, None]),
            case("Mul", a, b, broadcast=1, want=a * b),
            case("Clip", a, min=0.0, want=np.maximum(a, 0)),
            case("Less", a, b[:2], broadcast=1, axis=0, want=a < b[:2, None, None]),
        ],
        opset=1,
    )


@pytest.mark.thorough
def test_powers_follow_c():
    x = floats(0, 1, -1, 2, -2, 0.3, -7.5, INF, -INF, NAN)[:, None]
    y = floats(0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7, 33, 40, 1e10, INF, -INF, NAN)
    check_cases(
        [
            case("Pow", x, y, want=np.power(x, y)),
            case("Pow", x, ints(3, -2), want=x ** floats(3, -2)),
            case("Pow", ints(2, 1, -1, -1, -1), ints(-1, -5, -3, 101, 100), want=ints(0, 1, -1, -1, 1)),
            case("Pow", ints(3, 9), floats(5, 0.5), want=ints(243, 3)),
        ],
        atol=1e-38,
    )


def test_float_remainders_are_exact():
    a = floats(0, 1, -1, 5.5, -7, 1e10, -3e38, 1e-30, INF, NAN)[:, None]
    b = floats(0.1, -0.1, 3, -3, 7, 1e-20, 0, INF, -INF, NAN)
    check_cases([case("Mod", a, b, fmod=1, want=np.fmod(a, b)), case("Mod", a, b, want=np.mod(a, b))], 28, 0, 0)


@pytest.mark.thorough
def test_integer_division_truncates_and_stays_exact():
    a, b = ints(7, -7, 7, -7, 2**62 + 1), ints(2, 2, -2, -2, 3)
    check_cases([case("Div", a, b), case("Mod", a, b), case("Mod", a, b, fmod=1, want=np.fmod(a, b))])


def test_shifts_beyond_the_width_leave_the_sign():
    x, y = np.int8([[-100], [100]]), np.int8([-1, 0, 1, 7, 8, 40])
    results = {
        "LEFT": [[0, -100, 56, 0, 0, 0], [0, 100, -56, 0, 0, 0]],
        "RIGHT": [[-1, -100, -50, -1, -1, -1], [0, 100, 50, 0, 0, 0]],
    }
    check_cases([case("BitShift", x, y, direction=way, want=np.int8(want)) for way, want in results.items()], opset=28)


def test_strings_are_compared_and_selected():
    a, b = np.array(["a", "é"], object), np.array("é", object)
    check_cases([case("Equal", a, b), case("Where", [True, False], b, a)])


@pytest.mark.parametrize(
    "bad, message",
    [
        (case("Add", normal(2), normal(3)), "broadcast"),
        (case("Add", normal(2), ints(1, 2)), "type"),
        (case("BitShift", np.uint8(1), np.uint8(1), direction="UP"), "direction"),
    ],
)
def test_bad_operands_are_named(bad, message):
    check_refused(bad, message)


def test_gradients_are_finite_where_branches_meet():
    x = floats(0, 0.125, 0.5, -0.7, -300)
    slopes = [
        ("Tanh", "x", 1 - np.tanh(x) ** 2),
        ("Sigmoid", "x", 0.25 / np.cosh(x / 2) ** 2),
        ("Pow", "x two", 2 * x),
        ("Pow", "two x", 2**x * math.log(2)),
    ]
    for op, inputs, want in slopes:
        model = make_model([node(op, inputs)], {"x": x}, weights={"two": floats(2)})
        given = Tensor(x, device="CPU")
        got = onnxops.load(model)({"x": given})["y"].sum().gradient(given)[0].numpy()
        np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-6, err_msg=op)
