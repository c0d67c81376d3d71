"""Changes of layout, norms that keep theirs, scatters of whole rows and tables of bytes, against onnxruntime."""

import numpy as np
import pytest
from onnx.parser import parse_node
from support import DEVICE, check, ints, make_model, normal

pytestmark = pytest.mark.skipif(bool(DEVICE), reason="the kernels are the CPU's")


def compiled(lines, *feeds, outputs=("y",), atol=None, **weights):
    model = make_model(list(map(parse_node, lines)), feeds[0], outputs, weights, dynamic=True)
    return check(model, *feeds, paths=["compiled"], atol=atol).report()


def images(*shapes):
    return [{"x": normal(*shape)} for shape in shapes]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_transposed_operands_of_any_size(dtype):
    shapes = (2, 40, 70), (3, 16, 64), (2, 33, 129), (2, 3, 5), (2, 100, 17), (2, 0, 9)
    feeds = [{"x": (9 * normal(n, h, w)).astype(dtype), "z": (9 * normal(n, w, h)).astype(dtype)} for n, h, w in shapes]
    compiled(["t = Transpose<perm=[0, 2, 1]>(x)", "s = Sub(z, t)", "y = Mul(s, t)"], *feeds)


@pytest.mark.parametrize(("dtype", "channels"), [(np.float32, 3), (np.uint8, 3), (np.int32, 2), (np.float32, 4)])
def test_a_few_channels_go_last(dtype, channels):
    x, z = abs(9 * normal(2, channels, 5, 37)).astype(dtype), np.arange(channels, dtype=dtype)
    lines = ["t = Transpose<perm=[0, 2, 3, 1]>(x)", "y = Add(t, z)"]
    report = check(
        make_model(list(map(parse_node, lines)), {"x": x}, weights={"z": z}), {"x": x}, paths=["compiled"]
    ).report()
    assert "FOR_UNROLLED" in report.kernels[-1].source


def test_a_network_that_ends_by_enlarging_transposes_the_smaller_image():
    lines = ["c = Conv(x, w)", 'y = Resize<mode="linear">(c, , scales)']
    weights = dict(w=normal(21, 3, 1, 1), scales=np.float32([1, 1, 4, 3]))
    report = compiled(lines, *images((2, 3, 9, 11), (3, 3, 20, 7)), atol=1e-5, **weights)
    assert ["IN_TILES" in kernel.source for kernel in report.kernels[-2:]] == [True, False]


def test_a_transposed_operand_in_an_epilogue():
    lines = ["t = Transpose(z)", "p = MatMul(x, w)", "y = Sub(p, t)"]
    report = compiled(lines, *({"x": normal(m, 8), "z": normal(150, m)} for m in (45, 7, 300)), w=normal(8, 150))
    assert [kernel.name for kernel in report.kernels] == ["matmul"]


@pytest.mark.parametrize(("groups", "shape"), [(4, (2, 3, 9, 11)), (1, (2, 3, 60, 50))])
@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_group_norm_between_convolutions_copies_nothing(groups, shape, spelled_out):
    norm = [f"n = GroupNormalization<num_groups={groups}>(c, scale, bias)"]
    if spelled_out:
        norm = ["g = Reshape(c, rows)", "i = InstanceNormalization(g, each, each)", "s = Shape(c)", "n = Reshape(i, s)"]
    weights = dict(w=normal(32, 3, 1, 1), b=normal(32) + 5, v=normal(16, 32, 1, 1) / 6)
    weights |= dict(rows=ints(0, groups, -1), each=normal(groups), scale=normal(32), bias=normal(32, seed=1))
    lines = ["c = Conv(x, w, b)", *norm, "y = Conv(n, v)"]
    names = [kernel.name[:4] for kernel in compiled(lines, *images(shape, (3, 3, 5, 7)), atol=1e-4, **weights).kernels]
    assert names[1:5] == ["matm", "mome", "map_", "matm"]


def test_a_reshape_that_undoes_another_finds_the_elements():
    lines = ["t = Transpose<perm=[0, 2, 1]>(x)", "f = Flatten(t)", "y = Reshape(f, back)", "z = Reshape(f, other)"]
    compiled(lines, *images((2, 4, 6), (3, 4, 6)), outputs="yz", back=ints(0, 3, 2, 4), other=ints(0, 4, 6))


@pytest.mark.parametrize("reduction", ["add", "max", "none"])
@pytest.mark.parametrize("axis", [0, 1])
def test_a_scatter_by_a_repeated_index_moves_rows(axis, reduction):
    def feeds(rows, count):
        rng, lead = np.random.default_rng(rows), (2,) * axis
        at = rng.permutation(rows)[:count] if reduction == "none" else rng.integers(-rows, rows, count)
        at = np.stack([at, at[::-1]]) if axis else at
        return {"x": normal(*lead, rows, 40), "at": at[..., None], "u": normal(*lead, count, 40, seed=1)}

    lines = ["s = Shape(u)", "i = Expand(at, s)", f'y = ScatterElements<axis={axis}, reduction="{reduction}">(x, i, u)']
    compiled(lines, feeds(2001, 1900), feeds(9, 4))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_a_function_of_a_byte_is_looked_up(dtype):
    x = np.random.default_rng(0).integers(0, 256, (3, 1000), np.uint8).view(dtype)
    lines = [
        "f = DequantizeLinear(x, step, zero)",
        "s = Sigmoid(f)",
        "m = Mul(f, s)",
        "c = Concat<axis=1>(m, other)",
        "y = QuantizeLinear(c, step, zero)",
        "t = Tanh(other)",
        "g = DequantizeLinear(x, step)",
        "e = Exp(g)",
        "z = Add(e, t)",
    ]
    feeds = [{"x": x[:rows], "other": normal(rows, 1)} for rows in (3, 2)]
    report = compiled(lines, *feeds, outputs="yz", step=np.float32(0.03), zero=np.array(100, dtype))
    assert report.fusions["table"] == 2 and report.fusions["quantize before concat"] == 1
