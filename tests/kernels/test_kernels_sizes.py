"""Sizes that a plan measures as it runs, against onnxruntime. In this folder, they also run between guard pages."""

import os

import numpy as np
import pytest
from onnx import parser
from support import DEVICE, check, ints, normal
from support.random_loops import random_loop

import onnxops

pytestmark = pytest.mark.skipif(bool(DEVICE), reason="plans are the CPU's")


def model_of(text):
    return parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> test {text}')


def in_one_plan(text, *feeds):
    """Checks the answers, and that one plan with no node on the host gave them all."""
    run = check(model_of(text), *feeds, paths=["compiled"])
    for one in feeds:
        run.arrays(one)
        assert list(run.report().placement) == ["compiled"]
    assert run.report().compiles <= 1 and "measure" in [kernel.name for kernel in run.report().kernels]
    return run


@pytest.mark.parametrize("seed", range(int(os.environ.get("TEST_GRAPHS", "4").rpartition(":")[2])))
def test_random_loops(seed):
    model, feeds = random_loop(seed)
    check(model, *feeds, paths=["compiled"], rtol=0, atol=0)


def test_selections_and_their_readers():
    text = """(float[A,B] x, float low) => (places, kept, columns, count, total) <int64[1] zero = {0}> {
        mask = Greater(x, low)  places = NonZero(mask)  tuples = Transpose(places)  kept = GatherND(x, tuples)
        top = Gather(mask, zero)  wanted = Squeeze(top, zero)  columns = Compress<axis = 1>(x, wanted)
        count = Shape(kept)  total = ReduceSum(kept) }"""
    cases = [((5, 7), 0), ((3, 2), 9), ((40, 61), -9), ((1, 1), -9), ((90, 33), 2)]
    in_one_plan(text, *({"x": normal(*shape), "low": np.array(low, "f4")} for shape, low in cases))


BAGS = """(int64[N] ids, int64[B] offsets, float[V,5] table) => (y)
    <int64[1] zero = {0}, int64[1] one = {1}, int64[1] step = {STEP}, bool yes = {1}> {
    bounds = Size(offsets)  less = Constant<value_int = 1>()  n = Sub(bounds, less)
    y = Loop(n, yes) <body = bag(int64 i, bool c) => (more, sum) {
        more = Identity(c)  at = Unsqueeze(i, zero)  next = Add(at, one)
        start = Gather(offsets, at)  end = Gather(offsets, next)  some = Slice(ids, start, end, zero, step)
        rows = Gather(table, some)  sum = ReduceSum<keepdims = 0>(rows, zero) }> }"""


@pytest.mark.parametrize("step", [1, -2])
def test_a_slice_is_clamped_whatever_its_bounds(step):
    bounds = ints(0, 3, 3, 4, 9, 2, -1, -4, -99, 99, -(2**62), 2**62, 7, 0)
    feeds = [{"ids": np.arange(n) % 6, "offsets": bounds, "table": normal(6, 5)} for n in (9, 1, 0, 3000)]
    in_one_plan(BAGS.replace("STEP", str(step)), *feeds)


def test_an_error_names_the_measured_size():
    text = """(float[N] x, int64 at) => (y) <float zero = {0}> {
        up = Greater(x, zero)  kept = Compress(x, up)  y = Gather(kept, at) }"""
    run = in_one_plan(text, {"x": np.float32([1, -1, 2]), "at": np.array(1)})
    with pytest.raises(onnxops.NodeError, match=r"index 2 is out of range \[-2, 1\]"):
        run.arrays({"x": np.float32([1, -1, 2]), "at": np.array(2)})
    with pytest.raises(onnxops.NodeError, match="'y'.* out of range"):
        run.arrays({"x": np.float32([-1, -1, -2]), "at": np.array(0)})


def test_a_state_grows_under_branches_that_read_its_end():
    text = """(int64[T] x) => (y) <int64[1] zero = {0}, int64[1] back = {-1}, int64[0] none = {}, bool yes = {1}> {
        n = Size(x)
        y = Loop(n, yes, none) <body = step(int64 i, bool c, s) => (more, t) {
            more = Identity(c)  at = Unsqueeze(i, zero)  token = Gather(x, at)  length = Shape(s)
            some = Greater(length, zero)
            again = If(some) <then_branch = a() => (p) { last = Gather(s, back)  p = Equal(last, token) },
                else_branch = b() => (q) { q = Less(token, token) }>
            t = If(again) <then_branch = d() => (u) { u = Identity(s) },
                else_branch = e() => (v) { v = Concat<axis = 0>(s, token) }> }> }"""
    in_one_plan(text, *({"x": np.random.default_rng(n).integers(0, 3, n)} for n in (9, 1, 1200)))


def test_a_decoder_attends_to_all_that_it_has_made():
    text = """(int64 n, float[B,1,8] x, float[20,8] places) => (y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[1] back = {-1}, int64[1] end = {99}, bool yes = {1}> {
        y = Loop(n, yes, x) <body = step(int64 i, bool c, s) => (more, t) {
            more = Identity(c)  length = Shape<start = 1, end = 2>(s)  used = Slice(places, zero, length)
            h = Add(s, used)  keys = Transpose<perm = [0, 2, 1]>(h)  scores = MatMul(h, keys)
            weights = Softmax(scores)  all = MatMul(weights, h)  new = Slice(all, back, end, one)
            t = Concat<axis = 1>(s, new) }> }"""
    feeds = [{"n": np.array(n), "x": normal(b, 1, 8), "places": normal(20, 8)} for n, b in [(9, 2), (20, 3), (0, 2)]]
    run = in_one_plan(text, *feeds)
    with pytest.raises(onnxops.NodeError, match="broadcast"):  # there are only 20 places
        run.arrays(feeds[0] | {"n": np.array(21)})


def test_a_list_of_pieces_of_any_length_is_concatenated():
    text = """(float[B,T] x, int64[N] lengths) => (y) <int64[1] zero = {0}, int64[1] one = {1}, bool yes = {1}> {
        n = Size(lengths)  none = SequenceEmpty()
        all = Loop(n, yes, none) <body = step(int64 i, bool c, s) => (more, t) {
            more = Identity(c)  at = Unsqueeze(i, zero)  end = Gather(lengths, at)
            piece = Slice(x, zero, end, one)  t = SequenceInsert(s, piece) }>
        y = ConcatFromSequence<axis = 1>(all) }"""
    in_one_plan(text, *({"x": normal(2, 5), "lengths": lengths} for lengths in (ints(2, 0, 9, 1), ints(0, 3))))
    check(model_of(text), {"x": normal(2, 5), "lengths": ints(0, 0)}, paths=["compiled"])


def test_a_call_that_breaks_an_assumption_is_right_and_the_next_is_compiled_again():
    """The two lengths are assumed to be equal, but one of 1 broadcasts."""
    text = """(float[N] x, int64[K,2] ends) => (y) <int64[1] zero = {0}, int64[2] both = {1, 1}, bool yes = {1}> {
        n = Shape<end = 1>(ends)
        y = Loop(n, yes) <body = step(int64 i, bool c) => (more, sum) {
            more = Identity(c)  pair = Gather(ends, i)  p, q = Split(pair, both)
            a = Slice(x, zero, p)  b = Slice(x, zero, q)  terms = Mul(a, b)  sum = ReduceSum(terms) }> }"""
    usual, odd = ({"x": normal(9), "ends": np.array([[3, 3], last])} for last in ([5, 5], [4, 1]))
    assert "host" in check(model_of(text), usual, odd, odd, paths=["compiled"]).report().placement
    assert "host" not in check(model_of(text), odd, usual, paths=["compiled"]).report().placement
