"""Inside an op's function, a mask has no gradient, and a Python number is an operand on every kind of tensor."""

import numpy as np
import pytest
from support import by_onnxruntime, check_op, ints, make_model, node, normal
from tinygrad import Tensor

import onnxops
from onnxops.ops.lib.elementwise import maximum, minimum
from onnxops.registry import OPS, Op


@pytest.mark.parametrize("sampling_ratio", [0, 2])
def test_gradient_of_roi_aligns_regions(sampling_ratio):
    feeds = {"x": normal(1, 1, 5, 5), "rois": np.float32([[0.8, 0.9, 3.3, 3.2]]), "images": ints(0)}
    model = make_model([node("RoiAlign", list(feeds), output_height=2, sampling_ratio=sampling_ratio)], feeds)
    rois = Tensor(feeds["rois"], device="CPU")
    (gradient,) = onnxops.load(model)(feeds | {"rois": rois})["y"].sum().gradient(rois)

    def moved(by):
        return by_onnxruntime(model, feeds | {"rois": feeds["rois"] + by})[0].sum()

    want = [(moved(step) - moved(-step)) / 0.02 for step in np.eye(4, dtype=np.float32) * 0.01]
    np.testing.assert_allclose(gradient.numpy()[0], want, atol=1e-3)


@pytest.mark.parametrize("number", [0.5, float("nan")])
@pytest.mark.parametrize("ours, numpys", [(maximum, np.maximum), (minimum, np.minimum)])
def test_extremes_take_a_python_number(monkeypatch, ours, numpys, number):
    name = f"{numpys.__name__}_{number}"  # or the cache would give one case's plan to the next
    monkeypatch.setitem(OPS, ("example", name), {1: Op(lambda x: ours(x, number) + ours(number, x))})
    x = np.float32([-1, 2, np.nan])
    check_op(name, x, domain="example", oracle=[2 * numpys(x, number)], one_size="it is element-wise")
