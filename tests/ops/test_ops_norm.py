"""Normalizations and losses."""

import numpy as np
import pytest
from onnx import helper
from support import PATHS, by_reference, check, check_op, ints, make_model, node, normal
from tinygrad import Tensor

import onnxops


def statistics(*shape):
    return [normal(*shape, seed=1), normal(*shape, seed=2), normal(*shape, seed=3), abs(normal(*shape, seed=4))]


@pytest.mark.parametrize("shape, opset", [((4, 3), 9), ((2, 3, 2, 2, 3), 15)])
def test_batch_norm(shape, opset):
    check_op("BatchNormalization", normal(*shape), *statistics(3), opset=opset, epsilon=0.01)


@pytest.mark.thorough
def test_batch_norm_in_training():
    check_op(
        "BatchNormalization",
        normal(4, 3, 5),
        *statistics(3),
        outputs=3,
        training_mode=1,
        momentum=0.7,
        oracle=by_reference,
    )


def test_old_batch_norm():
    check_op("BatchNormalization", normal(2, 3, 4), *statistics(3, 4), opset=7, spatial=0)
    x, (scale, bias, mean, var) = normal(5, 3), statistics(3)
    check_op(
        "BatchNormalization",
        x,
        scale,
        bias,
        mean,
        var,
        opset=1,
        is_test=1,
        consumed_inputs=[0, 0, 0, 1, 1],
        oracle=[(x - mean) / np.sqrt(var + 1e-5) * scale + bias],
    )
    check_op(
        "BatchNormalization",
        x,
        scale,
        bias,
        mean,
        var,
        opset=9,
        outputs=5,
        momentum=0.5,
        oracle=[
            (x - x.mean(0)) / np.sqrt(x.var(0) + 1e-5) * scale + bias,
            (mean + x.mean(0)) / 2,
            (var + x.var(0)) / 2,
            x.mean(0),
            x.var(0),
        ],
    )


@pytest.mark.parametrize(
    "op, shapes, attrs",
    [
        ("LayerNormalization", [(2, 3, 4), (3, 4), (4,)], {"axis": -2, "outputs": 3}),
        ("RMSNormalization", [(2, 3, 4), (4,)], {"axis": 1, "opset": 23}),
        ("InstanceNormalization", [(2, 3, 5), (3,), (3,)], {"opset": 7}),
        ("GroupNormalization", [(2, 6, 5), (6,), (6,)], {"num_groups": 2}),
        ("MeanVarianceNormalization", [(2, 3, 5)], {"axes": [0, -1]}),
        ("LpNormalization", [(2, 3, 5)], {"axis": 1, "p": 1}),
        ("LRN", [(2, 5, 2, 3)], {"size": 3, "alpha": 0.5}),
    ],
)
def test_against_onnxruntime(op, shapes, attrs):
    check_op(op, *(normal(*shape, seed=i) for i, shape in enumerate(shapes)), **attrs)


def test_group_norm_18_scales_whole_groups():
    x, scale, bias = normal(2, 6, 5), normal(2), normal(2, seed=1)
    groups = x.reshape(2, 2, 15)
    groups = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 1e-5)
    check_op(
        "GroupNormalization",
        x,
        scale,
        bias,
        num_groups=2,
        opset=18,
        oracle=[(groups * scale[:, None] + bias[:, None]).reshape(x.shape)],
    )


def test_an_even_lrn_window_reaches_further_up():
    check_op("LRN", np.float32([[[1], [2]]]), size=2, alpha=2.0, beta=1.0, oracle=[np.float32([[[1 / 6], [2 / 5]]])])


@pytest.mark.parametrize(
    "op, count", [("LayerNormalization", 2), ("RMSNormalization", 1), ("InstanceNormalization", 2)]
)
@pytest.mark.thorough
def test_half_precision_variance_does_not_overflow(op, count):
    check_op(
        op,
        np.float16([[[300, -300]]]),
        *[np.float16([1]), np.float16([0])][:count],
        opset=23,
        oracle=[np.float16([[[1, -1]]])],
    )


def test_a_large_mean_does_not_cancel_the_variance():
    check_op(
        "LayerNormalization",
        np.float32([[1e5 + 1, 1e5 - 1]]),
        np.float32([1, 1]),
        oracle=[np.float32([[1, -1]])],
        second={0: np.float32([[1e5 + 1, 1e5 - 1] * 2]), 1: np.float32([1] * 4)},
    )


def test_lp_normalization_of_zeros():
    check_op("LpNormalization", np.float32([[0, 0], [3, -4]]), oracle=[np.float32([[0, 0], [0.6, -0.8]])])


def test_empty_batch():
    for op in ("LayerNormalization", "InstanceNormalization"):
        check_op(op, normal(0, 3, 3), normal(3), normal(3), oracle=[normal(0, 3, 3)])


@pytest.mark.parametrize("op, reduction", [("NegativeLogLikelihoodLoss", "none"), ("SoftmaxCrossEntropyLoss", "mean")])
@pytest.mark.thorough
def test_losses(op, reduction):
    check_op(
        op,
        normal(2, 4, 3),
        ints(0, 3, -1, 2, -1, 1).reshape(2, 3),
        abs(normal(4)),
        ignore_index=-1,
        second={0: normal(3, 5, 2), 1: ints(4, 3, -1, 2, 0, 1).reshape(3, 2), 2: abs(normal(5))},
        reduction=reduction,
        opset=13,
    )


def test_an_ignored_infinity_adds_no_loss():
    check_op(
        "NegativeLogLikelihoodLoss",
        np.float32([[-np.inf, 0], [-1, -2]]),
        ints(0, 1),
        ignore_index=0,
        oracle=[np.float32(2)],
    )


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("target", [4, -1])
def test_a_class_out_of_range_is_refused(path, target):
    with pytest.raises(onnxops.NodeError, match="out of range"):
        check_op("NegativeLogLikelihoodLoss", normal(2, 4), ints(0, target), oracle=[], paths=[path])


def test_a_small_loss_keeps_its_digits():
    check_op("SoftmaxCrossEntropyLoss", np.float32([[20, 0]]), ints(0), oracle=[np.float32(np.exp(-20))], atol=0)


def test_half_precision_losses_are_summed_wider():
    check_op("NegativeLogLikelihoodLoss", np.full((3, 2), -4e4, np.float16), ints(0, 1, 0), oracle=[np.float16(4e4)])


def test_the_gradient_of_cross_entropy():
    x, labels = np.float32([[1, 2, 0], [3, 3, -1], [0, 1, 5]]), ints(2, 0, -1)
    model = make_model([node("SoftmaxCrossEntropyLoss", "x t", ignore_index=-1)], {"x": x, "t": labels})
    scores = Tensor(x, device="CPU")
    (got,) = onnxops.load(model, jit=False, device="CPU")({"x": scores, "t": labels})["y"].gradient(scores)
    want = np.exp(x) / np.exp(x).sum(1, keepdims=True) - np.eye(3)[labels]
    np.testing.assert_allclose(got.numpy(), want * [[0.5], [0.5], [0]], atol=1e-6)


@pytest.mark.parametrize(
    "op, inputs, attrs",
    [
        ("MeanVarianceNormalization", "x", {"axes": [0, 2]}),
        ("NegativeLogLikelihoodLoss", "x t", {"reduction": "sum"}),
        ("SoftmaxCrossEntropyLoss", "x t w", {"ignore_index": 1}),
    ],
)
def test_a_stream_of_sizes_compiles_once(op, inputs, attrs):
    feeds = [
        {"x": normal(n, classes, 9 - n), "t": np.int32(normal(n, 9 - n) > 0), "w": abs(normal(classes))}
        for n, classes in [(2, 3), (3, 5), (4, 2), (7, 4)]
    ]
    feeds = [{name: one[name] for name in inputs.split()} for one in feeds]
    model = make_model([node(op, inputs, **attrs)], feeds[0], dynamic=True)
    report = check(model, *feeds, oracle=by_reference, paths=["compiled"]).report()
    assert (report.compiles, report.placement) == (1, {"compiled": 1})


@pytest.mark.parametrize("op", ["LayerNormalization", "SimplifiedLayerNormalization"])
@pytest.mark.parametrize("dtype, scale_dtype", [(np.float16, np.float32), (np.float32, np.float16)])
def test_onnxruntimes_norms_give_the_scales_type(op, dtype, scale_dtype):
    feeds, weights = {"x": normal(2, 8, dtype=dtype)}, {"g": normal(8, dtype=scale_dtype)}
    back = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))  # a cast that must not be taken for a copy
    check(
        make_model(
            [node(op, "x g", "n"), node("Cast", "n", "c", to=back), node("Neg", "c")], feeds, "ny", weights, opset=12
        ),
        feeds,
        rtol=2e-3,
    )


def test_rms_norm_of_half_precision_gives_the_scales_type():
    x, scale = normal(2, 8, dtype=np.float16), normal(8)
    check_op(
        "RMSNormalization",
        x,
        scale,
        opset=23,
        oracle=[x / np.sqrt((np.float32(x) ** 2).mean(1, keepdims=True) + 1e-5) * scale],
    )
