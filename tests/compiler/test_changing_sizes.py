"""A stream of sizes stops compiling: soon there is no new plan, and no new kernel of tinygrad's."""

import ml_dtypes
import numpy as np
import pytest
from onnx.parser import parse_node
from support import DEVICE, ints, make_model, normal

import onnxops
from onnxops.tensors import tiny

pytestmark = [pytest.mark.unoptimised, pytest.mark.skipif(bool(DEVICE), reason="other devices compile for each shape")]
MOST_PLANS = 4  # three for one size each, and then one that leaves the node to numpy

# x is [n, 4, n + 1], image is [1, 4, n, n + 2], rows is [n, 4], and at holds n indices below n.
ON_ANY_TYPE = [
    "Add(x, x)",
    "Mod<fmod=1>(x, two)",
    "Clip(x, two)",
    "ReduceSum(x, last)",
    "ReduceMax(x, last)",
    "ReduceL2(x, last)",
    "ArgMin<axis=2>(x)",
    "CumSum(x, axis)",
    "Concat<axis=2>(x, x)",
    "Gather(x, at)",
    'ScatterND<reduction="add">(x, tuples, x)',
    'Pad<mode="edge">(x, pads)',
    "Trilu(x)",
    "Tile(rows, twice)",
    "NonZero(rows)",
    "Unique(rows)",
    "EyeLike(rows)",
    "Resize(image, , scales)",
]
ON_FLOATS = [
    "MatMul(rows, w)",
    'Einsum<equation="ij,kj->ik">(rows, rows)',
    "Conv(image, filters)",
    "ConvTranspose(image, filters)",
    "MaxPool<kernel_shape=[2, 2]>(image)",
    "AveragePool<kernel_shape=[2, 2], pads=[1, 1, 0, 0]>(image)",
    "GlobalAveragePool(image)",
    "Softmax(x)",
    "LayerNormalization(rows, vector)",
    "InstanceNormalization(image, vector, vector)",
    "MeanVarianceNormalization(image)",
    "LpNormalization(x)",
    "Gelu(x)",
    "Bernoulli(x)",
    "Multinomial(rows)",
    "RandomNormalLike(x)",
    "Dropout(x, , training)",
    "SoftmaxCrossEntropyLoss(rows, classes)",
]
STREAMS = {
    "float32": [
        *ON_ANY_TYPE,
        *ON_FLOATS,
        'Resize<mode="linear", antialias=1>(image, , , sizes)',
        "LRN<size=3>(image)",
        "BitCast<to=6>(rows)",
        "QuantizeLinear(x, two)",
        "ai.onnx.ml.Normalizer(rows)",
        "com.microsoft.CDist(rows, w)",
    ],
    "float16": ON_ANY_TYPE + ON_FLOATS,
    "bfloat16": ON_ANY_TYPE + ON_FLOATS,
    "float64": ON_ANY_TYPE + ON_FLOATS,
    "int64": [*ON_ANY_TYPE, "MatMul(rows, w)", "Pow(rows, two)", "BitwiseAnd(x, two)"],
    "uint8": [
        *ON_ANY_TYPE,
        "MatMulInteger(rows, w)",
        "ConvInteger(image, filters)",
        "MaxPool<kernel_shape=[2, 2]>(image)",
    ],
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_of_sizes_stops_compiling(kind):
    def values(*shape):
        return (abs(normal(*shape)) * 3).astype(ml_dtypes.bfloat16 if kind == "bfloat16" else kind)

    def feeds(n):
        data = {"x": values(n, 4, n + 1), "image": values(1, 4, n, n + 2), "rows": values(n, 4)}
        return data | {"at": np.arange(n), "tuples": np.arange(n)[:, None], "classes": np.arange(n) % 4}

    weights = {"w": values(4, 4), "filters": values(4, 4, 1, 2), "vector": values(4), "two": values() * 0 + 2}
    weights = {name: np.asarray(array, values().dtype) for name, array in weights.items()}
    weights |= {"last": ints(-1), "axis": np.array(2), "pads": ints(0, 0, 1, 0, 0, 2), "twice": ints(2, 2)}
    weights |= {"scales": np.float32([1, 1, 2, 1.5]), "sizes": ints(1, 4, 3, 3), "training": np.array(True)}
    nodes = [parse_node(f"y{at} = {text}") for at, text in enumerate(STREAMS[kind])]
    model = make_model(nodes, feeds(5), [made.output[0] for made in nodes], weights, opset=26, dynamic=True)
    run, counts = onnxops.load(model), []
    for n in range(5, 13):
        run.arrays(feeds(n))
        counts.append((run.report().compiles, tiny.kernels_compiled()))
    assert len(set(counts[MOST_PLANS - 1 :])) == 1, counts
    assert "walk" not in run.report().placement
