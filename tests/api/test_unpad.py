"""`load(unpad=...)`. The oracle is onnxruntime on each row alone, and the models ignore their masks where they can."""

import pickle

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, normal
from tinygrad import Tensor

import onnxops
import onnxops.ort
from onnxops import InputError
from onnxops.tools.cli import main

WIDTH = 4
NAMES = {
    "shared": {"x": "b, n", "mask": "b, n", "tokens": "b, n", "pooled": "b", "scores": "b, n, n"},
    "different": {"x": "x0, x1", "mask": "m0, m1", "tokens": "t0, t1", "pooled": "p0", "scores": "s0, s1, s2"},
    "none": {"x": "?, ?", "mask": "?, ?", "tokens": "?, ?", "pooled": "?", "scores": "?, ?, ?"},
    "all alike": {"x": "d, d", "mask": "d, d", "tokens": "d, d", "pooled": "d", "scores": "d, d, d"},
}
FILLED = {"tokens": [1], "pooled": [], "scores": [1, 2], "masked": [1]}  # the axes that have the length


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {text}')


def encoder(names="shared", mask_type="int64"):
    """Padding would change `scores` and all that follows."""
    dims = NAMES[names]
    return parse(f"""(float[{dims["x"]}, {WIDTH}] x, {mask_type}[{dims["mask"]}] mask)
        => (float[{dims["tokens"]}, {WIDTH}] tokens, float[{dims["pooled"]}, {WIDTH}] pooled,
            float[{dims["scores"]}] scores)
        <int64[1] one = {{1}}, int64[1] two = {{2}}, float[{WIDTH}] bias = {{1, 2, 3, 4}}> {{
        wide = Cast<to = 1>(mask) column = Unsqueeze(wide, two) scaled = Mul(x, column) masked = Add(scaled, bias)
        keys = Transpose<perm = [0, 2, 1]>(x) products = MatMul(x, keys) scores = Softmax(products)
        tokens = MatMul(scores, masked) pooled = ReduceMean<keepdims = 0>(tokens, one)
    }}""")


def mask_of(lengths, full, dtype=np.int64):
    return (np.arange(full) < np.array(lengths)[:, None]).astype(dtype)


def batch(lengths, full, dtype=np.int64):
    return {"x": normal(len(lengths), full, WIDTH), "mask": mask_of(lengths, full, dtype)}


def alone(model, feeds, lengths, cut=None, filled=FILLED):
    """`cut` has the inputs with a batch, and their axes with the length."""
    rows, full = [], feeds["mask"].shape[1]
    for row, length in enumerate(lengths):
        own = dict(feeds)
        for name, axes in (cut or {"x": [1], "mask": [1]}).items():
            own[name] = own[name][row : row + 1]
            for axis in axes:
                own[name] = own[name].take(range(length), axis)
        rows.append(
            [
                np.pad(y, [(0, (full - length) * (axis in filled[info.name])) for axis in range(y.ndim)])
                for info, y in zip(model.graph.output, by_onnxruntime(model, own))
            ]
        )
    return [np.concatenate(parts) for parts in zip(*rows)]


def check(run, model, feeds, lengths, **axes):
    assert_same(list(run.arrays(feeds).values()), alone(model, feeds, lengths, **axes))


@pytest.mark.parametrize("names", NAMES)
def test_each_row_gives_what_it_would_alone(names):
    """Among these, the batch, the length, the width and the sizes of a group are equal in every way."""
    run = onnxops.load(model := encoder(names), unpad="mask", cache=True)
    for lengths, full in [
        ([4, 4, 4, 4], 6),
        ([3, 7, 1, 3, 5], 7),
        ([4, 2, 2, 1], 4),
        ([1, 1], 2),
        ([2, 2], 5),
        ([4], 5),
        ([1], 2),
        ([3, 3], 3),
        ([1, 1], 1),
    ]:
        check(run, model, batch(lengths, full), lengths)


@pytest.mark.parametrize("mask_type, dtype", [("bool", bool), ("float", np.float32), ("int32", np.int32)])
def test_a_row_that_is_not_ones_and_then_zeros_runs_uncut(mask_type, dtype):
    rows = [[1, 1, 0, 0, 0], [0, 0, 0, 0, 0], [0, 0, 1, 1, 1], [1, 0, 1, 0, 0], [0, 1, 1, 0, 0], [1, 1, 1, 1, 0]]
    lengths = [2, 5, 5, 5, 5, 4]
    if dtype is not bool:
        odd = 0.5 if mask_type == "float" else 2
        rows, lengths = [*rows, [1, odd, 0, 0, 0], [1, 1, -1, 0, 0]], [*lengths, 5, 5]
    model, feeds = encoder(mask_type=mask_type), {"x": normal(len(rows), 5, WIDTH), "mask": np.array(rows, dtype)}
    check(onnxops.load(model, unpad="mask", cache=True), model, feeds, lengths)


def test_a_padded_call_after_full_ones_of_its_shape_is_cut():
    run = onnxops.load(model := encoder(), unpad="mask", cache=True)
    for lengths in [5, 5, 5], [5, 5, 5], [5, 5, 5], [5, 2, 3], [5, 5, 5], [1, 5, 5]:
        check(run, model, batch(lengths, 5), lengths)
    assert run.arrays(batch([], 5))["tokens"].shape == (0, 5, WIDTH)


LENGTHS = [3, 6, 1, 3]
FEEDS = batch(LENGTHS, 6)


def test_every_way_to_call(tmp_path):
    run, want = onnxops.load(model := encoder("none"), unpad="mask", cache=True), alone(model, FEEDS, LENGTHS)
    assert_same([y.numpy() for y in run(FEEDS).values()], want)
    assert_same([y.numpy() for y in run.frozen(FEEDS).values()], want)
    assert_same(list(run.submit([x.tolist() for x in FEEDS.values()]).result().values()), want)
    assert_same(list(run.arrays(FEEDS, watch=lambda step: None).values()), want)
    out = {"tokens": FEEDS["x"].copy()}  # it is an input too
    assert run.arrays(FEEDS | {"x": out["tokens"]}, out=out)["tokens"] is out["tokens"]
    assert_same(out["tokens"], want[0])

    run.save(tmp_path / "saved")
    walk = onnxops.load(model, unpad="mask", jit=False)
    for other in run.clone(), pickle.loads(pickle.dumps(run)), onnxops.load_compiled(tmp_path / "saved"), walk:
        assert_same(list(other.arrays(FEEDS).values()), want)


def test_inner_values_and_new_weights():
    run, real = onnxops.load(encoder(), unpad="mask", cache=True), FEEDS["mask"][..., None].astype(np.float32)
    run.update_weights({"bias": np.full(WIDTH, 7, np.float32)})
    got = run.arrays(FEEDS, outputs=["masked", "keys"])
    assert_same([got["masked"], got["keys"]], [(FEEDS["x"] + 7) * real, (FEEDS["x"] * real).transpose(0, 2, 1)])
    with pytest.raises(InputError, match="batch dim once.*'bias'"):
        run.arrays(FEEDS, outputs=["bias"])
    with pytest.raises(InputError, match="missing input 'mask'"):
        run.arrays({"x": FEEDS["x"]}, outputs=["keys"])


def test_compiling_ahead_covers_every_group(tmp_path):
    run = onnxops.load(encoder(), unpad="mask", cache=True).compile(dims={"b": 8, "n": 16})
    run.save(tmp_path / "saved")
    (saved := onnxops.load_compiled(tmp_path / "saved", cache=False)).arrays(batch([1, 1, 2, 16, 9, 9, 9, 5], 16))
    assert saved.report().compiles == 0


def test_the_stand_in_and_the_command_line(tmp_path):
    onnx.save(model := encoder(), path := str(tmp_path / "model.onnx"))
    want, options = alone(model, FEEDS, LENGTHS), onnxops.ort.SessionOptions()
    options.add_session_config_entry("onnxops.unpad", "mask")
    session = onnxops.ort.InferenceSession(path, options)
    assert_same(session.run(None, FEEDS), want)
    assert_same(session.run(["pooled"], FEEDS, onnxops.ort.RunOptions()), want[1:2])

    np.savez(given := str(tmp_path / "in.npz"), **FEEDS)
    saved, results = str(tmp_path / "saved"), str(tmp_path / "out.npz")
    assert main(["compile", path, "--unpad", "mask", "-i", given, "-o", saved]) == 0
    assert main(["profile", path, "--unpad", "mask", "-i", given, "--iterations", "2"]) == 0
    for source in [path, "--unpad", "mask"], [saved, "--compiled"]:
        assert main(["run", *source, "-i", given, "-o", results]) == 0
        with np.load(results) as got:
            assert_same([got[info.name] for info in model.graph.output], want)
    assert main(["run", saved, "--compiled", "--unpad", "mask"]) == 2

    options.add_session_config_entry("onnxops.compiled", "1")
    assert_same(onnxops.ort.InferenceSession(saved, options).run(None, FEEDS), want)
    options.add_session_config_entry("onnxops.unpad", "x")
    with pytest.raises(Exception, match="saved with 'mask'"):
        onnxops.ort.InferenceSession(saved, options)


@pytest.mark.parametrize("dims", ["b, n|b, m|k, w|b, w, n", "?, ?|?, ?|?, ?|?, ?, ?"])
def test_a_dim_that_only_happens_to_equal_the_masks_is_left_alone(dims):
    """Every dim is 4. `other` has a batch and a length of its own, `table` has neither, and `x` has its length last."""
    mask, other, table, x = dims.split("|")
    model = parse(f"""(float[{other}] other, float[{table}] table, float[{x}] x, float[{mask}] mask)
        => (float[?, ?, ?] y, float[?, ?] echo) <int64[1] one = {{1}}> {{
        row = Unsqueeze(mask, one) masked = Mul(x, row) mixed = MatMul(table, masked)
        total = ReduceSum(other, one) shift = Unsqueeze(total, one) y = Add(mixed, shift) echo = Neg(other)
    }}""")
    feeds = {"other": normal(4, 4), "table": normal(4, 4, seed=1), "x": normal(4, 4, 4)}
    feeds["mask"] = mask_of(lengths := [2, 4, 3, 2], 4, np.float32)
    axes = {"cut": {"other": [], "x": [2], "mask": [1]}, "filled": {"y": [2], "echo": []}}
    check(onnxops.load(model, unpad="mask", cache=True), model, feeds, lengths, **axes)


def test_inputs_that_the_graph_does_not_tie_to_the_mask():
    def load(body):
        text = f"(float[] x, float[] z, int64[] mask) => (float[] pooled) <int64[1] one = {{1}}> {{ {body} }}"
        return onnxops.load(model := parse(text), unpad="mask", cache=True), model

    feeds = FEEDS | {"z": normal(4, 6, WIDTH, seed=1)}
    run, model = load("both = Add(x, z) pooled = ReduceMean(both, one)")
    check(run, model, feeds, LENGTHS, cut={"x": [1], "z": [1], "mask": [1]})
    run, _ = load("a = ReduceMean(x, one) b = ReduceMean(z, one) pooled = Add(a, b)")
    with pytest.raises(InputError, match="cannot tell whether dim 1 of 'x' or dim 1 of 'z'"):
        run.arrays(feeds)


def test_a_decoder_takes_prompts_and_refuses_a_past():
    model = parse("""(float[b, n, 4] x, float[b, past, 4] cache, float[b, total] mask) => (float[b, total, 4] tokens)
        <int64[1] two = {2}> { all = Concat<axis = 1>(cache, x) m = Unsqueeze(mask, two) tokens = Add(all, m) }""")
    run, feeds = onnxops.load(model, unpad="mask", cache=True), batch(LENGTHS, 6, np.float32)
    check(run, model, feeds | {"cache": normal(4, 0, 4)}, LENGTHS, cut={"x": [1], "cache": [], "mask": [1]})
    with pytest.raises(InputError, match="no other input with the length"):
        run.arrays(feeds | {"x": normal(4, 1, 4), "cache": normal(4, 5, 4)})


def test_strings_a_broadcast_input_and_a_fixed_batch_of_one():
    model = parse("""(string[b, n] words, float[b, n] positions, float[b, n] mask) => (string[b, n] same, float[b, n] y)
        { same = Identity(words) y = Add(positions, mask) }""")
    feeds = {"words": [["a", "b"], ["c", "d"]], "positions": [[10, 20]], "mask": [[1, 0], [1, 1]]}
    got = onnxops.load(model, unpad="mask", cache=True).arrays(feeds)
    assert (got["same"].tolist(), got["y"].tolist()) == ([["a", ""], ["c", "d"]], [[11, 0], [11, 21]])
    model = parse("(float[1, n] x, float[1, n] mask) => (float[1, ?] y) { y = Softmax(x) }")
    got = onnxops.load(model, unpad="mask", cache=True).arrays({"x": [[3, 3, 3]], "mask": [[1, 1, 0]]})
    assert got["y"].tolist() == [[0.5, 0.5, 0]]


@pytest.mark.parametrize(
    "signature, name, message",
    [
        ("(float[b, n] mask) => (float[b, n] y)", "musk", "inputs are 'mask'"),
        ("(float[b, n] mask) => (float[b, n] y)", True, "unpad must be the name"),
        ("(float[b, n, 1] mask) => (float[b, n, 1] y)", "mask", r"shape \[batch, length\]"),
        ("(float[b, 8] mask) => (float[b, 8] y)", "mask", "length is fixed"),
        ("(float[2, n] mask) => (float[2, n] y)", "mask", "batch is fixed"),
        ("(float[b, n] mask) => (float y)", "mask", "batch dim in each output"),
    ],
)
def test_load_refuses(signature, name, message):
    with pytest.raises(InputError, match=message):
        onnxops.load(parse(signature + " { y = Neg(mask) }"), unpad=name)


@pytest.mark.parametrize("lengths", [[3, 6, 1, 3], [5, 5, 5], [1, 1], [4]])
@pytest.mark.parametrize(
    "body",
    [
        "y = Concat<axis = 1>(x, x)",
        "y = Slice(x, zero, end, one, two)",  # half the length
        "y = Slice(x, zero, two, one)",  # the length, but at most 2
        "y = Flatten<axis = 2>(x)",
        "y = ReduceSum(x, zero)",
        "flat = ReduceSum<keepdims = 0>(x, one) t = Transpose(flat) y = MatMul(flat, t)",
    ],
)
def test_a_call_refuses_outputs_that_cannot_be_filled(body, lengths):
    constants = "<int64[1] zero = {0}, int64[1] one = {1}, int64[1] two = {2}, int64[1] end = {99}>"
    model = parse(f"(float[b, n, 4] x, int64[b, n] mask) => (float[] y) {constants} {{ {body} }}")
    with pytest.raises(InputError, match="unpad needs .*'y'"):
        onnxops.load(model, unpad="mask", cache=True).arrays(batch(lengths, 6))


def test_what_cannot_drop_padding_says_so():
    run = onnxops.load(encoder(), unpad="mask", cache=True)
    tensors = {name: Tensor(x) for name, x in FEEDS.items()}
    for attempt in run.stream, lambda: run(tensors), lambda: run.frozen(tensors):
        with pytest.raises(InputError, match="cannot drop padding"):
            attempt()
    with pytest.raises(InputError, match="'b' is 4 in 'mask', and 3 in 'x'"):
        run.arrays(FEEDS | {"x": FEEDS["x"][:3]})
    with pytest.raises(InputError, match="validate takes no unpad"):
        onnxops.validate(encoder(), FEEDS, unpad="mask")


def test_a_length_that_only_the_masked_input_fixes_is_refused():
    model = parse("(float[b, 6, 4] x, int64[b, n] mask) => (float[b, 6, 4] y) { y = Neg(x) }")
    with pytest.raises(InputError, match="'x' along with 'mask': its length is fixed"):
        onnxops.load(model, unpad="mask", cache=True).arrays(FEEDS)


def test_a_model_that_needs_a_least_length():
    model = parse("""(float[b, n, 4] x, int64[b, n] mask) => (float[] pooled) <int64 fifth = {4}>
        { pooled = Gather<axis = 1>(x, fifth) }""")
    check(onnxops.load(model, unpad="mask", cache=True), model, batch([5, 6], 6), [5, 6])


def test_a_declared_shape_that_is_true_of_one_length_only_is_not_believed():
    model = parse("(float[b, n, 4] x, int64[b, n] mask) => (float[b, 4] y) { y = Flatten<axis = 2>(x) }")
    run = onnxops.load(model, unpad="mask", cache=True)
    for lengths in [1, 1, 1], [1, 1, 1, 2], [1, 1, 1]:
        with pytest.raises(InputError, match="unpad needs .*'y'"):
            run.arrays(batch(lengths, 6))


def test_an_unnamed_dim_that_may_be_the_batch_is_refused():
    text = """(float[b, n, 4] x, float[%s, 1, 4] shift, int64[b, n] mask) => (float[b, n, 4] tokens)
        <int64[1] zero = {0}> { rows = Shape<end = 1>(x) own = Slice(shift, zero, rows) tokens = Add(x, own) }"""
    feeds = FEEDS | {"shift": normal(4, 1, 4, seed=1)}
    with pytest.raises(InputError, match="whether dim 0 of 'shift' is the batch"):
        onnxops.load(parse(text % "?"), unpad="mask", cache=True).arrays(feeds)
    run = onnxops.load(model := parse(text % "b"), unpad="mask", cache=True)
    check(run, model, feeds, LENGTHS, cut={"x": [1], "mask": [1], "shift": []})


def test_one_name_for_every_dim_ties_none_of_them():
    model = parse("(float[d, d, 4] x, int64[d, d] mask) => (float[d, d, 4] tokens) { tokens = Softmax<axis = 1>(x) }")
    check(onnxops.load(model, unpad="mask", cache=True), model, FEEDS, LENGTHS)
