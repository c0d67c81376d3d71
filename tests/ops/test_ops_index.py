"""Gather and its kin, against numpy and onnxruntime."""

import ml_dtypes
import numpy as np
import pytest
from onnx.parser import parse_model
from support import by_reference, check, check_op, ints, make_model, node, normal
from tinygrad import GlobalCounters, Tensor, TinyJit

import onnxops

KINDS = [np.float32, np.int64, np.bool_, np.float16, np.uint8, object]


def drawn(rng, shape, dtype):
    values = np.asarray(rng.integers(0, 2 if dtype is np.bool_ else 100, shape))
    return values.astype(str).astype(object) if dtype is object else values.astype(dtype)


@pytest.mark.parametrize("seed", range(6))
def test_gathers_with_negative_indices(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(1, 5, rng.integers(1, 4))
    axis, depth = int(rng.integers(-len(shape), len(shape))), rng.integers(1, len(shape) + 1)
    extents = rng.integers(1, shape + 1)
    extents[axis] = 5
    feeds = {
        "x": drawn(rng, shape, KINDS[seed]),
        "i": np.asarray(rng.integers(-shape[axis], shape[axis], (2, 3)[: seed % 3]), ["i4", "i8"][seed % 2]),
        "e": rng.integers(-shape[axis], shape[axis], extents),
        "n": rng.integers(-shape[:depth], shape[:depth], (3, depth)),
    }
    nodes = [
        node("Gather", "x i", "a", axis=axis),
        node("GatherElements", "x e", "b", axis=axis),
        node("GatherND", "x n", "c"),
    ]
    want = [np.asarray(feeds["x"].take(feeds["i"], axis), KINDS[seed])]
    want += by_reference(make_model(nodes[2:], feeds, "c"), feeds)
    cropped = feeds["x"][tuple(slice(None if a == axis % len(shape) else n) for a, n in enumerate(extents))]
    want.insert(1, np.take_along_axis(cropped, feeds["e"], axis))
    check(make_model(nodes, feeds, "abc", opset=[12, 13, 21][seed % 3]), feeds, oracle=want)


@pytest.mark.thorough
def test_gather_nd_with_batch_dims():
    check_op("GatherND", normal(2, 3, 4, 2), np.arange(-4, 2).reshape(2, 3, 1), batch_dims=2)


@pytest.mark.thorough
def test_gather_keeps_special_values_and_narrow_types():
    for x in [
        np.array([np.nan, np.inf, 1, -np.inf], np.float32),
        np.arange(4).astype(ml_dtypes.bfloat16),
        np.arange(4).astype(ml_dtypes.float8_e4m3fn),
    ]:
        check_op("Gather", x, ints(2, -1, 0), oracle=[x[[2, -1, 0]]])


@pytest.mark.parametrize("shape, indices", [((0, 3), ints()), ((3, 0), ints(1)), ((3, 2), ints().reshape(2, 0))])
def test_gather_with_no_elements(shape, indices):
    check_op("Gather", normal(*shape), indices)


@pytest.mark.parametrize(
    "op, indices",
    [("Gather", ints(3)), ("Gather", ints(-4)), ("GatherND", ints(0, 2)), ("GatherElements", ints(0, 3).reshape(1, 2))],
)
def test_an_index_out_of_range_is_an_error(op, indices):
    with pytest.raises(onnxops.NodeError, match="out of range"):
        check_op(op, normal(3, 2), indices, oracle=[])


def test_a_lookup_and_its_gradient_cost_the_rows_read():
    feeds = {"x": normal(65536, 4), "i": ints(*range(-50, 50), 7)}
    run = onnxops.load(make_model([node("Gather", "x i")], feeds), device="CPU")
    x = Tensor(feeds["x"], device="CPU").realize()
    y = run({"x": x, "i": Tensor(feeds["i"], device="CPU")})["y"]
    (grad,) = y.sum().gradient(x)
    GlobalCounters.reset()
    np.testing.assert_array_equal(y.numpy(), feeds["x"][feeds["i"]])
    assert GlobalCounters.global_ops < 20 * y.numel()
    np.testing.assert_array_equal(grad.numpy()[:, 0], np.bincount(feeds["i"] % 65536))
    assert GlobalCounters.global_ops < 20 * x.numel()


def test_gather_under_tinyjit():
    x = normal(300, 2)
    run = onnxops.load(make_model([node("Gather", "x i")], {"i": ints(0, 0)}, weights={"x": x}), device="CPU")
    step = TinyJit(lambda i: run({"i": i})["y"].realize())
    for call in range(4):
        np.testing.assert_array_equal(step(Tensor(ints(call, -call), device="CPU")).numpy(), x[[call, -call]])


@pytest.mark.parametrize("opset, negative", [(9, [0, 0, 0]), (11, [0, 0, 1])])
def test_one_hot_counts_from_the_end_since_opset_11(opset, negative):
    want = np.where(np.array([[0, 1, 0], negative, [0, 0, 0]]).T, np.inf, 2).astype(np.float32)
    check_op(
        "OneHot", np.float32([1.7, -1, 3]), np.float32(3), np.float32([2, np.inf]), axis=0, opset=opset, oracle=[want]
    )


@pytest.mark.parametrize("upper, k", [(1, None), (0, -1), (1, 2**40)])
def test_trilu_selects_and_does_not_multiply(upper, k):
    x = np.full((2, 3, 4), -np.inf, np.float32)
    check_op("Trilu", x, k, upper=upper)


def test_eye_like():
    check_op("EyeLike", normal(3, 4), k=-1, dtype=7, place="host")


@pytest.mark.parametrize("batch_axis, dtype", [(0, np.float32), (1, np.int32), (1, object)])
def test_reverse_sequence(batch_axis, dtype):
    x = drawn(np.random.default_rng(0), (3, 3, 2), dtype)
    check_op("ReverseSequence", x, ints(3, 1, 2), batch_axis=batch_axis, time_axis=1 - batch_axis)


@pytest.mark.parametrize("jit", [False, True])
def test_no_index_fits_an_empty_table(jit):
    feeds = {"x": np.zeros((0, 2), np.float32), "at": np.zeros((3, 1), np.int64)}
    run = onnxops.load(make_model([node("GatherND", "x at")], feeds), jit=jit)
    with pytest.raises(onnxops.NodeError, match="out of range"):
        run.arrays(feeds)


def test_a_range_that_takes_no_memory_is_read_at_places_that_come_from_data():
    model = parse_model("""<ir_version: 10, opset_import: ["": 21]>
        g (float[n] x, int64[k] at) => (int64[] taken, int64[] elements, int64 total, int64[] sums) {
        zero = Constant<value_int = 0>() three = Constant<value_int = 3>() step = Constant<value_int = 2>()
        length = Size(x) end = Mul(length, three) counted = Range(three, end, step)
        taken = Gather(counted, at) elements = GatherElements(counted, at)
        total, sums = Scan<num_scan_inputs = 1, body = b (int64 sum, int64 item) => (int64 next, int64 kept)
            { next = Add(sum, item) kept = Identity(next) }>(zero, counted)
    }""")
    check(model, *({"x": normal(n), "at": ints(2, 0, -1, 1)[:k]} for n, k in [(4, 3), (9, 4), (200, 2)]))
