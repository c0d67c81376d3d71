import numpy as np
import pytest
from onnx import numpy_helper
from support import DEVICE, PATHS, assert_same, check_op, make_model, node, normal
from tinygrad import Tensor, TinyJit

import onnxops

COUNT = 20000
FEEDS = {"p": np.full(COUNT, 0.3, np.float32), "logits": np.float32([[0, -np.inf, np.log(3), 0, -np.inf]])}
WEIGHTS = {"ratio": np.float32(0.25), "training": np.bool_(True)}
DRAWS = [  # a node, and the type, mean and standard deviation of its draws
    (node("RandomNormal", "", shape=[COUNT], mean=2.0, scale=3.0), np.float32, 2, 3),
    (node("RandomNormalLike", "p", dtype=11), np.float64, 0, 1),
    (node("RandomUniform", "", shape=[COUNT], low=-1.0, high=5.0, seed=1.0), np.float32, 2, 3**0.5),
    (node("RandomUniformLike", "p", dtype=10), np.float16, 0.5, 12**-0.5),
    (node("Bernoulli", "p", dtype=9), np.bool_, 0.3, 0.21**0.5),
    (node("Multinomial", "logits", sample_size=COUNT), np.int32, 1.8, 0.96**0.5),
    (node("Dropout", "p ratio training"), np.float32, 0.3, 0.03**0.5),
]


def load(made, **options):
    return onnxops.load(make_model([made], FEEDS, weights=WEIGHTS), device=DEVICE, **options)


@pytest.mark.parametrize("made, dtype, mean, deviation", DRAWS, ids=[row[0].op_type for row in DRAWS])
def test_a_seed_gives_one_series_of_fresh_draws(made, dtype, mean, deviation):
    runs = [load(made, jit=jit, seed=7) for jit in PATHS.values()]
    walked, compiled = ([run.arrays(FEEDS)["y"] for _ in range(2)] for run in runs)
    assert_same(compiled, walked)
    assert walked[0].dtype == dtype and not np.array_equal(*walked)
    values = walked[0].astype(np.float64)
    np.testing.assert_allclose([values.mean(), values.std()], [mean, deviation], atol=0.03 * deviation)


def test_tinyjit_does_not_freeze_the_draws():
    run = load(node("Dropout", "p ratio training"))
    step = TinyJit(lambda p, logits: run({"p": p, "logits": logits})["y"].realize())
    results = [step(*(Tensor(x, device=DEVICE or "CPU") for x in FEEDS.values())).numpy() for _ in range(5)]
    assert len({result.tobytes() for result in results}) == 5
    assert abs((results[-1] == 0).mean() - 0.25) < 0.02


@pytest.mark.parametrize(
    "made", [node("Bernoulli", "p"), node("Multinomial", "logits", sample_size=99)], ids=["Bernoulli", "Multinomial"]
)
def test_tinyjit_does_not_freeze_the_draws_from_constants(made):
    constants = [node("Constant", "", name, value=numpy_helper.from_array(x[:99])) for name, x in FEEDS.items()]
    model = make_model(
        [*constants, made, node("CastLike", "y x", "z"), node("Add", "x z", "sum")], {"x": normal(1)}, ["sum"]
    )
    run = onnxops.load(model, device=DEVICE)
    step = TinyJit(lambda x: run([x])["sum"].realize())
    assert len({step(Tensor(normal(1), device=DEVICE or "CPU")).numpy().tobytes() for _ in range(5)}) == 5


@pytest.mark.parametrize(
    "opset, mask, attrs",
    [(6, np.float32, {"is_test": 1}), (7, np.float32, {"ratio": 0.9}), (10, bool, {}), (13, bool, {})],
)
def test_dropout_passes_everything_in_inference(opset, mask, attrs):
    check_op("Dropout", normal(2, 3), outputs=2, opset=opset, oracle=[normal(2, 3), np.ones((2, 3), mask)], **attrs)
