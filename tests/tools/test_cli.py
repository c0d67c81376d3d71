"""The command line, but for `bench`."""

import json
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_same, by_onnxruntime, make_model, node, normal

import onnxops
from onnxops.tools.cli import main

X = normal(2, 4)
NASTY = "[red]<b>\x1b[2J\x07é"


def small_model(prefix=""):
    model = make_model(
        [node("MatMul", "x w", "p", name=prefix + "product"), node("Relu", "p", prefix + "y", name=prefix + "relu")],
        {"x": X},
        [prefix + "y"],
        {"w": normal(4, 3)},
    )
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "batch"
    return model


@pytest.fixture
def save(tmp_path, monkeypatch):
    """Saves a model in the working folder, whose name has a space and an accent."""
    (folder := tmp_path / "mes modèles").mkdir()
    monkeypatch.chdir(folder)

    def save(model, name="a model.onnx"):
        onnx.save(model, folder / name)
        return str(folder / name)

    return save


@pytest.fixture
def path(save):
    return save(small_model())


@pytest.fixture
def cli(capsys):
    """Returns the JSON that a command prints, or else its text."""

    def cli(*args, status=0):
        assert main([*map(str, args)]) == status
        out, err = capsys.readouterr()
        if status == 2:
            assert not out and err.count("\n") == 1
            return err
        return json.loads(out, parse_constant=pytest.fail) if "--json" in args else out

    return cli


def test_inspect_needs_neither_the_ops_nor_the_weights(cli, save):
    model = make_model(
        [node("Odd", "x w", "a", domain="my"), node("Rare", "a", "b", domain="my"), node("Relu", "b")],
        {"x": X},
        weights={"w": normal(100, 10)},
    )
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    os.remove("weights")
    facts = cli("inspect", "m.onnx", "--json")
    assert (facts["parameters"], facts["parameter_bytes"], facts["opsets"]) == (1000, 4000, {"my": 1, "ai.onnx": 21})
    assert facts["ops"] == {"my:Odd": 1, "my:Rare": 1, "Relu": 1}
    assert facts["unsupported"] == ["my:Odd (opset 1)", "my:Rare (opset 1)"]
    assert facts["inputs"] == [{"name": "x", "type": "float32[2, 4]", "dtype": "float32", "shape": [2, 4]}]
    assert "my:Rare (opset 1)" in cli("inspect", "m.onnx")


def test_inspect_describes_a_sequence_of_maps(cli, save):
    model = make_model([node("ZipMap", "x", domain="ai.onnx.ml", classlabels_strings=list("abcd"))], {"x": X})
    scores = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, onnx.helper.make_tensor_type_proto(1, None))
    model.graph.output[0].type.CopyFrom(onnx.helper.make_sequence_type_proto(scores))
    onnx.save(model, "m.onnx")
    assert cli("inspect", "m.onnx", "--json")["outputs"][0]["type"] == "sequence of map from string to float32"


def test_every_form_of_input_gives_the_same_outputs(cli, path):
    np.save("x é.npy", X)
    np.savez("all.npz", x=X)
    os.mkdir("test_data_set_0")
    onnx.save_tensor(numpy_helper.from_array(X), "test_data_set_0/input_0.pb")
    forms = ["x=x é.npy", "x é.npy", "all.npz", "test_data_set_0", "x=test_data_set_0/input_0.pb"]
    for encoding in "utf-8", "utf-8-sig", "utf-16", "utf-16-be":
        for name, content in ("x=", X.tolist()), ("", {"x": X.tolist()}):
            with open(f"{len(forms)}.json", "w", encoding=encoding, newline="\r\n") as file:
                json.dump(content, file, indent=1)
            forms.append(name + file.name)
    expected = by_onnxruntime(small_model(), {"x": X})[0]
    for form in forms:
        cli("run", path, "-i", form, "-o", "les résultats")
        with np.load("les résultats") as saved:
            assert_same(saved["y"], expected, what=form)


def test_a_pb_file_is_read_as_the_declared_type(cli, save):
    tensor = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None)
    model = make_model(
        [node("OptionalHasElement", "maybe", "has"), node("SequenceLength", "many", "count")], {}, ["has", "count"]
    )
    model.graph.input.extend(
        [
            helper.make_value_info("maybe", helper.make_optional_type_proto(tensor)),
            helper.make_value_info("many", helper.make_sequence_type_proto(tensor)),
        ]
    )
    for name, proto in {
        "tensor": numpy_helper.from_array(X),
        "list": numpy_helper.from_list([X, X]),
        "some": numpy_helper.from_optional(X),
        "none": numpy_helper.from_optional(None),
    }.items():
        with open(f"{name}.pb", "wb") as file:
            file.write(proto.SerializeToString())
    for name in "tensor", "some", "none":
        outputs = cli("run", save(model), "-i", f"maybe={name}.pb", "-i", "many=list.pb", "--json")["outputs"]
        assert (outputs["has"]["values"], outputs["count"]["values"]) == (name != "none", 2)
    assert "not an ONNX sequence" in cli("run", save(model), "-i", "many=tensor.pb", status=2)


def test_made_up_inputs_follow_the_seed_the_dims_and_the_given_inputs(cli, path, save):
    first, again, other = (cli("run", path, "--dim", "batch=3", "--seed", seed, "--json") for seed in (1, 1, 2))
    assert first == again != other and first["outputs"]["y"]["shape"] == [3, 3]
    inputs = [
        helper.make_tensor_value_info(name, 1, shape)
        for name, shape in (("x", ["n", 4]), ("mask", ["n", 4]), ("past", [1, 2, "past_length", 4]))
    ]
    model = make_model([node("Mul", "x mask")], {})
    model.graph.input.extend(inputs)
    np.save("x.npy", X)
    result = cli("run", save(model), "-i", "x=x.npy", "--json")
    assert result["inputs"] == {"x": "float32[2, 4]", "mask": "float32[2, 4]", "past": "float32[1, 2, 0, 4]"}
    assert result["outputs"]["y"]["values"] == X.tolist()


def test_inner_values_limits_and_debugging(cli, path):
    for options in ["--output", "p"], ["--limit", "0"], ["--limit", "0", "--debug", "2"]:
        assert list(cli("run", path, *options, "--json")["outputs"]) == ["p"]
    assert "ONNXLIMIT" not in os.environ
    assert "1: Relu 'relu' (float32[1, 3])" in cli("run", path, "--debug", "1")


def test_outputs_of_every_kind_are_saved_without_pickle_and_json_is_strict(cli, save):
    weights = {"words": np.array(["a", "é"], object), "odd": np.array([np.nan, -np.inf, 2], np.float32)}
    model = make_model(
        [
            node("Identity", "words", "file"),
            node("SequenceConstruct", "odd odd", "list"),
            node("Cast", "odd", "half", to=onnx.TensorProto.BFLOAT16),
        ],
        {},
        ["file", "list", "half"],
        weights,
    )
    half = cli("run", save(model), "-o", "out.npz", "--json")["outputs"]["half"]
    assert (half["values"], half["nan"], half["inf"], half["min"]) == (["nan", "-inf", 2], 1, 1, 2)
    with np.load("out.npz", allow_pickle=False) as saved:
        assert list(saved) == ["file", "list.0", "list.1", "half"] and saved["file"].tolist() == ["a", "é"]
    assert "'a' 'é'" in cli("run", save(model))


class Pickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


def test_bad_use_gives_one_line_and_status_2(cli, path):
    np.save("objects.npy", np.array([Pickled()], object))
    np.savez("objects.npz", x=np.array([Pickled()], object))
    np.save("wide.npy", normal(2, 5))
    files = {
        "pickle.npy": pickle.dumps(Pickled()),
        "cut.json": b"[1, 2",
        "bad.pb": b"\xff" * 9,
        "empty.npz": b"",
        "deep.json": b"[" * 100_000,
        "ragged.json": b"[[1], [1, 2]]",
        "x.csv": b"1,2",
        "page.onnx": b"<html>",
    }
    for name, content in files.items():
        with open(name, "wb") as file:
            file.write(content)
    cases = [
        ([], "COMMAND"),
        (["fly"], "fly"),
        (["run"], "MODEL"),
        (["run", "absent.onnx"], "absent.onnx"),
        (["inspect", "page.onnx"], "HTML"),
        (["run", "."], "2 .onnx files"),
        (["run", path, "--compiled"], "a model.onnx"),
        (["validate", path, "--rtol", "-1"], "rtol"),
        (["validate", path, "--save", "."], "exists"),
        (["compile", path, "-o", path], "the model itself"),
    ]
    cases += [
        (["run", path, *options.split()], cause)
        for options, cause in {
            "-i x=objects.npy": "pickle",
            "-i objects.npz": "pickle",
            "-i x=pickle.npy": "pickle.npy",
            "-i x=cut.json": "line 1",
            "-i x=bad.pb": "bad.pb",
            "-i empty.npz": "empty.npz",
            "-i x=deep.json": "deep.json",
            "-i x=ragged.json": "input 'x'",
            "-i x=x.csv": ".npy",
            "-i x=absent.npy": "absent.npy",
            "-i .": "input_N.pb",
            "-i z=wide.npy": "no input 'z'",
            "-i x=wide.npy": "size 5",
            "--dim length=2": "'batch'",
            "--dim batch": "SIZE",
            "--dim batch=1000000000000": "cannot make up",
            "--threads 0": "threads",
            "--device moon": "moon",
            "--device NULL": "computes nothing",
            "--output q": "no value 'q'",
            "-o no/out.npz": "no folder",
        }.items()
    ]
    for args, cause in cases:
        assert cause in cli(*args, status=2), args
    assert not os.path.exists("unpickled")


def test_validate_exits_with_1_and_names_the_node(cli, path, save):
    assert cli("validate", path, "--json")["ok"]
    model = make_model([node("Abs", "x", "a"), node("Neg", "a", "n"), node("Sqrt", "n", name="root")], {"x": X})
    assert cli("validate", save(model), "--against", "none", "--json", status=1)["node"] == "root"


def test_profile_counts_fused_kernels_and_host_steps(cli, save):
    model = small_model()
    model.graph.node.extend([node("Cast", "y", "text", to=onnx.TensorProto.STRING, name="to text")])
    model.graph.output[0].name = "text"
    facts = cli(
        "profile", save(model), "--device", "CPU", "--dim", "batch=5", "--iterations", 3, "--trace", "t.json", "--json"
    )
    product, cast = facts["nodes"]
    assert (product["nodes"], product["op"], product["flops"]) == (["product", "relu"], "MatMul", 2 * 5 * 4 * 3)
    assert (cast["name"], cast["kernel"], facts["iterations"]) == ("to text", "host", 3)
    assert sum(row["seconds"] for row in facts["ops"]) == pytest.approx(facts["node_seconds"])
    with open("t.json") as file:
        first, second = json.load(file)["traceEvents"]
    assert (first["name"], first["ph"], second["ts"]) == ("product", "X", first["ts"] + first["dur"])


def test_a_compiled_file_runs_and_a_failed_build_writes_none(cli, path):
    np.save("x.npy", X)
    facts = cli("compile", path, "-o", "m.bin", "--device", "CPU", "--range", "batch=1:8", "--max-kernels", 1, "--json")
    assert (facts["kernels"], facts["file_bytes"]) == (1, os.path.getsize("m.bin")) and facts["max_error"] < 1e-5
    values = cli("run", "--compiled", "m.bin", "-i", "x.npy", "--device", "CPU", "--json")["outputs"]["y"]["values"]
    assert_same(np.array(values, np.float32), by_onnxruntime(small_model(), {"x": X})[0])
    assert "limit is 0" in cli("compile", path, "-o", "other.bin", "--max-kernels", 0, status=1)
    assert sorted(os.listdir()) == ["a model.onnx", "m.bin", "x.npy"]


def test_compile_fails_if_the_file_differs_from_the_walk(cli, path, monkeypatch):
    save = onnxops.Model.save

    def save_other_weights(model, file):
        model.update_weights({"w": -normal(4, 3)})
        save(model, file)

    monkeypatch.setattr(onnxops.Model, "save", save_other_weights)
    assert "not what the walk gives" in cli("compile", path, "-o", "m.bin", status=1)
    assert os.listdir() == ["a model.onnx"]


def command(*args, env=(), **options):
    return subprocess.run([sys.executable, "-m", "onnxops", *args], env=os.environ | dict(env), **options)


def test_inspect_knows_the_ops_in_a_new_process(path):
    done = command("inspect", path, "--json", capture_output=True, check=True)
    assert json.loads(done.stdout)["unsupported"] == []


def test_image_reads_are_counted_on_the_null_device(save):
    model = make_model(
        [node("Conv", "x w", pads=[1] * 4)], {"x": normal(1, 16, 16, 16)}, weights={"w": normal(16, 16, 3, 3)}
    )
    env = {"DEV": "NULL:OPENCL:cl_khr_fp16,IMAGE_PITCH_ALIGNMENT=64", "FLOAT16": "1", "IMAGE": "2"}
    done = command(
        "compile",
        save(model),
        "-o",
        "m.bin",
        "--max-kernels",
        "20",
        "--max-image-reads",
        "0",
        "--max-gated-image-reads",
        "1000",
        "--json",
        env=env,
        capture_output=True,
    )
    facts = json.loads(done.stdout)
    assert done.returncode == 1 and facts["kernels"] > 0 and facts["image_reads"] > facts["gated_image_reads"]
    assert facts["problems"] == [f"it takes {facts['image_reads']} image reads, and the limit is 0"]


def test_the_documented_limits_hold(tmp_path):
    env = {"DEV": "NULL:OPENCL:cl_khr_fp16,IMAGE_PITCH_ALIGNMENT=64", "FLOAT16": "1", "IMAGE": "2"}
    model, limits = Path(__file__).parents[2] / "examples/digits.onnx", "--max-kernels 11 --max-gated-image-reads 3"
    done = command("compile", model, "-o", tmp_path / "m.bin", *limits.split(), env=env, capture_output=True)
    assert done.returncode == 0, done.stdout


def test_kernels_that_cannot_be_counted_fail_a_limit(cli, save):
    model = save(make_model([node("Cast", "x", to=onnx.TensorProto.STRING)], {"x": X}))
    text = cli("compile", model, "-o", "m.bin", "--device", "PYTHON", "--max-kernels", 9, status=1)
    assert "cannot be counted" in text


def test_the_cache_is_shown_and_cleared(cli, path, tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXOPS_CACHE", str(tmp_path / "cache"))
    onnxops.load(path, device="CPU")
    (tmp_path / "cache/mine.txt").write_text("keep")
    before = cli("cache", "--json")
    assert before["folder"] == str(tmp_path / "cache") and before["bytes"] > 0
    after = cli("cache", "--clear", "--json")
    assert (after["bytes"], after["freed_bytes"]) == (0, before["bytes"]) and (tmp_path / "cache/mine.txt").exists()


@pytest.mark.parametrize("terminal", [False, True])
@pytest.mark.parametrize("args", ["inspect", "run", "run --debug 2", "validate", "profile --iterations 1"])
def test_names_stay_text(cli, save, monkeypatch, args, terminal):
    monkeypatch.setattr(sys.stdout, "isatty", lambda: terminal)
    for name, value in {"TERM": "xterm", "COLUMNS": "300"}.items():
        monkeypatch.setenv(name, value)
    text = cli(*args.split(), save(small_model(NASTY)))
    assert "[red]<b>\\x1b[2J\\x07é" in text and ("\x1b" in text) == terminal
    assert re.sub(r"\x1b\[[0-9;]*m|\n", "", text).isprintable()


def test_a_closed_pipe_and_an_interrupt_are_quiet(cli, path, monkeypatch):
    reader, writer = os.pipe()
    os.close(reader)
    done = command("cache", stdout=writer, stderr=subprocess.PIPE)
    os.close(writer)
    assert (done.returncode, done.stderr) == (141, b"")

    def interrupt(*args, **options):
        raise KeyboardInterrupt

    monkeypatch.setattr(onnxops.Model, "arrays", interrupt)
    assert cli("run", path, status=130) == ""
