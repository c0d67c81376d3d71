"""Builds the parts of ONNX files: subgraphs, functions and external data."""

import os

from onnx import TensorProto, helper, numpy_helper

from onnxops.parse.model import parse
from support import make_model, node, normal

X = {"x": normal(2, 3)}
W = normal(2, 3, seed=1)


def parsed(source, **options):
    return parse(source, lambda domain, op, version: version > 0, **options)


def holding(*tensors):
    model = make_model([], {}, [tensors[0].name])
    model.graph.initializer.extend(tensors)
    return model


def branch(nodes, output, **weights):
    return helper.make_graph(
        nodes,
        "branch",
        [],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in weights.items()],
    )


def function(name, inputs, outputs, nodes, opset=21, **extra):
    imports = [helper.make_opsetid("", opset), helper.make_opsetid("own", 1)]
    return helper.make_function("own", name, inputs.split(), outputs.split(), nodes, imports, **extra)


def write_external(path, location, **entries):
    """A model that adds `W`, which it expects at `location`."""
    model = make_model([node("Add", "x w")], X)
    tensor = model.graph.initializer.add(
        name="w", data_type=TensorProto.FLOAT, dims=W.shape, data_location=TensorProto.EXTERNAL
    )
    for key, value in {"location": location, **entries}.items():
        tensor.external_data.add(key=key, value=str(value))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def put(path, content=None, link_to=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    if link_to:
        path.symlink_to(os.path.relpath(link_to, path.parent))
    else:
        path.write_bytes(W.tobytes() if content is None else content)
    return path
