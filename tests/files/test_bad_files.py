"""A bad file gets a ModelError that names the cause."""

import io
import os
import pickle
import zipfile
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import assert_same, ints, make_model, node, normal
from support.older import OLD_ONNX
from support.protos import W, X, branch, function, holding, parsed, put, write_external

import onnxops
from onnxops.parse.model import parse
from onnxops.system import limits


def refused(source, cause, error=onnxops.ModelError):
    with pytest.raises(error, match=cause):
        onnxops.load(source, jit=False)


def zipped(name):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        archive.writestr(name, "content")
    return buffer.getvalue()


OTHER_FILES = {
    "empty": b"",
    "Git LFS pointer": b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
    "HTML": b"\n<!DOCTYPE html><html></html>",
    "zip archive": zipped("model.onnx"),
    "PyTorch checkpoint": zipped("archive/data.pkl"),
    "pickle": pickle.dumps({"weight": 1}),
    "safetensors": b'\x10\0\0\0\0\0\0\0{"w":{}}',
    "text": b'{"error": "not found"}',
    "damaged": bytes(100),
    "no graph": onnx.ModelProto(ir_version=8).SerializeToString(),
}


@pytest.mark.parametrize("cause", OTHER_FILES)
def test_other_kinds_of_file(cause):
    refused(OTHER_FILES[cause], cause)


def test_a_file_cut_anywhere():
    small, large = (
        make_model([node("Add", "x w")], X, weights={"w": w}).SerializeToString() for w in (W, normal(10_000, 1, 3))
    )
    for size in range(1, len(small)):
        refused(small[:size], "cut short|imports no opset")
    refused(large[: len(large) // 2], "cut short")


def test_paths_that_are_no_file(tmp_path):
    refused(tmp_path / "absent.onnx", "absent.onnx: No such file")
    refused(tmp_path, "is a folder")
    refused("a\0b", "cannot read")
    if hasattr(os, "mkfifo"):
        os.mkfifo(tmp_path / "pipe")
        refused(tmp_path / "pipe", "not a regular file")


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dims": [3], "raw_data": bytes(8)}, "needs 12 bytes, and it holds 8"),
        ({"dims": [1], "float_data": [1, 2]}, "needs 4 bytes, and it holds 8"),
        ({"dims": [3], "raw_data": bytes(100_000)}, "needs 12 bytes, and it holds 100000"),
        ({"dims": [2**40, 2**40]}, "it holds 0"),
        ({"dims": [-1], "raw_data": bytes(4)}, "negative dim"),
        ({"dims": [1] * 33, "raw_data": bytes(4)}, "rank is 33"),
        ({"dims": [2], "data_type": TensorProto.STRING, "string_data": [b"a"]}, "needs 2 strings"),
        ({"data_type": 99}, "99 is not an ONNX element type"),
    ],
)
def test_bad_tensors(fields, cause):
    refused(holding(TensorProto(**{"name": "w", "data_type": TensorProto.FLOAT} | fields)), f"'w'.*{cause}")


@pytest.mark.parametrize(("index", "dims", "cause"), [(6, [6], "outside"), (-1, [6], "outside"), (0, [2**50], "GiB")])
def test_bad_sparse_tensors(index, dims, cause):
    sparse = helper.make_sparse_tensor(numpy_helper.from_array(normal(1)), numpy_helper.from_array(ints(index)), dims)
    refused(make_model([node("Constant", "", sparse_value=sparse)], {}), cause)


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ([node("Add", "x ghost")], "reads 'ghost', which is undefined"),
        ([node("Neg", "x", "t")], "output of the graph reads 'y'"),
        ([node("Neg", ["\x1b[2J"])], r"reads '\\x1b\[2J'"),
        ([node("Neg", "a"), node("Neg", "b", "a"), node("Neg", "a", "b")], "cycle through '[ab]'"),
        ([node("If", "x", then_branch=branch([], "y"), else_branch=branch([], "x"))], "cycle through 'y'"),
        (
            [
                node("If", "x", "r", then_branch=branch([node("Neg", "x", "t")], "t"), else_branch=branch([], "x")),
                node("Neg", "t"),
            ],
            "reads 't', which is undefined",
        ),
        ([node("Neg", "x"), node("Abs", "x")], "'y' is defined twice"),
        ([node("Add", "x")], "1 inputs.*at least 2"),
        ([node("Neg", "x", "y z")], "2 outputs.*at most 1"),
        ([node("Add", ["", "x"])], "omits input 0"),
        ([node("Concat", "x x")], "lacks the required attribute 'axis'"),
        ([node("Concat", "x x", axis="one")], "'axis'.*must be of type INT, got STRING"),
    ],
)
def test_bad_graphs(nodes, cause):
    refused(make_model(nodes, X), cause)


def test_opsets():
    refused(make_model([node("Neg", "x")], X, opset=0), "imports no opset")
    refused(make_model([node("Neg", "x")], X, opset=999), "opset 999", onnxops.UnsupportedError)


def call(name, inputs="a", outputs="b"):
    return node(name, inputs, outputs, domain="own")


def test_functions_that_call_themselves():
    for functions in (
        [function("F", "a", "b", [call("F")])],
        [function("F", "a", "b", [call("G")]), function("G", "a", "b", [call("F")])],
    ):
        refused(make_model([call("F", "x", "y")], X, functions=functions), "'F' calls itself")


def tower(height, calls):
    """Function i makes `calls` calls of function i - 1."""
    functions = [
        function(f"F{i}", "v0", f"v{calls}", [call(f"F{i - 1}", f"v{k}", f"v{k + 1}") for k in range(calls)])
        for i in range(1, height)
    ]
    return make_model(
        [call(f"F{height - 1}", "x", "y")], X, functions=[function("F0", "a", "b", [node("Neg", "a", "b")]), *functions]
    )


def nested_ifs(depth):
    feeds = X | {"c": np.array(True)}
    model = make_model([], feeds, ["y0"])
    graph = model.graph
    for level in range(depth):  # built in place, as protobuf refuses to copy a deep message
        graph.node.append(
            node("If", "c", f"y{level}", else_branch=branch([], "x"), then_branch=branch([], f"y{level + 1}"))
        )
        graph = graph.node[0].attribute[1].g
    graph.node.append(node("Neg", "x", f"y{depth}"))
    return model.SerializeToString(), feeds


def test_limits_on_depth_and_nodes():
    assert_same(onnxops.run_onnx(tower(limits.MAX_DEPTH, 1), X)["y"].numpy(), -X["x"])
    assert_same(onnxops.run_onnx(*nested_ifs(limits.MAX_DEPTH))["y0"].numpy(), -X["x"])
    too_deep = f"deeper than the limit of {limits.MAX_DEPTH}"
    for source in tower(limits.MAX_DEPTH + 1, 1), tower(2000, 1), nested_ifs(limits.MAX_DEPTH + 1)[0]:
        refused(source, too_deep)
    refused(nested_ifs(100)[0], "damaged|" * OLD_ONNX + too_deep)  # an old protobuf gives up without saying why
    refused(tower(20, 10), "limit of 500,000 nodes")


def test_limits_on_rank_and_memory():
    refused(make_model([node("Neg", "x")], {"x": SimpleNamespace(dtype=W.dtype, shape=[1] * 33)}), "rank 33")
    limits.check_allocation(limits.memory())
    for nbytes in (limits.memory() + 1, 10**400):
        with pytest.raises(MemoryError, match="GiB in all"):
            limits.check_allocation(nbytes)


@pytest.mark.parametrize(
    "files",
    [
        {"memory.max": "1000", "cpu.max": "50000 100000"},
        {"memory.limit_in_bytes": "1000", "cpu.cfs_quota_us": "50000", "cpu.cfs_period_us": "100000"},
    ],
)
def test_container_limits(files, tmp_path, monkeypatch):
    unlimited = tmp_path / "inner"
    unlimited.mkdir()
    (unlimited / "memory.max").write_text("max\n")
    (unlimited / "cpu.max").write_text("max 100000\n")
    for name, content in files.items():
        (tmp_path / name).write_text(content)
    monkeypatch.setattr(limits, "_cgroups", lambda controller: [unlimited, tmp_path])
    assert (limits.memory.__wrapped__(), limits.cpu_count()) == (1000, 1)


@pytest.mark.parametrize(
    ("location", "entries", "cause"),
    [
        ("absent", {}, "'absent' is missing"),
        ("data", {"offset": 4}, "'data' is too short"),
        ("data", {"length": 8}, "needs 24 bytes"),
        ("data", {"offset": -4}, "'-4' for its offset"),
        ("data", {"offset": 2**63}, "too short"),
        ("", {}, "no valid location"),
        ("x" * 5000, {}, "missing"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_external_data(location, entries, cause, tmp_path):
    put(tmp_path / "data")
    refused(write_external(tmp_path / "m.onnx", location, **entries), cause)


def test_external_data_is_confined(tmp_path, monkeypatch):
    outside, path = put(tmp_path / "model-private" / "data"), tmp_path / "model" / "m.onnx"
    put(path.with_name("link"), link_to=outside)
    put(path.with_name("linked"), link_to=outside.parent)
    for location in (
        outside,
        "../model-private/data",
        "a/../../model-private/data",
        "..\\model-private\\data",
        "link",
        "linked/data",
    ):
        refused(write_external(path, location), "outside the model's folder")
    monkeypatch.chdir(outside.parent)
    refused(write_external(path, "data").read_bytes(), "load it by path")


@pytest.mark.parametrize("blob", ["models--org--repo/blobs/b", "blobs/ab/b"])
def test_links_of_a_hugging_face_cache(blob, tmp_path):
    repo = tmp_path / "models--org--repo"
    snapshot = repo / "snapshots" / "commit" / "onnx"
    put(snapshot / "m.onnx", link_to=write_external(repo / "blobs" / "a", "data"))
    put(snapshot / "data", link_to=put(tmp_path / blob))
    assert_same(parsed(snapshot / "m.onnx").weights["w"], W)
    (snapshot / "data").unlink()
    put(snapshot / "data", link_to=put(tmp_path / "private"))
    refused(snapshot / "m.onnx", "outside the model's folder")


def test_data_beside_the_target_of_a_linked_model(tmp_path):
    put(tmp_path / "real" / "sub" / "data")
    link = put(tmp_path / "current.onnx", link_to=write_external(tmp_path / "real" / "m.onnx", "sub/data"))
    assert_same(parsed(link).weights["w"], W)


def test_data_past_2_gb(tmp_path):
    with open(tmp_path / "data", "wb") as file:
        file.seek(2**31 + 3)  # leaves a hole
        file.write(W.tobytes())
    assert_same(parsed(write_external(tmp_path / "m.onnx", "data", offset=2**31 + 3)).weights["w"], W)


@pytest.mark.parametrize("jit", [False, True])
def test_files_may_change_after_the_load(jit, tmp_path):
    data, path = put(tmp_path / "data"), write_external(tmp_path / "m.onnx", "data")
    run = onnxops.load(path, jit=jit)
    for content in (bytes(24), b""):
        data.write_bytes(content)
        path.write_bytes(content)
        assert_same(run.arrays(X)["y"], X["x"] + W)


def test_a_file_that_changes_during_the_load(tmp_path):
    path = put(
        tmp_path / "m.onnx",
        make_model(
            [node("Neg", "x")], X, weights={"w": normal(200, 200)}, functions=[function("F", "a", "a", [])]
        ).SerializeToString(),
    )

    def has_op(domain, op, version):  # asked about the function before any weight is read
        path.write_bytes(bytes(200_000))
        return version > 0

    with pytest.raises(onnxops.ModelError, match="changed while it was being read"):
        parse(path, has_op)
