"""A length or an index that an attention op takes is an error if it is out of range, on every path."""

import numpy as np
import pytest
from onnx import parser
from support import DEVICE, PATHS, assert_same, by_onnxruntime, ints, normal

import onnxops

STANDARD = """(float[2, 1, 2, 4] q, float[2, 1, 8, 4] k, int64[B] n) => (y) {
    y = Attention<is_causal = 1>(q, k, k, , , , n) }"""
MULTI_HEAD = """(float[1, 3, 8] x, int32[M] n) => (y) {
    y = com.microsoft.MultiHeadAttention<num_heads = 1>(x, x, x, , n) }"""
PROJECTED = """(float[1, 3, 8] x, float[8, 24] w, float[24] b, int32[M] n) => (y) {
    y = com.microsoft.Attention<num_heads = 1>(x, w, b, n) }"""
GROUPED = """(float[1, 3, 8] x, float[1, 1, P, 8] k, int32[1] n, int32 total) => (y) {
    y, key, value = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(x, x, x, k, k, n, total) }"""
X = {"x": normal(1, 3, 8)}
CASES = {  # the model, its other inputs, a good `n`, and bad ones
    "nonpad": (STANDARD, {"q": normal(2, 1, 2, 4), "k": normal(2, 1, 8, 4)}, [2, 8], [[2, 9], [-1, 8], [2]]),
    "mask ends": (MULTI_HEAD, X, [3], [[4], [-1]]),
    "mask starts": (PROJECTED, X | {"w": normal(8, 24), "b": normal(24)}, [3, 1], [[3, 4], [3, -1]]),
    "first prompt": (GROUPED, X | {"k": normal(1, 1, 0, 8), "total": np.array(3, np.int32)}, [2], [[3], [-1]]),
    "later prompt": (GROUPED, X | {"k": normal(1, 1, 4, 8), "total": np.array(7, np.int32)}, [6], [[7], [1]]),
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("case", CASES)
def test_a_length_out_of_range_is_refused(case, path):
    text, feeds, good, bad = CASES[case]
    model = parser.parse_model(f'<ir_version: 10, opset_import: ["": 24, "com.microsoft": 1]> test {text}')
    run, dtype = onnxops.load(model, jit=PATHS[path], device=DEVICE), np.int64 if text is STANDARD else np.int32
    feeds = feeds | {"n": np.array(good, dtype)}
    assert_same(list(run.arrays(feeds).values()), by_onnxruntime(model, feeds))
    for lengths in bad:
        with pytest.raises(onnxops.NodeError, match="out of range|must have shape"):
            run.arrays(feeds | {"n": ints(*lengths).astype(dtype)})
