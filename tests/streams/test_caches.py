"""Writing a cache in place changes no result: a stream and `out=` give what feeding the state back by hand gives."""

import sys

import numpy as np
import pytest
from onnx import parser
from support import DEVICE, FULL, assert_same, by_onnxruntime, ints, normal

import onnxops

on_the_cpu = pytest.mark.skipif(DEVICE not in (None, "CPU"), reason="only the CPU's engine writes in place")


def model_of(text):
    return parser.parse_model('<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]>' + text)


def load(text, **options):
    return onnxops.load(model_of(text), device=DEVICE, **options)


def check_against_feeding_back(text, initial, calls, with_out=True):
    """Each input in `initial` is named past…, and its output present…. Returns the stream."""
    model, run = model_of(text), load(text)
    names, pairs = [info.name for info in model.graph.output], {n: n.replace("past", "present") for n in initial}
    stream, state = run.stream(initial=initial), initial
    for feeds in calls:
        want = dict(zip(names, by_onnxruntime(model, feeds | state)))
        got = stream(feeds) | {pairs[name]: value for name, value in stream.state.items()}
        assert_same([got[name] for name in names], list(want.values()), what=text)
        if with_out and all(want[pairs[name]].shape == value.shape for name, value in state.items()):
            own = {name: value.copy() for name, value in state.items()}
            got = run.arrays(feeds | own, out={pairs[name]: value for name, value in own.items()})
            assert_same(list(got.values()), list(want.values()), what=text)
        state = {name: want[output] for name, output in pairs.items()}
    return stream


def branch(name, condition, a, b):
    return f"""{name} = If({condition}) <then_branch = a () => ({name}a) {{ {a.format(name + "a")} }},
        else_branch = b () => ({name}b) {{ {b.format(name + "b")} }}>"""


# Each makes {y} from {a} and {b}, which are a cache or something made from one.
ALIASES = [
    "{y} = Identity({a})",
    "{y} = CastLike({a}, x)",
    "{y}s = Shape({a})  {y} = Reshape({a}, {y}s)",
    "{y}t = Transpose({a})  {y} = Transpose({y}t)",
    "{y} = Slice({a}, zero, far, one)",
    "{y} = Slice({a}, back, before, one, back)",
    "{y} = Concat<axis = 1>({a})",
    "{y}q = SequenceConstruct({a})  {y} = SequenceAt({y}q, first)",
    "{y}o = Optional({a})  {y} = OptionalGetElement({y}o)",  # on the host, which passes the array itself on
]
READERS = [
    "{y} = Neg({a})",
    "{y} = MatMul({a}, w)",
    "{y}m = ReduceMax({b}, one)  {y} = Sub({a}, {y}m)",
    "{y}n = Sin({a})  {y}m = ReduceSum({b}, one)  {y} = Add({y}n, {y}m)",  # fusion moves the read of {a} later
    "{y}n = MatMul({a}, w)  {y}m = ReduceSum({b}, one)  {y} = Add({y}n, {y}m)",
    """{y}n = Neg({b})  {y}g = Less({y}n, {b})  {y}p = NonZero({y}g)  {y}s = Size({y}p)  {y}f = CastLike({y}s, x)
        {y} = Add({a}, {y}f)""",
    """{y} = Loop(twice, , {a}) <body = step (int64 {y}i, bool {y}c, {y}v) => ({y}d, {y}u) {{
        {y}d = Identity({y}c)  {y}m = ReduceMin({b}, one)  {y}u = Add({y}v, {y}m) }}>""",
]
OVERWRITES = [
    "{y} = TensorScatter({a}, x, at)",
    "{y}r = Slice({b}, zero, two, one)  {y} = TensorScatter({a}, {y}r, at)",
]
APPENDS = ["{y} = Concat<axis = 1>({a}, x)", "{y}r = Cos(x)  {y} = Concat<axis = 1>({a}, {y}r)"]


def random_graph(rng, grows):
    """Aliases, readers and writers of one cache, in any order. An If on `positive` puts its nodes in a later stage."""
    olds, names, lines = ["past"], ["past"], []  # `olds` may lie in the cache's memory

    def pick(items):
        return items[rng.integers(len(items))]

    def some_node(kinds, y):
        return pick(kinds).format(y=y, a=pick([olds[-1], pick(olds), pick(olds), pick(names)]), b=pick(names[-2:]))

    writers = APPENDS * 2 + OVERWRITES[:1] if grows else OVERWRITES
    plan = [ALIASES] * rng.integers(3) + [pick([ALIASES, READERS, READERS, writers]) for _ in range(rng.integers(2, 4))]
    plan.insert(state := rng.integers(len(plan)), pick([writers] * 5 + [ALIASES]))
    for at, kinds in enumerate(plan):
        y = "present" if at == state else f"v{at}"
        if rng.random() < (0.4 if kinds is writers else 0.1):
            bodies = [some_node(kinds, y + side).replace("{", "{{").replace("}", "}}") for side in "ab"]
            lines.append(branch(y, pick(["positive", "positive", "flag"]), *bodies))
        else:
            lines.append(some_node(kinds, y))
        names.append(y)
        olds += [y] * (kinds is ALIASES)
    outputs = [name for name in names[1:] if name in ("present", names[-1]) or rng.random() < 0.7]
    return f"""g (float[b, {"p" if grows else 5}, 3] past, float[b, 2, 3] x, int64[b] at, bool flag)
        => ({", ".join(outputs)})
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] back = {{-1}},
        int64[1] far = {{9999}}, int64[1] before = {{-9999}}, int64 first = {{0}}, int64 twice = {{2}},
        float none = {{0}}, float[3, 3] w = {{0.5, 0, 0.25, -0.5, 0.5, 0, 0, 0.25, -0.5}}> {{
        sum = ReduceSum<keepdims = 0>(x)  positive = Greater(sum, none)
        {chr(10).join(lines)} }}"""


@on_the_cpu
@pytest.mark.parametrize("seed", range(300 if FULL else 40))
def test_random_graphs_around_a_cache(seed):
    rng, batch = np.random.default_rng(seed), 1 + seed // 2 % 2
    calls = [
        {"x": sign * np.abs(normal(batch, 2, 3, seed=at)), "at": rng.integers(0, 4, batch), "flag": np.array(at > 0)}
        for at, sign in enumerate([1, 1, -1])
    ]
    check_against_feeding_back(random_graph(rng, grows=seed % 2), {"past": normal(batch, 5, 3)}, calls)


LATER = "sum = ReduceSum<keepdims = 0>(x)  taken = Cast<to = 9>(sum)  "
SCATTER, APPEND = "{} = TensorScatter(past, x)", "{} = Concat<axis = 1>(past, x)"
HAZARDS = {
    "an alias": "old = CastLike(past, x)  present = TensorScatter(old, x)  y = Sub(present, old)",
    "a reshape": "s = Shape(past)  old = Reshape(past, s)  present = TensorScatter(old, x)  y = Sub(present, old)",
    "a read that is fused later": "old = Neg(past)  present = TensorScatter(past, x)  y = Sub(present, old)",
    "the past as an output": "y = Identity(past)  present = TensorScatter(past, x)",
    "the past as the next state": "present = Identity(past)  y = TensorScatter(past, x)",
    "an alias from an earlier stage": LATER
    + "old = CastLike(past, x)"
    + branch("present", "taken", SCATTER, SCATTER)
    + "y = Sub(present, old)",
    "an alias from the host": "held = Optional(past)  y = OptionalGetElement(held)"
    + LATER
    + branch("present", "taken", SCATTER, SCATTER),
    "a second append in a later stage": LATER
    + "present = Concat<axis = 1>(past, x)  other = Neg(x)"
    + branch("y", "taken", "{} = Concat<axis = 1>(past, other)", "{} = Abs(past)"),
}


@pytest.mark.parametrize("hazard", HAZARDS)
def test_nothing_sees_a_write_in_place(hazard):
    rows = "p" if "append" in hazard else 3
    text = f"g (float[b, {rows}, 2] past, float[b, 1, 2] x) => (present, y) {{ {HAZARDS[hazard]} }}"
    check_against_feeding_back(text, {"past": normal(2, 3, 2)}, [{"x": normal(2, 1, 2, seed=at)} for at in range(2)])


@on_the_cpu
@pytest.mark.parametrize(
    "rows, nodes",
    [
        (3, "old = CastLike(past, x)  present = TensorScatter(old, x)  y = Neg(present)"),
        (3, "y = ReduceSum(past)  present = TensorScatter(past, x)"),
        (3, LATER + branch("present", "taken", SCATTER, SCATTER) + "y = Neg(x)"),
        ("p", LATER + branch("present", "taken", APPEND, APPEND) + "y = Neg(past)"),
    ],
)
def test_a_cache_that_nothing_else_sees_stays_in_place(rows, nodes):
    text = f"g (float[b, {rows}, 2] past, float[b, 1, 2] x) => (present, y) {{ {nodes} }}"
    stream = check_against_feeding_back(text, {"past": normal(2, 3, 2)}, [feeds := {"x": normal(2, 1, 2)}])
    buffer = stream._state.buffers["past"]
    stream(feeds)
    assert stream._state.buffers["past"] is buffer


GROUPED = """g (float[1, S, 8] x, float[1, 1, P, 8] past_key, float[1, 1, P, 8] past_value, int32[1] last, int32 total,
    int64[1] at) => (y, present_key, present_value) {
    all, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
        x, x, x, past_key, past_value, last, total)
    y = Gather(all, at) }"""


def tokens(count, total):
    return {"x": normal(1, count, 8), "last": np.int32([total - 1]), "total": np.array(total, np.int32), "at": ints(0)}


@pytest.mark.parametrize("rows, declared", [(0, "P"), (9, "P"), (9, "9")])
def test_rows_past_the_total_length_are_zeros_as_from_a_plain_call(rows, declared):
    text, initial = GROUPED.replace("P,", f"{declared},"), {"past_key": normal(1, 1, rows, 8)}
    initial["past_value"] = -initial["past_key"]
    calls = [tokens(5, 5), tokens(1, 6), tokens(1, 3), tokens(1, 4), tokens(2, 6)]
    stream = check_against_feeding_back(text, initial, calls, with_out=False)
    before = stream.state
    with pytest.raises(onnxops.NodeError, match="out of range"):
        stream(tokens(1, 2) | {"at": ints(5)})
    assert_same(list(stream.state.values()), list(before.values()), 0, 0)


@pytest.mark.parametrize(
    "before, query",
    [("sum = ReduceSum(past_key)", "x"), ("row = Slice(past_key, one, two, two)  sum = Squeeze(row, one)", "sum")],
)
def test_grouped_attention_leaves_the_past_to_its_other_readers(before, query):
    text = GROUPED.replace("all, ", f"one = Constant<value_ints = [1]>()  two = Add(one, one)  {before}  all, ", 1)
    text = text.replace("x, x, x", f"{query}, x, x").replace("Gather(all, at)", "Add(all, sum)")
    initial = {"past_key": normal(1, 1, 6, 8), "past_value": normal(1, 1, 6, 8, seed=1)}
    check_against_feeding_back(text, initial, [tokens(1, 2), tokens(1, 1)], with_out=False)


def interrupted_everywhere(step):
    """Calls `step` again and again, and raises KeyboardInterrupt one bytecode later each time, until it ends."""
    left = 0

    def trace(frame, event, _):
        nonlocal left
        frame.f_trace_opcodes = True
        if event == "opcode" and (left := left - 1) == 0:
            raise KeyboardInterrupt
        return trace if "onnxops" in frame.f_globals.get("__name__", "") else None

    for point in range(1, 100_000):
        left, before = point, sys.gettrace()
        try:
            sys.settrace(trace)
            step()
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(before)
        yield
        if left > 0:
            return


COUNTER = """g (float[1, 1, 1] past, int64[1] past_count) => (float[1, 1, 1] present, int64[1] present_count)
    <int64[1] one = {1}, int64[3] shape = {1, 1, 1}> {
    present_count = Add(past_count, one)  count = Cast<to = 1>(present_count)  row = Reshape(count, shape)
    present = TensorScatter(past, row) }"""


@on_the_cpu
def test_an_interrupted_step_leaves_all_of_the_state_old_or_all_new():
    stream = load(COUNTER).stream()
    stream({})
    for _ in interrupted_everywhere(lambda: stream({})):
        assert stream.state["past"].item() == stream.state["past_count"].item()
    assert stream.state["past"].item() > 2


@on_the_cpu
def test_an_interrupted_reorder_moves_all_of_the_state_or_none():
    text = """g (float[b, p] past, float[b, 1] past_last, float[b, 1] x) => (present, present_last) {
        present = Concat<axis = 1>(past, x)  present_last = Neg(x) }"""
    stream = load(text).stream()
    stream({"x": [[1], [2]]})
    stream.reorder([1, 0])
    for _ in interrupted_everywhere(lambda: stream.reorder([1, 0])):
        assert stream.state["past"].tolist() == (-stream.state["past_last"]).tolist() in ([[1], [2]], [[2], [1]])


@on_the_cpu
def test_an_interrupted_call_writes_to_all_of_out_or_to_none():
    run, state = load(COUNTER), {"past": np.zeros((1, 1, 1), np.float32), "past_count": ints(0)}
    out = {"present": state["past"], "present_count": state["past_count"]}
    run.arrays(state, out=out)
    for _ in interrupted_everywhere(lambda: run.arrays(state, out=out)):
        assert state["past"].item() == state["past_count"].item()
    assert state["past"].item() > 2


MERGED = """g (float[b, 2, n, 4] x, float[b, 2, e, 4] memory, bool[1] cached,
    float[b, 2, p, 4] past_own, float[b, 2, e, 4] past_cross) => (scores, present_own, present_cross) {
    scores, present_own, present_cross = If(cached) <
        then_branch = later () => (s1, own1, cross1) {
            own1 = Concat<axis = 2>(past_own, x)  keys1 = Transpose<perm = [0, 1, 3, 2]>(past_cross)
            s1 = MatMul(x, keys1)  cross1 = Constant<value = float[SHAPE] {}>() },
        else_branch = first () => (s2, own2, cross2) {
            own2 = Identity(x)  cross2 = Tanh(memory)  keys2 = Transpose<perm = [0, 1, 3, 2]>(cross2)
            s2 = MatMul(x, keys2) }> }"""


@pytest.mark.parametrize("shape, jit", [("0, 2, 1, 4", True), ("0, 2, 1, 4", False), ("1, 2, 0, 4", True), ("0", True)])
def test_a_merged_decoders_placeholder_keeps_the_encoders_cache(shape, jit):
    stream, memory = load(MERGED.replace("SHAPE", shape), jit=jit).stream(), normal(1, 2, 5, 4)
    for step in range(3):
        x = normal(1, 2, 1, 4, seed=step)
        scores = stream({"x": x, "memory": memory, "cached": np.array([step > 0])})["scores"]
        assert_same([scores, stream.state["past_cross"]], [x @ np.tanh(memory).swapaxes(2, 3), np.tanh(memory)])


@pytest.mark.parametrize("otherwise", [APPEND, "{} = Neg(x)"])
def test_a_branch_may_empty_the_state(otherwise):
    text = f"""g (float[b, p, 2] past, float[b, 1, 2] x, bool clear) => (present, y) {{ y = ReduceSum(past)
        {branch("present", "clear", "{} = Constant<value = float[1, 0, 2] {{}}>()", otherwise)} }}"""
    calls = [{"x": normal(1, 1, 2), "clear": np.array(clear)} for clear in (False, True, False)]
    check_against_feeding_back(text, {"past": normal(1, 3, 2)}, calls)


@pytest.mark.parametrize(
    "width, following, size",
    [
        (2, "mixed = MatMul(joined, w)  next = Tanh(mixed)", 1),
        ("d", "y = MatMul(joined, w)  next = Slice(joined, two, three, one)", 1),
        ("d", "next = Add(h, x)", 2),
        (2, "next = Neg(x)", 0),
    ],
)
def test_a_state_that_is_joined_into_an_output_starts_at_its_size(width, following, size):
    run = load(f"""g (float[b, {width}] x, float[b, hidden] h) => (joined, next)
        <float[3, 1] w = {{0.5, -1, 2}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] three = {{3}}> {{
        joined = Concat<axis = 1>(h, x)  {following} }}""")
    x = normal(4, 2)
    assert_same(run.stream({"h": "next"})({"x": x})["joined"], np.hstack([np.zeros((4, size), np.float32), x]))


@on_the_cpu
def test_a_cache_of_many_short_rows_reserves_little():
    stream = load("""g (float[256, 512, P] past, float[256, 512, 1] x) => (present) {
        present = Concat<axis = 2>(past, x) }""").stream()
    stream({"x": normal(256, 512, 1)})
    assert stream._state.buffers["past"].nbytes < 32 << 20
