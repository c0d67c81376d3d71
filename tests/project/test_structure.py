"""The rules that keep the project readable: its layers, and a table of ops that is whole and true."""

import ast
import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import defs
from support import make_model, node, normal
from support.older import needs_new_onnx
from support.serving import python

import onnxops
from devtools import ops_table
from onnxops.ops import Operators
from onnxops.parse.schemas import find_signature, signature_of

ROOT = Path(__file__).parents[2]
PACKAGE = Path(onnxops.__file__).parent
MODULES = sorted(PACKAGE.rglob("*.py"))


def layers():
    """As docs/architecture.md lists them."""
    rows = (ROOT / "docs/architecture.md").read_text().partition("## Layers")[2].partition("\n## ")[0]
    return [
        name.strip("/").removesuffix(".py")
        for row in re.findall(r"^\| (`.*?) \|", rows, re.M)
        for name in re.findall("`(.*?)`", row)
    ]


LAYERS = layers()


def imports(path):
    """Full dotted names, wherever in the file they are imported."""
    package = ["onnxops", *path.relative_to(PACKAGE).parts[:-1]]
    for statement in ast.walk(ast.parse(path.read_text())):
        if isinstance(statement, ast.Import):
            yield from (alias.name.split(".") for alias in statement.names)
        elif isinstance(statement, ast.ImportFrom):
            base = package[: len(package) + 1 - statement.level] if statement.level else []
            module = [*base, *filter(None, (statement.module or "").split("."))]
            yield from ([*module, alias.name] for alias in statement.names)


def layer_of(parts):
    """The longest entry of the table that a module's path or dotted name starts with."""
    parts = parts.relative_to(PACKAGE).with_suffix("").parts if isinstance(parts, Path) else parts[1:]
    return next((name for count in (2, 1) if (name := "/".join(parts[:count])) in LAYERS), "__init__")


def test_a_module_imports_only_earlier_layers():
    assert {layer_of(path) for path in MODULES} == set(LAYERS)
    backward = {
        (str(path), ".".join(name))
        for path in MODULES
        for name in imports(path)
        if name[0] == "onnxops"
        and name != ["onnxops", "__version__"]
        and LAYERS.index(layer_of(name)) > LAYERS.index(layer_of(path))
    }
    assert not backward


def test_only_one_layer_knows_tinygrads_internals():
    public = {"Tensor", "dtypes", "TinyJit", "Device"}
    assert not {
        str(path)
        for path in MODULES
        for name in imports(path)
        if name[0] == "tinygrad" and layer_of(path) != "tiny" and name[1:2] and name[1] not in public
    }


def test_protobuf_and_the_oracles_stay_at_the_edge():
    inner = set(LAYERS[: LAYERS.index("backend")])
    outside = {"onnx", "google", "onnxruntime", "openvino", "torch", "ray"}
    assert {
        (path.parent.name, name[0])
        for path in MODULES
        for name in imports(path)
        if name[0] in outside and layer_of(path) in inner
    } <= {("parse", "onnx"), ("parse", "google")}


def test_the_oldest_set_is_at_the_floors():
    required = (ROOT / "setup.cfg").read_text().partition("install_requires =")[2].partition("\n\n")[0].split()
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "tests/oldest.txt").read_text(), re.M))
    for requirement in required:
        name, floor = re.match(r"(.+)>=([\d.]+)", requirement).groups()
        assert f"{pins.pop(name)}.".startswith(f"{floor}."), name
    assert not pins


def test_the_top_level_has_at_most_ten_modules():
    assert len(list(PACKAGE.glob("*.py"))) <= 10


def test_the_core_runs_a_model_without_the_engine_and_the_store(tmp_path):
    code = """if True:
        import sys
        sys.modules["onnxops.runtime"] = sys.modules["onnxops.store"] = None
        import numpy as np, onnxops
        print(onnxops.run_onnx(sys.argv[1], {"x": np.float32([[1, -2]])})["y"].tolist())
        try:
            onnxops.load
        except ImportError:
            print("blocked")"""
    nodes = [node("MatMul", "x w", "p"), node("Shape", "p", "s"), node("Reshape", "p s", "r"), node("Relu", "r")]
    model = make_model(nodes, {"x": normal(1, 2)}, weights={"w": np.float32([[3, 1], [1, 1]])})
    onnx.save(model, tmp_path / "model.onnx")
    assert python(code, tmp_path / "model.onnx").splitlines() == ["[[1.0, 0.0]]", "blocked"]


@pytest.mark.parametrize("name", ["graph", "consts", "registry", "debug", "runner"])
def test_the_core_names_no_op(name):
    names = {schema.name for schema in defs.get_all_schemas()}
    tree = ast.parse((PACKAGE / f"core/{name}.py").read_text())
    assert not names & {part.value for part in ast.walk(tree) if isinstance(part, ast.Constant)}


def test_every_version_of_every_standard_op_has_a_function_that_takes_its_attributes():
    lacking = []
    for schema in defs.get_all_schemas_with_history():
        found = Operators().find(schema.domain, schema.name, schema.since_version)
        if not found and not (schema.has_function or schema.has_context_dependent_function):
            lacking.append((schema.name, schema.since_version))
        for form in [found] if found and not schema.deprecated else []:
            if all(parameter.kind != parameter.VAR_KEYWORD for parameter in form.signature.parameters.values()):
                lacking += [
                    (schema.name, schema.since_version, key)
                    for key in schema.attributes
                    if key not in (*form.signature.parameters, "consumed_inputs")
                ]
    assert not lacking


@needs_new_onnx
def test_the_table_of_ops_is_current():
    assert (ROOT / "docs/ops.md").read_text() == ops_table.table(), "run: python -m devtools.ops_table > docs/ops.md"


def test_the_table_of_signatures_agrees_with_onnx():
    for schema in defs.get_all_schemas_with_history():
        assert find_signature(schema.domain, schema.name, schema.since_version) == signature_of(schema), schema.name
