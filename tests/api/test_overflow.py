"""A finite input that does not fit its float type is refused, but the lowest value of a mask becomes -inf."""

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
from support import make_model, node
from tinygrad import Tensor, TinyJit

import onnxops
from onnxops import ort
from onnxops.arguments.inputs import check_array

HALF = np.zeros(2, np.float16)
MODEL = make_model([node("Add", "x w")], {"x": HALF}, weights={"w": HALF})
LOWEST = float(np.finfo(np.float32).min)


def cast(value, dtype):
    return check_array("x", value, np.dtype(dtype), None)


@pytest.mark.parametrize(
    ("dtype", "fits", "overflows"),
    [
        (np.float16, 65519.0, 65520.0),
        (np.float32, 3.4e38, 3.5e38),
        (np.complex64, 3.4e38, 3.5e38),
        (ml_dtypes.bfloat16, 3.39e38, 3.4e38),
        (ml_dtypes.float8_e4m3fn, 460.0, 470.0),
        (ml_dtypes.float8_e5m2, 60000.0, 62000.0),
        (ml_dtypes.float4_e2m1fn, 6.9, 7.0),
    ],
)
@pytest.mark.parametrize("sign", [1, -1])
def test_the_limit_of_each_type(dtype, fits, overflows, sign):
    assert cast(sign * fits, dtype) == np.array(sign * fits).astype(dtype)
    for value in sign * overflows, [1, sign * overflows], np.array([np.nan, sign * overflows]):
        with pytest.raises(onnxops.InputError, match="cannot hold"):
            cast(value, dtype)


def test_masks_infinities_and_nan_pass_if_the_type_has_them():
    for values in np.float32([LOWEST, np.inf, np.nan]), [np.finfo(float).min, np.inf, np.nan]:
        for dtype in np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2:
            np.testing.assert_array_equal(cast(values, dtype).astype(float), [-np.inf, np.inf, np.nan])
    assert cast(-3.4028235e38, np.float16) == cast(np.finfo(float).min, np.float32) == -np.inf
    for value, dtype in (LOWEST, ml_dtypes.float8_e4m3fn), (-LOWEST, np.float16), (np.int32(-(2**31)), np.float16):
        with pytest.raises(onnxops.InputError):
            cast(value, dtype)


WAYS = {
    "arrays": lambda run, x: [run.arrays({"x": y}) for y in (np.float32([1, 1]), np.float32([1, 1]), x)],
    "tensors": lambda run, x: run([Tensor(x, device="CPU")]),
    "frozen": lambda run, x: run.frozen([Tensor(x, device="CPU")]),
    "submit": lambda run, x: run.submit([x]).result(),
    "weights": lambda run, x: run.update_weights({"w": x}),
    "initial": lambda run, x: run.stream({"x": "y"}, {"x": x}),
    "stand-in": lambda run, x: ort.InferenceSession(MODEL.SerializeToString()).run(None, {"x": x.tolist()}),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_way_in_refuses(way):
    WAYS[way](onnxops.load(MODEL), np.float32([1, LOWEST]))
    with pytest.raises(onnxops.InputError, match="cannot hold"):
        WAYS[way](onnxops.load(MODEL), np.float32([1, 1e5]))


def test_a_map_refuses():
    model = make_model([node("DictVectorizer", "x", domain="ai.onnx.ml", int64_vocabulary=[1])], {"x": HALF})
    values = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    model.graph.input[0].type.CopyFrom(onnx.helper.make_map_type_proto(onnx.TensorProto.INT64, values))
    run = onnxops.load(model)
    assert [run.arrays({"x": {1: 2.0}})["y"].item() for _ in range(3)] == [2] * 3
    with pytest.raises(onnxops.InputError, match="cannot hold"):
        run.arrays({"x": {1: 1e39}})


def test_a_cache_that_is_kept_in_float16_refuses():
    text = """<ir_version: 10, opset_import: ["": 21]>
    g (float[p, 1] past, float[1, 1] x) => (float[t, 1] present) { present = Concat<axis = 0>(past, x) }"""
    stream = onnxops.load(onnx.parser.parse_model(text), precision="float16").stream(initial={"past": [[1e5]]})
    with pytest.raises(onnxops.InputError, match="cannot hold"):
        stream({"x": [[1]]})


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_replay_gives_nan(dtype):
    run = onnxops.load(MODEL)
    step = TinyJit(lambda x: run([x])["y"].realize())
    for given, wanted in *[([1, 2], [1, 2])] * 2, ([1e5, np.finfo(dtype).min], [np.nan, -np.inf]):
        np.testing.assert_array_equal(step(Tensor(np.array(given, dtype), device="CPU").realize()).numpy(), wanted)


@pytest.mark.embed
def test_a_torch_tensor_refuses():
    torch = pytest.importorskip("torch")
    for dtype in torch.float32, torch.bfloat16:
        with pytest.raises(onnxops.InputError, match="cannot hold"):
            onnxops.load(MODEL).arrays([torch.tensor([1, 1e5], dtype=dtype)])
