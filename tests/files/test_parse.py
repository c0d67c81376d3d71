"""Storage forms, scopes, functions, and files that are odd but valid."""

import tracemalloc

import numpy as np
import onnx
import pytest
from onnx import AttributeProto, TensorProto, external_data_helper, helper, numpy_helper
from support import assert_same, by_onnxruntime, by_reference, check, ints, make_model, node, normal
from support.older import OLD_ONNX
from support.protos import X, branch, function, holding, parsed

import onnxops
from onnxops.parse import dtypes
from onnxops.parse.model import parse
from onnxops.parse.tensors import write_tensor

KNOWN = TensorProto.DataType.values()  # to the installed onnx


def referring(proto, name, to, kind):
    proto.attribute.append(AttributeProto(name=name, ref_attr_name=to, type=kind))
    return proto


@pytest.mark.parametrize("code", [code for code in dtypes.BY_CODE if code in KNOWN], ids=TensorProto.DataType.Name)
@pytest.mark.parametrize("shape", [(), (0, 2), (7,), (2, 3)], ids=str)
def test_every_storage_form(code, shape, tmp_path):
    if OLD_ONNX and (code >= TensorProto.BFLOAT16 or code == TensorProto.STRING):
        pytest.skip("an old onnx cannot write these values")
    dtype = dtypes.BY_CODE[code]
    numbers = np.resize([1, -2, 0.5, -1, -2, 1, 0.25], shape)
    if dtype.hasobject:
        want = np.resize(np.array(["a", "", "é\0x"], object), shape)
    else:
        want = np.asarray(abs(numbers) if dtype.name.startswith("u") or "e8m0" in dtype.name else numbers)
        want = (want.astype(int) if "int" in dtype.name else want).astype(dtype)
    model = holding(numpy_helper.from_array(want, "raw"), helper.make_tensor("typed", code, shape, want.reshape(-1)))
    assert write_tensor(want, "raw") == model.graph.initializer[0]
    weights = list(parsed(model).weights.values())
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for got in [*weights, parsed(tmp_path / "m.onnx").weights["raw"]]:
        assert (got.dtype, got.shape, got.tolist()) == (dtype, shape, want.tolist())
        assert not got.flags.writeable


@pytest.mark.parametrize("code", dtypes.BY_CODE)
def test_every_type_is_read_whether_or_not_onnx_knows_it(code):
    want = np.array(["a"] * 3 if code == TensorProto.STRING else [1, 1, 1]).astype(dtypes.BY_CODE[code])
    model = holding(write_tensor(want, "w"))
    model.graph.output[0].type.tensor_type.elem_type = code
    definition = parsed(model)
    assert_same(definition.weights["w"], want)
    assert definition.graph.outputs[0].dtype == want.dtype
    if code in KNOWN:
        assert definition.graph.outputs[0].notation == f"tensor({TensorProto.DataType.Name(code).lower()})"


def test_a_model_that_is_too_new_for_onnx_says_to_upgrade_it(monkeypatch):
    """Only a function body, or an op that we lack, needs onnx to know the opset."""
    monkeypatch.setattr(onnx.defs, "onnx_opset_version", lambda: 22)
    check(make_model([node("Neg", "x")], X, opset=24), X, oracle=[-X["x"]])
    for op, opset in ("FromTheFuture", 24), ("Neg", 99):
        with pytest.raises(onnxops.UnsupportedError, match=f"opset {opset} .* upgrade onnx"):
            onnxops.load(make_model([node(op, "x")], X, opset=opset))


@pytest.mark.parametrize("size", [3, 100_000])
def test_external_data_counts_beside_raw_data(size, tmp_path):
    """A large raw_data is left in the file while the rest is parsed."""
    tensor = numpy_helper.from_array(np.zeros(size, np.float32), "w")
    external_data_helper.set_external_data(tensor, "data")
    normal(size).tofile(tmp_path / "data")
    (tmp_path / "m.onnx").write_bytes(holding(tensor).SerializeToString())
    assert_same(parsed(tmp_path / "m.onnx").weights["w"], normal(size))
    tensor.data_location = TensorProto.DEFAULT
    assert not parsed(holding(tensor)).weights["w"].any()


def test_a_bool_is_zero_or_one():
    tensor = TensorProto(name="w", data_type=TensorProto.BOOL, dims=[3], raw_data=b"\0\1\xfe")
    assert parsed(holding(tensor)).weights["w"].view(np.uint8).tolist() == [0, 1, 1]


@pytest.mark.parametrize("indices", [ints(1, 5), ints([0, 1], [1, 2])], ids=["flat", "coordinates"])
def test_sparse_initializers_and_constants(indices):
    sparse = helper.make_sparse_tensor(
        numpy_helper.from_array(np.float32([7, 8]), "w"), numpy_helper.from_array(indices), [2, 3]
    )
    model = make_model([node("Constant", "", "c", sparse_value=sparse), node("Sum", "x w c")], X)
    model.graph.sparse_initializer.append(sparse)
    check(model, X, oracle=[X["x"] + np.float32([[0, 14, 0], [0, 0, 16]])])


def test_large_weights_are_copied_once(tmp_path):
    weights = {"a": normal(1000, 1000), "small": normal(3), "b": normal(999, 1001)}
    onnx.save(make_model([node("Neg", "x")], X, weights=weights), tmp_path / "m.onnx")
    tracemalloc.start()
    got = parsed(tmp_path / "m.onnx").weights
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * sum(array.nbytes for array in weights.values())
    assert_same(list(got.values()), list(weights.values()), 0, 0)


@pytest.mark.parametrize("stale", [False, True])
def test_a_model_that_once_had_external_data(stale, tmp_path):
    """`onnx.load` leaves `data_location` set, and other tools leave `external_data` too."""
    w, path = normal(200, 200), tmp_path / "m.onnx"
    onnx.save(make_model([node("Neg", "x")], X, weights={"w": w}), path, save_as_external_data=True, location="data")
    model = onnx.load(path)
    (tmp_path / "data").unlink()
    if stale:
        model.graph.initializer[0].external_data.add(key="location", value="data")
    assert_same(parsed(model.SerializeToString()).weights["w"], w, 0, 0)


def test_placeholders_need_no_data(tmp_path):
    onnx.save(
        make_model([node("Add", "x w")], X, weights={"w": normal(2, 3)}),
        tmp_path / "m.onnx",
        save_as_external_data=True,
        location="data",
        size_threshold=0,
    )
    assert parsed(tmp_path / "m.onnx").metadata["external_files"] == [str(tmp_path / "data")]
    (tmp_path / "data").unlink()
    w = parsed(tmp_path / "m.onnx", read_weights=False).weights["w"]
    assert (w.dtype, w.shape, w.strides) == (np.float32, (2, 3), (0, 0))


def test_a_valid_order_is_kept_and_a_long_reversed_chain_is_sorted():
    nodes = [node("Neg", "x", "b"), node("Neg", "b", "c"), node("Abs", "x", "a"), node("Add", "a c")]
    assert [n.outputs[0] for n in parsed(make_model(nodes, X)).graph.nodes] == ["b", "c", "a", "y"]
    chain = [node("Neg", f"v{i}", f"v{i + 1}") for i in reversed(range(3000))]
    graph = parsed(make_model(chain, {"v0": X["x"]}, ["v3000"])).graph
    assert [n.inputs[0] for n in graph.nodes] == [f"v{i}" for i in range(3000)]


def test_branches_reuse_names_and_read_a_value_defined_later():
    first = branch([node("Add", "late w", "t")], "t", w=normal(3, seed=1))
    second = branch([node("Mul", "late w", "t"), node("Neg", "t", "t_2")], "t_2", w=normal(3, seed=2))
    feeds = [X | {"c": np.array(flag)} for flag in (True, False)]
    model = make_model(
        [
            node("If", "c", "r", then_branch=first, else_branch=second),
            node("Abs", "x", "late"),
            node("Add", "r w", "t"),
        ],
        feeds[0],
        ["t"],
        {"w": normal(3)},
    )

    def by_hand(_, feed):
        late = abs(feed["x"])
        return [(late + normal(3, seed=1) if feed["c"] else -late * normal(3, seed=2)) + normal(3)]

    run = check(model, *feeds, oracle=by_hand)
    assert len(run.weights) == 3
    assert_same(run.weights["w"].numpy(), normal(3))


def test_nested_functions_with_references_defaults_and_omitted_inputs():
    inner = function(
        "Inner",
        "a top",
        "b",
        [
            referring(node("LeakyRelu", "a", "y"), "alpha", "slope", AttributeProto.FLOAT),
            node("Clip", ["y", "", "top"], "b"),
        ],
        attribute_protos=[helper.make_attribute("slope", 0.5)],
    )
    call = referring(node("Inner", "x", domain="own"), "slope", "k", AttributeProto.FLOAT)
    outer = function("Outer", "x", "y", [call], attributes=["k"])
    model = make_model(
        [
            node("Outer", "x", "a", domain="own", k=0.25),
            node("Outer", "x", "b", domain="own"),
            node("Inner", "x top", domain="own"),
        ],
        X,
        ["a", "b", "y"],
        {"top": np.array(0.1, "f")},
        functions=[inner, outer],
    )
    x = X["x"]
    check(model, X, oracle=[np.maximum(x, x / 4), np.maximum(x, x / 2), np.maximum(x, x / 2).clip(max=0.1)])


def test_overloads_own_opsets_and_outputs_that_are_inputs():
    functions = [
        function("F", "a", "b", [node("Unsqueeze", "a", "b", axes=[0])], opset=11, overload="old"),
        function("F", "a", "a b b", [node("Neg", "a", "b")]),
    ]
    model = make_model(
        [node("F", "x", "u", domain="own", overload="old"), node("F", "x", "p q r", domain="own")],
        X,
        ["u", "p", "q", "r"],
        functions=functions,
    )
    check(model, X, oracle=[X["x"][None], X["x"], -X["x"], -X["x"]])


def test_a_graph_passed_to_a_function_sees_its_callers_names():
    choose = referring(
        node("If", "c", "y", else_branch=branch([node("Abs", "x", "t")], "t")),
        "then_branch",
        "body",
        AttributeProto.GRAPH,
    )
    feeds = X | {"z": normal(2, 3, seed=1), "c": np.array(True)}
    model = make_model(
        [node("F", "c z", domain="own", body=branch([node("Neg", "x", "t")], "t"))],
        feeds,
        functions=[function("F", "c x", "y", [choose], attributes=["body"])],
    )
    check(model, feeds, oracle=[-feeds["x"]])
    check(model, feeds | {"c": np.array(False)}, oracle=[abs(feeds["z"])])


def test_a_function_wins_over_our_op_and_yields_to_the_users():
    own = function("Gelu", "a", "b", [node("Neg", "a", "b")])
    own.domain = "com.microsoft"
    model = make_model([node("Gelu", "x", domain="com.microsoft")], X, functions=[own])
    check(model, X, oracle=[-X["x"]])
    run = onnxops.load(model, ops={"com.microsoft:Gelu": lambda x: x * 2}, jit=False)
    assert_same(run.arrays(X)["y"], X["x"] * 2)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs"),
    [
        ("Selu", "t", {}),
        ("Selu", "t", {"alpha": 2.0}),
        ("LogSoftmax", "t", {"axis": 0}),
        ("LayerNormalization", "t w", {}),
        ("Clip", ["t", "", "top"], {}),
    ],
)
def test_standard_bodies_use_defaults_and_inferred_types(op, inputs, attrs):
    weights = {"w": normal(3), "top": np.array(0.5, "f")}
    model = make_model([node("Neg", "x", "t"), node(op, inputs, **attrs)], X, weights=weights)
    definition = parse(model, lambda domain, name, version: name != op and version > 0)
    nodes = definition.graph.nodes
    assert op not in {n.op for n in nodes}
    rebuilt = [
        node(
            n.op,
            list(n.inputs),
            list(n.outputs),
            **{
                key: numpy_helper.from_array(value) if isinstance(value, np.ndarray) else value
                for key, value in n.attrs.items()
            },
        )
        for n in nodes
    ]
    inlined = make_model(rebuilt, X, weights=weights, opset=nodes[-1].version)
    assert_same(by_reference(inlined, X), by_onnxruntime(model, X))


def test_an_error_names_its_place():
    body = function("F", "a", "b", [node("MatMul", "a a", "b", name="inner")])
    model = make_model([node("F", "x", domain="own", name="call")], X, functions=[body])
    with pytest.raises(onnxops.NodeError, match="'inner'.* in function F of 'call'"):
        onnxops.run_onnx(model, X)


def declare_dims(value):
    return lambda model: setattr(model.graph.input[0].type.tensor_type.shape.dim[0], "dim_value", value)


def list_initializers_as_ir_3(model):
    model.ir_version, model.opset_import[0].version = 3, 8
    model.graph.input.insert(0, helper.make_tensor_value_info("w", TensorProto.FLOAT, [3]))


def spell_the_domain(model):
    for proto in (*model.graph.node, *model.opset_import):
        proto.domain = "ai.onnx"


def drop_opsets_as_ir_2(model):
    model.ir_version = 2
    model.ClearField("opset_import")
    model.graph.node[1].attribute.append(AttributeProto(name="broadcast", i=1))


ODDITIES = {
    "nodes out of order": lambda model: model.graph.node.reverse(),
    "dim of -1": declare_dims(-1),
    "dim of 0": declare_dims(0),
    "no shape": lambda model: model.graph.input[0].type.tensor_type.ClearField("shape"),
    "unused initializer": lambda model: model.graph.initializer.append(numpy_helper.from_array(ints(1), "unused")),
    "repeated initializer": lambda model: model.graph.initializer.insert(0, numpy_helper.from_array(ints(1), "w")),
    "IR 3": list_initializers_as_ir_3,
    "IR 2": drop_opsets_as_ir_2,
    "ai.onnx": spell_the_domain,
    "stale value_info": lambda model: model.graph.value_info.extend(
        helper.make_tensor_value_info(name, TensorProto.INT8, [9]) for name in ("t", "gone")
    ),
    "stale output shape": lambda model: model.graph.output[0].CopyFrom(
        helper.make_tensor_value_info("y", TensorProto.FLOAT, [9, 9, 9])
    ),
    "unused import": lambda model: model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 99)),
}


@pytest.mark.parametrize("oddity", ODDITIES)
def test_odd_files_load(oddity):
    model = make_model([node("Neg", "x", "t"), node("Add", "t w")], X, ["y", "x", "w"], {"w": normal(3)})
    ODDITIES[oddity](model)
    run = check(model, X, oracle=[normal(3) - X["x"], X["x"], normal(3)])
    assert list(run.inputs) == ["x"]


def test_names_that_are_not_utf8():
    data = make_model([node("Neg", "x", "NAME"), node("Abs", "NAME")], X).SerializeToString()
    check(data.replace(b"NAME", b"\xff\xfe\x80\0"), X, oracle=[abs(X["x"])])


def test_declared_types_and_metadata():
    scores = helper.make_map_type_proto(TensorProto.INT64, helper.make_tensor_type_proto(TensorProto.FLOAT, []))
    maybe = helper.make_optional_type_proto(helper.make_tensor_type_proto(TensorProto.BOOL, ["n", None, 2]))
    model = make_model([], {}, ["a"], producer_name="me")
    model.graph.input.extend(
        [helper.make_value_info("a", helper.make_sequence_type_proto(scores)), helper.make_value_info("b", maybe)]
    )
    helper.set_model_props(model, {"key": "value"})
    definition = parsed(model)
    a, b = definition.graph.inputs
    assert (a.kind, a.notation) == ("sequence", "seq(map(int64,tensor(float)))")
    assert (b.kind, b.optional, b.dtype, b.shape) == ("tensor", True, np.bool_, ("n", None, 2))
    assert (definition.metadata["producer_name"], definition.metadata["properties"]) == ("me", {"key": "value"})
