"""A model that is given in memory stays off the disk, and other users can neither read nor plant our files."""

import io
import os
import pickle
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from support import make_model, node, normal
from support.serving import assert_answers, layer, python, weights

import onnxops
from onnxops import ort
from onnxops.compiler import build as builder
from onnxops.system import files
from onnxops.tools import cli

posix = pytest.mark.skipif(os.name != "posix", reason="it needs file modes")
linux = pytest.mark.skipif(sys.platform != "linux", reason="other systems keep loaded code in a folder")
as_root = pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can give a file away")
STRANGER = 54321  # a user and a group


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXOPS_CACHE", str(tmp_path / "parent" / "cache"))
    return tmp_path / "parent" / "cache"


@pytest.fixture
def path(tmp_path):
    onnx.save(layer(), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


@pytest.fixture
def open_umask():
    before = os.umask(0)
    yield
    os.umask(before)


def compiles(source, **options):
    assert_answers(run := onnxops.load(source, **options))
    return run.report().compiles


EVERY_USE = """
import io, pickle, sys, numpy as np, onnx, onnxops, onnxops.backend, onnxops.ort, onnxops.tensors.tiny
content, x = open(sys.argv[1], "rb").read(), np.ones((2, 8), np.float32)
proto, tensor = onnx.load_from_string(content), lambda: onnxops.tensors.tiny.to_tensor(x, "CPU")
for source in content, bytearray(content), io.BytesIO(content), open(sys.argv[1], "rb"), proto:
    (run := onnxops.load(source)).arrays([x])
for copy in run.clone(), pickle.loads(pickle.dumps(run)):
    copy.arrays([x], outputs=["sum"])
run.arrays([x], watch=lambda step: None)
run.arrays([run([tensor()])["y"]])
run.arrays([run.frozen([tensor()])["y"]])
run.close()
onnxops.load(content, jit=False).arrays([x])
onnxops.load(content, device="CPU:1").arrays([x])
onnxops.run_onnx(content, [x[:1]])
onnxops.backend.run_model(proto, [x])
onnxops.ort.InferenceSession(content).run(None, {"x": x})
assert onnxops.validate(content, against="none")
"""


@linux
def test_a_model_in_memory_leaves_no_file_anywhere(path, tmp_path):
    (home := tmp_path / "home").mkdir()
    python(EVERY_USE, path, **dict.fromkeys(["HOME", "TMPDIR", "XDG_CACHE_HOME", "ONNXOPS_CACHE"], str(home)))
    assert not list(home.rglob("*"))


def test_the_compilers_files_hold_no_weight(monkeypatch):
    sources, build, secret = [], builder.build, np.float32(1.2345678)
    monkeypatch.setattr(builder, "build", lambda unit, *args: (sources.append(unit.source), build(unit, *args))[1])
    nodes = [node("Mul", "x a", "p"), node("Atan", "p", "q"), node("Sub", "b q", "r"), node("Cosh", "r")]
    model = make_model(nodes, {"x": normal(3)}, weights={"a": np.array(secret), "b": np.full(3, secret)})
    onnxops.load(model).arrays([normal(3)])
    assert sources and float(secret).hex().partition("p")[0].rstrip("0") not in "".join(sources)


@pytest.mark.parametrize("kind", [bytes, io.BytesIO, onnx.load_from_string])
def test_a_model_in_memory_is_cached_on_request(kind, root, path):
    assert [compiles(kind(path.read_bytes())) for _ in range(2)] == [1, 1] and not root.exists()
    assert [compiles(kind(path.read_bytes()), cache=cache) for cache in (True, True, root)] == [1, 0, 0]


@pytest.mark.parametrize("cache", [None, True])
def test_a_pickle_uses_the_cache_only_if_its_options_ask(cache, root, tmp_path, monkeypatch):
    # Only compiled code is cached, so the model needs some that does not come with the package.
    onnx.save(make_model([node("Atan", "x", "a"), node("Cosh", "a")], {"x": normal(3)}), path := tmp_path / "m.onnx")
    content = pickle.dumps(onnxops.load(path, cache=cache))
    monkeypatch.setenv("ONNXOPS_CACHE", str(tmp_path / "other"))
    with pickle.loads(content) as run:
        np.testing.assert_allclose(run.arrays([normal(3)])["y"], np.cosh(np.arctan(normal(3))), 1e-5)
    assert (tmp_path / "other").exists() == bool(cache)


def test_the_stand_in_caches_values_from_memory_only_on_request(root, tmp_path):
    onnx.save(layer(), path := tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    options = ort.SessionOptions()
    options.add_external_initializers(["w"], [ort.OrtValue.ortvalue_from_numpy(weights(seed=1)["w"])])
    ort.InferenceSession(path, options).run(None, {"x": normal(1, 8)})
    assert not root.exists()
    options.add_session_config_entry("onnxops.cache", "1")
    ort.InferenceSession(path, options).run(None, {"x": normal(1, 8)})
    assert list(root.glob("compiled/*.model"))


@linux
@pytest.mark.parametrize("way", ["bytes", "clone", "pickle", "path"])
def test_close_moves_only_the_weights_of_a_file_to_the_disk(way, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    onnx.save(layer(values := weights(1500)), path := tmp_path / "m.onnx")
    run = onnxops.load(path if way in ("pickle", "path") else path.read_bytes(), cache=False)
    run = run.clone() if way == "clone" else pickle.loads(pickle.dumps(run)) if way == "pickle" else run
    run.close()
    assert (str(tmp_path) in Path("/proc/self/maps").read_text()) == (way == "path")
    assert_answers(run.reload(), values)


@posix
@pytest.mark.parametrize(
    ("pattern", "mode"),
    [
        ("parent", 0o777),
        ("parent/cache", 0o770),
        ("parent/cache", 0o1777),
        ("parent/cache/compiled", 0o707),
        pytest.param("parent", None, marks=as_root),
        pytest.param("parent/cache", None, marks=as_root),
    ],
)
def test_a_cache_that_another_user_can_change_is_done_without(pattern, mode, root, path, tmp_path, caplog):
    assert [compiles(path), compiles(path)] == [1, 0]
    (link := tmp_path / "link").symlink_to(root)
    (tmp_path / pattern).chmod(mode) if mode else os.chown(tmp_path / pattern, STRANGER, -1)
    before = {file: file.stat().st_ino for file in root.rglob("*")}
    assert [compiles(path), compiles(path, cache=link)] == [1, 1]
    assert f"another user can write to {tmp_path / pattern}" in caplog.text
    assert before == {file: file.stat().st_ino for file in root.rglob("*")}


@posix
def test_a_sticky_parent_and_a_private_link_are_trusted_and_an_open_file_is_made_again(root, path, tmp_path):
    compiles(path)
    root.parent.chmod(0o1777)
    (link := tmp_path / "link").symlink_to(root)
    assert compiles(path, cache=link) == 0
    next(root.glob("compiled/*.code")).chmod(0o666)
    assert [compiles(path), compiles(path)] == [1, 0]


@posix
def test_tinygrads_kernels_are_not_loaded_from_an_open_cache(root, path):
    code = "import sys, onnxops; print(onnxops.load(sys.argv[1], jit=False).compile().report().compiles)"
    assert python(code, path) != "0" and python(code, path) == "0"
    (root / "tinygrad").chmod(0o777)
    assert python(code, path) != "0"


@posix
def test_the_caches_files_are_private_whatever_the_umask(root, path, open_umask):
    assert [compiles(path), compiles(path)] == [1, 0]
    assert not [file for file in (root.parent, *root.parent.rglob("*")) if file.stat().st_mode & 0o077]


@posix
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o444, None])
def test_a_draft_has_the_mode_of_the_file_that_it_replaces(mode, tmp_path, monkeypatch, open_umask):
    run, modes, fsync, path = onnxops.load(layer()), [], os.fsync, tmp_path / "m.onnxops"
    monkeypatch.setattr(os, "fsync", lambda file: (modes.append(os.fstat(file).st_mode & 0o777), fsync(file)))
    if mode:
        path.touch(mode)
    run.save(path)
    assert modes == [path.stat().st_mode & 0o777] == [mode or 0o666]


@posix
def test_the_compile_command_keeps_a_private_file_private(root, path, tmp_path, open_umask):
    (file := tmp_path / "m.onnxops").touch(0o600)
    assert cli.main(["compile", str(path), "-o", str(file)]) == 0
    assert file.stat().st_size and file.stat().st_mode & 0o777 == 0o600 and not list(tmp_path.glob("*.part"))


@as_root
def test_a_draft_has_the_owner_and_the_group_of_the_file_that_it_replaces(path):
    os.chown(path, STRANGER, STRANGER)
    with files.replacing(path) as draft:
        status = os.fstat(draft.fileno())
        assert status.st_uid == status.st_gid == STRANGER
