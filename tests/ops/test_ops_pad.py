"""Pad in all its versions, and CenterCropPad."""

import numpy as np
import pytest
from support import check_op, ints, normal

import onnxops


@pytest.mark.parametrize("seed", range(8))
def test_pad_crops_and_then_pads(seed):
    rng = np.random.default_rng(seed)
    mode, dtype = ["constant", "reflect", "edge", "wrap"][seed % 4], ["f4", "i8", "f2", "u1", "?"][seed % 5]
    x, pads = rng.integers(0, 3, rng.integers(3, 5, 3)).astype(dtype), rng.integers(-1, 6, (2, 3))
    cropped = x[tuple(slice(max(-a, 0), size + min(b, 0)) for (a, b), size in zip(pads.T, x.shape))]
    want = np.pad(cropped, pads.T.clip(0), mode, **({"constant_values": 1} if mode == "constant" else {}))
    place = "generated" if mode in ("reflect", "wrap") else "compiled"  # these pads are longer than the axis
    check_op("Pad", x, pads[:, ::-1].ravel(), np.ones((), dtype), ints(-1, 1, 0), mode=mode, oracle=[want], place=place)


@pytest.mark.parametrize("opset, name", [(1, "paddings"), (2, "pads")])
@pytest.mark.thorough
def test_old_pads_are_attributes(opset, name):
    want = np.pad(normal(2, 3), [(1, 0), (0, 2)], constant_values=-np.inf)
    check_op("Pad", normal(2, 3), opset=opset, value=-np.inf, oracle=[want], **{name: [1, 0, 0, 2]})


def test_pad_strings_and_empty_tensors():
    check_op("Pad", np.array(["a"], object), ints(1, 0), oracle=[np.array(["", "a"], object)])
    check_op("Pad", ints(), ints(1, 1), np.int64(2**60 + 1), oracle=[ints(2**60 + 1, 2**60 + 1)])
    check_op("Pad", ints(1, 2), ints(-3, 2), oracle=[ints(0)], place="generated")


@pytest.mark.parametrize(
    "pads, mode, message",
    [
        (ints(1), "constant", "do not fit"),
        (ints(-2, -2), "constant", "more than all"),
        (ints(-3, 1), "edge", "no elements"),
        (ints(0, 0), "mirror", "unknown"),
        (ints(0, 2**50), "constant", "memory"),
    ],
)
def test_bad_pads(pads, mode, message):
    with pytest.raises(onnxops.NodeError, match=message):
        check_op("Pad", normal(3), pads, mode=mode, oracle=[])


def test_center_crop_pad_with_odd_differences():
    check_op("CenterCropPad", normal(5, 2, 2), ints(5, 2), axes=[-1, 0])
