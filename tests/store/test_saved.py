"""`save` and `load_compiled`."""

import io
import pickle
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, make_model, node, normal
from support.cases import KINDS, read_tensors
from support.serving import assert_answers, layer, python, weights

import onnxops
from devtools.fuzz import mutate_bytes
from onnxops import ModelError, OnnxError
from onnxops.runtime import target
from onnxops.store import container, saved

RUN_SAVED = """
import sys, numpy as np, onnxops
run = onnxops.load_compiled(sys.argv[1], cache=False)
np.save(sys.argv[3], run.arrays([np.load(sys.argv[2])])["y"])
print(run.report().compiles, "tinygrad" in sys.modules, "onnx" in sys.modules)
"""


@pytest.fixture
def path(tmp_path):
    onnxops.load(layer()).save(tmp_path / "saved")
    return tmp_path / "saved"


def test_from_compiling_to_shipping(tmp_path):
    shape = 4, 4, 256, 256
    nodes = [
        node("Expand", "x shape", "t0"),
        *(node("MatMul", f"t{i} w", f"t{i + 1}") for i in range(4)),
        node("ReduceMean", "t4", axes=[0, 1], keepdims=0),
    ]
    x, old, new = normal(256, 256), normal(*shape) / 16, normal(*shape, seed=1) / 16
    model = make_model(nodes, {"x": x}, weights={"shape": np.array(shape), "w": old}, opset=11)

    def check(run, w):
        out = np.empty((256, 256), np.float32)
        assert run.submit({"x": x}, out={"y": out}).result()["y"] is out
        assert_same(out, (x @ w @ w @ w @ w).mean((0, 1)), atol=1e-4)
        return out

    run = onnxops.load(model).compile()
    compiles = run.report().compiles
    check(run, old)
    x *= 2
    check(run, old)
    run.update_weights({"w": new})
    check(run, new)
    run.close()
    check(onnxops.load(model), old)
    result = check(run.reload(), new)
    run.save(tmp_path / "saved")
    assert run.report().compiles == compiles
    np.save(tmp_path / "x.npy", x)
    files = [tmp_path / name for name in ("saved", "x.npy", "y.npy")]
    assert python(RUN_SAVED, *files, ONNXOPS_CC="/no/compiler") == "0 False False"
    assert np.load(tmp_path / "y.npy").tobytes() == result.tobytes()


@pytest.mark.parametrize("name", ["loop_state", "data_dependent", "tensor_storage"])
def test_subgraphs_host_steps_and_every_dtype_are_saved(name, tmp_path):
    kind = next(kind for kind in KINDS if kind.name == name)
    run, feeds = onnxops.load(kind / "model.onnx"), read_tensors(kind, "test_data_set_0/input_*.pb")
    want = run.arrays(feeds)
    run.save(tmp_path / "saved")
    again = onnxops.load_compiled(tmp_path / "saved")
    assert_same(list(again.arrays(feeds).values()), list(want.values()), 0, 0)
    assert again.report().compiles == 0 and again.inputs == run.inputs


def test_a_loaded_file_takes_new_weights_and_is_no_longer_needed(path):
    run = onnxops.load_compiled(path, threads=1)
    path.write_bytes(b"")
    assert_answers(run, rows=5)
    run.update_weights(weights(seed=1))
    assert_answers(run, weights(seed=1))
    assert run.report().compiles == 0


@pytest.mark.parametrize("other", ["release", "cpu"])
def test_elsewhere_it_compiles_again(other, path, monkeypatch):
    if other == "cpu":
        monkeypatch.setattr(target.Target, "key", "another")
    else:
        monkeypatch.setattr(saved, "release", lambda: "another")
    run = onnxops.load_compiled(path)
    assert_answers(run)
    assert run.report().compiles == 1


def test_custom_ops_are_given_again(tmp_path):
    x = normal(3)
    model = make_model([node("Scale", "x", domain="mine")], {"x": x})
    onnxops.load(model, ops={"Scale": lambda x: x * 2}).save(tmp_path / "saved")
    assert_same(onnxops.load_compiled(tmp_path / "saved", ops={"Scale": lambda x: x * 3}).arrays([x])["y"], x * 3)
    with pytest.raises(onnxops.UnsupportedError, match="Scale"):
        onnxops.load_compiled(tmp_path / "saved")


def test_each_loader_refuses_the_others_files(path, tmp_path):
    with pytest.raises(ModelError, match="load_compiled"):
        onnxops.load(path)
    content = path.read_bytes()
    for bad, message in (
        (layer().SerializeToString(), "not a compiled model"),
        (b"", "empty"),
        (content[:-9], "cut short"),
        (content[:8] + b"\2" + content[9:], "later release"),
    ):
        path.write_bytes(bad)
        with pytest.raises(ModelError, match=message):
            onnxops.load_compiled(path)
    for unusable in (tmp_path, tmp_path / "missing" / "saved"):
        with pytest.raises(OnnxError, match="cannot save"):
            onnxops.load(layer()).save(unusable)


def test_every_mutation_is_refused(path):
    onnxops.load(layer(weights(200))).save(path)
    content = path.read_bytes()
    for seed in range(500):
        if (mutant := mutate_bytes(content, random.Random(seed))) != content:
            with pytest.raises(ModelError):
                saved.unpack(io.BytesIO(mutant), "it", target.best())


def test_the_checksum_sees_words_that_trade_places():
    writer, file = container.Writer(), io.BytesIO()
    writer.blob(np.arange(20_000))
    writer.write(file)
    for distance in (1, 512):
        content = bytearray(file.getvalue())
        words = np.frombuffer(content, np.int64, 20_000, container.PAGE)
        words[[0, distance]] = words[[distance, 0]]
        with pytest.raises(container.Damaged):
            container.Reader(io.BytesIO(content))


def test_a_killed_save_leaves_the_old_file(path):
    code = (
        "import os, sys, onnxops; run = onnxops.load_compiled(sys.argv[1]); run.update_weights({'b': [0] * 8}); "
        "os.fsync = lambda _: os._exit(9); run.save(sys.argv[1])"
    )
    assert subprocess.run([sys.executable, "-c", code, path]).returncode == 9
    assert_answers(onnxops.load_compiled(path))


def test_version_1_still_opens():
    """The file is never made again: every later release must read it."""
    run = onnxops.load_compiled(Path(__file__).parents[1] / "data/version1.onnxops")
    table, rows = (np.arange(64 * 256, dtype=np.float32) % 7).reshape(64, 256), np.array([3, 63, 0])
    assert run.inputs["rows"].shape == ("count",)
    for flag, y in ((True, table[rows] * -2), (False, np.float32([-1]))):
        results = run.arrays({"rows": rows, "flag": flag})
        assert_same(list(results.values()), [y, np.arange(300), np.array(["één", "x" * 300], object)])


def test_a_pickle_of_version_1_still_opens():
    """Release 0.1.0 wrote it, after an update of the weights and a call, so it holds that release's code too."""
    run = pickle.loads((Path(__file__).parents[1] / "data/version1.pickle").read_bytes())
    x = normal(5, 3)
    assert_same(run.arrays([x])["y"], np.maximum(x * np.float32([1, -2, 3]), 0))
    run.update_weights({"w": np.float32([2, 2, 2])})
    assert_same(run({"x": x})["y"].numpy(), np.maximum(2 * x, 0))
