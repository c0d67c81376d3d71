"""Convolutions, against onnxruntime and the spec's formulas."""

import numpy as np
import pytest
from support import by_onnxruntime, by_reference, check_op, ints, normal
from support.older import needs_new_onnx

import onnxops
from onnxops.ops.lib.window import Pooling


def draw_window(rng, rank):
    def draw(low, high, count=rank):
        return rng.integers(low, high + 1, count).tolist()

    attrs = {"kernel_shape": draw(1, 3), "strides": draw(1, 3)}
    if rng.random() < 0.3:
        return attrs | {"auto_pad": str(rng.choice(["SAME_UPPER", "SAME_LOWER", "VALID"]))}
    return attrs | {"pads": draw(0, 2, 2 * rank), "dilations": draw(1, 2)}


@pytest.mark.parametrize("seed", [0, 2, 3])
def test_conv(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 4
    attrs, group = draw_window(rng, rank), int(rng.integers(1, 4))
    check_op(
        "Conv",
        normal(2, 2 * group, *rng.integers(5, 8, rank)),
        normal(3 * group, 2, *attrs["kernel_shape"]),
        normal(3 * group) if seed % 2 else None,
        group=group,
        opset=int(rng.choice([7, 11, 22])),
        **attrs,
    )


@pytest.mark.parametrize("seed", [1, 3])
def test_conv_transpose(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    attrs, group, sizes = draw_window(rng, rank), int(rng.integers(1, 3)), rng.integers(5, 8, rank)
    if "SAME" in attrs.get("auto_pad", ""):  # onnxruntime's output is too short where the stride exceeds the kernel
        attrs["kernel_shape"] = np.maximum(attrs["kernel_shape"], attrs["strides"]).tolist()
    elif seed % 4 == 3:
        attrs["output_shape"] = ((sizes - 1) * attrs["strides"] + attrs["kernel_shape"] - 1).tolist()
    else:
        attrs["output_padding"] = [int(rng.integers(stride)) for stride in attrs["strides"]]
    check_op(
        "ConvTranspose",
        normal(2, 2 * group, *sizes),
        normal(2 * group, 3, *attrs["kernel_shape"]),
        normal(3 * group),
        group=group,
        opset=int(rng.choice([7, 11, 22])),
        **attrs,
    )


@pytest.mark.parametrize("seed", range(2))
@needs_new_onnx  # an old reference gives ConvInteger other shapes
@pytest.mark.thorough
def test_quantized_conv(seed):
    rng, rank, kind = np.random.default_rng(seed), 1 + seed % 2, (np.uint8, np.int8)[seed % 2]
    attrs = draw_window(rng, rank)
    x = rng.integers(0, 256, (2, 4, *rng.integers(5, 8, rank))).astype(kind)
    w = rng.integers(-60, 60, (6, 2, *attrs["kernel_shape"])).astype(np.int8)
    check_op(
        "ConvInteger",
        x,
        w.astype(np.uint8),
        kind(7),
        np.uint8(3),
        group=2,
        oracle=by_reference,
        place="generated",
        **attrs,
    )
    check_op(
        "QLinearConv",
        x,
        np.float32(0.25),
        kind(7),
        w,
        np.float32(2.0 ** -rng.integers(1, 5, 6)),
        np.zeros(6, np.int8),
        np.float32(4),
        kind(9),
        rng.integers(-99, 99, 6, np.int32),
        group=2,
        place="generated",
        **attrs,
    )


@pytest.mark.parametrize("seed", range(2))
def test_col2im(seed):
    rng, rank = np.random.default_rng(seed), 2 + seed % 2
    attrs, image = draw_window(rng, rank), rng.integers(5, 8, rank)
    attrs.pop("auto_pad", None)
    block = attrs.pop("kernel_shape")
    count = np.prod([axis.output for axis in Pooling(kernel_shape=block, **attrs).window([1, 1, *image])])
    check_op(
        "Col2Im",
        normal(2, 2 * np.prod(block), count),
        image,
        ints(*block),
        oracle=by_onnxruntime if rank == 2 else by_reference,
        **attrs,
    )  # onnxruntime is wrong in 3-D


def test_same_padding_counts_dilation_and_is_never_negative():
    for size, kernel, stride, dilation in np.ndindex(9, 4, 4, 3):
        size, kernel, stride, dilation = size + 1, kernel + 1, stride + 1, dilation + 1
        output = -(-size // stride)
        total = max((output - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
        attrs = Pooling(kernel_shape=[kernel], strides=[stride], dilations=[dilation], auto_pad="SAME_LOWER")
        (axis,) = attrs.over([size])
        assert (axis.output, axis.before, axis.after) == (output, total - total // 2, total // 2)


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
def test_same_padding_crops_nothing_when_the_stride_exceeds_the_kernel(auto_pad):
    """As in TensorFlow, whose models these are. onnxruntime skips the first elements."""
    x, w, attrs = normal(1, 1, 8), np.ones((1, 1, 1), np.float32), {"auto_pad": auto_pad, "strides": [4]}

    def every_fourth(model, feeds):
        return [feeds["x0"][..., ::4]]

    def spread_out(model, feeds):
        return [np.kron(feeds["x0"], np.float32([1, 0, 0, 0]))]

    check_op("Conv", x, w, constant=[1], oracle=every_fourth, **attrs)
    check_op("ConvTranspose", x, w, constant=[1], oracle=spread_out, **attrs)
    for pool in "MaxPool", "AveragePool":
        check_op(pool, x, kernel_shape=[1], oracle=every_fourth, **attrs)


@pytest.mark.thorough
def test_half_precision_products_do_not_overflow():
    x, w = np.float16([[[300, 300, 1]]]), np.float16([[[300, -300, 2]]])
    check_op("Conv", x, w, oracle=[np.float16([[[2]]])])


@pytest.mark.thorough
def test_a_window_that_sees_only_padding():
    check_op("Conv", normal(1, 1, 1), normal(1, 1, 1), normal(1), pads=[2, 0], strides=[3])


@pytest.mark.parametrize("op, shape", [("Conv", (0, 2, 3)), ("ConvTranspose", (0, 2, 7))])
def test_empty_batch(op, shape):
    check_op(op, normal(0, 2, 5), normal(2, 2, 3), normal(2), oracle=[normal(*shape)])


@needs_new_onnx
def test_causal_conv_keeps_state_older_than_a_short_input():
    check_op(
        "CausalConvWithState",
        normal(2, 3, 2),
        normal(3, 1, 3),
        normal(3),
        normal(2, 3, 4),
        outputs=2,
        opset=29,
        dilation=2,
        activation="silu",
        oracle=by_reference,
    )


@pytest.mark.parametrize(
    "attrs, cause",
    [
        ({"strides": [0]}, "strides"),
        ({"pads": [1]}, "pads"),
        ({"group": 2}, "group"),
        ({"auto_pad": "SAME"}, "auto_pad"),
        ({"kernel_shape": [2]}, "kernel_shape"),
        ({"dilations": [9]}, "does not fit"),
    ],
)
def test_bad_attributes_are_named(attrs, cause):
    with pytest.raises(onnxops.OnnxError, match=cause):
        check_op("Conv", normal(1, 2, 5), normal(2, 2, 3), oracle=[], **attrs)
