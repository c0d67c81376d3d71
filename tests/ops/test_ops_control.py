"""If, Loop, Scan, sequences and optionals."""

import numpy as np
import pytest
from onnx import TensorProto, helper, parser
from support import check, check_op, ints, make_model, node, normal
from support.older import needs_new_onnx
from tinygrad import Tensor, TinyJit

import onnxops

STEP, FLAG, VECTOR = (TensorProto.INT64, []), (TensorProto.BOOL, []), (TensorProto.FLOAT, [2])


def graph(nodes, inputs, outputs):
    """`inputs` and `outputs` map names to (type, shape), or to None for a sequence."""

    def declare(values):
        return [
            helper.make_tensor_value_info(name, *kind)
            if kind
            else helper.make_tensor_sequence_value_info(name, TensorProto.FLOAT, None)
            for name, kind in values.items()
        ]

    return helper.make_graph(nodes, "body", declare(inputs), declare(outputs))


def loop_model(inputs, feeds):
    body = graph(
        [node("Add", "v x", "w"), node("Less", "i stop", "more"), node("Neg", "w", "out")],
        {"i": STEP, "c": FLAG, "v": VECTOR},
        {"more": FLAG, "w": VECTOR, "out": VECTOR},
    )
    return make_model([node("Loop", inputs, "y z", body=body)], feeds, "yz")


def test_if_runs_only_the_branch_taken():
    branches = {
        "then_branch": graph([node("Gather", "x i", "a")], {}, {"a": VECTOR}),
        "else_branch": graph([node("Neg", "x", "b")], {}, {"b": VECTOR}),
    }
    feeds = [{"c": np.array([c]), "x": normal(2), "i": ints(i, 0)} for c, i in [(True, 1), (False, 9), (True, -2)]]
    check(make_model([node("If", "c", **branches)], feeds[0]), *feeds)


@pytest.mark.parametrize("inputs", [["n", "go", "x"], ["", "go", "x"], ["n", "", "x"]])
def test_loop_stops_by_count_or_condition(inputs):
    feeds = [
        {"n": np.array(n), "go": np.array(go), "x": normal(2), "stop": np.array(stop)}
        for n, go, stop in [(3, True, 5), (9, True, 2), (0, True, 0), (3, False, 5), (2**62, True, 1)]
    ]
    check(loop_model(inputs, feeds[0]), *feeds)


@pytest.mark.parametrize("condition", ["c", "yes"])
def test_gradients_and_tinyjit_pass_through_a_loop(condition):
    body = graph(
        [node("Mul", "v x", "w"), node("Identity", condition, "more"), node("Identity", "w", "out")],
        {"i": STEP, "c": FLAG, "v": VECTOR},
        {"more": FLAG, "w": VECTOR, "out": VECTOR},
    )
    weights = {"n": np.array(2), "yes": np.array(True)}
    model = make_model([node("Loop", ["n", "", "x"], "y z", body=body)], {"x": normal(2)}, "z", weights)
    run = onnxops.load(model, device="CPU")
    step = TinyJit(lambda x: run({"x": x})["z"].sum().gradient(x)[0].contiguous().realize())
    for x in np.float32([[1, 2], [3, 4], [5, 6], [7, 8]]):
        np.testing.assert_allclose(step(Tensor(x, device="CPU")).numpy(), 2 * x + 3 * x * x)


def test_a_loop_builds_a_sequence():
    body = graph(
        [node("Add", "v x", "w"), node("SequenceInsert", "s w", "t"), node("Identity", "c", "more")],
        {"i": STEP, "c": FLAG, "v": VECTOR, "s": None},
        {"more": FLAG, "w": VECTOR, "t": None},
    )
    nodes = [
        node("SequenceEmpty", [], "e"),
        node("Loop", ["n", "", "x", "e"], "last all", body=body),
        node("ConcatFromSequence", "all", axis=-1, new_axis=1),
    ]
    feeds = {"n": np.array(5), "x": normal(2)}
    check(make_model(nodes, feeds, ["y", "all"]), feeds)


SCAN_BODY = graph(
    [node("Add", "s a", "t"), node("Mul", "t b", "o")], dict.fromkeys("sab", VECTOR), dict.fromkeys("to", VECTOR)
)


@pytest.mark.parametrize("axis, direction", [(0, 1), (-1, 0)])
def test_scan_axes_and_directions(axis, direction):
    check_op(
        "Scan",
        normal(2),
        normal(3, 2),
        normal(2, 3),
        outputs=2,
        body=SCAN_BODY,
        num_scan_inputs=2,
        scan_input_axes=[0, -1],
        scan_input_directions=[direction, 1],
        scan_output_axes=[axis],
        scan_output_directions=[direction],
    )


def test_scan_over_nothing():
    check_op(
        "Scan",
        normal(2),
        normal(0, 2),
        normal(0, 2),
        outputs=2,
        body=SCAN_BODY,
        num_scan_inputs=2,
        scan_output_axes=[1],
        oracle=[normal(2), normal(2, 0)],
        place="host",
    )


def from_text(text, opset=16):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : {opset}]> test {text}')


@pytest.mark.parametrize(
    "state, row, nodes",
    [
        ("float[2,3] s", "row", "row = Cast<to=7>(s)"),
        ("s", "row", "row = IsNaN(s)"),
        ("float[2,3] s", "float[?,?] row", "row = Transpose(s)"),
        ("float[2,3] s", "row", "row = Reshape(turned, flat)"),
        ("float[2,3] s", "row", "row = Gather(open, i)"),
        ("float[2,3] s", "row", "k = Constant<value_ints=[0]>() row = Unsqueeze(s, k)"),
        (
            "float[2,3] s",
            "row",
            "row = If(c)<then_branch=a()=>(p){p=Neg(turned)}, else_branch=b()=>(q){q=Abs(turned)}>",
        ),
    ],
)
def test_after_no_trips_a_scan_output_has_its_inferred_type(state, row, nodes):
    model = from_text(f"""(int64 n, float[2,3] x, double[?,4] open) => (last, pile) <int64[1] flat = {{-1}}> {{
        turned = Transpose(x)
        last, pile = Loop(n, , x) <body = step(int64 i, bool c, {state}) => (bool more, next, {row}) {{
            more = Identity(c)  next = Neg(s)  {nodes} }}> }}""")
    check(model, {"n": np.array(0), "x": normal(2, 3), "open": np.zeros((0, 4))})


@pytest.mark.parametrize(
    "opset, scan, state, xs, pile",
    [
        (16, "(s, x) <scan_input_axes=[-1], scan_output_axes=[1],", (2,), (2, 0), (2, 0)),
        (8, '("", s, x) <', (3, 2), (3, 0, 2), (3, 0, 2)),
        (8, '("", s, x) <', (0, 2), (0, 4, 2), (0, 4, 2)),
    ],
)
@needs_new_onnx
def test_a_scan_over_nothing_infers_its_outputs(opset, scan, state, xs, pile):
    """onnxruntime refuses to scan nothing."""
    model = from_text(
        f"""(float{list(state)} s, float{list(xs)} x) => (last, pile) {{
        last, pile = Scan{scan} num_scan_inputs=1, body = step(a, b) => (c, row) {{
            c = Add(a, b)  row = Cast<to=7>(b) }}> }}""",
        opset,
    )
    check(model, {"s": normal(*state), "x": normal(*xs)}, oracle=[normal(*state), np.zeros(pile, np.int64)])


def test_a_map_over_an_empty_sequence_is_empty():
    check(
        from_text(
            """(float[2] x) => (y) { none = SequenceEmpty()
        y = SequenceMap(none, x) <body = each(float[2] p, float[2] q) => (float[2] r) { r = Add(p, q) }> }""",
            17,
        ),
        {"x": normal(2)},
        oracle=[[]],
    )


def test_scan_8_has_batches_and_lengths():
    check_op(
        "Scan",
        ints(3, 2),
        normal(2, 2),
        normal(2, 3, 2),
        normal(2, 3, 2, seed=1),
        outputs=2,
        opset=8,
        body=SCAN_BODY,
        num_scan_inputs=2,
        directions=[0, 1],
        place="host",
    )


@pytest.mark.parametrize(
    "split, keepdims", [(None, 0), (None, 1), (np.array(1), 0), (np.array(2), 1), (ints(1, 0, 4), 1)]
)
def test_split_to_sequence(split, keepdims):
    check_op("SplitToSequence", normal(2, 5), split, axis=-1, keepdims=keepdims)


@pytest.mark.parametrize("at", [-2, -1, 0, 1])
def test_sequence_positions(at):
    body = graph([node("Add", "p q", "r")], dict.fromkeys("pq", VECTOR), {"r": VECTOR})
    nodes = [
        node("SequenceConstruct", "a b", "s"),
        node("SequenceInsert", "s c at", "t"),
        node("SequenceErase", "s at", "u"),
        node("SequenceAt", "s at", "v"),
        node("SequenceLength", "t", "w"),
        node("SequenceMap", "t c", "x", body=body),
        node("Optional", "u", "o"),
        node("OptionalHasElement", "o", "y"),
        node("OptionalGetElement", "o", "z"),
    ]
    feeds = {"at": np.array(at)} | {name: normal(2, seed=seed) for seed, name in enumerate("abc")}
    check(make_model(nodes, feeds, "stuvwxyz"), feeds)


def test_a_position_out_of_range_is_an_error():
    feeds = {"a": normal(2), "at": np.array(1)}
    with pytest.raises(onnxops.NodeError, match="position 1 is out of range"):
        check(make_model([node("SequenceConstruct", "a", "s"), node("SequenceAt", "s at")], feeds), feeds, oracle=[])
