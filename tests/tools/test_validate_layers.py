"""`validate(..., against=reference)`: a model beside the one that it came from, layer by layer."""

import copy
import io
import json
import tracemalloc

import numpy as np
import onnx
import pytest
from support import by_onnxruntime, make_model, node, normal
from support.exports import KINDS, export, in_float16, mlp, quantised, resnet, set_weight, trial, weights_of

import onnxops
from onnxops.tools.cli import main


def scaled(model, name, factor):
    set_weight(model := copy.deepcopy(model), name, weights_of(model)[name] * factor)
    return model


def test_a_planted_fault_is_named():
    missed = {}
    for seed in range(100):
        model, reference, feeds, options, right = trial(seed)
        result = onnxops.validate(model, feeds, against=reference, **options)
        assert not result.ok, seed
        if result.node not in right:
            missed[seed] = right, result.reason
    assert len(missed) <= 5, missed


@pytest.mark.parametrize("kind", KINDS)
def test_a_healthy_conversion_passes(kind):
    (model, feeds), spelled_out = export(kind, fused=True), export(kind, prefix="other/")[0]
    convert = in_float16 if kind is mlp else quantised
    result = onnxops.validate(convert(model, feeds), feeds, against=spelled_out, device="CPU")
    assert result.ok and all(check.difference.ok for check in result.checks)
    assert 1e-4 < result.layers[-1].error < 0.1 and not any(layer.jump for layer in result.layers)


def test_the_layers_have_the_errors_that_onnxruntime_shows():
    reference, feeds = export(resnet, fused=True)
    result = onnxops.validate(model := scaled(reference, "w4", 1.2), feeds, against=onnxops.load(reference))
    names = [one.output[0] for one in model.graph.node]
    got, expected = (
        by_onnxruntime(make_model(one.graph.node, feeds, names, weights_of(one)), feeds) for one in (model, reference)
    )
    assert [(layer.name, layer.reference) for layer in result.layers] == list(zip(names, names))
    assert [layer.node for layer in result.layers] == [one.name for one in model.graph.node]
    errors = [np.linalg.norm(a - b) / np.linalg.norm(b) for a, b in zip(got, expected)]
    np.testing.assert_allclose([layer.error for layer in result.layers], errors, 1e-3, 1e-6)
    assert [layer.node for layer in result.layers if layer.local_error > 1e-5] == [result.node] == ["Conv5"]
    assert result.kind == "weight" and [layer.node for layer in result.layers if layer.jump] == ["Conv5"]


def test_a_quantiser_is_matched_with_the_relu_that_it_absorbed():
    reference, feeds = export(resnet, fused=True)
    model = quantised(copy.deepcopy(reference), feeds)
    result = onnxops.validate(scaled(model, "v4_scale", 1 / 8), feeds, against=reference)
    assert (result.kind, result.node) == ("clipped", "v4_Q")
    matched = {layer.name: layer.reference for layer in result.layers}
    assert (matched["v4"], matched["v4_real"]) == ("v3", "v4")
    assert onnxops.validate(scaled(model, "v4_scale", 16), feeds, against=model).kind == "coarse"


def test_a_wrong_zero_point_is_named():
    reference, feeds = export(resnet, fused=True)
    set_weight(model := quantised(copy.deepcopy(reference), feeds), "v4_zero", 128)
    result = onnxops.validate(model, feeds, against=reference)
    assert (result.kind, result.node) == ("clipped", "v4_Q")


def test_a_small_fault_in_a_float_layer_of_a_quantised_model_is_named():
    feeds, weights = {"x": normal(16, 32)}, {"a": normal(32, 32) / 5, "b": normal(32, seed=1)}
    nodes = [node("MatMul", "x a", "p"), node("Sigmoid", "p", "s"), node("Mul", "s b", "gain")]
    reference = make_model(nodes, feeds, ["gain"], weights)
    model = quantised(copy.deepcopy(reference), feeds)
    assert onnxops.validate(model, feeds, against=reference).ok
    assert onnxops.validate(scaled(model, "b", 1.01), feeds, against=reference).node == "gain"


def test_a_dropped_bias_is_named():
    reference, feeds = export(resnet, fused=True)
    model = copy.deepcopy(reference)
    del next(one for one in model.graph.node if one.name == "Conv5").input[2]
    result = onnxops.validate(model, feeds, against=reference)
    assert (result.kind, result.node) == ("weight", "Conv5") and "bias" in result.reason


@pytest.mark.parametrize("op, position", [("Conv", 1), ("BatchNormalization", 3), ("BatchNormalization", 4)])
def test_a_weight_is_named_although_the_reference_folds_its_batch_norms(op, position):
    (model, feeds), reference = export(resnet), export(resnet, fused=True, prefix="other/")[0]
    faulty = [one for one in model.graph.node if one.op_type == op][2]
    result = onnxops.validate(scaled(model, faulty.input[position], 1.5), feeds, against=reference)
    assert (result.kind, result.node) == ("weight", faulty.name)


@pytest.mark.parametrize("first, second, blamed", [(1.01, 1.3, "late"), (1.5, 1.001, "early"), (3, 1.1, "late")])
def test_the_node_is_named_where_most_of_the_error_enters(first, second, blamed):
    # The early node lies in a branch that adds little.
    feeds, weights = (
        {"x": normal(8, 16)},
        {"a": normal(16, 16), "b": normal(16, 16, seed=1), "little": np.float32(0.02)},
    )
    nodes = [node("MatMul", "x a", "early"), node("Tanh", "early", "t"), node("Mul", "t little", "branch")]
    nodes += [node("Add", "x branch", "sum"), node("MatMul", "sum b", "late"), node("Tanh", "late")]
    reference = make_model(nodes, feeds, weights=weights)
    assert onnxops.validate(scaled(scaled(reference, "a", first), "b", second), feeds, against=reference).node == blamed


def test_another_layout_and_other_names_are_matched():
    x, w = normal(1, 3, 6, 5), normal(4, 3, 1, 1)
    nodes = [node("Conv", "x w", "c"), node("Relu", "c", "r"), node("ReduceMean", "r axes", keepdims=0)]
    reference = make_model(nodes, {"x": x}, weights={"w": w, "axes": np.array([2, 3])})
    for op, blamed in ("Relu", None), ("Abs", "active"):
        nodes = [node("Transpose", "image", "last", perm=[0, 2, 3, 1]), node("MatMul", "last w", "product")]
        nodes += [node(op, "product", "active"), node("ReduceMean", "active axes", "mean", keepdims=0)]
        model = make_model(nodes, {"image": x}, ["mean"], {"w": w[:, :, 0, 0].T, "axes": np.array([1, 2])})
        result = onnxops.validate(model, [x], against=reference)
        assert (result.ok, result.node) == (not blamed, blamed)
        assert {layer.name: layer.reference for layer in result.layers}["product"] == "c"


def test_an_output_of_another_shape_differs():
    def pooled(strides):
        nodes = [
            node("Relu", "x", "r"),
            node("MaxPool", "r", "pool", kernel_shape=[2], strides=strides),
            node("Neg", "pool"),
        ]
        return make_model(nodes, {"x": normal(1, 4, 8)})

    result = onnxops.validate(pooled([1]), against=pooled([2]))
    assert (result.kind, result.node) == ("attribute", "pool") and "strides" in result.reason


def test_the_same_numbers_in_another_shape_differ():
    feeds = {"x": normal(3, 8)}
    reference = make_model([node("Relu", "x")], feeds)
    result = onnxops.validate(make_model([node("Relu", "x", "r"), node("Transpose", "r")], feeds), against=reference)
    assert (result.ok, result.node) == (False, "y")


def test_a_users_op_is_checked_against_the_references_own():
    model = make_model([node("Neg", "x", "n"), node("Relu", "n", "r"), node("Neg", "r")], {"x": normal(3, 8)})
    assert onnxops.validate(model, against=model, ops={"Relu": lambda x: x.abs()}).node == "r"


def test_given_bounds_hold_whatever_the_types():
    reference, feeds = export(mlp, fused=True)
    model = quantised(copy.deepcopy(reference), feeds)
    result = onnxops.validate(model, feeds, against=reference, rtol=0, atol=1e-5)
    assert result.kind == "drift" and result.node
    assert onnxops.validate(scaled(reference, "w0", 1.01), feeds, against=reference, atol=0.1)


def test_int8_is_compared_with_the_float_model():
    feeds, weights = {"x": normal(8, 128)}, {"w": normal(128, 128) / 8}
    model = make_model([node("Tanh", "x", "t"), node("MatMul", "t w", "p"), node("Relu", "p")], feeds, weights=weights)
    exact, rounded = (onnxops.load(model, precision=one, device="CPU").arrays(feeds)["y"] for one in (None, "int8"))
    for against in None, "none", "onnxruntime":
        result = onnxops.validate(model, feeds, against=against, precision="int8", device="CPU")
        assert result.ok and [layer.name for layer in result.layers if layer.local_error > 1e-5] == ["p"]
        assert result.layers[-1].error == pytest.approx(np.linalg.norm(rounded - exact) / np.linalg.norm(exact), 0.05)


def test_inner_values_are_not_all_held():
    feeds, count = {"x": normal(256, 256)}, 120
    nodes = [node("Mul", [f"v{i - 1}" if i else "x", f"w{i % 2}"], f"v{i}") for i in range(count)]
    model = make_model(
        nodes, feeds, [f"v{count - 1}"], {"w0": 1.5 + normal(256) / 10, "w1": normal(256, seed=1) / 50 + 0.7}
    )
    model, reference = onnxops.load(scaled(model, "w1", 1.1)), onnxops.load(model)
    onnxops.validate(model, feeds, against=reference)
    tracemalloc.start()
    try:
        assert len(onnxops.validate(model, feeds, against=reference).layers) == count
        assert tracemalloc.get_traced_memory()[1] < count * feeds["x"].nbytes / 3
    finally:
        tracemalloc.stop()


def test_the_command_line_shows_the_rows(tmp_path, capsys):
    reference = export(mlp, fused=True)[0]
    onnx.save(reference, good := str(tmp_path / "good.onnx"))
    onnx.save(scaled(reference, "w4", 2), bad := str(tmp_path / "bad.onnx"))
    assert main(["validate", bad, "--against", good]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert [line.split()[3:5] for line in lines if "<- the error enters here" in line] == [["Gemm", "Gemm4"]]
    assert main(["validate", bad, "--against", good, "--json"]) == 1
    layers = json.loads(capsys.readouterr().out)["layers"]
    assert layers == [vars(layer) for layer in onnxops.validate(bad, against=good).layers]
    assert main(["validate", bad, "--against", good, "--html", good]) == 2


def test_a_reference_that_does_not_fit_is_refused():
    model = export(mlp)[0]
    for against, message in (export(resnet)[0], "does not take"), ("onxruntime", "'onnxruntime'"), (3, "reference"):
        with pytest.raises(onnxops.InputError, match=message):
            onnxops.validate(model, against=against)


@pytest.mark.embed
@pytest.mark.filterwarnings("ignore")
def test_a_torch_module_with_in_place_and_functional_ops():
    import torch
    from torch import nn

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True))
            self.encoder = nn.TransformerEncoderLayer(36, 2, 24, activation="gelu", batch_first=True)
            for weight in self.parameters():
                weight.data += torch.randn_like(weight) / 10

        def forward(self, x):
            x *= 2
            y = self.block(x)
            y += x
            return {"y": self.encoder(nn.functional.silu(y).flatten(2))}

    torch.manual_seed(0)
    net, x, file = Net(), normal(2, 4, 6, 6), io.BytesIO()
    torch.onnx.export(net, (torch.tensor(x),), file, dynamo=False, opset_version=14)
    model, before, given = onnx.load_from_string(file.getvalue()), copy.deepcopy(net.state_dict()), x.copy()
    result = onnxops.validate(model, [given], against=net)
    assert result.ok and {"block.1", "block.2"} < {layer.reference for layer in result.layers}
    assert net.training and all(map(torch.equal, before.values(), net.state_dict().values())) and (given == x).all()
    for name in (name for name, weight in weights_of(model).items() if weight.size > 1):
        readers = [one.name for one in model.graph.node if name in one.input]
        assert [onnxops.validate(scaled(model, name, 1.5), [x], against=net).node] == readers
    with pytest.raises(onnxops.InputError, match="the reference fails"):
        onnxops.validate(model, [x], against=nn.Linear(5, 5))
