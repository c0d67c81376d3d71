"""The saved files and pickles of each release open whole. devtools/record_release.py wrote them."""

import pickle
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, normal

import onnxops
from onnxops.ort.capi import onnxruntime_pybind11_state

RELEASES = Path(__file__).parents[1] / "data/releases"
BIAS = np.float32([0.5, -1, 2])  # from `update_weights`; the ONNX file has zeros
SMALL = np.float16([0.25, 0.5, -0.25])  # lost if it is added to 2,048 in float16


@pytest.fixture(params=["17f1fb2", "7b01f53"])
def release(request):
    return RELEASES / request.param


@pytest.fixture(params=["saved", "pickled"])
def opened(request, release):
    if request.param == "saved":
        return lambda name: onnxops.load_compiled(release / f"{name}.onnxops")
    return lambda name: unpickled(release, name)


def unpickled(release, name):
    return pickle.loads((release / f"{name}.pickle").read_bytes())


def assert_mixed_is_right(run, release, bias):
    model = onnx.load(release / "mixed.onnx")
    next(one for one in model.graph.initializer if one.name == "bias").float_data[:] = bias
    for words, flag, overridden in [(["één", "x"], True, {}), (["two"] * 5, False, {"scale": normal(3)})]:
        feeds = {"x": normal(len(words), 3), "flag": np.array(flag), "words": np.array(words, object), **overridden}
        assert_same(list(run.arrays(feeds).values()), by_onnxruntime(model, feeds))


def test_subgraphs_functions_strings_and_weights(release, opened):
    run = opened("mixed")
    declared = {name: (info.dtype, info.shape) for name, info in run.inputs.items()}
    assert declared == {"x": (np.float32, ("rows", 3)), "flag": (bool, ()), "words": (object, ("rows",))}
    assert list(run.outputs) == ["y", "halved", "codes", "labels", "pair"]
    assert set(run.weights) >= {"scale", "bias", "trips", "names", "half"}
    assert_mixed_is_right(run, release, BIAS)
    run.update_weights({"bias": -BIAS})
    assert_mixed_is_right(run, release, -BIAS)


def test_all_of_it_is_saved_again(release, opened, tmp_path):
    opened("mixed").save(tmp_path / "again.onnxops")
    assert b"a note in the metadata" in (tmp_path / "again.onnxops").read_bytes()
    assert_mixed_is_right(onnxops.load_compiled(tmp_path / "again.onnxops"), release, BIAS)


def test_precision_float32(opened):
    run = opened("float32")
    assert_same(run.arrays([SMALL])["y"], SMALL)
    assert_same(run.arrays([SMALL], watch=lambda step: None)["y"], SMALL)  # node by node, nothing hides a rounding


def test_precision_float16(release):
    matrix = np.sin(np.arange(256, dtype=np.float32)).reshape(16, 16)
    got = unpickled(release, "float16").arrays([np.eye(16, dtype=np.float32)])["y"]
    assert_same(got, matrix.astype(np.float16).astype(np.float32), rtol=0, atol=0)


def test_a_pickle_keeps_the_options_of_load(release):
    run, x = unpickled(release, "options"), normal(4)
    got = run.arrays([x])
    assert_same(got["y"], -x)  # `ops=` replaced Abs
    assert_same(got["noise"], onnxops.load(release / "noisy.onnx", jit=False, seed=7).arrays([x])["noise"])
    assert "compiled" not in run.report().placement


def test_pickled_errors(release):
    errors = unpickled(release, "errors")
    assert len(errors) == 11
    for name, error in errors.items():
        kind = getattr(onnxops, name, None) or getattr(onnxruntime_pybind11_state, name)
        assert type(error) is kind and error.args == ("a message",)


@pytest.mark.embed
def test_a_pickled_torch_module(release):
    import torch

    module = unpickled(release, "module")
    assert type(module) is onnxops.torch.Module and isinstance(module.model, onnxops.Model) and not module.training
    assert_same(module(torch.from_numpy(SMALL)).numpy(), SMALL)
