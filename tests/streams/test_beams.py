"""Held inputs and `reorder`. The oracle is onnxruntime, with its state fed back and reordered by numpy."""

import functools
import tracemalloc

import numpy as np
import pytest
from onnx import numpy_helper, parser
from support import DEVICE, assert_same, by_onnxruntime, ints, normal

import onnxops

on_the_cpu = pytest.mark.skipif(DEVICE not in (None, "CPU"), reason="only the CPU's plans share and hoist")
HEADS, SIZE, WIDTH, SOURCE = 2, 16, 32, 7
WEIGHTS = {name: normal(WIDTH, WIDTH, seed=seed) / 4 for seed, name in enumerate(["wq", "wk", "wv", "wo"])}
WEIGHTS |= dict(heads=ints(0, -1, HEADS, SIZE), middle=ints(1, 2), scale=np.float32(0.5), low=np.float32(-1e9))
WEIGHTS |= dict(
    one=np.float32(1), flat=ints(-1, SOURCE, SIZE), flat_q=ints(-1, 1, SIZE), unflat=ints(-1, HEADS, 1, SIZE)
)
# Two sources: their beams fan out, mix, become ragged, interleave, and one source ends.
ORDERS = [[0, 0, 0, 1, 1, 1], [1, 1, 0, 5, 3, 4], [0, 1, 2, 3, 4, 5], [2, 0, 0, 3, 5], [1, 3, 0, 4], [3, 1, 1], [2]]


def model_of(text, weights=WEIGHTS):
    model = parser.parse_model('<ir_version: 10, opset_import: ["": 23]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def projected(name, source, weight):
    return f"""{name}1 = MatMul({source}, {weight})  {name}2 = Reshape({name}1, heads)
        {name} = Transpose<perm = [0, 2, 1, 3]>({name}2)"""


def spelled_out(n, q, k, v, y, bias=None):
    """As torch exports attention, with both sides scaled."""
    masked = f"Add(s{n}, {bias})" if bias else f"Identity(s{n})"
    return f"""t{n} = Transpose<perm = [0, 1, 3, 2]>({k})  a{n} = Mul({q}, scale)  b{n} = Mul(t{n}, scale)
        s{n} = MatMul(a{n}, b{n})  m{n} = {masked}  p{n} = Softmax(m{n})  {y} = MatMul(p{n}, {v})"""


def one_op(n, q, k, v, y, bias):
    return f"{y} = Attention({q}, {k}, {v}, {bias})"


def heads_in_the_batch(n, q, k, v, y, bias):
    return f"""q3 = Reshape({q}, flat_q)  k3 = Reshape({k}, flat)  v3 = Reshape({v}, flat)
        t3 = Transpose<perm = [0, 2, 1]>(k3)  s3 = MatMul(q3, t3)  p3 = Softmax(s3)  y3 = MatMul(p3, v3)
        {y} = Reshape(y3, unflat)"""


def no_softmax(n, q, k, v, y, bias):
    """No attention kernel takes it, so it needs every row of the keys."""
    return spelled_out(n, q, k, v, y).replace("Softmax", "Tanh")


def layer(n, y, own, keys, values, past="past_own", cross=spelled_out):
    return f"""{projected(f"new{n}", "x", "wq")}
        {own} = {f"Concat<axis = 2>({past}, new{n})" if past else f"Identity(new{n})"}
        {spelled_out(f"{n}own", f"new{n}", own, own, f"q{n}")}
        wide{n} = Unsqueeze(mask, middle)  float{n} = Cast<to = 1>(wide{n})  hidden{n} = Sub(one, float{n})
        bias{n} = Mul(hidden{n}, low)  {cross(n, f"q{n}", keys, values, y, f"bias{n}")}"""


def cache(name, rows):
    return f"float[batch, {HEADS}, {rows}, {SIZE}] {name}"


STEP = f"float[batch, 1, {WIDTH}] x, int64[batch, source] mask, {cache('past_own', 'past')}"
MEMORY, CROSS = (
    f"float[batch, source, {WIDTH}] encoder_states",
    f"{cache('past_k', 'source')}, {cache('past_v', 'source')}",
)
EMPTY = f"Constant<value = float[0, {HEADS}, 1, {SIZE}] {{}}>()"


def with_past(cross=spelled_out):
    return (
        f"g ({STEP}, {CROSS}) => (y, present_own) {{ {layer(0, 'y', 'present_own', 'past_k', 'past_v', cross=cross)} }}"
    )


DECODERS = {
    "merged": f"""g ({STEP}, {MEMORY}, {CROSS.replace("source", "out")}, bool[1] use_cache_branch)
        => (y, present_own, present_k, present_v) {{
        y, present_own, present_k, present_v = If(use_cache_branch) <
            then_branch = later () => (y1, own1, no_k, no_v) {{
                {layer(1, "y1", "own1", "past_k", "past_v")}  no_k = {EMPTY}  no_v = {EMPTY} }},
            else_branch = first () => (y2, own2, k, v) {{
                {projected("k", "encoder_states", "wk")}  {projected("v", "encoder_states", "wv")}
                {layer(2, "y2", "own2", "k", "v", past=None)} }}> }}""",
    "with past": with_past(),
    "one op": with_past(one_op),
    "heads in the batch": with_past(heads_in_the_batch),
    "no softmax": with_past(no_softmax),
    "passed on": f"""g ({STEP}, {CROSS}) => (y, present_own, present_k, present_v) {{ present_k = Identity(past_k)
        present_v = Identity(past_v)  {layer(0, "y", "present_own", "past_k", "past_v")} }}""",
    "no cache of the encoder": f"""g ({STEP}, {MEMORY}) => (y, present_own) {{ {projected("k", "encoder_states", "wk")}
        {projected("v", "encoder_states", "wv")}  {layer(0, "y", "present_own", "k", "v")} }}""",
    "merged, with no cache of the encoder": f"""g ({STEP}, {MEMORY}, bool[1] use_cache_branch) => (y, present_own) {{
        y, present_own = If(use_cache_branch) <
            then_branch = later () => (y1, own1) {{ {projected("k", "encoder_states", "wk")}
                {layer(1, "y1", "own1", "k", "k")} }},
            else_branch = first () => (y2, own2) {{ {projected("v", "encoder_states", "wv")}
                {layer(2, "y2", "own2", "v", "v", past=None)} }}> }}""",
}


@functools.cache
def loaded(kind):
    model = model_of(DECODERS[kind])
    return model, onnxops.load(model, device=DEVICE)


def encoded(kind, sources=2, length=SOURCE):
    values = {"mask": (np.arange(length) < length - 2 * np.arange(sources)[:, None]).astype(np.int64)}
    if "] encoder_states" in DECODERS[kind]:
        return values | {"encoder_states": normal(sources, length, WIDTH)}
    return values | {f"past_{name}": normal(sources, HEADS, length, SIZE, seed=ord(name)) for name in "kv"}


class ByHand:
    """A stream on onnxruntime."""

    def __init__(self, model, initial):
        self.model, self.values = model, dict(initial)

    def reorder(self, rows):
        self.values = {name: value[rows] for name, value in self.values.items()}

    def __call__(self, feeds):
        names, empty = [info.name for info in self.model.graph.input], np.zeros((len(feeds["x"]), HEADS, 0, SIZE), "f")
        given = {"use_cache_branch": np.array(["past_own" in self.values])} | self.values | feeds
        y, *presents = by_onnxruntime(self.model, {name: given.get(name, empty) for name in names})
        pairs = zip(self.model.graph.output[1:], presents)
        self.values |= {info.name.replace("present", "past"): value for info, value in pairs if value.size}
        return {"y": y}


def check_search(model, stream, initial, orders=ORDERS, reorders_first=False):
    theirs = ByHand(model, initial)
    for step, rows in enumerate(orders if reorders_first else [None, *orders]):
        for one in (stream, theirs) if rows else ():
            one.reorder(rows)
        feeds = {"x": normal(len(theirs.values["mask"]), 1, WIDTH, seed=step)}
        assert_same(stream(feeds)["y"], theirs(feeds)["y"], what=f"step {step}")
    state = stream.state
    assert "past_own" in state and "mask" not in state
    assert_same(list(state.values()), [theirs.values[name] for name in state])


@pytest.mark.parametrize("kind", DECODERS)
def test_beams_of_several_sources(kind):
    (model, run), initial = loaded(kind), encoded(kind)
    stream = run.stream(initial=initial)
    check_search(model, stream, initial)
    stream.reset()
    check_search(model, stream, initial, reorders_first=True)


def test_beams_on_the_walk():
    model = model_of("g (float[b, 2] held, float[b, 2] past) => (present) { present = Add(held, past) }", {})
    stream = onnxops.load(model, device=DEVICE, jit=False).stream(initial={"held": (held := normal(2, 2))})
    stream({})
    stream.reorder([1, 1])
    stream({})
    assert_same(stream.state["past"], 2 * held[[1, 1]])


def test_rows_that_arrive_repeated_or_only_look_so():
    (model, run), initial = loaded("with past"), encoded("with past")
    initial = {name: value.repeat(3, 0) for name, value in initial.items()}
    check_search(model, run.stream(initial=initial), initial, ORDERS[1:3])
    initial["past_v"][1, -1, 0, -1] += 1
    check_search(model, run.stream(initial=initial), initial, ORDERS[1:3])


@on_the_cpu
@pytest.mark.parametrize("kind", ["merged", "with past", "one op", "passed on"])
def test_beams_take_no_copy_of_their_sources_keys(kind):
    run, initial = loaded(kind)[1], encoded(kind, length=2000)
    stream = run.stream(initial=initial)
    stream({"x": normal(2, 1, WIDTH)})
    stream.reorder([0, 0, 0, 1, 1, 1])
    stream({"x": normal(6, 1, WIDTH)})
    tracemalloc.start()
    try:
        stream.reorder(ORDERS[1])
        stream({"x": normal(6, 1, WIDTH)})
        assert tracemalloc.get_traced_memory()[1] < 2000 * WIDTH * 4
    finally:
        tracemalloc.stop()
    assert not any(held._is_filled for held in stream._state.held.values() if held.is_shared)


@on_the_cpu
@pytest.mark.parametrize("kind", ["no cache of the encoder", "merged, with no cache of the encoder"])
def test_work_on_held_inputs_is_redone_only_when_they_or_the_weights_change(kind):
    run, initial, feeds = loaded(kind)[1].clone(), encoded(kind), {"x": normal(2, 1, WIDTH)}
    stream, theirs = run.stream(initial=initial), ByHand(loaded(kind)[0], initial)

    def projects_the_memory(feeds):
        assert_same(stream(feeds)["y"], theirs(feeds)["y"])
        return any("k1" in kernel.nodes for kernel in run.report().kernels)

    assert [projects_the_memory(feeds) for _ in range(3)] == ["merged" not in kind, "merged" in kind, False]
    if "merged" in kind:  # the other branch must not get this one's values
        projects_the_memory(feeds | {"use_cache_branch": np.array([False])})
    assert projects_the_memory(feeds | {"encoder_states": normal(2, SOURCE, WIDTH, seed=5)})
    projects_the_memory(feeds)
    run.update_weights({"wk": -WEIGHTS["wk"]})
    theirs.model = model_of(DECODERS[kind], WEIGHTS | {"wk": -WEIGHTS["wk"]})
    assert projects_the_memory(feeds) and not projects_the_memory(feeds)
    for rows, redone in ([1, 1], True), ([1, 0], False):
        stream.reorder(rows)
        theirs.reorder(rows)
        assert projects_the_memory(feeds) == redone


def test_results_share_no_memory_with_held_values():
    text = "g (float[b, 2, 2] held, string[b] words) => (y, z) { y = Identity(held)  z = Identity(words) }"
    held = normal(2, 2, 2)
    stream = onnxops.load(model_of(text, {}), device=DEVICE).stream({}, {"held": held, "words": ["a", "b"]})
    stream.reorder([1, 1, 0, 0])
    for _ in range(2):
        y, z = stream({}).values()
        assert y.tolist() == held[[1, 1, 0, 0]].tolist() and z.tolist() == list("bbaa")
        y[...], z[...] = np.nan, ""


def test_what_is_random_or_read_from_the_call_is_not_hoisted():
    model = model_of(
        "g (float[2, 80] held, float[80] w) => (y, z) { y = RandomUniformLike(held)  z = Pow(held, w) }", {}
    )
    model.graph.initializer.append(numpy_helper.from_array(np.ones(80, np.float32), "w"))
    held = np.abs(normal(2, 80))
    stream = onnxops.load(model, device=DEVICE).stream({}, {"held": held})
    first, second = stream({}), stream({"w": np.full(80, 2, np.float32)})
    assert not np.array_equal(first["y"], second["y"])
    assert_same([first["z"], second["z"]], [held, held**2])
    stream({})["z"][...] = np.nan
    assert_same(stream({})["z"], held)


def test_held_inputs_are_copies_and_a_call_replaces_one_only_for_itself():
    (model, run), initial = loaded("with past"), encoded("with past")
    stream, theirs = run.stream(initial=initial), ByHand(model, encoded("with past"))
    initial["past_k"][...] = np.nan
    for own in {}, {"mask": np.ones((2, SOURCE), np.int64)}, {}:
        assert_same(stream({"x": normal(2, 1, WIDTH)} | own)["y"], theirs({"x": normal(2, 1, WIDTH)} | own)["y"])


def test_a_clone_and_a_failed_call_or_reorder_leave_the_beams_alone():
    (model, run), initial = loaded("merged"), encoded("merged")
    stream, theirs = run.stream(initial=initial), ByHand(model, initial)
    for step, rows in enumerate(ORDERS[:4]):
        with pytest.raises(onnxops.NodeError):
            stream({"x": normal(7, 1, WIDTH)})
        feeds = {"x": normal(len(theirs.values["mask"]), 1, WIDTH, seed=step)}
        assert_same(stream(feeds)["y"], theirs(feeds)["y"])
        with pytest.raises(onnxops.InputError, match="names row 6, and the batch has"):
            stream.reorder([0, 6])
        clone = stream.clone()
        clone.reorder(np.arange(len(feeds["x"]))[::-1])
        clone(feeds)
        stream.reorder(rows)
        theirs.reorder(rows)


@on_the_cpu
def test_a_compiled_and_saved_decoder_needs_no_more_code_for_beams(tmp_path):
    model, initial = model_of(DECODERS["merged"]), encoded("merged")
    onnxops.load(model).compile().save(tmp_path / "decoder")
    run = onnxops.load_compiled(tmp_path / "decoder")
    check_search(model, run.stream(initial=initial), initial)
    assert run.report().compiles == 0


@pytest.mark.parametrize("rows", [[-1], [0.5], [True], [[0]], 0, None, "0", [0, [1]], [2**70]])
def test_rows_must_be_row_numbers(rows):
    with pytest.raises(onnxops.InputError, match="rows must be a list of row numbers"):
        loaded("merged")[1].stream().reorder(rows)


@pytest.mark.parametrize("dims", ["T, batch_size", "T, N", "?, ?"])
def test_a_recurrent_state_has_its_batch_second_and_other_values_have_none(dims):
    weights = {"u": normal(1, 15, 3), "v": normal(1, 15, 5), "one": ints(1)}
    model = model_of(
        f"""g (float[{dims}, 3] x, float[?, ?, ?] h, int64[1] count, float gain, float[kinds, 5] table)
        => (y, h_next, count_next) {{ all, h_next = GRU<hidden_size = 5>(x, u, v, "", "", h)
        count_next = Add(count, one)  top = ReduceMax<keepdims = 0>(table)  z = Mul(all, gain)  y = Add(z, top) }}""",
        weights,
    )
    held = {"gain": np.array(2, np.float32), "table": normal(3, 5)}
    stream = onnxops.load(model, device=DEVICE).stream({"h": "h_next", "count": "count_next"}, held)
    stream.reorder([0, 0, 0])  # there is nothing to reorder yet
    state = {"h": np.zeros((1, 3, 5), np.float32), "count": ints(0)}
    for seed, rows in enumerate([[2, 0, 0], [1, 0, 2, 2], [3], []]):
        feeds = {"x": normal(2, state["h"].shape[1], 3, seed=seed)}
        y, h, state["count"] = by_onnxruntime(model, feeds | state | held)
        state["h"] = h[:, rows]
        got = stream(feeds)["y"]
        stream.reorder(rows)
        assert_same([got, *stream.state.values()], [y, *state.values()])


@pytest.mark.parametrize(
    "x, past",
    [("?, ?", "?, ?"), ("2, 2", "2, 2"), ("batch, 2", "2, 2"), ("2, width", "2, width"), ("batch, batch",) * 2],
)
def test_a_batch_dim_that_cannot_be_told_is_an_error(x, past):
    model = model_of(f"g (float[{x}] x, float[{past}] past) => (present) {{ present = Add(x, past) }}", {})
    with pytest.raises(onnxops.InputError, match="which dim of 'past'"):
        onnxops.load(model, device=DEVICE).stream(initial={"past": normal(2, 2)}).reorder([1, 0])


def test_heads_that_are_folded_into_the_batch_are_an_error():
    model = model_of(
        "g (float[batch] x, float[folded, 2] past) => (y, present) { y = Neg(x)  present = Neg(past) }", {}
    )
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "batch_size x num_heads"
    with pytest.raises(onnxops.InputError, match="which dim of 'past'"):
        onnxops.load(model, device=DEVICE).stream(initial={"past": normal(4, 2)}).reorder([1, 0])


def test_values_that_disagree_on_the_batch_are_an_error():
    stream = loaded("with past")[1].stream(initial=encoded("with past") | {"mask": np.ones((3, SOURCE), np.int64)})
    with pytest.raises(onnxops.InputError, match="'past_k' has 2 rows, and the rest of the batch has 3"):
        stream.reorder([0])


def test_a_dim_of_another_name_that_may_be_the_batch_is_an_error():
    text = """g (float[batch, 4] x, float[batch, 4] past, float[sources, 4] memory) => (y, present) {
        present = Add(x, past)  y = Einsum<equation = "bd,bd->b">(present, memory) }"""
    run, memory = onnxops.load(model_of(text, {}), device=DEVICE), normal(2, 4)
    stream = run.stream(initial={"memory": memory, "past": normal(2, 4, seed=1)})
    with pytest.raises(onnxops.InputError, match="which dim of 'memory'"):
        stream.reorder([1, 0])
    stream = run.stream(initial={"memory": memory[:1], "past": memory})  # one row serves any order
    stream.reorder([1, 0])
    assert_same(stream({"x": 0 * memory})["y"], memory[::-1] @ memory[0])


def test_so_is_such_a_dim_after_the_time():
    text = """g (float[batch, 4] x, float[batch, 4] past, float[time, sources, 4] memory) => (y, present) {
        present = Add(x, past)  y = Einsum<equation = "bd,tbd->b">(present, memory) }"""
    run = onnxops.load(model_of(text, {}), device=DEVICE)
    with pytest.raises(onnxops.InputError, match="which dim of 'memory'"):
        run.stream(initial={"memory": normal(5, 2, 4), "past": normal(2, 4)}).reorder([1, 0])


def test_an_empty_initial_state_is_no_past():
    (model, run), initial, feeds = loaded("merged"), encoded("merged"), {"x": normal(2, 1, WIDTH)}
    empty = dict.fromkeys(["past_own", "past_k", "past_v"], normal(2, HEADS, 0, SIZE))
    stream, theirs = run.stream(initial=initial | empty), ByHand(model, initial)
    for _ in range(2):
        assert_same(stream(feeds)["y"], theirs(feeds)["y"])
