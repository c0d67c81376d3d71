"""Ops that rearrange elements or make tensors from shapes."""

import numpy as np
import pytest
from support import check, check_op, ints, make_model, node, normal

import onnxops

BIG = 2**63 - 1


def counting(shape, dtype):
    x = np.arange(np.prod(shape, dtype=int)).reshape(shape)
    return x.astype(str).astype(object) if dtype is object else x.astype(dtype)


@pytest.mark.parametrize("shape, dtype", [((2, 1, 3), "f4"), ((2, 1, 3), object), ((0, 1, 3), "i8"), ((3, 1, 2), "?")])
def test_views_against_numpy(shape, dtype):
    x = counting(shape, dtype)
    cases = [
        ("Reshape", ints(0, -1), {}, x.reshape(shape[0], shape[2])),
        ("Squeeze", None, {}, x.squeeze()),
        ("Squeeze", ints(-2), {}, x[:, 0]),
        ("Unsqueeze", ints(-1, 0), {}, x[None, ..., None]),
        ("Flatten", None, {"axis": -1}, x[:, 0]),
        ("Flatten", None, {"axis": 3}, x.reshape(x.size, 1)),
        ("Transpose", None, {}, x.T),
        ("Transpose", None, {"perm": [1, 2, 0]}, x.transpose(1, 2, 0)),
        ("Expand", ints(2, 1, 4, 1), {}, np.tile(x, (2, 1, 4, 1))),
        ("Tile", ints(2, 3, 1), {}, np.tile(x, (2, 3, 1))),
        ("Tile", ints(1, 0, 2), {}, np.tile(x, (1, 0, 2))),
        ("Concat", x, {"axis": -1}, np.concatenate([x, x], -1)),
        ("Shape", None, {"start": -2, "end": 9}, ints(*shape[1:])),
        ("Size", None, {}, np.array(x.size)),
    ]
    nodes = [
        node(op, "x" if second is None else f"x w{at}", f"y{at}", **attrs)
        for at, (op, second, attrs, _) in enumerate(cases)
    ]
    weights = {f"w{at}": case[1] for at, case in enumerate(cases) if case[1] is not None}
    model = make_model(nodes, {"x": x}, [n.output[0] for n in nodes], weights)
    check(model, {"x": x}, oracle=[case[3] for case in cases])


@pytest.mark.parametrize("dtype, count", [("f4", 12), (object, 200)])
def test_slice_clamps_as_the_spec_says(dtype, count):
    rng, x = np.random.default_rng(count), counting((5, 2), dtype)
    nodes, weights, want = [], {"axes": ints(-2)}, []
    for at in range(count):
        start, end = rng.choice([-BIG - 1, -7, -5, -2, -1, 0, 1, 4, 5, 9, BIG], 2).tolist()
        step = rng.choice([-BIG, -3, -2, -1, -1, 1, 1, 2, 7, BIG]).item()
        weights |= {f"s{at}": ints(start), f"e{at}": ints(end), f"t{at}": ints(step)}
        nodes.append(node("Slice", f"x s{at} e{at} axes t{at}", f"y{at}"))
        start, end = (bound + 5 * (bound < 0) for bound in (start, end))
        back = step < 0
        want.append(x[list(range(min(max(start, 0), 5 - back), min(max(end, -back), 5 - back), step))])
    check(make_model(nodes, {"x": x}, [n.output[0] for n in nodes], weights), {"x": x}, oracle=want)


def test_slice_of_an_empty_axis_backwards():
    check_op("Slice", normal(0, 2), ints(-1), ints(-BIG), ints(0), ints(-1), oracle=[normal(0, 2)])


X = counting((2, 1, 4), "f4")


@pytest.mark.parametrize(
    "op, opset, inputs, attrs, want",
    [
        ("Reshape", 1, [X], {"shape": [4, -1]}, [X.reshape(4, 2)]),
        ("Slice", 9, [X], {"starts": [1], "ends": [99], "axes": [2]}, [X[..., 1:]]),
        ("Squeeze", 11, [X], {"axes": [-2]}, [X[:, 0]]),
        ("Unsqueeze", 1, [X], {"axes": [0]}, [X[None]]),
        ("Split", 2, [X], {"axis": 2, "split": [1, 3]}, [X[..., :1], X[..., 1:]]),
        ("Split", 13, [X], {}, [X[:1], X[1:]]),
        ("Split", 13, [X, ints(0, 2)], {}, [X[:0], X]),
        ("Split", 18, [X], {"axis": -1, "num_outputs": 3}, [X[..., :2], X[..., 2:], X[..., :0]]),
        ("Concat", 1, [X, X], {}, [np.tile(X, (1, 2, 1))]),
        ("Concat", 13, [X[:0], *[X] * 9], {"axis": 0}, [np.tile(X, (9, 1, 1))]),
        ("Tile", 1, [X, np.float32(2), np.float32(1)], {}, [np.tile(X, (1, 2, 1))]),
        ("Reshape", 14, [X[:0], ints(4, 0)], {"allowzero": 1}, [normal(4, 0)]),
        ("Reshape", 21, [X[:1, :, :1], ints()], {"one_size": "a scalar has one element"}, [X[0, 0, 0]]),
        ("ConstantOfShape", 9, [ints(2, 0)], {}, [normal(2, 0)]),
        ("ConstantOfShape", 9, [ints()], {}, [np.float32(0)]),
        ("Constant", 12, [], {"value_strings": ["a"]}, [np.array(["a"], object)]),
    ],
)
def test_versions_and_edges(op, opset, inputs, attrs, want):
    second = {0: counting((2, 3, 4), "f4")} if op == "Split" else None  # the reference takes splits that do not fit
    check_op(op, *inputs, outputs=len(want), opset=opset, oracle=want, second=second, **attrs)


@pytest.mark.parametrize("op, attrs", [("DepthToSpace", {}), ("DepthToSpace", {"mode": "CRD"}), ("SpaceToDepth", {})])
@pytest.mark.thorough
def test_blocks(op, attrs):
    check_op(op, normal(2, 8, 2, 4), blocksize=2, **attrs)


@pytest.mark.parametrize(
    "bounds", [ints(9, 2, -3), ints(3, 3, 1), ints(1, 5, -1), np.float32([0.5, 2, 0.4]), np.int16([-3, 4, 2])]
)
def test_range(bounds):
    check_op("Range", *bounds, place="host" if bounds.dtype.kind == "f" else "compiled")


@pytest.mark.parametrize(
    "op, inputs, attrs, message",
    [
        ("Reshape", [X, ints(3, -1)], {}, "cannot reshape"),
        ("Reshape", [X, ints(-1, -1)], {}, "not a valid shape"),
        ("Squeeze", [X, ints(0)], {}, "size 1"),
        ("Unsqueeze", [X, ints(0, -5)], {}, "twice"),
        ("Transpose", [X], {"perm": [0, 1]}, "does not fit"),
        ("Expand", [X, ints(3)], {}, "do not broadcast"),
        ("Expand", [X, ints(2**50, 1, 1, 1)], {}, "memory"),
        ("Tile", [X, ints(2)], {}, "do not fit"),
        ("Slice", [X, ints(0), ints(1), ints(0), ints(0)], {}, "step is 0"),
        ("Split", [X, ints(3)], {}, "cannot split"),
        ("Concat", [X, X[:1]], {"axis": 2}, "differ"),
        ("Flatten", [X], {"axis": 4}, "out of range"),
        ("Range", ints(0, 1, 0), {}, "delta is 0"),
        ("DepthToSpace", [normal(1, 3, 1, 1)], {"blocksize": 2}, "cannot spread"),
    ],
)
def test_bad_arguments(op, inputs, attrs, message):
    with pytest.raises(onnxops.OnnxError, match=message):
        check_op(op, *inputs, oracle=[], **attrs)
