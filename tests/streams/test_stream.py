"""`run.stream`, and caches that are written in place. The oracle is onnxruntime, with each result fed back."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import helper
from support import DEVICE, assert_same, by_onnxruntime, ints, make_model, node, normal

import onnxops
import onnxops.ort

HEADS, KV_HEADS, SIZE, WIDTH = 4, 2, 16, 12
PASTS = {"past_key_values.0.key": "present.0.key", "past_key_values.0.value": "present.0.value"}
TURNS = [5, 1, 1, 20, 1]
on_the_cpu = pytest.mark.skipif(DEVICE not in (None, "CPU"), reason="only the CPU's engine writes in place")


def declared(nodes, inputs, outputs, weights, opset=23):
    model = make_model(nodes, {}, outputs, weights, opset)
    for name, shape in inputs.items():
        kind = {"last": 6, "total": 6, "at": 7, "ids": 7}.get(name, 1)
        model.graph.input.append(helper.make_tensor_value_info(name, kind, shape))
    return model


def layer(nodes, inputs=None, weights=None, opset=23, rows="past"):
    """`x` becomes `q`, `k` and `v`, from which `nodes` make `y` and the presents."""
    widths = {"q": HEADS * SIZE, "k": KV_HEADS * SIZE, "v": KV_HEADS * SIZE}
    own = {f"w{name}": normal(WIDTH, width, seed=ord(name)) / 3 for name, width in widths.items()}
    inputs = {
        "x": ["batch", "length", WIDTH],
        **dict.fromkeys(PASTS, ("batch", KV_HEADS, rows, SIZE)),
        **(inputs or {}),
    }
    products = [node("MatMul", f"x w{name}", name) for name in widths]
    return declared(products + nodes, inputs, ["y", *PASTS.values()], own | (weights or {}), opset)


def split(*names):
    steps = [("Reshape", "{} heads", "{}r", {}), ("Transpose", "{}r", "{}h", {"perm": [0, 2, 1, 3]})]
    return [node(op, a.format(name), b.format(name), **attrs) for name in names for op, a, b, attrs in steps]


def grouped(**attrs):
    """A Gather comes after the cache is written, so that a call can fail late."""
    names = ["q", "k", "v", *PASTS, "last", "total", "cos", "sin"]
    attrs |= dict(domain="com.microsoft", num_heads=HEADS, kv_num_heads=KV_HEADS, do_rotary=1)
    nodes = [node("GroupQueryAttention", names, ["all", *PASTS.values()], **attrs), node("Gather", "all ids", axis=2)]
    tables = {"cos": np.cos(normal(3000, SIZE // 2)), "sin": np.sin(normal(3000, SIZE // 2))}
    return layer(nodes, {"last": ["batch"], "total": [], "ids": [3]}, tables)


def concatenated(repeats=2):
    """As Optimum exports it: each key head is repeated for its query heads, and both sides are scaled."""
    nodes = split("q", "k", "v")
    nodes.append(node("Slice", "qh zero count one", "qa"))
    for name, (past, present) in zip("kv", PASTS.items()):
        nodes += [
            node("Concat", [past, f"{name}h"], [present], axis=-2),
            node("Unsqueeze", [present, "two"], f"{name}u"),
            node("Expand", f"{name}u repeats", f"{name}e"),
            node("Reshape", f"{name}e merged", f"{name}a"),
        ]
    nodes += [
        node("Transpose", "ka", "kt", perm=[0, 1, 3, 2]),
        node("Mul", "qa scale", "qs"),
        node("Mul", "kt scale", "ks"),
        node("MatMul", "qs ks", "scores"),
        node("Add", "scores mask", "masked"),
        node("Softmax", "masked", "weights"),
        node("MatMul", "weights va", "y"),
    ]
    shapes = dict(heads=ints(0, 0, -1, SIZE), two=ints(2), repeats=ints(1, 1, repeats, 1, 1))
    shapes["merged"] = ints(0, KV_HEADS * repeats, -1, SIZE)
    shapes |= dict(zero=ints(0), one=ints(1), count=ints(KV_HEADS * repeats))
    return layer(nodes, {"mask": ["length", "all"]}, shapes | {"scale": np.float32(0.5)})


def standard():
    attrs = dict(q_num_heads=HEADS, kv_num_heads=KV_HEADS)
    step = node("Attention", ["q", "k", "v", "mask", *PASTS], ["y", *PASTS.values()], **attrs)
    return layer([step], {"mask": ["length", "all"]})


def scattered():
    nodes = split("q", "k", "v")
    nodes += [node("TensorScatter", [past, f"{name}h", "at"], [PASTS[past]]) for name, past in zip("kv", PASTS)]
    nodes.append(node("Attention", ["qh", *PASTS.values()]))
    return layer(nodes, {"at": ["batch"]}, {"heads": ints(0, 0, -1, SIZE)}, opset=24, rows=40)


BUILDERS = {
    "grouped": grouped,
    "windowed": functools.partial(grouped, local_window_size=6),
    "concatenated": concatenated,
    "unshared": functools.partial(concatenated, 1),
    "standard": standard,
    "scattered": scattered,
}


@functools.cache
def loaded(kind, **options):
    model = BUILDERS[kind]()
    return model, onnxops.load(model, device=DEVICE, **options)


def turn(model, done, length, batch=1, seed=0):
    end = done + length
    feeds = {
        "x": normal(batch, length, WIDTH, seed=1000 * seed + done),
        "mask": np.triu(np.full((length, end), -np.inf, np.float32), done + 1),
        "last": np.full(batch, end - 1, np.int32),
        "total": np.array(end, np.int32),
        "at": np.full(batch, done),
        "ids": ints(0, 17, -1),
    }
    return {info.name: feeds[info.name] for info in model.graph.input if info.name in feeds}


def conversation(model, turns, **options):
    return [turn(model, sum(turns[:at]), length, **options) for at, length in enumerate(turns)]


def fed_back(model, calls):
    """`y` and the next state, for each call."""
    rows = model.graph.input[1].type.tensor_type.shape.dim[2].dim_value
    state = dict.fromkeys(PASTS, np.zeros((len(calls[0]["x"]), KV_HEADS, rows, SIZE), np.float32))
    for feeds in calls:
        y, *presents = by_onnxruntime(model, feeds | state)
        state = dict(zip(PASTS, presents))
        yield y, state


def check_stream(model, stream, calls, **tolerance):
    for feeds, (y, state) in zip(calls, fed_back(model, calls)):
        results = stream(feeds)
        assert list(results) == ["y"] and list(stream.state) == list(PASTS)
        assert_same([results["y"], *stream.state.values()], [y, *state.values()], **tolerance)


def addresses(stream):
    return [value.ctypes.data for value in stream._state.values.values()]


@pytest.mark.parametrize("kind", BUILDERS)
def test_a_stream_gives_what_feeding_back_gives(kind):
    model, run = loaded(kind)
    stream = run.stream()
    check_stream(model, stream, conversation(model, TURNS))
    stream.reset()
    check_stream(model, stream, conversation(model, [3, 1, 1], batch=2))


@on_the_cpu
@pytest.mark.parametrize("kind", BUILDERS)
def test_a_step_leaves_the_cache_where_it_is(kind):
    model, run = loaded(kind)
    stream, places = run.stream(), []
    for feeds in conversation(model, TURNS):
        stream(feeds)
        places.append(addresses(stream))
    assert places == places[:1] * len(TURNS)


@pytest.mark.parametrize("kind", ["grouped", "windowed", "concatenated"])
def test_a_long_context_and_a_cache_that_outgrows_its_room(kind, monkeypatch):
    monkeypatch.setattr("onnxops.runtime.state._LEAST_BYTES", 1)
    model, run = loaded(kind)
    check_stream(model, run.stream(), conversation(model, [2, 1, 1, 1, 1, 1, 1, 1, 1, 300, 1, 3, 270, 1]))


def test_a_stream_on_the_walk():
    model, run = loaded("concatenated", jit=False)
    check_stream(model, run.stream(), conversation(model, [2, 1]))


@on_the_cpu
@pytest.mark.parametrize("kind", ["grouped", "concatenated", "standard"])
def test_half_precision_stores_a_cache_in_halves(kind):
    model, run = loaded(kind, precision="float16")
    stream = run.stream()
    check_stream(model, stream, conversation(model, TURNS), rtol=1e-2, atol=1e-2)
    assert {buffer.dtype.name for buffer in stream._state.buffers.values()} == {"float16"}
    sources = [kernel.source for kernel in run.report().kernels if kernel.name in ("attention", "grouped")]
    assert sources and all(source.startswith("#define WEIGHT half") for source in sources)


@pytest.mark.parametrize("clone", [lambda stream: stream.clone(), copy.copy])
def test_a_clone_goes_its_own_way(clone):
    model, run = loaded("grouped")
    first = run.stream()
    first(prompt := turn(model, 0, 5))
    streams = [first, clone(first)]
    calls = [[prompt, turn(model, 5, 1, seed=seed), turn(model, 6, 1, seed=seed)] for seed in (1, 2)]
    got = [[stream(own[step])["y"] for stream, own in zip(streams, calls)] for step in (1, 2)]
    for ours, own in zip(zip(*got), calls):
        assert_same(list(ours), [y for y, _ in fed_back(model, own)][1:])


def test_the_state_is_a_copy_and_starts_another_stream():
    model, run = loaded("grouped")
    calls, first = conversation(model, [5, 1]), run.stream()
    first(calls[0])
    state = first.state
    second = run.stream(initial=state)
    for value in state.values():
        value[...] = np.nan
    want = list(fed_back(model, calls))[1][0]
    assert_same([first(calls[1])["y"], second(calls[1])["y"]], [want, want])
    second.reset()
    assert_same(second(calls[1])["y"], want)


@pytest.mark.parametrize("kind", ["grouped", "scattered"])
def test_a_failed_call_leaves_the_state_as_it_was(kind):
    model, run = loaded(kind)
    calls, stream = conversation(model, [5, 1], batch=2), run.stream()
    stream(calls[0])
    before = stream.state
    # Each overwrites rows that are in use before it fails.
    bad = {"ids": ints(0, 1, 99)} if kind == "grouped" else {"at": ints(1, 40)}
    with pytest.raises(onnxops.NodeError, match="out of range"):
        stream(turn(model, 2, 1, batch=2, seed=1) | bad)
    assert_same(list(stream.state.values()), list(before.values()), 0, 0)
    assert_same(stream(calls[1])["y"], list(fed_back(model, calls))[1][0])


@pytest.mark.parametrize("kind", BUILDERS)
def test_reordered_rows_continue_from_their_old_ones(kind):
    """Steps write past the rows' common prefix, except for the one that goes back and overwrites part of it."""
    (model, run), random = loaded(kind), np.random.default_rng(0)
    stream, done, state = run.stream(), 5, next(fed_back(model, [turn(model, 0, 5, batch=2)]))[1]
    stream(turn(model, 0, 5, batch=2))
    for step, batch in enumerate([4, 4, 4, 4, 4, 4, 4, 3, 3]):
        rows = random.integers(len(state["past_key_values.0.key"]), size=batch) if step else [0] * batch
        stream.reorder(rows)
        done -= 4 * (step == 2 and kind in ("grouped", "scattered"))
        feeds, done = turn(model, done, 1, batch, seed=step), done + 1
        y, *presents = by_onnxruntime(model, feeds | {name: value[rows] for name, value in state.items()})
        state = dict(zip(PASTS, presents))
        assert_same(
            [stream(feeds)["y"], *(x[:, :, :done] for x in stream.state.values())],
            [y, *(x[:, :, :done] for x in presents)],
        )


def test_eight_streams_on_eight_threads_give_what_each_gives_alone():
    model, run = loaded("grouped")

    def talk(seed):
        stream = run.stream()
        return [stream(feeds)["y"] for feeds in conversation(model, [300 + seed, *[1] * 30], seed=seed)]

    alone = [talk(seed) for seed in range(8)]
    with ThreadPoolExecutor(8) as pool:
        assert_same(list(pool.map(talk, range(8))), alone, 0, 0)


def test_recurrent_and_convolution_states():
    nodes = [
        node("GRU", ["x", "u", "v", "", "", "h"], "seq h_next", hidden_size=5),
        node("Concat", "frames x", "all", axis=0),
        node("Slice", "all start end", "frames_next"),
        node("ReduceSum", "all", "y"),
    ]
    weights = {"u": normal(1, 15, 3), "v": normal(1, 15, 5), "start": ints(-4), "end": ints(2**62)}
    inputs = {"x": [None, "batch", 3], "h": [None] * 3, "frames": [4, "batch", 3]}
    model = declared(nodes, inputs, ["y", "seq", "h_next", "frames_next"], weights)
    stream = onnxops.load(model, device=DEVICE).stream({"h": "h_next", "frames": "frames_next"})
    state = {"h": np.zeros((1, 2, 5), np.float32), "frames": np.zeros((4, 2, 3), np.float32)}
    for seed, length in enumerate([2, 1, 6, 1]):
        feeds = {"x": normal(length, 2, 3, seed=seed)}
        y, seq, state["h"], state["frames"] = by_onnxruntime(model, feeds | state)
        assert_same([*stream(feeds).values(), *stream.state.values()], [y, seq, *state.values()])


def test_states_that_trade_places_or_are_also_results():
    nodes = [node("Identity", "a", "to_b"), node("Add", "b x", "to_a"), node("Identity", "to_a")]
    model = declared(nodes, dict.fromkeys("xab", (2,)), ["y", "to_a", "to_b"], {})
    stream, ones = onnxops.load(model, device=DEVICE).stream({"a": "to_a", "b": "to_b"}), np.ones(2, np.float32)
    for want in 1, 1, 2, 2, 3:
        y = stream({"x": ones})["y"]
        assert y.tolist() == [want, want]
        y[...] = np.nan


@pytest.mark.parametrize(
    "use, message",
    [
        (lambda run: run.stream(), "no input named past"),
        (lambda run: run.stream({"nope": "y"}), "'nope', which is no input"),
        (lambda run: run.stream({"s": "nope"}), "'nope', which is no output"),
        (lambda run: run.stream(["s"]), "must map input names"),
        (lambda run: run.stream({"s": "y"}, {"nope": normal(2)}), "initial names 'nope'"),
        (lambda run: run.stream({"s": "y"})({"x": normal(2)}), "nothing tells the size of the state 's'"),
        (lambda run: run.stream({"s": "y"})({"x": normal(2), "s": normal(2)}), "the stream's own state"),
        (lambda run: run.stream({"s": "z"}, {"s": normal(2)})({"x": normal(2)}), "'z' cannot be the next state"),
    ],
)
def test_misuse_is_named(use, message):
    model = declared([node("Neg", "s"), node("ReduceSum", "x", "z", keepdims=0)], {"x": [2], "s": [None]}, "yz", {})
    with pytest.raises(onnxops.InputError, match=message):
        use(onnxops.load(model, device=DEVICE))


def one_buffer(ort, model, calls):
    """As onnxruntime-genai binds a cache. Rows that no call writes hold a mark."""
    session = ort.InferenceSession(model.SerializeToString())
    binding, buffers = session.io_binding(), [np.full((1, KV_HEADS, 40, SIZE), 7, np.float32) for _ in PASTS]
    for (past, present), buffer in zip(PASTS.items(), buffers):
        binding.bind_input(past, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
        binding.bind_output(present, "cpu", 0, np.float32, buffer.shape, buffer.ctypes.data)
    for feeds in calls:
        for name, value in feeds.items():
            binding.bind_cpu_input(name, value)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        yield [binding.get_outputs()[-1].numpy().copy(), *(buffer.copy() for buffer in buffers)]


@pytest.mark.parametrize("kind", ["grouped", "scattered"])
def test_one_buffer_for_past_and_present_through_the_stand_in(kind):
    model = BUILDERS[kind]()
    calls = conversation(model, [5, 1, 1, 1])
    assert_same(list(one_buffer(onnxops.ort, model, calls)), list(one_buffer(onnxruntime, model, calls)))


@on_the_cpu
def test_out_writes_only_the_new_rows_and_nothing_if_the_call_fails():
    model, run = loaded("grouped")
    state = {name: np.full((1, KV_HEADS, 40, SIZE), 7, np.float32) for name in PASTS}
    out, calls = {PASTS[name]: buffer for name, buffer in state.items()}, conversation(model, [5, 1])
    for feeds, (y, want) in zip(calls, fed_back(model, calls)):
        results, end = run.arrays(feeds | state, out=out), int(feeds["total"])
        assert all(results[name] is buffer for name, buffer in out.items())
        assert_same([results["y"], *(x[:, :, :end] for x in state.values())], [y, *want.values()])
        assert all((x[:, :, end:] == 7).all() for x in state.values())
    before, feeds = [x.copy() for x in state.values()], turn(model, 2, 1, seed=1) | state
    with pytest.raises(onnxops.NodeError, match="out of range"):
        run.arrays(feeds | {"ids": ints(0, 1, 99)}, out=out)
    with pytest.raises(onnxops.InputError, match=r"out\['y'\] must be"):
        run.arrays(feeds, out=out | {"y": np.empty(1, np.float32)})
    run.arrays(feeds)
    assert_same(list(state.values()), before, 0, 0)


@pytest.mark.parametrize("aliasing", ["crossed", "one past for both", "shifted"])
def test_other_aliasing_gives_what_a_copy_gives(aliasing):
    model, run = loaded("grouped")
    shape, (key, value) = (1, KV_HEADS, 8, SIZE), PASTS
    memory = normal(3, *shape)
    a, b, shifted = memory[0], memory[2], memory.ravel()[SIZE : SIZE + memory[0].size].reshape(shape)
    pasts, presents = {
        "crossed": ((a, b), (b, a)),
        "one past for both": ((a, a), (a, b)),
        "shifted": ((a, a.copy()), (shifted, b)),
    }[aliasing]
    feeds = turn(model, 7, 1) | {key: pasts[0], value: pasts[1]}
    want = by_onnxruntime(model, feeds)
    assert_same(list(run.arrays(feeds, out=dict(zip(PASTS.values(), presents))).values()), want)
