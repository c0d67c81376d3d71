"""The disk cache: it makes a start quick, and nothing that happens to it or to the model's files changes an answer."""

import errno
import gc
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from support import assert_same, by_onnxruntime, make_model, node, normal
from support.ml import ML, trees
from support.serving import assert_answers, expected, layer, python, resident, weights

import onnxops
from onnxops.compiler import prebuild
from onnxops.runtime import native, target, units
from onnxops.store import cache, container, folder, identity
from onnxops.system.platforms import HERE
from onnxops.system.source import cache_root

SAMPLES = prebuild._samples
START = """
import sys, numpy as np, onnxops
run = onnxops.load(sys.argv[1], cache=sys.argv[2])
total = sum(run.arrays([np.ones((rows, 8), np.float32)])["y"].sum() for rows in (1, 9))
print(run.report().compiles, "tinygrad" in sys.modules, "ml_dtypes" in sys.modules,
      "logging" in sys.modules, total)
"""
needs_links = pytest.mark.skipif(sys.platform == "win32", reason="making a link takes a privilege that few have")


@pytest.fixture
def root(tmp_path):
    return tmp_path / "cache"


def save(values, path, external=False):
    path.parent.mkdir(exist_ok=True)
    path.with_name("data").unlink(missing_ok=True)
    onnx.save(layer(values), path, save_as_external_data=external, location="data", size_threshold=0)
    return path


def compiles(source, root, values=None, **options):
    run = onnxops.load(source, cache=root, **options)
    assert_answers(run, values)
    return run.report().compiles


def files(root):
    return sorted(path for path in root.rglob("*") if path.is_file())


@pytest.mark.parametrize("external", [False, True])
def test_a_warm_start_needs_no_compiler_and_imports_neither_tinygrad_nor_onnx(external, tmp_path, root):
    path = save(weights(), tmp_path / "m.onnx", external)
    assert compiles(path, root) == 1
    *facts, total = python(START, path, root, ONNXOPS_CC="/no/compiler", DEV="").split()
    assert facts == ["0", "False", "False", "False"]
    assert float(total) == pytest.approx(expected(np.ones((10, 8))).sum(), 1e-5)


def test_a_cold_start_that_generates_no_kernel_with_tinygrad_does_not_import_it(tmp_path, root):
    assert python(START, save(weights(), tmp_path / "m.onnx"), root, DEV="").split()[:2] == ["1", "False"]


FIRST_THING = {
    "arrays": "run.arrays([x])['y']",
    "walk": "run.arrays([x], debug=1)['y']",
    "tensors": "run([x])['y'].numpy()",
    "saved": "onnxops.load_compiled(sys.argv[3]).arrays([x])['y']",
    "validate": "run.arrays([x])['y'] if onnxops.validate(sys.argv[1], [x], against='none', cache=sys.argv[2]) else 0",
}


@pytest.mark.parametrize("use", FIRST_THING)
def test_a_warm_process_finds_the_ops_that_run_outside_kernels(use, tmp_path, root):
    x = normal(40, 4)
    model = make_model(
        [node("TreeEnsembleRegressor", "x", domain=ML, n_targets=1, **trees(0, "target", 1))],
        {"x": x},
        opset={"": 21, ML: 3},
    )
    onnx.save(model, path := tmp_path / "m.onnx")
    onnxops.load(path, cache=root).save(saved := tmp_path / "m.onnxops")
    np.save(file := tmp_path / "x.npy", x)
    python(
        "import sys, numpy as np, onnxops; run = onnxops.load(sys.argv[1], cache=sys.argv[2]); "
        f"x = np.load(sys.argv[4]); np.save(sys.argv[4], {FIRST_THING[use]})",
        path,
        root,
        saved,
        file,
        DEV="",
    )
    assert_same(np.load(file), by_onnxruntime(model, {"x": x})[0])


def test_the_key_is_the_content_the_options_and_the_release(tmp_path, root, monkeypatch):
    assert compiles(layer(), root) == 1
    assert compiles(save(weights(), tmp_path / "m.onnx"), root, threads=1) == 0
    assert compiles(layer(weights(seed=1)), root, weights(seed=1)) == 1
    assert compiles(layer(), root, precision="float32") == 1
    assert compiles(save(weights(), tmp_path / "a" / "m.onnx", external=True), root) == 1
    assert compiles(shutil.copytree(tmp_path / "a", tmp_path / "b") / "m.onnx", root) == 0
    monkeypatch.setattr(cache, "release", lambda: "edited")
    assert compiles(layer(), root) == 1


@pytest.mark.parametrize("external", [False, True])
@pytest.mark.parametrize("settled", [False, True])
def test_a_file_rewritten_with_the_same_size_and_date_is_noticed(external, settled, tmp_path, root, monkeypatch):
    path = save(weights(), tmp_path / "m.onnx", external)
    changing = tmp_path / "data" if external else path
    if settled:
        monkeypatch.setattr(identity, "_settled", lambda status, moment: True)
    run, status = onnxops.load(path, cache=root), changing.stat()
    new = weights() | {"w": weights()["w"].T.copy()}
    changed = HERE.changed_ns(str(changing), status)
    while HERE.changed_ns(str(changing), changing.stat()) == changed:
        changing.write_bytes(changing.read_bytes().replace(weights()["w"].tobytes(), new["w"].tobytes()))
        os.utime(changing, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_answers(run)
    assert compiles(path, root, new) == 1
    changing.write_bytes(b"")
    assert_answers(run, rows=7)
    with pytest.raises(onnxops.ModelError):
        onnxops.load(path, cache=root)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not tell of such a write")
@pytest.mark.parametrize("place", [None, "/dev/shm"])
@pytest.mark.parametrize(("external", "width"), [(False, 8), (True, 8), (True, 1500)])
def test_weights_edited_through_a_mapping_are_noticed(external, width, place, root):
    """Only the first write to a page changes the file's times, and in /dev/shm perhaps none does."""
    with tempfile.TemporaryDirectory(dir=place) as home:
        path = save(values := weights(width), Path(home, "m.onnx"), external)
        file = path.with_name("data") if external else path
        bias = np.memmap(file, np.float32, "r+", file.read_bytes().index(values["b"].tobytes()), width)
        bias[:] = 2
        time.sleep(0.12)
        run = onnxops.load(path, cache=root)
        bias[:] = 3  # a large file is still being hashed
        assert_answers(run, values | {"b": np.float32(2)})
        for value in 3, 2:
            bias[:] = value
            compiles(path, root, values | {"b": np.float32(value)})
        assert compiles(path, root, values | {"b": np.float32(2)}) == 0


def test_a_file_that_has_not_changed_is_not_read_or_flushed_again(tmp_path, root, monkeypatch):
    path = save(weights(), tmp_path / "m.onnx", external=True)
    monkeypatch.setattr(identity, "_settled", lambda status, moment: True)
    monkeypatch.setattr(HERE, "watch_mappings", lambda file: True)  # even if the tests' folder is in memory
    compiles(path, root)
    monkeypatch.setattr(HERE, "watch_mappings", None)
    assert compiles(path, root) == 0


@needs_links
@pytest.mark.parametrize("target", ["", "m.onnx"])
def test_a_link_pointed_at_the_same_graph_with_other_data_is_noticed(target, tmp_path, root):
    link = tmp_path / "current"
    for seed in (0, 1):
        save(weights(seed=seed), tmp_path / f"v{seed}" / "m.onnx", external=True)
        link.unlink(missing_ok=True)
        link.symlink_to(tmp_path / f"v{seed}" / target)
        assert compiles(link if target else link / "m.onnx", root, weights(seed=seed)) == 1


def test_updated_weights_and_custom_ops_leave_no_trace(root):
    updated = onnxops.load(layer(), cache=root)
    original = updated.clone()
    updated.update_weights(weights(seed=1))
    assert_answers(updated, weights(seed=1))
    original.arrays([normal(3, 8)], outputs=["sum"])
    onnxops.load(layer(), cache=root, ops={"Relu": lambda x: -x}).compile()
    compiles(layer(), root)
    assert compiles(layer(), root, ops={"Relu": lambda x: x.relu()}) == 1


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[: len(content) // 2],
        lambda content: content[:-70] + bytes([content[-70] ^ 1]) + content[-69:],
    ],
)
def test_each_damaged_file_costs_only_time(damage, tmp_path, root):
    path = save(weights(), tmp_path / "m.onnx")
    compiles(path, root)
    for file in files(root):
        file.write_bytes(damage(file.read_bytes().ljust(70)))
        compiles(path, root)
        assert compiles(path, root) == 0


def test_files_under_each_others_names_are_not_used(root):
    for seed in (0, 1):
        compiles(layer(weights(seed=seed)), root, weights(seed=seed))
    for kind in ("model", "pack"):
        first, second = root.glob(f"compiled/*.{kind}")
        contents = first.read_bytes(), second.read_bytes()
        second.write_bytes(contents[0])
        first.write_bytes(contents[1])
    compiles(layer(), root)


def write_part(writer, file):
    file.write(b"onnxops")
    raise OSError(errno.ENOSPC, "no space left")


@pytest.mark.parametrize("cause", ["Not a directory", "no space left", "free disk", "ONNXOPS_CACHE_MB"])
def test_an_unusable_or_full_cache_costs_time_and_one_warning(cause, root, monkeypatch, caplog):
    if cause == "Not a directory":
        root.touch()
        root /= "cache"
        cause = "exists" if sys.platform == "win32" else cause
    elif cause == "no space left":
        monkeypatch.setattr(container.Writer, "write", write_part)
    elif cause == "free disk":
        monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=100))
    else:
        monkeypatch.setenv("ONNXOPS_CACHE_MB", "0")
    assert [compiles(layer(), root) for _ in range(2)] == [1, 1] and folder.size(root) == 0
    [record] = caplog.records
    assert (record.name, record.levelname) == ("onnxops", "WARNING")
    assert cause in record.message and str(root) in record.message


def test_a_model_whose_files_fit_only_one_at_a_time_gets_a_warning(root, monkeypatch, caplog):
    monkeypatch.setenv("ONNXOPS_CACHE_MB", "1")
    x, w = normal(1, 300), normal(300, 300)
    nodes = [node("MatMul", "x w", "a"), node("Gemm", "x w", "b", transB=1)]
    run = onnxops.load(make_model(nodes, {"x": x}, "ab", {"w": w}), cache=root)
    run.arrays([x], outputs=["a"])
    assert not caplog.records
    run.arrays([x], outputs=["b"])
    assert "over ONNXOPS_CACHE_MB" in caplog.text


def test_a_read_only_cache_that_has_the_model_gets_no_warning(tmp_path, root, monkeypatch, caplog):
    compiles(save(weights(), tmp_path / "a.onnx"), root)
    monkeypatch.setattr(container.Writer, "write", write_part)
    assert compiles(save(weights(), tmp_path / "b.onnx"), root) == 0 and not caplog.records


@pytest.mark.parametrize("jit", [True, False])
def test_the_warning_reaches_a_program_that_sets_up_no_logging(jit, tmp_path):
    path = save(weights(), tmp_path / "m.onnx")
    code = f"import sys, onnxops; onnxops.load(sys.argv[1], jit={jit}, device='CPU').compile()"
    done = subprocess.run(
        [sys.executable, "-c", code, path],
        capture_output=True,
        text=True,
        check=True,
        env=os.environ | {"ONNXOPS_CACHE": str(path / "cache")},
    )
    assert done.stderr.count("cannot write to its cache") == 1


def test_writers_may_race(root):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: compiles(layer(), root), range(4)))
    assert compiles(layer(), root) == 0


def test_no_cache_writes_nothing(root, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(root))
    monkeypatch.setenv("ONNXOPS_CACHE", str(root))
    assert compiles(layer(), False) == 1
    monkeypatch.setenv("ONNXOPS_CACHE", "0")
    assert compiles(layer(), None) == 1 and not root.exists()
    monkeypatch.delenv("ONNXOPS_CACHE")
    assert cache_root() == cache_root(True) == root / "onnxops"
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache_root() == Path(HERE.cache_folder(), "onnxops").expanduser()


def test_the_least_recently_used_model_goes(root, monkeypatch):
    monkeypatch.setenv("ONNXOPS_CACHE_MB", "2")
    kept = weights(256)
    compiles(layer(kept), root, kept)
    for seed in range(1, 6):
        compiles(layer(weights(256, seed)), root, weights(256, seed))
        assert compiles(layer(kept), root, kept) == 0 and folder.size(root) <= 2_000_000
    assert compiles(layer(weights(256, 1)), root, weights(256, 1)) == 1


def test_clear_removes_only_what_is_ours(root):
    run = onnxops.load(layer(), cache=root).compile()
    theirs = [root / "compiled" / "a.model", root / "notes", root / "tinygrad" / "setup.py"]
    for path in (*theirs, root / "tinygrad" / "00ff", root / "downloads" / ("a" * 32) / "4-0123abcd.bin"):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("text")
    size = folder.size(root)
    assert folder.clear(root) == size > 0 and files(root) == theirs and not (root / "downloads").exists()
    assert_answers(run)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_large_weights_are_held_once_and_a_table_only_by_its_rows(root):
    values = {"table": normal(4096, 3072), "w": normal(3072, 3072) / 50}
    rows = np.array([5, 6])
    model = make_model([node("Gather", "table i", "x"), node("MatMul", "x w")], {"i": rows}, weights=values)
    content = model.SerializeToString()
    onnxops.load(content, cache=False).compile().close()  # imports and the compiler's memory
    for cold in (True, False):
        gc.collect()
        before = resident()
        run = onnxops.load(content, cache=root)
        for _ in range(2):
            assert_same(run.arrays([rows])["y"], values["table"][rows] @ values["w"], atol=1e-3)
        folder.writes.wait()
        own, mapped = np.subtract(resident(), before) / values["w"].nbytes
        assert own < 0.4 and mapped < 1.4 and run.report().compiles == cold
        if not cold:
            folder.clear(root)
        assert_same(run.arrays([rows])["y"], values["table"][rows] @ values["w"], atol=1e-3)
        del run


SHORT_SCRIPT = """
import hashlib, sys, numpy as np, onnxops
run = onnxops.load(sys.argv[1], cache=sys.argv[2])
images = [np.linspace(0, 1, 32 * size**2, dtype="f").reshape(1, 32, size, size) for size in (3, 40, 3)]
digest = hashlib.sha256(b"".join(run.arrays([x])["y"] for x in images)).hexdigest()
print(run.report().compiles, {"onnx", "ml_dtypes"} & set(sys.modules) or "light", digest)
"""


def test_a_short_script_leaves_a_whole_cache_which_gives_the_same_bits(tmp_path, root):
    values = {"w": normal(8192, 32, 3, 3)}  # large enough to be written in the background
    nodes = [node("Conv", "x w", "c", pads=[1] * 4), node("ReduceMean", "c", axes=[2])]
    onnx.save(
        make_model(nodes, {"x": normal(1, 32, 3, 3)}, weights=values, opset=13, dynamic=True),
        path := tmp_path / "m.onnx",
    )
    time.sleep(0.2)  # a file that has only just been written is hashed at once
    cold = python(SHORT_SCRIPT, path, root).split()
    assert int(cold[0]) > 0 and cold[1] == "light"
    for source in path, shutil.copy(path, tmp_path / "copy.onnx"):
        assert python(SHORT_SCRIPT, source, root, ONNXOPS_CC="/no/compiler").split() == ["0", *cold[1:]]


def test_a_loop_whose_rows_have_a_plain_shape_starts_without_onnx(tmp_path):
    """The rows' width is not declared, and a call with no trips needs it."""
    text = """<ir_version: 8, opset_import: ["" : 16]> bags (int64 n, int64[?,?] ids, float[9,4] table) => (sums) {
        sums = Loop(n, "") <body = bag(int64 i, bool c) => (bool more, float[width] sum) {
            more = Identity(c)  own = Gather(ids, i)  rows = Gather(table, own)
            first = Constant<value_ints=[0]>()  sum = ReduceSum<keepdims=0>(rows, first) }> }"""
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "m.onnx")
    code = """import sys, numpy as np, onnxops
sums = onnxops.load(sys.argv[1], cache=False).arrays([np.array(0), np.ones((2, 3), np.int64), np.ones((9, 4), "f")])
print(sums["sums"].shape, "onnx" in sys.modules)"""
    assert python(code, path).strip() == "(0, 4) False"


@needs_links
def test_a_large_file_that_is_replaced_while_it_loads_is_not_cached_as_the_other(tmp_path, root, monkeypatch):
    x, values = normal(1, 2048), [{"w": normal(2048, 1100, seed=seed)} for seed in (1, 2)]
    for at, one in enumerate(values):
        onnx.save(make_model([node("MatMul", "x w")], {"x": x}, weights=one), tmp_path / f"{at}.onnx")
    (link := tmp_path / "m.onnx").symlink_to("0.onnx")
    time.sleep(0.2)
    usual = cache.fingerprint

    def late(path, known):
        link.unlink()
        link.symlink_to("1.onnx")
        return usual(path, known)

    with monkeypatch.context() as patch:
        patch.setattr(cache, "fingerprint", late)
        with onnxops.load(link, cache=root) as run:
            assert_same(run.arrays([x])["y"], x @ values[0]["w"], atol=1e-3)
    assert_same(onnxops.load(link, cache=root).arrays([x])["y"], x @ values[1]["w"], atol=1e-3)


@pytest.mark.parametrize(
    ("sizes", "kernel", "group"),
    [((56, 56), 3, 1), ((7, 7), 3, 1), ((900,), 3, 1), ((900,), 11, 1), ((30, 30), 7, 256), ((14, 14), 5, 256)],
)
def test_the_kernels_of_a_usual_convolution_are_built_ahead(sizes, kernel, group):
    chosen, w = target.best(), normal(256, 256 // group, *[kernel] * len(sizes))
    conv = prebuild._node("Conv", "x w", auto_pad="SAME_UPPER", group=group)
    wanted = prebuild._units(([conv], {"x": normal(1, 256, *sizes)}, {"w": w}), None, chosen)
    samples = [sample for sample in SAMPLES() if sample[0][0].op == "Conv"]
    assert wanted and wanted <= set().union(*(prebuild._units(sample, None, chosen) for sample in samples))


def test_kernels_that_were_built_ahead_are_used_until_their_source_changes(tmp_path, monkeypatch):
    chosen, unit = target.best(), units.Unit.of("quantize", "choose_scale")
    monkeypatch.setattr(native, "PREBUILT", tmp_path)
    monkeypatch.setattr(prebuild, "_samples", lambda: itertools.islice(SAMPLES(), 1))
    monkeypatch.setattr(prebuild, "_map_samples", tuple)
    prebuild.prebuild(tmp_path, [chosen])
    code = "run = onnxops.load(sys.argv[1], cache=False); print(run.arrays([np.ones((2, 8), 'f')])['y'].sum())"
    onnx.save(
        make_model([node("MatMul", "x w")], {"x": normal(2, 8)}, weights={"w": np.ones((8, 3), "f")}),
        path := tmp_path / "m.onnx",
    )
    start = (
        "import pathlib, sys, numpy as np, onnxops.runtime.native as n, onnxops; "
        "n.PREBUILT = pathlib.Path(sys.argv[2]); "
    )
    assert float(python(start + code, path, tmp_path, ONNXOPS_CC="/no/compiler")) == 48
    assert native.prebuilt(units.RUNTIME, chosen) and not native.prebuilt(unit, chosen)
    monkeypatch.setattr(native, "kernels_digest", lambda: "edited")
    assert not native.prebuilt(units.RUNTIME, chosen)
