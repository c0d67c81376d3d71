"""Writes the saved files and pickles that test_releases.py opens. Run it once for each release, with torch installed:

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python devtools/record_release.py tests/data/releases/COMMIT

A folder is never written again, and the test applies to all of them: add models here, but do not change one.
"""

import operator
import os
import pickle
import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper, parser

import onnxops
import onnxops.ort
import onnxops.torch

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.ml": 3, "local": 1]>'
MIXED = """
mixed (float[rows, 3] x, bool flag, string[rows] words, float[3] scale)
    => (float[rows, 3] y, float16[rows, 3] halved, int64[rows] codes, string[2] labels, seq(float[rows, 3]) pair)
    <float[3] scale = {1, 2, 3}, float[3] bias = {0, 0, 0}, int64 trips = {3}, string[2] names = {"yes", "no"}>
{
    scaled = Mul(x, scale)
    chosen = If(flag) <
        then_branch = yes () => (float[rows, 3] a) { a = Add(scaled, bias) },
        else_branch = no () => (float[rows, 3] b) <float[1] ten = {10}> { b = Sub(ten, scaled) }>
    y = Loop(trips, "", chosen) <body = step (int64 i, bool go, float[rows, 3] old)
        => (bool on, float[rows, 3] new) {
            on = Identity(go)
            leaked = local.Leak<slope = 0.25>(old)
            new = Add(leaked, bias)
        }>
    narrow = Cast<to = 10>(x)
    halved = Mul(narrow, half)
    codes = ai.onnx.ml.LabelEncoder<keys_strings = ["één", "two"], values_int64s = [1, 2], default_int64 = -1>(words)
    labels = Identity(names)
    pair = SequenceConstruct(x, scaled)
}
<domain: "local", opset_import: ["": 21]>
Leak <slope> (given) => (result) { result = LeakyRelu<alpha: float = @slope>(given) }
"""
CANCELLING = "cancelling (float16[n] x) => (float16[n] y) { sum = Add(x, big)  y = Sub(sum, big) }"
PRODUCT = "product (float[rows, 16] x) => (float[rows, 16] y) { y = MatMul(x, w) }"
NOISY = "noisy (float[4] x) => (float[4] y, float[4] noise) { y = Abs(x)  noise = RandomUniformLike(x) }"
ERRORS = "OnnxError ModelError UnsupportedError InputError NodeError".split()
STAND_IN_ERRORS = "Fail InvalidArgument NoSuchFile InvalidProtobuf NotImplemented InvalidGraph".split()


def model_of(text, **weights):
    model = parser.parse_model(HEADER + text)
    model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in weights.items())
    return model


def record(folder):
    def dump(name, value):
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(value, protocol=4))

    def keep(name, run):
        """The pickle has no code yet, and the saved file has."""
        dump(name, run)
        run.save(folder / f"{name}.onnxops")

    folder.mkdir(parents=True)
    mixed = model_of(MIXED, half=np.float16([0.5, -1.5, 3]))
    onnx.helper.set_model_props(mixed, {"licence": "a note in the metadata"})
    onnx.save(mixed, folder / "mixed.onnx")
    run = onnxops.load(mixed, threads=1)
    run.update_weights({"bias": np.float32([0.5, -1, 2])})
    keep("mixed", run)

    cancelling = onnxops.load(model_of(CANCELLING, big=np.float16([2048])), precision="float32")
    dump("module", onnxops.torch.Module(cancelling))
    dump("converted", onnxops.torch.convert(cancelling))
    keep("float32", cancelling)
    matrix = np.sin(np.arange(256, dtype=np.float32)).reshape(16, 16)
    dump("float16", onnxops.load(model_of(PRODUCT, w=matrix), precision="float16"))  # a product's code is too large

    onnx.save(model_of(NOISY), folder / "noisy.onnx")
    dump("options", onnxops.load(model_of(NOISY), jit=False, seed=7, cache=False, ops={"Abs": operator.neg}))

    states = onnxops.ort.capi.onnxruntime_pybind11_state
    errors = {name: getattr(onnxops, name)("a message") for name in ERRORS}
    dump("errors", errors | {name: getattr(states, name)("a message") for name in STAND_IN_ERRORS})


if __name__ == "__main__":
    os.environ["ONNXOPS_CACHE"] = "0"  # or each pickle would hold the code that the cache has
    record(Path(sys.argv[1]))
