"""Rewrites keep every result, find each exporter's spelling, and leave look-alikes alone."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
from onnx import TensorProto, ValueInfoProto, helper, numpy_helper
from support import assert_same, by_onnxruntime, check, ints, make_model, node, normal

import onnxops.ops  # noqa: F401
from onnxops.compiler import on_demand
from onnxops.compiler.rewrite import fuse
from onnxops.parse.graph import ValueInfo
from onnxops.parse.model import parse
from onnxops.registry import Operators
from onnxops.runtime.engine import Engine
from onnxops.runtime.shared import Shared

pytestmark = pytest.mark.unoptimised
X = normal(2, 4, 6) * 2 + 1


class Script:
    """`s.Op(*inputs, **attrs)` adds a node and returns its output's name. Numbers and arrays become initializers."""

    def __init__(self, prefix=""):
        self.nodes, self.weights, self.prefix = [], {}, prefix

    def _name(self, value):
        if isinstance(value, str):
            return value
        name = f"{self.prefix}w{len(self.weights)}"
        self.weights[name] = value if isinstance(value, np.ndarray) else np.array(value, np.float32)
        return name

    def __getattr__(self, op):
        def add(*inputs, **attrs):
            name = f"{self.prefix}v{len(self.nodes)}"
            self.nodes.append(node(op, [self._name(value) for value in inputs], [name], **attrs))
            return name

        return add


def build(write, x=X, opset=21):
    script = Script()
    outputs = write(script)
    return make_model(script.nodes, {"x": x}, [outputs] if isinstance(outputs, str) else outputs, script.weights, opset)


def fused(model, ops=None, fed=()):
    operators = Operators(ops)
    definition = parse(model, lambda *key: operators.find(*key) is not None)
    graph = dataclasses.replace(definition.graph, inputs=(*definition.graph.inputs, *map(ValueInfo, fed)))
    engine = Engine(Shared(definition, on_demand, ops), definition.weights)
    return fuse(graph, engine.constants, operators)


def as_model(graph, original):
    """`graph` for onnxruntime, with Normalize written out, so that a rewrite is checked apart from any kernel."""
    s = Script(prefix="new ")
    for one in graph.nodes:
        if one.op == "Normalize":
            x, axes = one.inputs[0], ints(*one.attrs["axes"])
            x = s.Sub(x, s.ReduceMean(x, axes)) if one.attrs["center"] else x
            deviation = s.Sqrt(s.Add(s.ReduceMean(s.Mul(x, x), axes), one.attrs["epsilon"]))
            s.nodes.append(node("Div", [x, deviation], one.outputs))
        else:
            attrs = {k: numpy_helper.from_array(v) if isinstance(v, np.ndarray) else v for k, v in one.attrs.items()}
            s.nodes.append(node(one.op, one.inputs, one.outputs, **attrs))
    model = make_model(s.nodes, {}, [info.name for info in graph.outputs], s.weights)
    model.graph.input.extend(original.graph.input)
    model.graph.initializer.extend(original.graph.initializer)
    return model


def check_rewrite(write, fusions, x=X, opset=21):
    model = build(write, x, opset)
    result = fused(model)
    assert result.fusions == fusions
    assert_same(by_onnxruntime(as_model(result.graph, model), {"x": x}), by_onnxruntime(model, {"x": x}))
    return result


def ops_of(result):
    return [one.op for one in result.graph.all_nodes() if one.op != "Constant"]


SQUARES = [lambda s, x: s.Pow(x, 2), lambda s, x: s.Pow(x, np.array(2)), lambda s, x: s.Mul(x, x)]
QUOTIENTS = [
    lambda s, x, v: s.Div(x, s.Sqrt(v)),
    lambda s, x, v: s.Mul(s.Reciprocal(s.Sqrt(v)), x),
    lambda s, x, v: s.Mul(x, s.Div(1, s.Sqrt(v))),
    lambda s, x, v: s.Mul(x, s.Pow(v, -0.5)),
]


def norm(s, center=True, axes=(-1,), square=SQUARES[0], quotient=QUOTIENTS[0], epsilon=0.1, mean_axes=None, **attrs):
    x = s.Sub("x", s.ReduceMean("x", ints(*(mean_axes or axes)))) if center else "x"
    variance = s.ReduceMean(square(s, s.Cast(x, to=TensorProto.FLOAT)), ints(*axes), **attrs)
    return quotient(s, x, s.Add(epsilon, variance))


@pytest.mark.parametrize("center", [True, False])
def test_every_spelling_of_a_norm(center):
    for square, quotient, axes in itertools.product(SQUARES, QUOTIENTS, [(-1,), (2, 1), (1,)]):
        result = check_rewrite(
            lambda s, how=(axes, square, quotient): norm(s, center, *how), {"layer norm" if center else "rms norm": 1}
        )
        assert ops_of(result) == ["Normalize"]


def test_tensorflow_layer_norm():
    def write(s):
        mean = s.ReduceMean("x", axes=[2])
        variance = s.ReduceMean(s.Mul(s.Sub("x", mean), s.Sub("x", mean)), axes=[2])
        factor = s.Mul(s.Reciprocal(s.Sqrt(s.Add(variance, 0.1))), normal(6))
        return s.Add(s.Mul("x", factor), s.Sub(normal(6, seed=1), s.Mul(mean, factor)))

    assert ops_of(check_rewrite(write, {"layer norm": 1}, opset=13)) == ["Normalize", "Mul", "Add"]


def test_look_alikes_of_a_norm():
    check_rewrite(lambda s: norm(s, mean_axes=(1,)), {"rms norm": 1})
    check_rewrite(lambda s: norm(s, square=lambda s, x: s.Pow(x, 4)), {})
    check_rewrite(lambda s: norm(s, quotient=lambda s, x, v: s.Div("x", s.Sqrt(v))), {})
    check_rewrite(lambda s: norm(s, quotient=lambda s, x, v: s.Mul(x, s.Div(2, s.Sqrt(v)))), {})
    check_rewrite(lambda s: norm(s, epsilon=np.abs(normal(6))), {})
    check_rewrite(lambda s: norm(s, keepdims=0), {}, x=normal(4, 4))


def erf_gate(s, root=2**0.5):
    return s.Add(s.Erf(s.Div("x", root)), 1)


def tanh_gate(s, cubic=0.044715):
    return s.Add(1, s.Tanh(s.Mul(s.Add("x", s.Mul(s.Pow("x", 3), cubic)), math.sqrt(2 / math.pi))))


GATES = [
    erf_gate,
    tanh_gate,
    lambda s: s.Add(1, s.Erf(s.Mul(0.707107, "x"))),
    lambda s: s.Add(1, s.Tanh(s.Mul(s.Mul("x", 0.7978845608), s.Add(1, s.Mul(s.Mul(0.044715, "x"), "x"))))),
]


@pytest.mark.parametrize("gate", GATES)
def test_gelu_in_any_order(gate):
    for order in itertools.permutations(range(3)):

        def write(s, order=order):
            first, second, third = ((gate(s), "x", 0.5)[i] for i in order)
            return s.Mul(s.Mul(first, second), third)

        assert ops_of(check_rewrite(write, {"gelu": 1})) == ["Gelu"]


def test_look_alikes_of_gelu():
    check_rewrite(lambda s: s.Mul(s.Mul(erf_gate(s, 1.414), "x"), 0.5), {})
    check_rewrite(lambda s: s.Mul(s.Mul(tanh_gate(s, 0.0447), "x"), 0.5), {})
    check_rewrite(lambda s: s.Mul(s.Mul(erf_gate(s), s.Relu("x")), 0.5), {})
    check_rewrite(lambda s: s.Mul(s.Mul(erf_gate(s), "x"), np.full(6, 0.5, np.float32)), {})


def test_constants_that_raise_the_rank_still_do():
    check_rewrite(lambda s: s.Mul(s.Mul(erf_gate(s), "x"), [[[[0.5]]]]), {"gelu": 1})
    check_rewrite(lambda s: norm(s, epsilon=[[[[0.1]]]]), {"layer norm": 1})


def test_inner_values_that_others_read_survive():
    def write(s):
        gate = erf_gate(s)
        return [s.Mul(s.Mul(gate, "x"), 0.5), gate]

    assert ops_of(check_rewrite(write, {"gelu": 1})) == ["Div", "Erf", "Add", "Gelu"]


def batch_norm(s, x, channels=6, **attrs):
    return s.BatchNormalization(x, *(normal(channels, seed=i) for i in range(3)), normal(channels) ** 2, **attrs)


@pytest.mark.parametrize(
    ("op", "group", "bias"), list(itertools.product(["Conv", "ConvTranspose"], [1, 2], [False, True]))
)
def test_channel_arithmetic_folds_into_weights(op, group, bias):
    def write(s):
        weight = normal(6, 4 // group, 3) if op == "Conv" else normal(4, 6 // group, 3)
        y = getattr(s, op)("x", weight, *[normal(6, seed=7)] * bias, group=group, strides=[2])
        y = s.Mul(s.Unsqueeze(normal(6), ints(1)), batch_norm(s, y, epsilon=0.1))
        return s.Mul(s.Add(y, normal(1, 6, 1)), 0.5)

    result = check_rewrite(write, {"conv + batch norm": 1, "conv + scale": 2, "conv + bias": 1})
    assert ops_of(result).count(op) == 1
    assert result.graph.nodes[-1].op == op
    assert sum(key.startswith("weight:") for key in result.assumed) == 1  # Unsqueeze's axes, and no weight


def test_arithmetic_that_is_not_per_channel_stays():
    def conv(s):
        return s.Conv("x", normal(6, 4, 1))

    check_rewrite(lambda s: s.Mul(conv(s), normal(6)), {})
    check_rewrite(lambda s: s.Add(conv(s), normal(2, 6, 1)), {})
    check_rewrite(lambda s: s.Add(conv(s), normal(1, 1, 6, 1)), {})
    check_rewrite(lambda s: s.Add(conv(s), s.ReduceMean("x")), {})
    check_rewrite(lambda s: [batch_norm(s, y := conv(s)), y], {})
    assert not fused(build(lambda s: batch_norm(s, conv(s), training_mode=1))).fusions
    assert not fused(build(lambda s: s.Add(conv(s), normal(6, 1), broadcast=1, axis=0), opset=6)).fusions


def test_copies_repeats_and_dead_nodes_go():
    def write(s):
        s.Exp("x")
        copy = s.Dropout(s.Cast(s.Identity("x"), to=TensorProto.FLOAT), 0.5, np.array(False))
        return [s.Add(s.Relu(copy), s.Relu("x")), s.Identity("x"), s.Relu("x")]

    result = check_rewrite(write, {})
    assert ops_of(result) == ["Relu", "Add", "Identity", "Relu"]
    assert result.assumed == {"weight:w1"}


def test_what_differs_is_not_merged():
    def write(s):
        zeros = [s.Constant(value_float=zero) for zero in (0.0, -0.0)]
        training = s.Constant(value=numpy_helper.from_array(np.array(True)))
        twice = [(s.RandomNormalLike("x"), s.Dropout("x", "", training), s.Tanh("x")) for _ in range(2)]
        return s.Sum(*zeros, *itertools.chain(*twice), s.Elu("x", alpha=1.0), s.Elu("x", alpha=2.0))

    model = build(write)
    assert len(fused(model, {"Tanh": lambda x: x}).graph.nodes) == len(model.graph.node)


def test_baked_values_fed_values_and_custom_ops():
    model = build(lambda s: s.Mul(s.Mul(s.Mul(erf_gate(s), "x"), 0.5), 3.0))
    result = fused(model)
    assert result.assumed == {"weight:w0", "weight:w1", "weight:w2"}
    assert set(result.graph.nodes[0].fused) == {"v0", "v1", "v2", "v3", "v4"}
    for other in fused(model, fed=["w2"]), fused(model, {"Erf": lambda x: x}), fused(model, {"Gelu": lambda x: x}):
        assert not other.fusions
        assert not other.assumed


def test_subgraphs_are_rewritten():
    inner = Script(prefix="inner ")
    result = inner.Mul(inner.Mul(erf_gate(inner), "copy"), 0.5)
    then, otherwise = (
        helper.make_graph(nodes, "branch", [], [ValueInfoProto(name=name)])
        for nodes, name in [(inner.nodes, result), ([node("Identity", "copy", "same")], "same")]
    )
    model = make_model(
        [node("Identity", "x", "copy"), node("If", "c", then_branch=then, else_branch=otherwise)],
        {"x": X, "c": np.array(True)},
        weights=inner.weights,
    )
    assert sorted(ops_of(fused(model))) == ["Gelu", "Identity", "If"]
    check(model, *({"x": X, "c": np.array(c)} for c in (True, False)))


def test_rewritten_models_run_and_follow_their_weights():
    def write(s):
        return [batch_norm(s, s.Conv(norm(s), normal(6, 4, 3))), norm(s, center=False, axes=(1, 2))]

    model = build(write)
    run = check(model, {"x": X})
    changed = {
        w.name: numpy_helper.to_array(w) * np.float32(2)
        for w in model.graph.initializer
        if w.data_type == TensorProto.FLOAT and (w.dims or numpy_helper.to_array(w) < 1)
    }
    run.update_weights(changed)
    for weight in model.graph.initializer:
        weight.CopyFrom(numpy_helper.from_array(changed.get(weight.name, numpy_helper.to_array(weight)), weight.name))
    assert_same(list(run.arrays({"x": X}).values()), by_onnxruntime(model, {"x": X}))
