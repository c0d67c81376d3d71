"""The compiled kernels for convolution, pooling and sampling. A model is loaded once and run on several shapes."""

import os

import numpy as np
import pytest
from support import assert_same, by_onnxruntime, check, make_model, node, normal

import onnxops
from onnxops.ops.interpolation import Resizing
from onnxops.ops.resize import resize
from onnxops.tensors import arrays  # noqa: F401  (it registers the primitives on numpy)

SEEDS = range(int(os.environ.get("TEST_SEEDS", 1)))
COMPILED = ["compiled"]


class Layers:
    """Independent layers in one model, so that they share a compile."""

    def __init__(self, seed=0):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.outputs, self.channels = [], {}, [], {}

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def numbers(self, low, high, count):
        return self.rng.integers(low, high + 1, count).tolist()

    def constant(self, array):
        self.weights[f"w{len(self.weights)}"] = np.asarray(array)
        return f"w{len(self.weights) - 1}"

    def apply(self, op, *inputs, keep=False, **attrs):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(node(op, list(inputs), [name], **attrs))
        self.outputs += [name] * keep
        return name

    def input(self, channels):
        self.channels[f"x{channels}"] = channels
        return f"x{channels}"

    def conv(self, channels, filters, kernel, op="Conv", x=None, bias=True, keep=True, group=1, **attrs):
        shape = (filters, channels // group) if op == "Conv" else (channels, filters // group)
        w = self.rng.standard_normal((*shape, *kernel)) / np.sqrt(channels // group * np.prod(kernel))
        weights = [w, self.rng.standard_normal(filters)][: 1 + bias]
        return self.apply(
            op,
            x or self.input(channels),
            *(self.constant(w.astype(np.float32)) for w in weights),
            group=group,
            keep=keep,
            **attrs,
        )

    def feeds(self, batch, *sizes):
        return {name: normal(batch, channels, *sizes) for name, channels in self.channels.items()}

    def model(self, feeds, opset=21):
        return make_model(self.nodes, feeds, self.outputs, self.weights, opset, dynamic=True)

    def check(self, *shapes, oracle=by_onnxruntime, kernels=(), more=lambda *shape: {}):
        """All shapes must run on one plan. It has the first of `kernels`, and may have the others and maps."""
        feeds = [self.feeds(*shape) | more(*shape) for shape in shapes]
        report = check(self.model(feeds[0]), *feeds, oracle=oracle, atol=2e-5, paths=COMPILED).report()
        assert report.compiles == 1
        used = {kernel.name for kernel in report.kernels if not kernel.name.startswith("map_")}
        assert set(report.placement) == {"compiled"} and used <= set(kernels) and used >= set(kernels[:1])


def shapes(rank):
    return [(2, *(23, 14, 12)[:rank]), (1, *(12, 13, 31)[:rank]), (3, *(37, 12, 15)[-rank:])]


def random_window(layers, rank):
    attrs = dict(strides=layers.numbers(1, 3, rank))
    if padding := layers.pick(None, None, None, None, "SAME_UPPER", "SAME_LOWER", "VALID"):
        return attrs | dict(auto_pad=padding)
    return attrs | dict(pads=layers.numbers(0, 3, 2 * rank), dilations=layers.numbers(1, layers.pick(1, 3), rank))


# (channels, filters, group): plain, a stem, one filter, wide and narrow groups, depthwise, and with a multiplier
WIDTHS = [(5, 37, 1), (3, 16, 1), (19, 1, 1), (1, 9, 1), (6, 38, 2), (12, 6, 3), (43, 43, 43), (2, 2, 2), (5, 15, 5)]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_convolutions(rank, seed):
    layers = Layers([rank, seed])
    for channels, filters, group in WIDTHS:
        attrs = random_window(layers, rank)
        kernel = np.maximum(layers.numbers(1, 4, rank), attrs["strides"] if "auto_pad" in attrs else 1)
        layers.conv(channels, filters, kernel, group=group, bias=layers.pick(True, False), **attrs)
    layers.conv(19, 2, [3] * rank, pads=layers.numbers(0, 2, 2 * rank), dilations=layers.numbers(1, 2, rank))
    layers.check(*shapes(rank), kernels=["conv", "depthwise", "matmul"])


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_transposed_convolutions(rank, seed):
    layers = Layers([rank, seed])
    for channels, filters, group in WIDTHS[::rank]:
        strides = layers.numbers(1, 5 - rank, rank)
        layers.conv(
            channels,
            filters,
            layers.numbers(1, 8 - 2 * rank, rank),
            "ConvTranspose",
            group=group,
            bias=layers.pick(True, False),
            strides=strides,
            pads=layers.numbers(0, 3, 2 * rank),
            dilations=layers.numbers(1, layers.pick(1, 3), rank),
            output_padding=[int(layers.rng.integers(stride)) for stride in strides],
        )
    layers.conv(3, 4, [3] * rank, "ConvTranspose", strides=[2] * rank, auto_pad="SAME_LOWER")
    layers.check(*shapes(rank), kernels=["conv", "depthwise", "matmul"])


@pytest.mark.parametrize("width", [14, 19])
def test_depthwise_windows_that_share_pixels(width):
    layers = Layers(width)
    for channels, kernel, stride in [(48, 3, 1), (21, 5, 2), (35, 7, 1)]:
        y = layers.conv(
            channels,
            channels,
            [3, kernel],
            group=channels,
            strides=[stride] * 2,
            dilations=[2, 1],
            pads=[5, kernel // 2, 2, kernel // 2],
            keep=False,
        )
        layers.apply("Tanh" if stride > 1 else "Relu", y, keep=True)
    layers.check((2, 9, width), (1, 1, 1), (3, 4, 41), (0, 3, 3), kernels=["depthwise"])


def test_groups_that_are_narrower_than_a_vector():
    layers = Layers()
    for channels, width in (6, 2), (44, 4), (56, 8):
        layers.conv(
            channels, channels, [3, 2], group=channels // width, **random_window(layers, 2) | dict(strides=[2, 1])
        )
    layers.check(*shapes(2), kernels=["depthwise", "conv"])


def test_a_group_does_not_see_the_nan_of_another():
    layers = Layers()
    layers.conv(16, 16, [3], group=4)
    feeds = layers.feeds(1, 9)
    feeds["x16"][0, 5, 4] = np.nan
    check(layers.model(feeds), feeds, paths=COMPILED)


def test_taps_that_lie_in_the_padding():
    layers = Layers()
    layers.conv(20, 70, [3, 3], dilations=[12, 12], pads=[12] * 4)
    layers.conv(20, 300, [1, 1], pads=[1, 1, 0, 0], strides=[30, 30])
    layers.conv(32, 130, [3, 3], dilations=[5, 9], pads=[5, 9, 5, 9], group=2)
    layers.check((2, 10, 13), (1, 1, 1), (1, 25, 7), kernels=["conv"])


def test_winograd_on_images():
    layers = Layers()
    layers.conv(64, 64, [3, 3], pads=[1] * 4)
    layers.conv(43, 75, [3, 3], pads=[0, 2, 1, 0], dilations=[2, 3])
    layers.conv(43, 40, [5, 7], pads=[2, 3, 2, 3], bias=False)
    y = layers.conv(64, 64, [3, 3], pads=[1] * 4, keep=False)
    layers.apply("Tanh", layers.apply("Relu", layers.apply("Add", y, layers.outputs[0])), keep=True)
    layers.check((2, 24, 24), (1, 5, 7), (1, 61, 38), (0, 9, 9), kernels=["winograd"])


def test_winograd_on_small_images_and_volumes():
    layers = Layers()
    layers.conv(130, 270, [3, 3], pads=[1] * 4)
    layers.check((2, 6, 6), (1, 1, 1), (9, 7, 7), kernels=["winograd"])
    layers = Layers()
    layers.conv(32, 48, [3, 3, 3], pads=[1] * 6, dilations=[2, 1, 1])
    layers.check((2, 5, 12, 12), (1, 4, 3, 9), kernels=["winograd"])


def test_winograd_on_signals():
    layers = Layers()
    for kernel, dilation in [(3, 1), (3, 5), (5, 2), (7, 1), (7, 12), (11, 3)]:
        y = layers.conv(67, 70, [kernel], pads=[kernel // 2 * dilation] * 2, dilations=[dilation], keep=False)
        layers.apply("LeakyRelu", y, keep=True)
    layers.conv(96, 32, [16], "ConvTranspose", strides=[8], pads=[4, 4])
    layers.check((2, 600), (1, 2), (3, 41), kernels=["winograd"])


def test_a_block_of_layers_with_fused_work_between_them():
    layers = Layers()
    x = layers.apply("Relu", layers.conv(3, 24, [7, 7], strides=[2, 2], pads=[3] * 4, keep=False))
    x = layers.apply("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    y = layers.apply("HardSwish", layers.conv(24, 24, [3, 3], x=x, group=24, pads=[1] * 4, keep=False))
    y = layers.conv(24, 24, [5, 5], x=layers.conv(24, 24, [1, 1], x=y, keep=False), group=24, pads=[2] * 4, keep=False)
    y = layers.apply("Relu", layers.apply("Add", y, x))
    larger = layers.apply("Resize", y, "", layers.constant(np.float32([1, 1, 2, 2])), mode="linear")
    spread = layers.conv(24, 5, [2, 2], "ConvTranspose", y, keep=False, strides=[2, 2])
    y = layers.apply("Concat", larger, spread, axis=1)
    layers.conv(29, 2, [2, 2], x=y, strides=[2, 2])
    layers.check((2, 40, 36), (1, 9, 70), (3, 17, 17), kernels=["conv", "depthwise", "matmul", "pool"])


def test_clips_that_the_kernels_apply():
    layers = Layers()
    low, high = layers.constant(np.float32(-0.5)), layers.constant(np.float32(0.75))
    for filters, kernel, group in [(75, 1, 1), (64, 3, 1), (64, 3, 64), (38, 3, 2)]:
        for first, *bounds in [("Identity", low, high), ("Relu", "", high), ("Identity", high, low), ("Neg", low)]:
            y = layers.conv(64, filters, [kernel] * 2, group=group, pads=[kernel // 2] * 4, keep=False)
            layers.apply("Add", layers.apply("Clip", layers.apply(first, y), *bounds), low, keep=True)
    layers.check((2, 16, 16), (1, 1, 1), kernels=["winograd", "conv", "depthwise", "matmul"])


def test_an_empty_batch():
    layers = Layers()
    layers.conv(3, 8, [3, 3], pads=[1] * 4)
    layers.conv(3, 6, [3, 3], group=3)
    layers.conv(2, 2, [3, 3], group=2)
    layers.conv(3, 8, [3, 3], "ConvTranspose", strides=[2, 2])
    for channels in (2, 21):
        layers.apply("MaxPool", layers.input(channels), kernel_shape=[2, 2], keep=True)
    layers.check((2, 5, 5), (0, 6, 7), kernels=["conv", "depthwise", "matmul", "pool"])


def test_a_kernel_with_more_taps_than_one_table_holds():
    layers = Layers()
    layers.conv(2, 3, [9000], dilations=[2], pads=[50, 0])
    layers.check((2, 18300), kernels=["conv"])


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose"])
def test_weights_that_are_inputs(op):
    layers = Layers()
    for channels, filters, group in WIDTHS[::2]:
        layers.conv(channels, filters, [3, 2], op, group=group, strides=[2, 1], pads=[1, 0, 1, 1])
    feeds, layers.weights = layers.feeds(2, 9, 8) | layers.weights, {}
    check(layers.model(feeds), feeds, {name: -value for name, value in feeds.items()}, paths=COMPILED)


def test_half_precision():
    layers = Layers()
    for channels, filters, group in [(5, 37, 1), (12, 12, 12), (64, 64, 1), (2, 2, 2), (64, 2, 1)]:
        layers.conv(channels, filters, [3, 3], group=group, pads=[1] * 4)
    layers.apply("AveragePool", "x5", kernel_shape=[2, 3], keep=True)
    feeds = layers.feeds(2, 16, 16)
    model = layers.model(feeds)
    want = by_onnxruntime(model, feeds)
    assert_same(list(onnxops.load(model, precision="float16").arrays(feeds).values()), want, atol=4e-3)
    layers.weights, feeds = ({k: v.astype(np.float16) for k, v in some.items()} for some in (layers.weights, feeds))
    check(layers.model(feeds), feeds, oracle=[y.astype(np.float16) for y in want], atol=8e-3, paths=COMPILED)


def test_the_thread_count_changes_no_bit():
    layers = Layers()
    layers.conv(64, 96, [3, 3], pads=[1] * 4)
    layers.conv(64, 96, [3, 3], strides=[2, 2], group=2)
    feeds = layers.feeds(2, 28, 28)
    one, many = (list(onnxops.load(layers.model(feeds), threads=n).arrays(feeds).values()) for n in (1, 3))
    assert_same(many, one, rtol=0, atol=0)


def test_an_infinity_spreads_no_further_than_a_winograd_tile():
    layers = Layers()
    layers.conv(64, 64, [3, 3], pads=[1] * 4)
    feeds = layers.feeds(2, 24, 24)
    feeds["x64"][0, 5, 11, 12] = np.inf
    model = layers.model(feeds)
    (got,), (want,) = onnxops.load(model).arrays(feeds).values(), by_onnxruntime(model, feeds)
    assert not np.isfinite(got[0, :, 10:13, 11:14]).any()
    got[0, :, 8:16, 8:16] = want[0, :, 8:16, 8:16] = 0
    assert_same(got, want, atol=2e-5)


def test_a_huge_pixel_anywhere_in_a_winograd_patch_spoils_no_other_output():
    layers = Layers()
    layers.conv(64, 64, [3, 3], pads=[1] * 4)
    feeds = layers.feeds(16, 24, 24)
    for image in range(16):
        feeds["x64"][image, 4 * image, 8 + image // 4, 8 + image % 4] = 1e9
    model = layers.model(feeds)
    (got,), (want,) = onnxops.load(model).arrays(feeds).values(), by_onnxruntime(model, feeds)
    assert_same(got, want, rtol=1e-4, atol=1e-4)


def test_a_bias_of_the_wrong_length_is_refused():
    feeds = {"x": normal(1, 2, 5)}
    model = make_model([node("Conv", "x w b")], feeds, weights={"w": normal(3, 2, 2), "b": normal(1)})
    with pytest.raises(onnxops.OnnxError, match="bias"):
        onnxops.load(model).arrays(feeds)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rank", [1, 2, 3])
def test_pools(rank, seed):
    layers = Layers([rank, seed])
    for op, more in [
        ("MaxPool", {}),
        ("AveragePool", {}),
        ("AveragePool", {"count_include_pad": 1}),
        ("LpPool", {"p": layers.pick(2, 3)}),
    ]:
        for channels in (2, 77):
            layers.apply(
                op,
                layers.input(channels),
                keep=True,
                kernel_shape=layers.numbers(3, 4, rank),
                **more,
                strides=layers.numbers(1, 2, rank),
                pads=layers.numbers(0, 1, 2 * rank),
                dilations=layers.numbers(1, 2, rank),
                ceil_mode=layers.pick(0, 1),
            )
    layers.check(*shapes(rank), kernels=["pool"])


@pytest.mark.parametrize("dtype", [np.int8, np.uint8])
def test_max_pool_on_bytes(dtype):
    nodes = [
        node("MaxPool", "x", "peaks", kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
        node("Cast", "peaks", to=1),
    ]
    feeds = [{"x": np.random.default_rng(0).integers(256, size=(2, n, 7, 8)).astype(dtype)} for n in (5, 300)]
    check(make_model(nodes, feeds[0], dynamic=True), *feeds, paths=COMPILED)


@pytest.mark.parametrize("channels", [2, 77])
def test_max_pool_propagates_nan(channels):
    x = normal(1, channels, 8)
    x[:, ::3, 2], x[:, 1::3, 5] = np.nan, np.nan
    model = make_model([node("MaxPool", "x", kernel_shape=[2], strides=[2])], {"x": x})
    check(model, {"x": x}, oracle=[x.reshape(1, channels, 4, 2).max(-1)], paths=COMPILED)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resize_keeps_sizes_symbolic(mode, seed):
    layers = Layers(seed)
    x = layers.input(3)
    sizes = layers.apply("Add", layers.apply("Shape", x), layers.constant([0, 0, 7, -3]))
    for transform in ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"]:
        scales = layers.constant(np.float32([1, 1, layers.pick(2, 0.5, 1.5, 3), layers.pick(0.7, 1.3, 1 / 3, 2)]))
        for target in ([scales], ["", sizes]):
            layers.apply(
                "Resize",
                x,
                "",
                *target,
                mode=mode,
                coordinate_transformation_mode=transform,
                keep=True,
                nearest_mode=layers.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
            )

    def in_numpy(model, feeds):  # onnxruntime breaks ties by its own rounding; the op is tested against the spec
        known = layers.weights | {sizes: np.add(feeds[x].shape, [0, 0, 7, -3])}
        return [
            resize(
                feeds[x],
                *(known[name].tolist() if name else None for name in made.input[1:]),
                attrs=Resizing(**{attr.name: attr.s.decode() for attr in made.attribute}),
            )
            for made in layers.nodes[2:]
        ]

    layers.check((2, 10, 10), (1, 7, 30), (2, 12, 9), oracle=in_numpy)


def test_rare_modes_of_resize():
    layers = Layers()
    x, sizes = layers.input(3), layers.constant([4, 13])
    layers.apply("Resize", x, "", "", sizes, axes=[2, 3], mode="linear", antialias=1, keep=True)
    layers.apply("Resize", x, "", "", sizes, axes=[2, 3], keep_aspect_ratio_policy="not_smaller", keep=True)
    roi = layers.constant(np.float32([0, 0, -0.2, 0.1, 1, 1, 0.9, 1.3]))
    layers.apply(
        "Resize",
        x,
        roi,
        "",
        layers.constant([2, 3, 4, 13]),
        mode="linear",
        coordinate_transformation_mode="tf_crop_and_resize",
        extrapolation_value=5.0,
        keep=True,
    )
    layers.check((2, 10, 11))


@pytest.mark.parametrize("rank", [2, 3])
def test_grid_sample(rank):
    layers = Layers(rank)
    for padding in ["zeros", "border", "reflection"]:
        for mode, channels in [("linear", layers.pick(3, 21)), ("nearest", layers.pick(3, 21))]:
            layers.apply(
                "GridSample",
                layers.input(channels),
                "grid",
                mode=mode,
                padding_mode=padding,
                keep=True,
                align_corners=layers.pick(0, 1),
            )
    layers.check(*shapes(rank)[:2], more=lambda batch, first, *_: {"grid": normal(batch, *[first // 3] * rank, rank)})


def regions(batch, height, width):
    rng = np.random.default_rng(height)
    corners = rng.uniform(-4, 2 * width, (width % 7, 2))
    return {
        "rois": np.hstack([corners, corners + rng.uniform(0, 20, corners.shape)]).astype(np.float32),
        "images": rng.integers(batch, size=len(corners)),
    }


def test_roi_align():
    layers = Layers()
    for mode, samples, prefix in [("avg", 0, ""), ("avg", 2, "output_"), ("max", 0, "")]:
        layers.apply(
            "RoiAlign",
            layers.input(21),
            "rois",
            "images",
            mode=mode,
            sampling_ratio=samples,
            keep=True,
            coordinate_transformation_mode=prefix + "half_pixel",
            spatial_scale=0.5,
            output_height=3,
            output_width=2,
        )
    layers.check((2, 9, 13), (3, 20, 5), (1, 4, 7), kernels=["roi_align"], more=regions)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [({"images": np.full(6, 2)}, "batch index"), ({"rois": np.float32([[0, 0, 1e30, 1e30]] * 6)}, "too large")],
)
def test_roi_align_refuses_bad_regions(wrong, message):
    feeds = {"x": normal(2, 3, 9, 13)} | regions(2, 9, 13) | wrong
    with pytest.raises(onnxops.OnnxError, match=message):
        onnxops.load(make_model([node("RoiAlign", "x rois images")], feeds)).arrays(feeds)


def test_a_convolution_absorbs_only_zeros_around_its_image():
    layers = Layers()

    def pad(x, before, after, fill=0, **attrs):
        return layers.apply("Pad", x, layers.constant(before + after), layers.constant(np.float32(fill)), **attrs)

    x, before, after = layers.input(16), [0, 0, 1, 0], [0, 0, 2, 3]
    padded = pad(x, before, after)
    layers.conv(16, 5, (3, 3), x=padded, pads=[2, 0, 0, 1], strides=[2, 2])
    layers.conv(16, 16, (3, 3), x=padded, group=16, auto_pad="SAME_UPPER", strides=[2, 1])
    layers.conv(16, 5, (1, 1), x=pad(x, [0, 0, -1, 2], after))
    layers.conv(3, 9, (3, 3), x=pad(layers.input(3), before, after), strides=[2, 2])
    last = pad(layers.apply("Transpose", x, perm=[0, 3, 2, 1]), [0, 1, 0, 0], [0, 2, 3, 0])
    layers.conv(16, 5, (2, 3), x=layers.apply("Transpose", last, perm=[0, 3, 1, 2]))
    layers.conv(16, 5, (1, 2), x=pad(x, before, after, fill=1))
    layers.conv(16, 5, (1, 2), x=pad(x, before, after, mode="edge"))
    layers.conv(16, 5, (1, 2), x=pad(x, [1, 0, 1, 0], after))
    layers.conv(17, 5, (1, 2), x=pad(x, [0, 1, 1, 0], after))
    layers.conv(16, 5, (1, 2), x=layers.apply("Slice", padded, *map(layers.constant, ([1], [99], [2]))))
    feeds = [layers.feeds(*shape) for shape in shapes(2)]
    report = check(layers.model(feeds[0]), *feeds, atol=2e-5, paths=COMPILED).report()
    assert (report.fusions["pad + conv"], report.compiles) == (5, 1)
