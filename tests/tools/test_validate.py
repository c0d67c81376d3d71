"""`onnxops.validate`: what it passes, and whom it blames."""

import json
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from support import by_onnxruntime, make_model, node, normal

import onnxops
from onnxops.compiler import lower as lower  # importing it fills LOWERINGS
from onnxops.compiler.trace.tracer import LOWERINGS
from onnxops.primitives.builder import Builder
from onnxops.registry import OPS, Form
from onnxops.tools.validation import peers
from onnxops.tools.validation.comparison import Tolerance, compare

X = {"x": normal(4, 8)}
WEIGHTS = {"w": normal(8, 8) / 3, "b": normal(8)}


def layers(count=3):
    nodes, last = [], "x"
    for i in range(count):
        nodes += [
            node("MatMul", [last, "w"], f"p{i}", name=f"product{i}"),
            node("Add", f"p{i} b", f"s{i}", name=f"sum{i}"),
            node("Tanh", f"s{i}", f"t{i}", name=f"tanh{i}"),
        ]
        last = f"t{i}"
    return make_model(nodes, X, [last], WEIGHTS)


def tanh_wrong_in(name):
    return {"Tanh": lambda x, *, ctx: x.tanh() * (1.05 if ctx.node.name == name else 1.0)}


def make_folder(folder, model, outputs=None):
    (data := folder / "test_data_set_0").mkdir(parents=True)
    onnx.save(model, folder / "model.onnx")
    onnx.save_tensor(onnx.numpy_helper.from_array(X["x"]), data / "input_0.pb")
    onnx.save_tensor(onnx.numpy_helper.from_array((outputs or by_onnxruntime(model, X))[0]), data / "output_0.pb")
    return folder


@pytest.fixture
def no_onnxruntime(monkeypatch):
    monkeypatch.setattr(peers, "installed", lambda name: False)


@pytest.fixture
def faulty_tanh_kernel(monkeypatch):
    def sigmoid(b: Builder, x):
        return b.Sigmoid(x)

    monkeypatch.setitem(LOWERINGS, OPS["", "Tanh"][1].function, Form(sigmoid))


def test_a_right_model_passes_on_given_and_on_made_up_inputs():
    for inputs in X, [X["x"]], None:
        result = onnxops.validate(layers(), inputs)
        assert result.ok and result.node is None
        assert [(check.output, check.oracle) for check in result.checks] == [("t2", "onnxruntime")]
    with pytest.raises(onnxops.InputError, match="nothing to save"):
        result.save("unused")


def test_a_faulty_op_is_named_and_saved_as_a_test(tmp_path):
    ops = tanh_wrong_in("tanh1")
    result = onnxops.validate(layers(), X, ops=ops)
    assert (result.ok, result.kind, result.node, result.nodes) == (False, "node", "tanh1", ("tanh1",))
    result.save(tmp_path / "case")
    saved = onnx.load(tmp_path / "case/model.onnx")
    onnx.checker.check_model(saved)
    assert [one.name for one in saved.graph.node] == ["tanh1"]
    assert onnxops.validate(tmp_path / "case").ok
    assert onnxops.validate(tmp_path / "case", ops=ops).node == "tanh1"
    with pytest.raises(onnxops.InputError, match="exists already"):
        result.save(tmp_path / "case")


def test_an_op_that_raises_is_named():
    def tanh(x, *, ctx):
        return x.reshape(5) if ctx.node.name == "tanh1" else x.tanh()

    assert onnxops.validate(layers(), X, ops={"Tanh": tanh}).node == "tanh1"


def test_a_fault_in_small_values_is_named_and_not_the_node_that_magnifies_it():
    model = make_model(
        [node("Mul", "x small", "a"), node("Tanh", "a", "t", name="tanh"), node("Div", "t small")],
        X,
        weights={"small": np.array(1e-6, np.float32)},
    )
    assert onnxops.validate(model, X, ops=tanh_wrong_in("tanh")).node == "tanh"


def test_drift_blames_no_node():
    model = make_model([node("Neg", "x" if i == 0 else f"v{i - 1}", f"v{i}") for i in range(6)], X, ["v5"])
    result = onnxops.validate(model, X, rtol=1e-3, atol=0, ops={"Neg": lambda x: x * -1.0003})
    assert (result.ok, result.kind, result.node) == (False, "drift", None)
    assert "'v3'" in result.reason


def test_a_kernel_that_magnifies_rounding_is_not_blamed():
    # At these phases, one ulp in the interpolation moves the sine by 1e-3.
    feeds = {"x": normal(1, 4, 64) * np.float32(1e4)}
    model = make_model(
        [node("Resize", ["x", "", "scales"], "phase", mode="linear"), node("Sin", "phase")],
        feeds,
        weights={"scales": np.float32([1, 1, 30])},
    )
    assert onnxops.validate(model, feeds, device="CPU").kind == "drift"


def test_a_faulty_kernel_names_its_nodes(faulty_tanh_kernel, tmp_path):
    result = onnxops.validate(layers(), X, cache=False, device="CPU")
    assert (result.kind, result.nodes) == ("kernel", ("product0", "sum0", "tanh0"))
    result.save(tmp_path)
    assert [one.op_type for one in onnx.load(tmp_path / "model.onnx").graph.node] == ["MatMul", "Add", "Tanh"]
    assert onnxops.validate(tmp_path, jit=False).ok


def test_with_no_oracle_the_walk_checks_the_kernels(faulty_tanh_kernel, no_onnxruntime):
    assert onnxops.validate(layers(), X, cache=False, device="CPU").nodes == ("product0", "sum0", "tanh0")


def test_a_fault_inside_a_function_is_found(tmp_path):
    body = [node("Tanh", "a", "t", name="inner"), node("Neg", "t", "r")]
    function = helper.make_function("local", "F", ["a"], ["r"], body, [helper.make_opsetid("", 21)])
    model = make_model(
        [node("Neg", "x", "n"), node("F", "n", "f", domain="local", name="call"), node("Neg", "f")],
        X,
        functions=[function],
    )
    result = onnxops.validate(model, X, ops={"Tanh": lambda x: x.tanh() * 1.05})
    assert result.kind == "node" and "call" in result.reason and any("inner" in label for label in result.nodes)
    result.save(tmp_path)
    assert onnxops.validate(tmp_path).ok


def test_stored_outputs_suffice_to_name_a_faulty_op(tmp_path, no_onnxruntime):
    assert onnxops.validate(make_folder(tmp_path, layers()), ops=tanh_wrong_in("tanh1")).node == "tanh1"


def test_wrong_stored_outputs_and_a_folders_tolerance(tmp_path):
    folder = make_folder(tmp_path, layers(), [by_onnxruntime(layers(), X)[0] * np.float32(1.1)])
    result = onnxops.validate(folder)
    assert (result.ok, result.node) == (False, None) and "not the stored ones" in result.reason
    assert onnxops.validate(folder, against="onnxruntime").ok
    for bounds, ok in ({"atol": 1}, True), ({"atol": 1, "l2": 0.05}, False), ({"atol": 1, "rms": 0.05}, False):
        (folder / "tolerance.json").write_text(json.dumps(bounds))
        assert onnxops.validate(folder).ok == ok
    (folder / "tolerance.json").write_text('{"atol": "much"}')
    with pytest.raises(onnxops.InputError, match="atol"):
        onnxops.validate(folder)


def test_a_random_model_is_given_the_oracles_draws():
    model = make_model(
        [node("RandomNormalLike", "x", "noise"), node("Add", "x noise", "s"), node("Tanh", "s", name="tanh")], X
    )
    assert onnxops.validate(model, X).ok
    assert onnxops.validate(model, X, ops=tanh_wrong_in("tanh")).node == "tanh"


@pytest.mark.parametrize(
    "op, value, kind", [("Sqrt", -1, "nan"), ("Exp", 100, "inf"), ("Exp", 12, None), ("Exp", 1, None)]
)
def test_with_no_oracle_hazards_are_named(op, value, kind, no_onnxruntime):
    x = {"x": np.array([1, value], np.float32)}
    model = make_model(
        [
            node("Add", "x mask", "masked"),
            node("Max", "masked x", "a"),
            node(op, "a", "b", name="it"),
            node("Neg", "b"),
        ],
        x,
        weights={"mask": np.array([-np.inf, 0], np.float32)},
    )
    result = onnxops.validate(model, x)
    assert (result.ok, result.kind, result.node) == (not kind, kind, kind and "it")


def parsed(body, dtype="float"):
    header = f'<ir_version: 10, opset_import: ["": 21]> g ({dtype}[3] x) => ({dtype}[3] y)'
    return onnx.parser.parse_model(f"{header} {{ zero = Sub(x, x) {body} }}")


@pytest.mark.parametrize(
    "body, kind, blamed",
    [
        ("log = Log(zero) keep = Greater(zero, x) y = Where(keep, log, x)", None, None),
        ("log = Log(zero) y = Exp(log)", None, None),
        ("nan = Div(zero, zero) bad = IsNaN(nan) y = Where(bad, x, nan)", None, None),
        ("log = Log(zero) none = Exp(log) nan = Div(none, zero) y = Add(nan, x)", "nan", "nan"),
        ("nan = Div(zero, zero) more = Greater(nan, x) y = Where(more, x, zero)", "nan", "nan"),
        ("a = Exp(x) b = Mul(a, a) c = Mul(b, b) root = Sqrt(c) y = Div(b, root)", "inf", "c"),
    ],
)
def test_only_a_nan_or_an_inf_that_matters_is_blamed(body, kind, blamed):
    result = onnxops.validate(parsed(body), [np.float32([1, 2, 22.3])], against="none")
    assert (result.ok, result.kind, result.node) == (not kind, kind, blamed)


@pytest.mark.parametrize("dtype, declared", [(np.float32, "float"), (np.float16, "float16")])
def test_float16s_range_counts_only_under_that_precision(dtype, declared):
    # The first overflow is harmless, as 1 / Inf is as good as 1 / e**300. The second makes the output 0.
    body = (
        "e = Exp(x) tiny = Reciprocal(e) same = Add(x, tiny) square = Mul(same, x) root = Sqrt(square) y = Div(x, root)"
    )
    model, x = parsed(body, declared), np.array([1, 20, 300], dtype)
    assert onnxops.validate(model, [x], against="none")
    result = onnxops.validate(model, [x], against="none", precision="float16")
    assert (result.kind, result.node) == ("range", "square") and "changes the output 'y'" in result.reason
    assert onnxops.validate(model, [x.clip(0, 100)], against="none", precision="float16")


def test_a_mask_and_a_float32_part_do_not_overflow_in_float16():
    mask = "low = Constant<value = float {-3.4e38}>() bias = Mul(zero, low) s = Add(x, bias) y = Softmax(s)"
    wide = "w = Cast<to = 1>(x) square = Mul(w, w) root = Sqrt(square) y = Cast<to = 10>(root)"
    for model in parsed(mask), parsed(wide, "float16"):
        assert onnxops.validate(model, [[1, 2, 300]], against="none", precision="float16")


def test_our_stand_in_for_onnxruntime_is_no_oracle(monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", onnxops.ort)
    with pytest.raises(onnxops.OnnxError, match="its own oracle"):
        onnxops.validate(layers(), X, against="onnxruntime")


def test_bad_arguments_are_refused(no_onnxruntime):
    for options, message in (
        ({"rtol": -1}, "rtol"),
        ({"atol": float("nan")}, "atol"),
        ({"against": "x"}, "against"),
        ({"against": "onnxruntime"}, "pip install"),
        ({"inputs": {"z": 1}}, "no input 'z'"),
    ):
        with pytest.raises(onnxops.OnnxError, match=message):
            onnxops.validate(layers(), **options)


def floats(*values):
    return np.array(values, np.float32)


@pytest.mark.parametrize(
    "got, expected, ok",
    [
        (floats(np.nan, np.inf), floats(np.nan, np.inf), True),
        (floats(np.nan), floats(1), False),
        (floats(1), floats(np.nan), False),
        (floats(3e38), floats(np.inf), False),
        (floats(-np.inf), floats(np.inf), False),
        (floats(1), floats(1, 1), False),
        (floats(1), np.ones(1), False),
        (floats(), floats(), True),
        (np.array(2**60), np.array(2**60 + 1), False),
        (np.array(["a"], object), np.array(["a"]), True),
        (np.array(["a"], object), np.array(["b"], object), False),
        ([floats(1)], [floats(1)], True),
        ([floats(1)], [floats(2)], False),
        ([], [floats(1)], False),
        (None, None, True),
        (None, floats(1), False),
        ({1: np.float32(0.1)}, {1: 0.1}, True),
        ({1: np.float32(0.1)}, {2: 0.1}, False),
    ],
)
def test_comparison(got, expected, ok):
    assert compare(got, expected, Tolerance()).ok == ok
