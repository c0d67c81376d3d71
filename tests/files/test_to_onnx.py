"""`run.to_onnx()`, with onnx's checker and onnxruntime as the judges."""

import pickle

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from support import assert_same, by_onnxruntime, make_model, node, normal
from support.cases import KINDS, read_tensors
from support.older import needs_new_onnx

import onnxops
from onnxops.parse import dtypes
from onnxops.tools.cli import main

X, W = normal(3, 4), normal(4, 2)


def layer(dtype=np.float32):
    kind = "float16" if dtype == np.float16 else "float"
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21], producer_name: "maker", model_version: 7, doc_string: "about",
         metadata_props: ["labels": "cat,dog"]>
        net ({kind}[rows, 4] x) => ({kind}[rows, 2] y) {{ [product] p = MatMul(x, w) [rectify] y = Relu(p) }}""")
    model.graph.initializer.append(numpy_helper.from_array(W.astype(dtype), "w"))
    return model


def written(run):
    onnx.checker.check_model(model := run.to_onnx(), full_check=True)
    return model


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def outline(model):
    nodes = [(one.name, one.op_type, list(one.input), list(one.output)) for one in model.graph.node]
    facts = model.ir_version, model.producer_name, model.model_version, model.doc_string, model.graph.name
    return nodes, facts, *map(list, (model.graph.input, model.graph.output, model.opset_import, model.metadata_props))


@pytest.mark.parametrize("folder", KINDS, ids=lambda folder: folder.name)
def test_a_written_model_gives_what_its_source_gives(folder):
    source, feeds = onnx.load(folder / "model.onnx"), read_tensors(folder, "test_data_set_0/input_*.pb")
    model = onnxops.load(folder / "model.onnx", jit=False).to_onnx()
    if folder.name != "mixed_layer_norm":  # its source has an op that only onnxruntime knows at that opset
        onnx.checker.check_model(model)
    assert [info.name for info in model.graph.output] == [info.name for info in source.graph.output]
    assert onnxops.load(model, jit=False).to_onnx() == model
    try:
        want = by_onnxruntime(source, feeds)
    except Exception:  # onnxruntime lacks an op of this case, so the nodes must be the source's own
        assert outline(model)[0] == outline(source)[0]
    else:
        assert_same(by_onnxruntime(model, feeds), want, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float32, None), (np.float32, "bfloat16"), (np.float16, "float32")]
)
def test_every_copy_of_a_model_writes_its_names_metadata_and_exact_weights(dtype, precision, tmp_path):
    onnx.save(source := layer(dtype), tmp_path / "m.onnx")
    cold, warm = (onnxops.load(tmp_path / "m.onnx", precision=precision, cache=tmp_path / "cache") for _ in range(2))
    cold.arrays({"x": X.astype(dtype)}, outputs=["p"])
    cold.save(tmp_path / "saved")
    for run in cold, warm, cold.clone(), pickle.loads(pickle.dumps(cold)), onnxops.load_compiled(tmp_path / "saved"):
        assert outline(model := written(run)) == outline(source)
        assert_same(weights_of(model)["w"], W.astype(dtype), rtol=0, atol=0)
        assert run.metadata == {"labels": "cat,dog"}


def test_it_has_the_current_weights():
    run = onnxops.load(layer())
    before = run.clone()
    run.update_weights({"w": 2 * W})
    assert_same(by_onnxruntime(written(run), {"x": X}), [np.maximum(X @ (2 * W), 0)])
    run.weights["w"].assign(run.weights["w"] + 1).realize()
    assert_same(weights_of(written(run))["w"], 2 * W + 1)
    assert_same(weights_of(written(before))["w"], W)


def test_subgraphs_and_functions_keep_their_meaning():
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        net (float[2] x, bool c) => (float[2] y) {
            a = own.Twice(x)
            [add] b = own.Twice(a)
            y = If(c) <then_branch = t () => (float[2] k) <float[2] k = {1, 2}> {},
                       else_branch = e () => (float[2] z) <float[2] k = {3, 4}> { z = Mul(b, k) }>
        }
        <domain: "own", opset_import: ["": 20]>
        Twice (v) => (r) { [add] r = Add(v, v) }""")
    model = written(onnxops.load(source))
    for c in True, False:
        feeds = {"x": normal(2), "c": np.array(c)}
        assert_same(by_onnxruntime(model, feeds), by_onnxruntime(source, feeds))
    assert written(onnxops.load(source, ops={"own:Twice": lambda v: v * 2})).functions == source.functions


def test_a_function_of_an_opset_that_means_something_else_is_refused():
    source = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "own": 1]>
        net (float[2, 3, 4] x) => (float[2, 3, 4] y) { a = Softmax(x) y = own.Old(a) }
        <domain: "own", opset_import: ["": 11]>
        Old (v) => (r) { r = Softmax(v) }""")
    with pytest.raises(onnxops.UnsupportedError, match=r"opsets \[21, 11\]"):
        onnxops.load(source).to_onnx()


@needs_new_onnx
def test_every_dtype_keeps_its_bits():
    known = [dtypes.BY_CODE[code] for code in dtypes.BY_CODE if code in onnx.TensorProto.DataType.values()]
    arrays = {dtype.name: np.array(["é", "", "b"] if dtype.hasobject else [1, 1, 2]).astype(dtype) for dtype in known}
    source = make_model([], {}, list(arrays))
    source.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in arrays.items())
    assert onnxops.load(source).to_onnx().graph.initializer == source.graph.initializer


def test_sequences_maps_and_empty_lists_keep_their_types():
    nodes = [
        node("ZipMap", "x", "maps", domain="ai.onnx.ml", classlabels_strings=list("abcd")),
        node("Optional", "", "none", type=helper.make_sequence_type_proto(helper.make_tensor_type_proto(7, [2]))),
        node("Constant", "", "empty"),
    ]
    nodes[2].attribute.add(name="value_floats", type=onnx.AttributeProto.FLOATS)
    source = make_model(nodes, {"x": X}, ["maps", "none", "empty"])
    source = onnx.shape_inference.infer_shapes(source)
    model = onnxops.load(source).to_onnx()
    assert list(model.graph.node) == list(source.graph.node)
    assert list(model.graph.output)[:2] == list(source.graph.output)[:2]


@pytest.mark.parametrize("name", ["tuned.onnx", "TUNED.ONNX"])
def test_a_compiled_model_is_not_saved_as_onnx(name, tmp_path, capsys):
    with pytest.raises(onnxops.InputError, match="to_onnx"):
        onnxops.load(layer()).save(tmp_path / name)
    onnx.save(layer(), tmp_path / "m.onnx")
    assert main(["compile", str(tmp_path / "m.onnx"), "-o", str(tmp_path / name)])
    assert "to_onnx" in capsys.readouterr().err
    assert [file.name for file in tmp_path.iterdir()] == ["m.onnx"]
