"""Prints onnxops/parse/signatures.json, from the installed onnx."""

import json

from onnx import defs

from onnxops.parse.schemas import signature_of


def table():
    schemas = sorted(defs.get_all_schemas_with_history(), key=lambda one: (one.domain, one.name, one.since_version))
    ops = {}
    for schema in schemas:
        versions, signature = ops.setdefault(f"{schema.domain}:{schema.name}", []), list(signature_of(schema))
        if not versions or versions[-1][1:] != signature:
            versions.append([schema.since_version, *signature])
    return {"newest": {"": defs.onnx_opset_version(), defs.ONNX_ML_DOMAIN: defs.onnx_ml_opset_version()}, **ops}


if __name__ == "__main__":
    rows = (f"{json.dumps(key)}:{json.dumps(value, separators=(',', ':'))}" for key, value in table().items())
    print("{\n" + ",\n".join(rows) + "\n}")
