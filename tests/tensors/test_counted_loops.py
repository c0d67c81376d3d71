"""TinyJit can record a Loop whose condition only counts: it reads the index, a counter, constants or shapes."""

import numpy as np
import onnx
import pytest
from support import by_onnxruntime
from tinygrad import Tensor, TinyJit

import onnxops

CONDITIONS = {
    "index": "go = Less(i, three)",
    "next index": "next = Add(i, one) go = Less(next, trips)",
    "counter": "go = Less(counted, three)",
    "shape": "size = Size(v) go = Less(size, three)",
}


def doubling(condition, first='""'):
    return onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21]>
        g (float[2] x) => (float[2] y) <int64 trips = {{6}}, int64 zero = {{0}}, int64 one = {{1}}, int64 three = {{3}},
                                        bool yes = {{1}}, float[2] w = {{2, 3}}> {{
            y, total = Loop(trips, {first}, x, zero) <body = b (int64 i, bool going, float[2] v, int64 count)
                => (bool go, float[2] scaled, int64 counted) {{
                scaled = Mul(v, w)
                counted = Add(count, one)
                {condition}
            }}>
        }}""")


@pytest.mark.parametrize("method", ["__call__", "frozen"])
@pytest.mark.parametrize("first", ['""', "yes"])
@pytest.mark.parametrize("condition", CONDITIONS)
def test_a_loop_that_only_counts_is_recorded(condition, first, method):
    model = doubling(CONDITIONS[condition], first)
    call = getattr(onnxops.load(model), method)
    step = TinyJit(lambda x: call({"x": x})["y"].realize())
    for x in np.float32([[1, 2], [3, 4], [5, 6], [7, 8]]):
        got = step(Tensor(x, device="CPU").realize()).numpy()
        np.testing.assert_array_equal(got, by_onnxruntime(model, {"x": x})[0])


def test_a_replay_sees_a_new_bound():
    run = onnxops.load(doubling(CONDITIONS["counter"]))
    step = TinyJit(lambda x: run({"x": x})["y"].realize())
    for bound in (3, 3, 3, 2, 2, 2):
        run.update_weights({"three": np.array(bound)})
        got = step(Tensor([1.0, 1.0], device="CPU").realize()).numpy()
        np.testing.assert_array_equal(got, [2**bound, 3**bound])
