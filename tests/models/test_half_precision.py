"""On the CPU, a half-precision model keeps float32 between its nodes. Values here pass float16's 65,504 on the way."""

import pickle

import ml_dtypes
import numpy as np
import onnx
import pytest
from support import DEVICE, assert_same, by_onnxruntime, make_model, node, normal
from tinygrad import Tensor

import onnxops
import onnxops.ort
from onnxops.parse.graph import Node
from onnxops.precision.declared import typed_like
from onnxops.registry import Op, Operators

pytestmark = pytest.mark.skipif(bool(DEVICE), reason="other devices round at every node")
X = np.float16([[300, 700, 1001], [2, 500, 900]])
WIDE = X.astype(np.float32)


def model(text, **weights):
    header = '<ir_version: 10, opset_import: ["" : 26, "com.microsoft" : 1, "example" : 1]>'
    made = onnx.parser.parse_model(f"{header} g {text}")
    made.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return made


def each_path(made, feeds, outputs=None, **options):
    run = onnxops.load(made, **options)
    yield run.arrays(feeds, outputs=outputs)
    yield run.arrays(feeds, outputs=outputs, watch=id)
    yield onnxops.load(made, jit=False, **options).arrays(feeds, outputs=outputs)


def check_exactly(made, feeds, *want, **options):
    for path, results in zip(["compiled", "watched", "walk"], each_path(made, feeds, **options)):
        assert_same(list(results.values()), list(want), 0, 0, path)


ROOT = "(float16[n, 3] x) => (float16[n, 3] y) { square = Mul(x, x)  y = Sqrt(square) }"


def saved(run, folder):
    run.save(folder / "model.onnxops")
    return onnxops.load_compiled(folder / "model.onnxops")


WAYS = {
    "tensors": lambda run, _: run({"x": Tensor(X, device="CPU")})["y"].numpy(),
    "run_onnx": lambda *_: onnxops.run_onnx(model(ROOT), {"x": X})["y"].numpy(),
    "frozen": lambda run, _: run.frozen({"x": Tensor(X, device="CPU")})["y"].numpy(),
    "out": lambda run, _: run.arrays([X], out={"y": np.empty_like(X)})["y"],
    "pickle": lambda run, _: pickle.loads(pickle.dumps(run)).arrays([X])["y"],
    "saved": lambda run, folder: saved(run, folder).arrays([X])["y"],
    "stand-in": lambda *_: onnxops.ort.InferenceSession(model(ROOT).SerializeToString()).run(None, {"x": X})[0],
    "precision": lambda *_: onnxops.load(model(ROOT), precision="float16").arrays([X])["y"],
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_to_call_keeps_float32(way, tmp_path):
    run = onnxops.load(model(ROOT))
    assert_same(run.arrays([X])["y"], X, 0, 0)
    assert_same(WAYS[way](run, tmp_path), X, 0, 0)


def test_another_device_rounds_at_every_node():
    assert np.isinf(onnxops.load(model(ROOT), device="CPU:1").arrays([X])["y"][0]).all()


def t5_block(dtype):
    """As in T5, the residual grows far past float16's range, and each norm brings it back."""
    weights = {"up": 30 * normal(16, 32), "down": 300 * normal(32, 16), "epsilon": np.array(1e-6), "two": np.array(2.0)}
    text = f"""({dtype}[n, 16] x) => ({dtype}[n, 16] y) {{
        hidden = MatMul(x, up)  active = Relu(hidden)  added = MatMul(active, down)  residual = Add(x, added)
        same = Cast<to = {10 if dtype == "float16" else 1}>(residual)  squares = Pow(same, two)
        mean = ReduceMean(squares, last)  padded = Add(mean, epsilon)  root = Sqrt(padded)
        y = Div(residual, root) }}"""
    stored = np.float16 if dtype == "float16" else np.float32
    return model(text, last=[-1], **{name: w.astype(np.float16).astype(stored) for name, w in weights.items()})


def test_a_block_like_t5s_matches_its_float32_original():
    x = normal(5, 16, dtype=np.float16)
    want = by_onnxruntime(t5_block("float"), {"x": x.astype(np.float32)})[0].astype(np.float16)
    assert np.isinf(onnxops.load(t5_block("float16")).arrays([x], outputs=["residual"])["residual"]).any()
    for results in each_path(t5_block("float16"), [x]):
        assert_same(results["y"], want, 1e-3, 1e-6)


def test_inner_values_have_their_declared_types_and_change_no_other():
    made = model("(float16[n, 3] x) => (float16[n, 3] y) { s = Mul(x, x)  y = Sqrt(s)  v, i = TopK(s, k) }", k=[1])
    with np.errstate(over="ignore"):
        check_exactly(made, [X], X * X, X, (X * X)[:, 2:], np.full((2, 1), 2), outputs=["s", "y", "v", "i"])


@pytest.mark.parametrize("kind, code, dtype", [("float16", 10, np.float16), ("bfloat16", 16, ml_dtypes.bfloat16)])
def test_only_a_cast_from_another_type_rounds(kind, code, dtype):
    made = model(f"""({kind}[3] x) => (float[3] kept, float[3] liked, float[3] rounded, float[3] rounded_like) {{
        s = Mul(x, x)  same = Cast<to = {code}>(s)  kept = Cast<to = 1>(same)
        like = CastLike(s, s)  liked = Cast<to = 1>(like)
        back = Cast<to = {code}>(kept)  rounded = Cast<to = 1>(back)
        back_like = CastLike(kept, s)  rounded_like = Cast<to = 1>(back_like) }}""")
    x = np.array([1.01, 3.3, 77], dtype)
    square = x.astype(np.float32) ** 2
    rounded = square.astype(dtype).astype(np.float32)
    check_exactly(made, [x], square, square, rounded, rounded)


def test_a_guard_against_overflow_sees_the_declared_type():
    made = model("(float16[n, 3] x) => (bool[n, 3] y) { s = Mul(x, x)  y = IsInf(s) }")
    check_exactly(made, [X], *by_onnxruntime(made, {"x": X}))


def test_bit_cast_reads_the_declared_type():
    made = model("(float16[n, 3] x) => (uint16[n, 3] y) { s = Sqrt(x)  y = BitCast<to = 4>(s) }")
    check_exactly(made, [X], np.sqrt(X).view(np.uint16))


@pytest.mark.parametrize("result", ["half", "float"])
def test_a_users_op_gets_the_declared_types(result):
    seen = []

    def convert(x):
        seen.append(x.dtype.name)
        return x.cast(result)

    made = model("""(float16[n, 3] x) => (y, z) { negative = Neg(x)  a = example.Convert(negative)
        square = Mul(a, a)  root = Sqrt(square)  y = example.Convert(root)
        cast = Cast<to = 10>(square)  z = Sqrt(cast) }""")
    z = X if result == "half" else np.where(X < 256, X, np.float16(np.inf))
    check_exactly(made, [X], X if result == "half" else WIDE, z, ops={"example:Convert": convert})
    assert set(seen) == {"half", result} and seen[-1] == result


@pytest.mark.parametrize(
    "body",
    [
        "square = Mul(x, x)  rows = SplitToSequence(square)  s = ConcatFromSequence<axis = 0>(rows)",
        """square = Mul(x, x)  empty = SequenceEmpty<dtype = 10>()  one = SequenceInsert(empty, x)
           both = SequenceInsert(one, square)  s = SequenceAt(both, second)""",
        "square = Mul(x, x)  some = Optional(square)  s = OptionalGetElement(some)",
        "square = Mul(x, x)  s = Compress<axis = 0>(square, all)",
        "square = Mul(w, w)  zero = Sub(x, x)  s = Add(zero, square)",
        "square = Mul(x, x)  both = Concat<axis = 0>(x, square)  low, s = Split<num_outputs = 2>(both)",
        """s = Loop(second, , x) <body = step(int64 i, bool c, float16[n, 3] v) => (bool d, float16[n, 3] next) {
               d = Identity(c)  next = Mul(v, x) }>""",
        """top = ReduceMax<keepdims = 0>(x)  test = Cast<to = 9>(top)
           s = If(test) <then_branch = a() => (float16[n, 3] p) { p = Mul(x, x) },
                         else_branch = b() => (float16[n, 3] q) { q = Identity(x) }>""",
    ],
    ids=["split", "insert", "optional", "host", "folded", "concat", "loop", "if"],
)
def test_float32_passes_through(body):
    made = model(f"(float16[n, 3] x) => (float16[n, 3] y) {{ {body}  y = Sqrt(s) }}", second=1, all=[True, True], w=X)
    check_exactly(made, [X], X)


def test_sequences_enter_and_leave_in_their_declared_type():
    made = model("""(seq(float16[3]) xs) => (seq(float16[3]) ys) {
        squares = SequenceMap(xs) <body = a(float16[3] x) => (float16[3] s) { s = Mul(x, x) }>
        ys = SequenceMap(squares) <body = b(float16[3] t) => (float16[3] y) { y = Sqrt(t) }> }""")
    check_exactly(made, {"xs": list(X)}, list(X))


def test_weights_stay_in_16_bits():
    weights = {name: normal(128, 64, dtype=np.float16, seed=at) for at, name in enumerate(["table", "w"])}
    made = model(
        """(int64[n] ids) => (float16[m, 128] y) { rows = Gather(table, ids)  test = Cast<to = 9>(ids)
            kept = Compress<axis = 0>(rows, test)  turned = Transpose(w)  y = MatMul(kept, turned) }""",
        **weights,
    )
    run = onnxops.load(made, cache=False)
    want = weights["table"][[1, 2]].astype(np.float32) @ weights["w"].T.astype(np.float32)
    assert_same(run.arrays([np.arange(3)])["y"], want.astype(np.float16))
    large = [x for x in run._instance.open().used_constants().values() if x.size > 1000]
    assert large and all(x.itemsize == 2 for x in large)


CACHES = {
    "concat": """present = Concat<axis = 2>(past, k)  turned = Transpose<perm = [0, 1, 3, 2]>(present)
        scaled = Mul(turned, half)  scores = MatMul(q, scaled)  p = Softmax(scores)  y = MatMul(p, present)""",
    "merged": """rows = Shape<start = 2, end = 3>(past)  has_past = Cast<to = 9>(rows)
        y, present = If(has_past) <
            then_branch = a() => (y1, p1) { p1 = Concat<axis = 2>(past, k)  y1 = Attention(q, p1, p1) },
            else_branch = b() => (y2, p2) { p2 = Identity(k)  y2 = Attention(q, k, k) }>""",
    "attention": "y, present, values = Attention(q, k, k, , past, past_values)",
}


@pytest.mark.parametrize("body", CACHES)
def test_a_cache_stays_in_16_bits_and_in_place(body):
    more = ", float16[1, 2, t, 8] past_values", ", float16[1, 2, u, 8] values"
    given, made = more if body == "attention" else ("", "")
    text = f"""(float16[1, 2, 1, 8] x, float16[1, 2, t, 8] past{given})
        => (float16[1, 2, 1, 8] y, float16[1, 2, u, 8] present{made}) {{
        k = Tanh(x)  q = Mul(x, large)  {CACHES[body]} }}"""
    run = onnxops.load(model(text, large=np.float16(60000), half=np.float16(0.5)))
    pairs = {"past": "present"} | ({"past_values": "values"} if given else {})
    stream, state = run.stream(pairs), dict.fromkeys(pairs, np.zeros((1, 2, 0, 8), np.float16))
    for step in range(3):
        x = 3 * normal(1, 2, 1, 8, dtype=np.float16, seed=step)
        want = run.arrays({"x": x, **state})
        state = {past: want[present] for past, present in pairs.items()}
        assert np.isfinite(want["y"]).all()
        assert_same(stream({"x": x})["y"], want["y"])
    assert all(len(plan.in_place) == len(pairs) for plan in run._instance.last.plans)


def test_the_debugger_shows_the_models_own_nodes_and_values_as_computed(capsys):
    steps = []
    onnxops.load(model(ROOT)).arrays([X], watch=steps.append, debug=4)
    assert [(step.index, step.op, list(step.outputs)) for step in steps] == [(0, "Mul", ["square"]), (1, "Sqrt", ["y"])]
    assert_same(steps[0].outputs["square"], WIDE**2, 0, 0)
    printed = capsys.readouterr().out
    assert "0: Mul 'square' (float16[2, 3], float16[2, 3])\n" in printed and printed.count("NaN 0, Inf 0") == 2


def test_validate_sees_only_overflows_that_happen():
    assert onnxops.validate(model(ROOT), [X], against="none", device="CPU")
    found = onnxops.validate(model(ROOT), [X], against="none", precision="float16")
    assert (found.kind, found.node) == ("range", "square")
    found = onnxops.validate(model("(float16[n, 3] x) => (float16[n, 3] y) { y = Mul(x, x) }"), [X], against="none")
    assert (found.kind, found.node) == ("inf", "y")


def test_validate_blames_no_node_for_inputs_that_the_oracle_rounded():
    nodes = [node("Mul", "x x", "square"), node("Sqrt", "square", "root"), node("Add", "root big", "sum")]
    nodes += [node("Sub", "sum big", "back"), node("Neg", "back", name="wrong")]
    made = make_model(nodes, {"x": X}, weights={"big": np.float16(60000)})
    assert onnxops.validate(made, [X], ops={"Neg": lambda x: x}).node == "wrong"


def test_result_types_follow_onnxs_schemas():
    set_by_attribute = {"to", "dtype", "output_datatype", "value", "body", "then_branch"}
    for schema in onnx.defs.get_all_schemas():
        allowed = {one.type_param_str: str(one.allowed_type_strs) for one in schema.type_constraints}
        if set_by_attribute.intersection(schema.attributes) or not schema.inputs:
            continue
        names = tuple(one.name for one in schema.inputs)
        made = Node(schema.name, names, (), {}, schema.domain, schema.since_version)
        found = Operators().find(schema.domain, schema.name, schema.since_version) or Op(print)
        for at, output in enumerate(schema.outputs):
            like = typed_like(made, found, at)
            source = None if like is None else schema.inputs[like].type_str
            if output.type_str in [one.type_str for one in schema.inputs] and "float16" in allowed.get(
                output.type_str, ""
            ):
                assert source == output.type_str or schema.name == "SequenceInsert", (schema.name, at)
            elif "float16" not in allowed.get(output.type_str, ""):
                assert "float16" not in allowed.get(source, ""), (schema.name, at)
