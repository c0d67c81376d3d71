"""`onnxops bench`, and the tables of `make bench`. No test here depends on how long anything takes."""

import importlib
import json
import os
import re
import shutil
import signal
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support import by_onnxruntime, make_model, node, normal

import onnxops
from onnxops.tools.cli import main
from onnxops.tools.cli.bench_rounds import Contestant, Job, turns

X = {"x": normal(2, 8)}
WEIGHTS = {"w": normal(8, 4), "b": normal(4)}
GEMM = make_model([node("Gemm", "x w b")], X, weights=WEIGHTS)
MATMUL = make_model([node("MatMul", "x w", "product"), node("Add", "product b")], X, weights=WEIGHTS)
UNSUPPORTED = make_model([node("Abacus", "x")], X)


def save(folder, model, expected=None):
    folder.mkdir(parents=True)
    (folder / "model.onnx").write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    if expected is not None:
        (folder / "test_data_set_0").mkdir()
        for file, array in ("input_0.pb", X["x"]), ("output_0.pb", expected):
            onnx.save_tensor(numpy_helper.from_array(array), folder / "test_data_set_0" / file)
    return folder


def bench(capsys, *args):
    status = main(["bench", "--iterations", "3", "--threads", "1", *map(str, args)])
    return status, *capsys.readouterr()


def test_variants_are_compared_and_failures_stop_nothing(tmp_path, capsys):
    root, [y] = tmp_path / "mes modèles", by_onnxruntime(GEMM, X)
    for name, model, expected in [
        ("a_cut", GEMM.SerializeToString()[:40], None),
        ("gemm", GEMM, y),
        ("matmul", MATMUL, None),
        ("odd", UNSUPPORTED, y),
        ("wrong", GEMM, y + 1),
    ]:
        save(root / name, model, expected)
    status, out, _ = bench(capsys, root, "--json", "--logs", tmp_path / "logs")
    rows = {row["variant"]: row for row in json.loads(out)["results"]}
    assert status == 1
    assert {name: row["status"] for name, row in rows.items()} == {
        "a_cut": "failed",
        "gemm": "ok",
        "matmul": "ok",
        "odd": "failed",
        "wrong": "wrong",
    }
    assert (rows["gemm"]["oracle"], rows["matmul"]["oracle"]) == ("test_data_set_0", "onnxruntime")
    assert (rows["gemm"]["calls"], rows["gemm"]["relative"], rows["odd"]["relative"]) == (3, 1, None)
    assert rows["matmul"]["placement"] == {"compiled": 2} and rows["matmul"]["fusions"]
    assert rows["wrong"]["max_error"] == pytest.approx(1, abs=1e-4)
    assert "Abacus" in rows["odd"]["problem"] and "Traceback" in Path(rows["odd"]["log"]).read_text()
    assert rows["a_cut"]["problem"] in Path(rows["a_cut"]["log"]).read_text()


def test_one_variant_beside_a_peer_with_a_name_that_stays_text(tmp_path, capsys):
    save(tmp_path / "broken", b"")
    save(tmp_path / "\x1b[2J", GEMM, *by_onnxruntime(GEMM, X))
    status, out, err = bench(capsys, tmp_path, "--variant", "\x1b[2J", "--against", "onnxruntime", "--logs", tmp_path)
    assert (status, err) == (0, "")
    assert [line.split()[:3] for line in out.splitlines()[2:4]] == [
        ["\\x1b[2J", "onnxops", "ok"],
        ["\\x1b[2J", "onnxruntime", "ok"],
    ]
    assert "\x1b" not in out and "broken" not in out


def test_a_compiled_file(tmp_path, capsys):
    folder = save(tmp_path / "gemm", GEMM, *by_onnxruntime(GEMM, X))
    onnxops.load(GEMM, device="CPU").compile(X).save(tmp_path / "saved")
    status, out, _ = bench(capsys, tmp_path / "saved", "--compiled", "-i", folder / "test_data_set_0", "--json")
    [row] = json.loads(out)["results"]
    assert (status, row["status"], row["compiles"], row["log"]) == (0, "ok", 0, None)


def test_off_the_cpu_enqueueing_is_timed_too(tmp_path, capsys):
    device = os.environ.get("TEST_DEVICE") or "CL"
    if device == "CPU" or device not in onnxops.devices():
        pytest.skip("there is no device but the CPU")
    folder = save(tmp_path / "gemm", GEMM, *by_onnxruntime(GEMM, X))
    status, out, _ = bench(capsys, folder, "--device", device, "--json")
    [row] = json.loads(out)["results"]
    assert (status, row["status"]) == (0, "ok")
    assert 0 < row["enqueue_seconds"] <= row["median_seconds"]


@pytest.mark.parametrize(
    "model, options, cause",
    [
        (b"not a model", [], "model"),
        (UNSUPPORTED, [], "Abacus"),
        (GEMM, ["--against", "abacus"], "abacus"),
        (GEMM, ["--variant", "fast"], "no variant 'fast'"),
        (GEMM, ["--iterations", "0"], "from 1 up"),
        (GEMM, ["--atol", "-1"], "atol"),
        (GEMM, ["--compiled", "--against", "onnxruntime"], "compiled"),
    ],
    ids=range(7),
)
def test_bad_use_is_one_line(tmp_path, capsys, model, options, cause):
    status, out, err = bench(capsys, save(tmp_path / "one", model), *options)
    assert (status, out, err.count("\n")) == (2, "", 1) and cause in err


def test_a_peer_is_not_charged_for_us_and_its_death_is_reported(tmp_path):
    (tmp_path / "probe.py").write_text(
        "import os, sys\ndef modules(bench): return set(sys.modules)\ndef die(bench, n): os.kill(os.getpid(), n)"
    )
    ballast = np.ones(400_000_000, np.uint8)
    job = Job("onnxruntime", str(save(tmp_path / "gemm", GEMM) / "model.onnx"), threads=1)
    with Contestant(job, tmp_path / "log") as peer:
        peer.start(X)
        assert 0 < peer.facts["peak_bytes"] < ballast.nbytes
        assert not peer.ask("apply", str(tmp_path / "probe.py"), "modules") & {"onnxops", "onnx", "tinygrad", "rich"}
        peer.ask("apply", str(tmp_path / "probe.py"), "die", signal.SIGKILL)
        peer.time_round()
    assert peer.summary()["status"] == "failed" and "Killed" in peer.error


def test_rounds_rotate_and_a_ratio_is_taken_within_them():
    ours, theirs = (Contestant(Job(engine, "", 1), Path()) for engine in ("onnxops", "onnxruntime"))
    assert [one for _, one in turns([ours, theirs], 2)] == [ours, theirs, theirs, ours]
    ours.rounds, theirs.rounds = [[1, 1, 9], [5], [6]], [[2], [10], [3]]
    assert ours.ratio_to(theirs) == 0.5


@pytest.mark.embed
def test_three_exports_of_a_torch_model_and_a_broken_one(tmp_path, capsys):
    import torch

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.LayerNorm(16), torch.nn.GELU()).eval()
    x = torch.from_numpy(X["x"])
    for name, dynamo, opset in ("dynamo", True, 20), ("legacy13", False, 13), ("legacy17", False, 17):
        file = save(tmp_path / name, b"", net(x).detach().numpy()) / "model.onnx"
        torch.onnx.export(net, (x,), file, dynamo=dynamo, opset_version=opset)
    save(tmp_path / "truncated", file.read_bytes()[:300])
    capsys.readouterr()
    status, out, _ = bench(capsys, tmp_path, "--logs", tmp_path)
    assert status == 1
    assert [line.split()[:3:2] for line in out.splitlines()[2:6]] == [
        ["dynamo", "ok"],
        ["legacy13", "ok"],
        ["legacy17", "ok"],
        ["truncated", "FAILED"],
    ]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module


ABOUT = {"cpu": "Abacus", "kernels": "avx2", "threads": 2, "device": "CPU", "versions": {}}


def timed(models, ratios):
    return {
        model: {
            "onnxops": {"status": "wrong", "ratio": 0.1} if ratio == "wrong" else {"status": "ok", "ratio": ratio},
            "onnxruntime": {"status": "ok"},
            "openvino": {"status": "failed", "problem": "a | b"},
        }
        for model, ratio in zip(models, ratios)
    }


@pytest.mark.parametrize(
    "ratios, met, shown",
    [
        ([0.4, 0.4, 1, 1, 1], True, "mean 0.69, worst 1.00"),
        ([0.9] * 5, False, "mean 0.90"),
        ([0.1, 1.01, 0.1, 0.1, 0.1], False, "worst 1.01 (`resnet50`)"),
        ([0.5] * 4, None, "1 not measured"),
        ([0.5, 2], False, "3 not measured"),
        ([0.5] * 4 + ["wrong"], False, "no right result for `smollm2`"),
    ],
)
def test_a_target_is_met_only_by_right_results_for_all_its_models(benchmark, ratios, met, shown):
    results = {"about": ABOUT, "steady": timed(benchmark("catalog").FLOAT, ratios)}
    first = benchmark("targets").verdicts(results)[0]
    assert first.met is met and shown in first.onnxops
    report = benchmark("pages").report(results)
    assert "cannot run" in report and "a \\| b" in report


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "docs").mkdir()
    shutil.copy(Path(__file__).parents[2] / "docs/performance.md", tmp_path / "docs")
    (tmp_path / "README.md").write_text("<!-- bench: headline -->\n<!-- end -->\n<!-- bench: token -->\n<!-- end -->\n")
    return tmp_path


def test_the_page_takes_only_complete_tables_and_keeps_its_text(benchmark, checkout):
    pages, models, path = benchmark("pages"), benchmark("catalog").FLOAT, checkout / "docs/performance.md"
    page = path.read_text()
    before = {match[1]: match[0] for match in pages.MARKED.finditer(page)}
    assert before.keys() == pages.BLOCKS.keys() - {"limits", "baseline", "headline", "token"} | {"versions"}
    results = {"about": ABOUT, "cold": timed(models, [1, 1, 1, 1, 32]), "steady": timed(models, [0.5] * 5)}
    pages.write(checkout, results | {"about": ABOUT | {"device": "CL"}})
    assert path.read_text() == page
    stale, written = pages.write(checkout, results), path.read_text()
    after = {match[1]: match[0] for match in pages.MARKED.finditer(written)}
    assert {name for name in before if before[name] != after[name]} == {"versions", "cold"}
    assert set(stale) == before.keys() - {"versions", "cold"} | {"headline", "token"}
    assert "2.00 for the five" in after["cold"] and "Abacus" in after["cold"]
    assert pages.MARKED.sub("", written) == pages.MARKED.sub("", page)


def test_the_readme_and_its_chart_take_only_right_results(benchmark, checkout):
    pages, catalog, chart = benchmark("pages"), benchmark("catalog"), checkout / "docs/figures.svg"
    results = {
        "about": ABOUT | {"cpu": "Abacus <2> & co"},
        "steady": timed(benchmark("sections").SECTIONS["steady"].cases, [0.5] * 5 + [9] * 99),
        "warm": timed(catalog.FLOAT, [0.25] * 5),
        "cold": timed(catalog.FLOAT, [1, 1, 1, 1, "wrong"]),
        "chat": {
            case: {"onnxops stream": {"status": "ok", "ratio": ratio}}
            for case, ratio in zip(catalog.CONTEXTS, [0.6, 0.4, 0.5])
        },
    }
    for row in results["warm"].values():
        row["onnxops"]["memory_ratio"], row["run(...)"] = 0.75, row["onnxruntime"]
    assert "headline" in pages.write(checkout, results) and not chart.exists()

    pages.write(checkout, results | {"cold": timed(catalog.FLOAT, [1, 1, 1, 1, 32])})
    readme, drawn = (checkout / "README.md").read_text(), ElementTree.parse(chart).getroot()
    assert re.findall(r"\d\.\d\d", readme) == ["0.50", "0.25", "0.75", "2.00", "0.40", "0.60"]
    assert "llama.cpp" not in readme  # it was not measured
    words = " ".join(drawn.itertext())
    assert re.findall(r"\d\.\d\d", words) == ["0.50", "0.25", "0.75", "2.00"]
    assert "Abacus <2> & co" in words and "lower is better" in words
    even = float(drawn.find("{*}line").get("x1"))
    bars = [(float(bar.get("x")), float(bar.get("width"))) for bar in drawn.findall("*[@class='bar']")]
    assert [width / (even - x) for x, width in bars] == pytest.approx([0.5, 0.25, 0.75, 2], abs=0.02)


def test_the_baseline_is_another_checkouts_code(benchmark, tmp_path):
    save(tmp_path / "gemm", GEMM, *by_onnxruntime(GEMM, X))
    (tmp_path / "old/onnxops").mkdir(parents=True)
    (tmp_path / "old/onnxops/__init__.py").write_text("raise ImportError('the old one')")
    suite = benchmark("suite").Suite(
        tmp_path, tmp_path, tmp_path, Path(__file__).parents[2], tmp_path / "old", "CPU", 1, 1
    )
    result = benchmark("sections").SECTIONS["small"].measure(suite, "gemm")
    assert (result["onnxops"]["status"], result["baseline"]["problem"]) == ("ok", "the old one")
    assert result["onnxops"]["ratio"] > 0 and result["onnxops"]["baseline_ratio"] is None


def test_the_probe_compiles_with_the_kernels_header(benchmark, monkeypatch):
    limits = benchmark("limits")
    monkeypatch.setattr(limits, "STEPS", 10)
    monkeypatch.setattr(limits, "STREAMED_FLOATS", 1024)
    assert min(limits.measure_machine(1).values()) > 0


def test_arithmetic_is_counted_from_the_graph(benchmark, tmp_path):
    feeds, weights = {"x": normal(1, 4, 6, 6)}, {"k": normal(8, 2, 3, 3), "w": normal(4, 5)}
    model = make_model([node("Conv", "x k", "image", group=2), node("MatMul", "image w")], feeds, weights=weights)
    assert benchmark("limits").count_work(save(tmp_path / "net", model) / "model.onnx", feeds) == {
        "flops": 2 * (8 * 4 * 4) * (2 * 3 * 3) + 2 * (8 * 4 * 5) * 4,
        "bytes": 4 * (8 * 2 * 3 * 3 + 4 * 5),
    }
