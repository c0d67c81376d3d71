"""The sizes that a graph fixes for its inputs, and the made-up inputs that follow from them."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, node, normal

import onnxops
from onnxops.arguments.samples import sample_inputs
from onnxops.ops import equations_of
from onnxops.shapes.sizes import InputSizes, input_sizes
from onnxops.tools.cli import main

MS = {"domain": "com.microsoft"}
THRESHOLD = 40


def declared(nodes, inputs, outputs, weights, opset=23, types=None):
    model = make_model(nodes, {}, outputs.split(), weights, opset)
    for name, shape in inputs.items():
        model.graph.input.append(helper.make_tensor_value_info(name, (types or {}).get(name, 1), shape))
    return model


def definition_of(model):
    return onnxops.load(model)._instance.definition


def projected(nodes, state, outputs, weights=None, opset=23):
    """`x` becomes `h` of width 24, from which `nodes` and the input `s` make `outputs`."""
    inputs, weights = {"x": [None, None, 4], "s": [None] * state}, {"w": normal(4, 24)} | (weights or {})
    return declared([node("MatMul", "x w", "h"), *nodes], inputs, outputs, weights, opset)


HEADS = [node("Reshape", "h heads", "r"), node("Transpose", "r", "k", perm=[0, 2, 1, 3])]
SHAPE = {"heads": ints(0, 0, 3, -1)}
GROWING = InputSizes((2, 3, 0, 8), grows=2)
STATES = {
    "concat": (projected([*HEADS, node("Concat", "s k", axis=-2)], 4, "y", SHAPE), GROWING),
    "attention": (
        projected([node("Attention", ["h", "h", "h", "", "s", "s"], "y p q", q_num_heads=3, kv_num_heads=3)], 4, "y p"),
        GROWING,
    ),
    "multi-head": (
        projected([node("MultiHeadAttention", [*"hhh", "", "", "", *"ss"], "y p q", num_heads=3, **MS)], 4, "y p"),
        GROWING,
    ),
    "stacked": (
        projected(
            [node("Attention", ["h", "v", "", "", "s"], "y p", num_heads=2, **MS)], 5, "y p", {"v": normal(24, 36)}
        ),
        InputSizes((2, 2, 2, 0, 6), grows=3),
    ),
    "scatter": (projected([*HEADS, node("TensorScatter", "s k")], 4, "y", SHAPE, 24), InputSizes((2, 3, None, 8))),
    "linear": (
        projected([node("LinearAttention", "h h h s", "y p", q_num_heads=2, kv_num_heads=4, **MS)], 4, "y p"),
        InputSizes((2, 4, 12, 6)),
    ),
    "causal conv": (
        projected(
            [node("CausalConvWithState", ["h", "v", "", "s"], "y p", channels_last=1, dilation=2, **MS)],
            3,
            "y p",
            {"v": normal(24, 1, 4)},
        ),
        InputSizes((2, 6, 24)),
    ),
    "conv by hand": (
        projected(
            [
                node("Transpose", "h", "t", perm=[0, 2, 1]),
                node("Concat", "s t", "c", axis=2),
                node("Conv", "c v"),
                node("Slice", "c start end axis", "p"),
            ],
            3,
            "y p",
            {"v": normal(5, 24, 3), "start": ints(-2), "end": ints(2**62), "axis": ints(2)},
        ),
        InputSizes((2, 24, 2)),
    ),
    "gru": (
        projected(
            [node("GRU", ["h", "u", "v", "", "", "s"], "y p")],
            3,
            "y p",
            {"u": normal(1, 15, 24), "v": normal(1, 15, 5)},
        ),
        InputSizes((1, 7, 5)),
    ),
    "weight": (projected([node("Gemm", "s w", transB=1)], 2, "y h"), InputSizes((None, 24))),
    "past an unknown op": (
        projected(
            [node("Hardmax", "h", "m"), node("MatMul", "m v", "n"), node("Add", "n s")], 1, "y", {"v": normal(24, 9)}
        ),
        InputSizes((9,)),
    ),
    "free": (projected([node("Relu", "s")], 2, "y h"), InputSizes((None, None))),
}


@pytest.mark.parametrize("case", STATES)
def test_the_graph_fixes_dims_that_have_no_names(case):
    model, want = STATES[case]
    assert input_sizes(equations_of(definition_of(model)), {"x": (2, 7, 4)}) == {"s": want}


def test_a_cache_that_is_given_keeps_its_length():
    model = projected([node("Attention", [*"hhhmss"], "y p q", q_num_heads=3, kv_num_heads=3)], 4, "y p")
    model.graph.input.append(helper.make_tensor_value_info("m", 1, [None, None]))
    assert input_sizes(equations_of(definition_of(model)), {"x": (2, 7, 4), "s": (2, 3, 5, 8)}) == {
        "m": InputSizes((7, 12))
    }


@pytest.mark.parametrize("domain, key", [("example", "example:Relu"), ("", "Relu"), ("", "ai.onnx:Relu")])
def test_a_users_op_borrows_no_shape_rule(domain, key):
    nodes = [node("Relu", "x", "total", domain=domain), node("Add", "total h")]
    model = declared(nodes, {"x": [1, 8], "h": [1, "d"]}, "y", {})
    run = onnxops.load(model, ops={key: lambda x: x.sum(1, keepdim=True)})
    with pytest.raises(onnxops.InputError, match="nothing tells the size"):
        run.stream({"h": "y"})({"x": normal(1, 8)})


def test_a_name_counts_first_if_it_is_given_and_last_if_it_is_not():
    nodes = [node("MatMul", "a u", "y"), node("MatMul", "b v", "z"), node("Relu", "c", "r")]
    inputs = {"a": ["n", "d"], "b": ["n", "d"], "c": ["m", "n + 2"], "e": ["m"]}
    definition = definition_of(declared(nodes, inputs, "y z r", {"u": normal(3, 2), "v": normal(5, 2)}))
    shapes = [
        [one.shape for one in input_sizes(equations_of(definition), given).values()] for given in ({}, {"a": (4, 3)})
    ]
    assert shapes == [[(None, 3), (None, 5), (None, None), (None,)], [(4, 3), (None, 6), (None,)]]


def decoder(measure="length"):
    """As onnxruntime-genai exports one: a windowed layer, a full one with other heads, and two rope tables."""

    def table(name, rows):
        value = onnx.numpy_helper.from_array(normal(rows, 8))
        return helper.make_graph([node("Constant", "", name, value=value)], name, [], [onnx.ValueInfoProto(name=name)])

    def layer(at, x, **attrs):
        inputs = [f"qkv{at}", "", "", f"k{at}", f"v{at}", "last", "total", "rope", "rope"]
        outputs = [f"y{at}", f"next_k{at}", f"next_v{at}"]
        return [
            node("MatMul", [x, f"w{at}"], f"qkv{at}"),
            node("GroupQueryAttention", inputs, outputs, num_heads=2, kv_num_heads=1, do_rotary=1, **attrs, **MS),
        ]

    nodes = [
        node("ReduceSum", "mask axis", "count", keepdims=0),
        node("Sub", "count one", "index"),
        node("Cast", "index", "last", to=6),
        node("Shape", "mask", "shape"),
        node("Gather", "shape one", "length"),
        node("Cast", "length", "total", to=6),
        node("ReduceMax", "count", "longest", keepdims=0),
        node("Greater", [measure, "threshold"], "is_long"),
        node("If", "is_long", "rope", then_branch=table("long", 200), else_branch=table("short", THRESHOLD)),
        node("Gather", "words tokens", "x"),
        *layer(0, "x", local_window_size=3, sliding_window_cache=1),
        *layer(1, "y0"),
    ]
    weights = {"axis": ints(1), "one": np.array(1), "threshold": np.array(THRESHOLD), "words": normal(9, 4)}
    weights |= {"w0": normal(4, 64) / 4, "w1": normal(32, 128) / 4}
    inputs = {"tokens": ["b", "new"], "mask": ["b", "all"]}
    inputs |= {f"{kind}{at}": ["b", 1, rows, "d"] for at, rows in enumerate(["some", "old"]) for kind in "kv"}
    return declared(nodes, inputs, "y1 next_k0 next_v0 next_k1 next_v1", weights, 21, {"tokens": 7, "mask": 7})


def test_a_decoders_caches():
    sizes = input_sizes(equations_of(definition_of(decoder())), {"tokens": (2, 5), "mask": (2, 5)})
    assert list(sizes.values()) == [InputSizes((2, 1, 3, 16), window=3)] * 2 + [InputSizes((2, 1, 0, 32), grows=2)] * 2


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({}, (16, 32, 3, 16)),
        (dict(past=0), (16, 16, 3, 0)),
        (dict(dims={"all": 9, "some": 4}, past=0), (9, 9, 4, 0)),
        (dict(given={"tokens": (1, 2), "mask": (1, 9)}, past=0), (2, 9, 3, 7)),
    ],
)
def test_made_up_inputs_fit_a_decoder(options, lengths):
    made = sample_inputs(definition_of(decoder()), **options)
    assert (made["tokens"].shape[1], made["mask"].shape[1], made["k0"].shape[2], made["k1"].shape[2]) == lengths
    assert np.isfinite(by_onnxruntime(decoder(), made)[0]).all()


def test_inputs_that_count_tokens_get_the_count():
    step = node("GroupQueryAttention", ["q", "", "", "k", "v", "a", "b"], "y p r", num_heads=2, kv_num_heads=1, **MS)
    inputs = {"q": [1, "n", 32], "k": [None] * 4, "v": [None] * 4, "a": [None], "b": []}
    made = sample_inputs(definition_of(declared([step], inputs, "y p r", {}, 21, {"a": 6, "b": 6})), {"n": 3}, past=5)
    assert (made["k"].shape, made["a"].tolist(), made["b"].tolist()) == ((1, 1, 5, 8), [7], 8)


@pytest.mark.skipif(bool(DEVICE), reason="other devices compile for each shape")
@pytest.mark.parametrize(
    ("measure", "turns"), [("length", (30, 1, 1, 7, 1, 1, 1, 9)), ("length", (1, 1, 50)), ("longest", (60, 1))]
)
def test_after_compile_a_conversation_compiles_nothing(measure, turns):
    """The rope table is chosen by a shape, or by the mask's elements."""
    run = onnxops.load(model := decoder(measure)).compile()
    compiles, total = run.report().compiles, 0
    state = {
        name: np.zeros(one.shape, np.float32)
        for name, one in input_sizes(run._instance.equations(), {"tokens": (1, 1), "mask": (1, 1)}).items()
    }
    for length in turns:
        total += length
        feeds = {"tokens": np.arange(length)[None] % 9, "mask": np.ones((1, total), np.int64), **state}
        y, *caches = run.arrays(feeds).values()
        assert_same(y, by_onnxruntime(model, feeds)[0], atol=1e-4)
        state = dict(zip(state, caches))
    assert run.report().compiles == compiles


def test_validate_compares_only_the_rows_of_a_windowed_cache_that_hold_tokens(tmp_path):
    onnx.save(model := decoder(), tmp_path / "model.onnx")
    feeds = sample_inputs(definition_of(model), {"new": 5, "some": 4}, past=0)  # 5 tokens leave 3 of its 4 rows
    (folder := tmp_path / "test_data_set_0").mkdir()
    for row, passes in (3, True), (2, False):
        outputs = by_onnxruntime(model, feeds)
        outputs[1][:, :, row] = 99
        for role, arrays in ("input", feeds.values()), ("output", outputs):
            for at, array in enumerate(arrays):
                onnx.save_tensor(onnx.numpy_helper.from_array(array), folder / f"{role}_{at}.pb")
        assert onnxops.validate(tmp_path, device=DEVICE).ok == passes


def test_the_commands_run_a_decoder_and_its_saved_file_needs_no_parser(tmp_path):
    onnx.save(decoder(), source := tmp_path / "model.onnx")
    onnxops.load(source, device=DEVICE).save(saved := tmp_path / "model.onnxops")
    for command in "run", "profile", "validate":
        assert main([command, str(source)]) == 0
    script = f"""
import sys, onnxops
from onnxops.shapes.sizes import input_sizes
sizes = input_sizes(onnxops.load_compiled({str(saved)!r})._instance.equations(), {{"tokens": (1, 1)}})
assert sizes["k1"].shape == (1, 1, 0, 32) and not {{"onnx", "tinygrad"}} & sys.modules.keys()
"""
    subprocess.run([sys.executable, "-c", script], check=True)
