"""The rules that keep the project readable: its layers, and a table of ops that is whole and true."""

import ast
import graphlib
import inspect
import re
import sys
import traceback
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
from onnxops.ops.activation import leaky_relu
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


def name_of(path):
    return path.relative_to(PACKAGE).with_suffix("").as_posix().removesuffix("/__init__")


NAMES = {name_of(path): path for path in MODULES}


def imported_modules(name):
    """Those of the package, wherever in the file: inside functions and under TYPE_CHECKING too."""
    for first, *parts in imports(NAMES[name]):
        if first == "onnxops":
            candidates = ("/".join(parts[:count]) for count in range(len(parts), 0, -1))
            yield next((candidate for candidate in candidates if candidate in NAMES), "__init__")


def layer_of(name):
    """The longest entry of the table that a module's path starts with, at any depth."""
    return max((layer for layer in LAYERS if f"{name}/".startswith(f"{layer}/")), key=len)


def libraries(name):
    return {parts[0] for parts in imports(NAMES[name])} - {"onnxops", *sys.stdlib_module_names}


def test_a_module_imports_only_earlier_layers():
    assert set(map(layer_of, NAMES)) == set(LAYERS)
    assert not {
        (name, other)
        for name in NAMES
        for other in imported_modules(name)
        if LAYERS.index(layer_of(other)) > LAYERS.index(layer_of(name))
    }


def test_there_is_no_import_cycle_anywhere():
    graph = {name: set(imported_modules(name)) - {name} for name in NAMES}
    assert "parse/graph" in graph["walk"]
    graphlib.TopologicalSorter(graph).prepare()


def test_the_ops_and_the_runtime_need_no_tensor_library():
    """The ops may use a library for one job each: pictures, and regular expressions."""
    assert set().union(*(libraries(name) for name in NAMES if name.startswith("ops"))) == {"numpy", "PIL", "re2"}
    assert set().union(*(libraries(name) for name in NAMES if name.startswith("runtime"))) == {"numpy"}
    code = """if True:
        import importlib, sys
        for name in sys.argv[1:]:
            importlib.import_module("onnxops." + name.replace("/", "."))
        print({"tinygrad", "onnx", "onnxops.compiler"} & set(sys.modules))"""
    assert python(code, "walk", *(name for name in NAMES if name.startswith(("ops", "runtime")))).strip() == "set()"


def test_only_one_folder_knows_tinygrads_internals():
    public = {"Tensor", "dtypes", "TinyJit", "Device"}
    assert not {
        name
        for name, path in NAMES.items()
        for parts in imports(path)
        if parts[0] == "tinygrad" and not name.startswith("tensors/tiny") and parts[1:2] and parts[1] not in public
    }


def test_protobuf_and_the_oracles_stay_at_the_edge():
    inner = set(LAYERS[: LAYERS.index("backend")])
    outside = {"onnx", "google", "onnxruntime", "openvino", "torch", "jax", "ray"}
    assert {
        (name.partition("/")[0], library)
        for name in NAMES
        for library in libraries(name) & outside
        if layer_of(name) in inner
    } <= {("parse", "onnx"), ("parse", "google")}


def callers_of(function, job):
    """For each call of `function` during `job`, the names of the functions above it, the nearest first."""
    stacks = []

    def note(frame, event, _):
        if event == "call" and frame.f_code is inspect.unwrap(function).__code__:
            stacks.append([caller.f_code.co_qualname for caller, _ in traceback.walk_stack(frame.f_back)])

    sys.setprofile(note)
    try:
        job()
    finally:
        sys.setprofile(None)
    return stacks


def test_an_op_on_tensors_is_at_most_six_frames_below_run_onnx():
    feeds = {"x": normal(2, 3)}
    (callers,) = callers_of(leaky_relu, lambda: onnxops.run_onnx(make_model([node("LeakyRelu", "x")], feeds), feeds))
    assert callers.index("run_onnx") + 1 <= 6


@pytest.mark.parametrize("way", ["walk", "compile", "debug", "fold", "device"])
def test_one_loop_and_one_function_apply_a_node_on_every_path(way):
    feeds = {"x": normal(2, 3)}
    nodes = [node("LeakyRelu", "w" if way == "fold" else "x", "z"), node("Add", "x z")]
    model = make_model(nodes, feeds, weights={"w": normal(3)}, dynamic=True)
    run = onnxops.load(model, jit=way != "walk", device="CPU:1" if way == "device" else "CPU")

    def job():
        for rows in 2, 5:  # on a device, the second size is padded
            run.arrays({"x": normal(rows, 3)}, watch=(lambda step: None) if way == "debug" else None)

    stacks = callers_of(leaky_relu, job)
    assert stacks and all(callers[1] == "Evaluator.apply" and "run_graph" in callers for callers in stacks)


def test_the_oldest_set_is_at_the_floors():
    required = (ROOT / "setup.cfg").read_text().partition("install_requires =")[2].partition("\n\n")[0].split()
    pins = dict(re.findall(r"^(\S+)==(\S+)", (ROOT / "tests/oldest.txt").read_text(), re.M))
    for requirement in required:
        name, floor = re.match(r"(.+)>=([\d.]+)", requirement).groups()
        assert f"{pins.pop(name)}.".startswith(f"{floor}."), name
    assert not pins


def test_the_top_level_has_at_most_ten_modules():
    assert len(list(PACKAGE.glob("[!_]*.py"))) <= 10


def test_the_core_runs_a_model_without_the_fast_path(tmp_path):
    code = """if True:
        import sys
        sys.modules.update(dict.fromkeys(["onnxops.runtime", "onnxops.compiler", "onnxops.gpu", "onnxops.store"]))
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


@pytest.mark.parametrize("name", ["parse/graph", "consts", "registry", "debug", "walk", "runner"])
def test_the_core_names_no_op(name):
    names = {schema.name for schema in defs.get_all_schemas()}
    tree = ast.parse(NAMES[name].read_text())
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
