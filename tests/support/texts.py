"""Models from ONNX's text format."""

import onnx.parser

from onnxops.parse.tensors import write_tensor


def parsed(signature, body, constants="", weights=None, opset=21):
    """`constants` are initializers as text, and `weights` as arrays by name."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "ai.onnx.ml": 3, "my": 1]>'
    model = onnx.parser.parse_model(f"{header} g {signature} {constants and f'<{constants}>'} {{ {body} }}")
    model.graph.initializer.extend(write_tensor(array, name) for name, array in (weights or {}).items())
    return model
