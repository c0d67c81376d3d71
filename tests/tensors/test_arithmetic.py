"""The walk rounds at every node and wraps its integers. numpy, one operation at a time, is the oracle. On the CPU,
half precision is float32 between nodes."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16, finfo
from onnx import TensorProto
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, node
from support.batches import SEEDS, pick
from tinygrad import Tensor, TinyJit

import onnxops
from onnxops.parse.tensors import element_type, write_tensor
from onnxops.tensors import tiny

INTEGERS = [np.dtype(f"{kind}{size}") for kind in "iu" for size in (1, 2, 4, 8)]
FLOATS = [np.dtype(dtype) for dtype in (np.float16, bfloat16, np.float32, np.float64)]
SIZE = 29


def extremes(rng, dtype):
    """The ends of the type's range, and values of every size between."""
    if dtype in INTEGERS:
        info = np.iinfo(dtype)
        special = np.array([info.min, info.min + 1, info.max, info.max - 1, info.max // 2 + 1, 0, 1, 3], dtype)
        usual = rng.integers(info.min, info.max, SIZE, dtype) >> rng.choice([0, 0, info.bits // 2], SIZE).astype(dtype)
    else:
        info = finfo(dtype)
        special = np.array([info.max, -info.max, np.inf, -np.inf, np.nan, 0, 1, 1 / info.eps], dtype)
        usual = (rng.standard_normal(SIZE) * 10.0 ** rng.integers(-1, 4, SIZE)).astype(dtype)
    return np.where(rng.random(SIZE) < 0.3, rng.choice(special, SIZE), usual)


def truncated_quotient(a, b):
    return (a - np.fmod(a, b)) // b


def held(array):
    return array.astype(np.float32) if array.dtype in FLOATS[:2] and not DEVICE else array


class Chains:
    """Grows a model by random nodes, each with its value in numpy."""

    def __init__(self, rng, dtype):
        self.rng, self.dtype, self.nodes = rng, dtype, []
        self.feeds = {name: extremes(rng, dtype) for name in "abc"}
        self.values, self.weights = {name: held(array) for name, array in self.feeds.items()}, {}
        self.declared = {}  # of the results of casts

    def add(self, op, function, *inputs, **attrs):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op, inputs, name, **attrs))
        with np.errstate(all="ignore"):
            self.values[name] = np.asarray(function(*(self.values[name] for name in inputs)))
        return name

    def constant(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name], self.values[name] = array, held(array)
        return name

    def cast(self, x, dtype):
        is_idle = self.declared.get(x, self.dtype) == dtype
        name = self.add("Cast", lambda x: x if is_idle else held(x.astype(dtype)), x, to=element_type(dtype))
        self.declared[name] = dtype
        return name

    def step(self, x, y):
        is_integer = self.dtype in INTEGERS
        kind = pick(self.rng, ["arithmetic", "divide", "select"] * 2 + ["unary", "cast", "reduce", "power"])
        if kind == "unary":
            return self.add(*pick(self.rng, [("Abs", np.abs), ("Neg", np.negative)]), x)
        if kind == "divide" and is_integer:  # of a multiple, which only an overflow keeps from dividing evenly
            divisor = self.constant(np.array(pick(self.rng, [2, 3, 7, -1, -3])).astype(self.dtype))
            multiple = self.add("Mul", np.multiply, x, divisor)
            return self.add(*pick(self.rng, [("Div", truncated_quotient), ("Mod", np.mod)]), multiple, divisor)
        if kind == "divide":
            return self.add("Div", np.divide, x, y)
        if kind == "select":
            test = self.add(
                *pick(self.rng, [("Less", np.less), ("GreaterOrEqual", np.greater_equal)]),
                self.add("Add", np.add, x, y),
                y,
            )
            return self.add("Where", np.where, test, x, "c")
        if kind == "cast":
            return self.cast(self.cast(x, pick(self.rng, INTEGERS if is_integer else FLOATS[:3])), self.dtype)
        if kind == "reduce":
            rows = [self.add("Unsqueeze", lambda x, _: x[None], name, self.constant(ints(0))) for name in (x, y)]
            both = self.add("Concat", lambda *rows: np.concatenate(rows), *rows, axis=0)
            op, function = pick(self.rng, [("ReduceSum", np.add), ("ReduceProd", np.multiply)])
            return self.add(op, lambda both, _: function(*both), both, self.constant(ints(0)), keepdims=0)
        if kind == "power" and is_integer:
            return self.add("Pow", np.power, x, self.constant(np.array(pick(self.rng, [2, 3]), self.dtype)))
        operands = pick(self.rng, [(x, y), (y, x)])
        return self.add(*pick(self.rng, [("Add", np.add), ("Sub", np.subtract), ("Mul", np.multiply)]), *operands)

    def chain(self, length):
        """Its last value. Operands often repeat, which is what invites algebra."""
        names = ["a", "b", self.constant(np.repeat(extremes(self.rng, self.dtype)[0], SIZE))]
        x = "a"
        for _ in range(length):
            names.append(x := self.step(x, pick(self.rng, names + names[3:]) if len(names) > 3 else "b"))
        return x

    def model(self, outputs):
        return make_model(self.nodes, self.feeds, outputs, self.weights)


def tensors(arrays):
    return [tiny.to_tensor(array, "CPU") for array in arrays]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", INTEGERS + FLOATS, ids=str)
def test_random_chains_of_nodes_give_numpys_bits(dtype, seed):
    chains = Chains(np.random.default_rng([seed, dtype.num]), dtype)
    outputs = [chains.chain(4) for _ in range(2)]
    run = onnxops.load(chains.model(outputs), jit=False, device=DEVICE)
    with np.errstate(over="ignore"):
        want = [chains.values[name].astype(dtype) for name in outputs]
    assert_same(list(run.arrays(chains.feeds).values()), want, 0, 0, "as arrays")
    inside = Tensor.stack(*run(tensors(chains.feeds.values())).values()).realize()
    assert_same(list(tiny.to_numpy(inside)), want, 0, 0, "in the caller's graph, under tinygrad's own rules")


def test_the_callers_tinyjit_does_not_merge_nodes():
    x, big = np.float32([0.1, 1.7, 4.3]), np.int32([2**30, 2**31 - 1, 5])
    nodes = [
        node("Mul", "x x", "square"),
        node("Neg", "square", "minus"),
        node("Add", "square minus", "zero"),
        node("Mul", "big three", "product"),
        node("Mod", "product three", "rest"),
    ]
    run = onnxops.load(make_model(nodes, {"x": x, "big": big}, ["zero", "rest"], {"three": np.int32(3)}))
    step = TinyJit(lambda *inputs: list(run(inputs).values()))
    for _ in range(3):
        assert_same([result.numpy() for result in step(*tensors([x, big]))], [x * 0, big * 3 % 3], 0, 0)


def test_a_constant_tensor_wraps_too():
    nodes = [node("Cast", "x", "short", to=TensorProto.INT8), node("Abs", "short")]
    run = onnxops.load(make_model(nodes, {"x": np.int32([0])}))
    assert run([Tensor.full((1,), 200, dtype="int32", buffer=False)])["y"].tolist() == [56]


def cast(x, name):
    return x.cast(name) if isinstance(x, Tensor) else x.astype(name)


def integer_traps(a, b):
    return [
        a * 3 % 3,
        a * 4 // 4,
        a + 1 < a,
        a + 100 < 101,
        -a < 1,
        -a < b * 2,
        math.prod([a, *[64] * 6]) < b,
        (a // 3 + 100) // 127,
        a // 100 // 100,
        (a + b) // 2,
        (a << 1) >> 1,
        cast(a, "int8") < 0,
        (a * (b & 7)[:1]).max(),
        cast(math.prod([a] * 17), "float64"),
    ]


def float_traps(a, b):
    return [
        a * a - b * b,
        a * b + a,
        a + (b + a),
        a * (b * b),
        b + a + a,
        a - a,
        a / a,
        a * 0,
        a / b / a,
        a + b - b,
        a + b < a,
        a * 2 * 0.5,
        -(-a),  # noqa: B002
        (a[:2] * b[:1]).sum(),
    ]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint64", "int64", "float16", "float32"])
def test_an_op_rounds_and_wraps_inside_too_on_both_paths(dtype, seed):
    """A user's op gets kernels that tinygrad generates on the compiled path."""
    rng, traps = np.random.default_rng(seed), float_traps if "float" in dtype else integer_traps
    feeds = {name: extremes(rng, np.dtype(dtype)) for name in "ab"}
    with np.errstate(all="ignore"):
        want = traps(*feeds.values())
    names = [f"y{index}" for index in range(len(want))]
    model = make_model([node("Traps", "a b", names, domain="mine")], feeds, names)
    for jit in False, True:
        run = onnxops.load(model, jit=jit, device="CPU", ops={"mine:Traps": lambda a, b: tuple(traps(a, b))})
        for name, got, expected in zip(names, run.arrays(feeds).values(), want):
            assert_same(got, expected, 0, 0, f"{name}, jit={jit}")


@pytest.mark.parametrize("jit", [False, True])
def test_constants_with_no_axes_keep_their_types(jit):
    """They are computed by numpy, whose first version would widen them."""
    pairs = [("Div", np.int8), ("Div", np.int32), ("Div", np.uint64), ("Mod", np.int8), ("Mean", np.float32)]
    singles = ["Relu", "Sigmoid", "Softplus", "HardSwish", "Elu"]
    values = {f"{op}{at}": np.array(7, dtype) for at, (op, dtype) in enumerate(pairs)}
    nodes = [node("Constant", "", name, value=write_tensor(value, name)) for name, value in values.items()]
    nodes += [node(op, [name, name], f"y{name}") for (op, _), name in zip(pairs, values)]
    nodes += [node(op, "Mean4", f"y{op}") for op in singles]
    model = make_model(nodes, {}, [made.output[0] for made in nodes[len(values) :]])
    assert_same(list(onnxops.load(model, jit=jit).arrays({}).values()), by_onnxruntime(model, {}))
