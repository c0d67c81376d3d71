"""The public names, and how `load` and a call treat their arguments."""

import io
import itertools
import re
import sys
import threading

import numpy as np
import onnx
import pytest
from ml_dtypes import bfloat16
from onnx import helper
from support import PATHS, assert_same, ints, make_model, node, normal
from support.serving import assert_answers, expected, layer, python, weights

import onnxops
from onnxops import InputError, OnnxError
from onnxops.arguments.samples import sample_inputs
from onnxops.system import progress
from onnxops.tensors import tiny

both_paths = pytest.mark.parametrize("jit", PATHS.values(), ids=PATHS)


def test_importing_imports_nothing_heavy():
    modules = python("import sys, onnxops; print(*sys.modules)").split()
    assert not {"ml_dtypes", "onnx", "rich", "tinygrad", "torch"} & set(modules)


@pytest.mark.parametrize(
    "name, value",
    [
        ("threads", 0),
        ("threads", 1.5),
        ("threads", True),
        ("precision", "int4"),
        ("precision", np.float16),
        ("seed", "1"),
        ("cache", 3),
        ("jit", "no"),
        ("ops", [len]),
        ("device", "abacus"),
        ("device", 0),
    ],
)
def test_a_bad_option_is_named(name, value):
    with pytest.raises(InputError, match=name):
        onnxops.load(layer(), **{name: value})


@both_paths
@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"outputs": 3}, "outputs must be"),
        ({"outputs": [None]}, "outputs must be"),
        ({"outputs": ["z"]}, "no value 'z'"),
        ({"debug": -1}, "debug must be"),
        ({"debug": "yes"}, "debug must be"),
        ({"out": [1]}, "out must map"),
    ],
)
def test_a_bad_argument_is_named(jit, arguments, message):
    with pytest.raises(InputError, match=message):
        onnxops.load(layer(), jit=jit).arrays([normal(3, 8)], **arguments)


def test_repeated_calls_still_check_and_convert(monkeypatch):
    run, x = onnxops.load(layer()), normal(8, 8)
    unaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(8, 8)
    for given in [x, x.T, x[::-1], unaligned, x.astype(np.float64), x.astype(">f4"), x.tolist()] * 3:
        assert_same(run.arrays({"x": given})["y"], expected(np.array(given, np.float32)))
    for bad in ({"x": x, "other": x}, {"z": x}, {}, {"x": x.view(np.complex64)}):
        with pytest.raises(InputError):
            run.arrays(bad)
    monkeypatch.setenv("ONNXLIMIT", "0")
    assert list(run.arrays({"x": x})) == ["product"]


@both_paths
def test_out_fills_the_callers_arrays_even_an_input(jit):
    run, state = onnxops.load(layer(), jit=jit), normal(3, 8)
    want = expected(expected(state))
    for _ in range(2):
        assert run.arrays({"x": state}, out={"y": state})["y"] is state
    assert_same(state, want)
    strided = np.zeros((8, 3), np.float32).T
    results = run.arrays([state], outputs=["sum", "y"], out={"y": strided})
    assert_same([strided, np.maximum(results["sum"], 0)], [expected(state)] * 2)


def test_a_bad_out_leaves_every_array_untouched():
    run, good = onnxops.load(layer()), np.zeros((3, 8), np.float32)
    read_only = np.broadcast_to(np.float32(0), (3, 8))
    for bad in (
        {"y": np.zeros((4, 8), np.float32)},
        {"y": np.zeros((3, 8))},
        {"y": read_only},
        {"y": [0]},
        {"y": good[::-1]},
        {"z": good.copy()},
    ):
        with pytest.raises(InputError, match="out"):
            run.arrays([normal(3, 8)], outputs=["sum", "y"], out={"sum": good, **bad})
        assert not good.any()


@both_paths
def test_results_share_no_memory(jit):
    nodes = [
        node("Identity", "x", "same"),
        node("Relu", "x", "y"),
        node("Identity", "y", "twin"),
        node("Reshape", "b shape", "folded"),
        node("Shape", "x", "dims"),
    ]
    x, names = normal(3, 8), ["x", "same", "y", "twin", "b", "folded", "dims"]
    run = onnxops.load(make_model(nodes, {"x": x}, names, {"b": normal(8), "shape": ints(2, 4)}), jit=jit)
    arrays = [array for _ in range(3) for array in run.arrays({"x": x}).values()]
    assert all(array.flags.writeable for array in arrays)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations([x, *arrays], 2))
    tensors = run({"x": x})
    with tiny.session():
        for name in ("y", "b"):
            tensors[name].assign(tensors[name] * 0 + 7).realize()
    assert_same(
        [tensors["twin"].numpy(), run.weights["b"].numpy(), tensors["folded"].numpy()],
        [np.maximum(x, 0), normal(8), normal(8).reshape(2, 4)],
    )


def test_compile_covers_the_range_and_counts_once():
    run = onnxops.load(layer(), cache=False)
    assert run.compile(dims={"rows": (1, 40)}) is run
    compiles = run.report().compiles
    for rows in (1, 2, 17, 40):
        assert_answers(run, rows=rows)
    assert run.report().compiles == compiles == 1
    for dims in ({"columns": 3}, {"rows": (4, 2)}, {"rows": "many"}, [3]):
        with pytest.raises(InputError, match="dim"):
            run.compile(dims=dims)


def test_compile_leaves_the_series_of_draws_alone():
    x = normal(5)
    model = make_model([node("RandomNormalLike", "x")], {"x": x})
    plain, compiled = onnxops.load(model, seed=4), onnxops.load(model, seed=4).compile()
    first, second = (plain.arrays([x])["y"] for _ in range(2))
    assert_same([compiled.arrays([x])["y"], compiled.submit([x]).result()["y"]], [first, second], 0, 0)
    assert not np.array_equal(first, second)


def test_made_up_inputs_fit_together():
    declared = {
        "input_ids": (7, ["batch", "length"]),
        "attention_mask": (7, ["batch", "total"]),
        "position_ids": (7, ["batch", "length"]),
        "past.0.key": (1, ["batch", 2, "past", 4]),
        "both": (1, ["past + length"]),
        "words": (8, [None]),
    }
    model = make_model([node("Gather", "table input_ids")], {}, weights={"table": normal(50, 4)})
    model.graph.input.extend(helper.make_tensor_value_info(name, *kind) for name, kind in declared.items())
    made = sample_inputs(onnxops.load(model)._instance.definition, {"length": 30, "past": 5}, batch=2)
    assert [value.shape for value in made.values()] == [(2, 30), (2, 35), (2, 30), (2, 2, 5, 4), (35,), (16,)]
    assert 0 <= made["input_ids"].min() and 2 < made["input_ids"].max() < 50 and made["attention_mask"].all()
    assert made["position_ids"][1].tolist() == list(range(5, 35))


def test_the_report_describes_the_last_call():
    model = layer()
    model.graph.node[0].input[0] = "copy"
    model.graph.node.append(node("Identity", "x", "copy"))
    run = onnxops.load(model, cache=False)
    assert (run.report().nodes, run.report().kernels, run.report().compiles) == (4, [], 0)
    assert_answers(run)
    report = run.report()
    assert report.placement == {"compiled": 4} and report.fusions and "matmul" in report.kernels[0].source
    run.arrays([normal(3, 8)], outputs=["product"])
    assert (run.report().placement, run.report().fusions) == ({"compiled": 2}, {})
    run.arrays([normal(3, 8)], debug=1)
    compiles = run.report().compiles
    run.arrays([normal(3, 8)], debug=1)
    assert (run.report().placement, run.report().compiles) == ({"compiled": 3, "host": 1}, compiles)


def test_a_model_shows_its_signature_with_names_escaped():
    assert repr(onnxops.load(layer())) == "<onnxops.Model on CPU: (x: float32[rows, 8]) -> (y: ?[...])>"
    name = "<script>\x1b[2J"
    run = onnxops.load(make_model([node("Relu", [name])], {name: normal(2)}))
    assert "\x1b" not in repr(run) + run._repr_html_()
    assert "&lt;script&gt;" in run._repr_html_() and "<script>" not in run._repr_html_()


@pytest.mark.parametrize("precision, dtype", [("float16", np.float16), ("bfloat16", bfloat16)])
def test_a_lower_precision_rounds_the_packed_weights(precision, dtype):
    run = onnxops.load(layer(), precision=precision)
    assert_answers(run, weights() | {"w": weights()["w"].astype(dtype).astype(np.float32)})


@both_paths
def test_float32_widens_a_half_model_and_keeps_its_types(jit):
    """60000 * 4 overflows in float16."""
    nodes = [
        node("Mul", "x k", "large"),
        node("Cast", "large", "cast", to=onnx.TensorProto.FLOAT16),
        node("Constant", "", "c", value=onnx.numpy_helper.from_array(np.array(8, np.float16))),
        node("Div", "cast c"),
    ]
    x = np.array([60000, 2], np.float16)
    model = make_model(nodes, {"x": x}, weights={"k": np.array([4, 4], np.float16)})
    model.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT16, [2]))
    run = onnxops.load(model, precision="float32", jit=jit)
    assert_same(run.arrays([x])["y"], x / np.float16(2))
    run.update_weights({"k": np.array([2, 8], np.float16)})
    assert_same(run.arrays([x])["y"], np.array([15000, 2], np.float16))
    assert run.inputs["x"].dtype == run.outputs["y"].dtype == np.float16


@pytest.mark.parametrize("error", [MemoryError, RecursionError])
def test_running_out_of_memory_or_stack_is_an_onnx_error(error):
    class Exhausting:
        def __array__(self, *args, **kwargs):
            raise MemoryError

    def nested():
        value = []
        for _ in range(5000):
            value = [value]
        return value

    run = onnxops.load(layer())
    with pytest.raises(OnnxError):
        run([Exhausting() if error is MemoryError else nested()])
    assert_answers(run)


@pytest.mark.parametrize("compiler", ["/no/such/clang", "false"])
def test_a_missing_or_failing_compiler_says_what_to_do(compiler, monkeypatch):
    x = normal(3)
    nodes = [node(op, [f"t{i}"], [f"t{i + 1}"]) for i, op in enumerate(["Neg", "Abs"] * len(compiler))]
    run = onnxops.load(make_model(nodes, {"t0": x}, [f"t{len(nodes)}"]), cache=False)
    with monkeypatch.context() as patch, pytest.raises(OnnxError, match="ONNXOPS_CC"):
        patch.setenv("ONNXOPS_CC", compiler)
        run.arrays([x])
    assert_same(list(run.arrays([x]).values()), [abs(x)])


@pytest.mark.parametrize("terminal", [True, False])
def test_a_long_compile_shows_progress_only_on_a_terminal(terminal, monkeypatch):
    class Screen(io.StringIO):
        def isatty(self):
            return terminal

        def write(self, text):
            if "Compiling" in text:
                drawn.set()
            return super().write(text)

    def slow(x):
        drawn.wait(60 if terminal else 0.2)
        return x

    drawn = threading.Event()
    monkeypatch.setattr(sys, "stderr", Screen())
    monkeypatch.setattr(progress, "DELAY", 0)
    monkeypatch.setenv("TERM", "xterm")
    onnxops.load(layer(), ops={"Relu": slow}).compile([normal(3, 8)])
    assert re.search("Compiling the model", sys.stderr.getvalue()) if terminal else not sys.stderr.getvalue()


@both_paths
def test_a_users_op_leaves_alone_the_nodes_that_onnxops_adds(jit):
    x = normal(3, dtype=np.float16)
    branches = {
        key: helper.make_graph([node(op, "x", "r")], key, [], [onnx.ValueInfoProto(name="r")])
        for key, op in (("then_branch", "Neg"), ("else_branch", "Abs"))
    }
    model = make_model([node("If", "c", **branches)], {"x": x, "c": np.array(True)})
    run = onnxops.load(
        model, jit=jit, precision="float32", ops={"Identity": lambda x: x + 1, "Cast": lambda x, *, to: x + 1}
    )
    assert_same(run.arrays([x, True])["y"].astype(x.dtype), -x)
