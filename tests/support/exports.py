"""Small models as different exporters and converters write them, and faults to plant in them."""

import itertools

import numpy as np
from onnx import helper, numpy_helper

from . import by_onnxruntime, ints, make_model, node


class Exporter:
    """Writes one model. The seed gives its weights. `fused` uses large ops, and folds batch norms."""

    def __init__(self, seed, fused, prefix):
        self.rng, self.fused, self.prefix = np.random.default_rng(seed), fused, prefix
        self.nodes, self.weights = [], {}

    def __call__(self, op, *inputs, **attrs):
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"{self.prefix}w{len(self.weights)}")
            if not isinstance(value, str):
                self.weights[names[-1]] = np.asarray(value, None if np.asarray(value).dtype.kind == "i" else "float32")
        output = f"{self.prefix}v{len(self.nodes)}"
        self.nodes.append(node(op, names, [output], name=f"{self.prefix}{op}{len(self.nodes)}", **attrs))
        return output

    def normal(self, *shape, scale=0.3):
        return self.rng.standard_normal(shape) * scale

    def linear(self, x, inputs, outputs, is_matrix=False):
        w, bias = self.normal(inputs, outputs, scale=1.2 * inputs**-0.5), self.normal(outputs)
        return (
            self("Gemm", x, w.T, bias, transB=1)
            if self.fused and is_matrix
            else self("Add", self("MatMul", x, w), bias)
        )

    def conv(self, x, inputs, outputs):
        w, attrs = self.normal(outputs, inputs, 3, 3, scale=(4.5 * inputs) ** -0.5), {"pads": [1] * 4}
        (gain, variance), (bias, mean) = self.rng.uniform(0.6, 1.4, (2, outputs)), self.normal(2, outputs)
        if not self.fused:
            return self("BatchNormalization", self("Conv", x, w, **attrs), gain, bias, mean, variance)
        factor = gain / np.sqrt(variance + 1e-5)
        return self("Conv", x, w * factor[:, None, None, None], bias - mean * factor, **attrs)

    def norm(self, x, size):
        gain, bias = 1 + self.normal(size), self.normal(size)
        if self.fused:
            return self("LayerNormalization", x, gain, bias)
        centred = self("Sub", x, self("ReduceMean", x, ints(-1)))
        spread = self("Sqrt", self("Add", self("ReduceMean", self("Pow", centred, 2.0), ints(-1)), 1e-5))
        return self("Add", self("Mul", self("Div", centred, spread), gain), bias)

    def gelu(self, x):
        if self.fused:
            return self("Gelu", x)
        return self("Mul", self("Mul", x, self("Add", self("Erf", self("Div", x, 2**0.5)), 1.0)), 0.5)


def mlp(e):
    x = "x"
    for op, attrs in [("Relu", {}), ("Tanh", {}), ("LeakyRelu", {"alpha": 0.1}), ("Elu", {})] * 2:
        x = e(op, e.linear(x, 24, 24, is_matrix=True), **attrs)
    return e("Softmax", e.linear(x, 24, 10, is_matrix=True), axis=1), (16, 24)


def resnet(e):
    x = e("MaxPool", e("Relu", e.conv("x", 3, 8)), kernel_shape=[2, 2], strides=[2, 2])
    for _ in range(3):
        x = e("Relu", e("Add", x, e.conv(e("Relu", e.conv(x, 8, 8)), 8, 8)))
    return e.linear(e("Flatten", e("GlobalAveragePool", x)), 8, 10, is_matrix=True), (4, 3, 12, 12)


def unet(e):
    skip = e("LeakyRelu", e.conv("x", 4, 4), alpha=0.2)
    x = e("Relu", e.conv(e("AveragePool", skip, kernel_shape=[2, 2], strides=[2, 2]), 4, 8))
    x = e("Mul", x, e("Sigmoid", e.conv(e("GlobalAveragePool", x), 8, 8)))
    x = e("Concat", e("Resize", e.conv(x, 8, 4), "", [1.0, 1, 2, 2], mode="nearest"), skip, axis=1)
    return e.conv(e("Relu", e.conv(x, 8, 8)), 8, 4), (2, 4, 12, 12)


def transformer(e):
    x = "x"
    for _ in range(2):
        normal = e.norm(x, 16)
        q, k, v = (
            e("Transpose", e("Reshape", e.linear(normal, 16, 16), ints(2, 8, 2, 8)), perm=perm)
            for perm in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        scores = e("MatMul", e("Mul", q, 8**-0.5), k) if e.fused else e("Div", e("MatMul", q, k), 8**0.5)
        heads = e("Transpose", e("MatMul", e("Softmax", scores, axis=3), v), perm=[0, 2, 1, 3])
        x = e("Add", x, e.linear(e("Reshape", heads, ints(2, 8, 16)), 16, 16))
        x = e("Add", x, e.linear(e.gelu(e.linear(e.norm(x, 16), 16, 32)), 32, 16))
    return e.norm(x, 16), (2, 8, 16)


KINDS = mlp, resnet, unet, transformer


def export(kind, seed=0, fused=False, prefix=""):
    """The model and its inputs."""
    output, shape = kind(exporter := Exporter(seed, fused, prefix))
    feeds = {"x": exporter.normal(*shape, scale=1).astype(np.float32)}
    return make_model(exporter.nodes, feeds, [output], exporter.weights), feeds


def weights_of(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def set_weight(model, name, array):
    tensor = next(tensor for tensor in model.graph.initializer if tensor.name == name)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(array).astype(numpy_helper.to_array(tensor).dtype), name))


def in_float16(model, feeds):
    """With casts at both ends."""
    nodes, weights = list(model.graph.node), weights_of(model)
    scales = {one.input[2] for one in nodes if one.op_type == "Resize"}
    halves = {name: x.astype(np.float16) for name, x in weights.items() if x.dtype == np.float32 and name not in scales}
    for one in nodes:
        one.input[:] = ["half" if name == "x" else name for name in one.input]
    nodes = [
        node("Cast", "x", "half", to=10, name="narrow"),
        *nodes,
        node("Cast", nodes[-1].output, to=1, name="widen"),
    ]
    return make_model(nodes, feeds, weights=weights | halves)


def quantised(model, feeds):
    """QDQ, as onnxruntime writes it: a quantiser takes the place of a Relu, whose name goes to the node before."""
    nodes, weights, written = list(model.graph.node), weights_of(model), []
    names = [one.output[0] for one in nodes]
    values = dict(zip(names, by_onnxruntime(make_model(nodes, feeds, names, weights), feeds)))
    for before, relu in itertools.pairwise(nodes):
        before.output[0] = relu.output[0] if relu.op_type == "Relu" else before.output[0]
    for one in (one for one in nodes if one.op_type != "Relu"):
        if one.op_type in ("Conv", "Gemm", "MatMul") and (w := one.input[1]) in weights:
            weights[f"{w}_scale"] = scale = np.abs(weights[w]).max() / np.float32(127)
            weights[w], one.input[1] = np.rint(weights[w] / scale).astype(np.int8), f"{w}_real"
            written.append(node("DequantizeLinear", [w, f"{w}_scale"], f"{w}_real", name=f"{w}_DQ"))
        written.append(one)
        if (
            one.op_type in ("Conv", "BatchNormalization", "Gemm", "MatMul", "Add", "Tanh")
            and values[one.output[0]].size > 32
        ):
            name, one.output[0] = one.output[0], one.output[0] + "_float" * (one.output[0] == names[-1])
            low, high = min(values[name].min(), 0), max(values[name].max(), 0)
            weights[f"{name}_scale"] = scale = np.float32((high - low) / 255)
            weights[f"{name}_zero"], real = np.uint8(round(-low / scale)), name + "_real" * (name != names[-1])
            written += [
                node("QuantizeLinear", f"{one.output[0]} {name}_scale {name}_zero", f"{name}_q", name=f"{name}_Q"),
                node("DequantizeLinear", f"{name}_q {name}_scale {name}_zero", real, name=f"{name}_DQ"),
            ]
            for later in nodes:
                later.input[:] = [real if read == name else read for read in later.input]
    return make_model(written, feeds, names[-1:], {name: np.asarray(array) for name, array in weights.items()})


# Each of these plants a fault, and returns the names of the nodes that may be blamed for it.


def _pick(rng, items):
    return items[rng.integers(len(items))]


def change_weight(model, rng):
    weights = weights_of(model)
    one, name = _pick(rng, [(n, x) for n in model.graph.node for x in n.input if np.size(weights.get(x)) > 4])
    old = weights[name]
    noise = rng.standard_normal(old.shape) * np.sqrt(np.mean(old.astype(float) ** 2))
    new = _pick(rng, [old + noise / 2, old * 1.5, noise, rng.permutation(old.ravel()).reshape(old.shape)])
    set_weight(model, name, abs(new) if old.min() > 0 else np.clip(new, -127, 127))
    return {
        one.name,
        *(n.name for n in model.graph.node if one.op_type == "DequantizeLinear" and one.output[0] in n.input),
    }


_WRONG_ATTRIBUTES = {
    "Conv": {"pads": [2, 0, 0, 2]},
    "BatchNormalization": {"epsilon": 0.5},
    "LayerNormalization": {"epsilon": 0.5},
    "LeakyRelu": {"alpha": 0.5},
    "Elu": {"alpha": 0.3},
    "Gemm": {"alpha": 0.5},
    "Softmax": {"axis": 0},
    "Resize": {"mode": "linear"},
    "Transpose": {"perm": [0, 2, 3, 1]},
}


def change_attribute(model, rng):
    def differs(one):
        old = {attribute.name: helper.get_attribute_value(attribute) for attribute in one.attribute}
        keeps_shape = one.op_type != "Transpose" or any(
            one.output[0] in n.input for n in model.graph.node if n.op_type != "Reshape"
        )
        return keeps_shape and not _WRONG_ATTRIBUTES.get(one.op_type, {}).items() <= old.items()

    one = _pick(rng, list(filter(differs, model.graph.node)))
    ((key, value),) = _WRONG_ATTRIBUTES[one.op_type].items()
    kept = [attribute for attribute in one.attribute if attribute.name != key]
    one.ClearField("attribute")
    one.attribute.extend([*kept, helper.make_attribute(key, value)])
    return {one.name}


_WRONG_OPS = {
    "Relu": ["Sigmoid", "Abs", "Identity"],
    "Tanh": ["Sigmoid", "Relu"],
    "Sigmoid": ["Tanh"],
    "Gelu": ["Relu"],
    "Erf": ["Sigmoid"],
    "LeakyRelu": ["Elu"],
    "Elu": ["Selu"],
    "Add": ["Sub", "Mul"],
    "Mul": ["Add"],
    "MaxPool": ["AveragePool"],
    "AveragePool": ["MaxPool"],
    "GlobalAveragePool": ["GlobalMaxPool"],
    "Softmax": ["LogSoftmax"],
}


def swap_op(model, rng):
    epsilons = {one.input[0] for one in model.graph.node if one.op_type == "Sqrt"}  # their sign does not matter
    one = _pick(rng, [n for n in model.graph.node if n.op_type in _WRONG_OPS and n.output[0] not in epsilons])
    one.op_type = _pick(rng, _WRONG_OPS[one.op_type])
    return {one.name}


def change_scale(model, rng):
    name = _pick(rng, [name for name in weights_of(model) if name.endswith("_scale")])
    set_weight(model, name, weights_of(model)[name] / _pick(rng, [4, 8, 16, 1 / 16]))
    return {one.name for one in model.graph.node if name in one.input}


def overflow(model, rng):
    """Scales a value up and down again, which changes nothing in float32."""
    nodes = list(model.graph.node)
    at = _pick(rng, [at for at, one in enumerate(nodes[:-2]) if one.op_type in ("Conv", "Gemm", "MatMul")])
    name, nodes[at].output[0] = nodes[at].output[0], "small"
    added = [node("Mul", "small less", "larger"), node("Mul", "larger more", "largest", name="up")]
    added += [node("Div", "largest more", "smaller"), node("Div", "smaller less", name)]
    model.graph.initializer.extend(
        numpy_helper.from_array(np.float16(x), key) for key, x in [("less", 32), ("more", 2**15)]
    )
    for offset, one in enumerate(added, at + 1):
        model.graph.node.insert(offset, one)
    return {"up"}


def trial(seed):
    """A model with one fault, its reference, the inputs, load's options, and the nodes to blame."""
    rng = np.random.default_rng(seed)
    kind, fault = KINDS[seed % 4], (change_weight, change_attribute, swap_op, change_scale, overflow)[seed % 5]
    reference, feeds = export(kind, seed, fused=rng.random() < 0.5, prefix=_pick(rng, ["", "other/"]))
    convert = {change_scale: quantised, overflow: in_float16}.get(fault) or _pick(
        rng, [None, None, quantised, in_float16]
    )
    model = export(kind, seed, fused=rng.random() < 0.5)[0]
    model = convert(model, feeds) if convert else model
    options = {"precision": "float16"} if fault is overflow else {}
    return model, reference, feeds, options, fault(model, rng)
