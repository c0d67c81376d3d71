"""The small install: with only numpy and onnxops, a saved file runs, and all else names the package that it needs."""

import re

import numpy as np
import onnx
import pytest
from support import make_model, node, normal
from support.serving import python

import onnxops

# As in an environment that has nothing else: other packages are not found, and there is no compiler.
ONLY_NUMPY = """
import os, pickle, sys
from importlib.machinery import PathFinder

class Finder(PathFinder):
    @classmethod
    def find_spec(cls, name, path=None, target=None):
        spec = PathFinder.find_spec(name, path, target)
        places = [spec.origin or "", *(spec.submodule_search_locations or ())] if spec else []
        installed = any("site-packages" in place for place in places)
        return None if installed and name.partition(".")[0] not in ("numpy", "onnxops") else spec

sys.meta_path[sys.meta_path.index(PathFinder)] = Finder
os.environ["PATH"] = ""
os.environ.pop("ONNXOPS_CC", None)
import numpy as np, onnxops

def failure(function, *args, **options):
    try:
        function(*args, **options)
    except onnxops.OnnxError as error:
        return f"{type(error).__name__}: {error}"
    return "it did not fail"

def agrees(run, length=5, table=None):
    inputs = {"tokens": np.arange(length), "total": np.ones(4, "f")}
    rows = (stored["table"] if table is None else table)[:length]
    return np.allclose(run.arrays(inputs)["y"], 1 + (rows @ stored["w"]).sum(0), atol=1e-4)

folder = sys.argv[1]
stored, run = np.load(f"{folder}/weights.npz"), onnxops.load_compiled(f"{folder}/model.onnxops")
"""


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder, weights = tmp_path_factory.mktemp("small"), {"table": normal(50, 8), "w": normal(8, 4)}
    nodes = [
        node("Gather", "table tokens", "rows"),
        node("MatMul", "rows w", "products"),
        node("ReduceSum", "products axes", "sum", keepdims=0),
        node("Add", "sum total"),
        node("Sin", "rows", "waves"),  # no prebuilt kernel computes it
    ]
    model = make_model(nodes, {"tokens": np.arange(3), "total": normal(4)}, weights=weights | {"axes": np.array([0])})
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "length"
    onnx.save(model, folder / "model.onnx")
    run = onnxops.load(model).compile(dims={"length": (1, 40)})
    run.stream({"total": "y"})({"tokens": np.arange(3)})
    run.save(folder / "model.onnxops")
    np.savez(folder / "weights.npz", **weights)
    return lambda code: python(ONLY_NUMPY + code, folder).splitlines()


def test_a_saved_file_runs_and_refuses_bad_inputs(small):
    code = """
print(all(agrees(run, length) for length in (2, 7, 33, 7)), run.report().compiles, "tokens" in repr(run))
print(failure(run.arrays, {"tokens": np.array([1, 50]), "total": np.ones(4, "f")}))
print(failure(run.arrays, {"tokens": np.array([[1.5]]), "total": np.ones(4, "f")}))
stream = run.stream({"total": "y"})
for token in 3, 4:
    stream({"tokens": np.array([token, token])})
print(np.allclose(stream.state["total"], 2 * (stored["table"][3:5] @ stored["w"]).sum(0), atol=1e-4))
print(agrees(run.clone()), agrees(run.compile(dims={"length": (2, 9)})))
"""
    served, bad_token, bad_input, *rest = small(code)
    assert served == "True 0 True" and rest == ["True", "True True"]
    assert bad_token.startswith("NodeError: node 'rows'") and bad_input.startswith("InputError: input 'tokens'")


def test_weights_are_packed_again_for_a_reload_a_pickle_and_an_update(small):
    code = """
run.close()
print(agrees(run.reload()), agrees(pickle.loads(pickle.dumps(run))))
run.update_weights({"table": stored["table"] / 2, "w": stored["w"] * 4})
print(agrees(run, table=stored["table"] * 2), run.report().compiles)
"""
    assert small(code) == ["True True", "True 0"]


def test_the_stand_in_opens_a_saved_file(small):
    code = """
options = onnxops.ort.SessionOptions()
options.add_session_config_entry("onnxops.compiled", "1")
session = onnxops.ort.InferenceSession(f"{folder}/model.onnxops", options)
(y,) = session.run(None, {"tokens": np.arange(1, 3), "total": np.zeros(4, "f")})
print(np.allclose(y, (stored["table"][1:3] @ stored["w"]).sum(0), atol=1e-4), session.get_inputs()[0].shape)
print(session.get_outputs()[0].name, session.get_outputs()[0].shape)
"""
    assert small(code) == ["True ['length']", "y []"]


def test_what_needs_another_package_names_it(small):
    needs = {
        'onnxops.load, f"{folder}/model.onnx", cache=False': ("onnx", "protobuf"),
        'getattr, onnxops, "run_onnx"': ("onnx", "protobuf", "tinygrad"),
        'getattr, onnxops, "validate"': ("onnx", "protobuf"),
        'getattr, onnxops, "backend"': ("onnx",),
        'run, [np.arange(2), np.ones(4, "f")]': ("tinygrad",),
        'run.weights.get, "w"': ("tinygrad",),
        "onnxops.devices": ("tinygrad",),
        'onnxops.load_compiled, f"{folder}/model.onnxops", device="CL"': ("tinygrad",),
        'onnxops.parse.dtypes.BY_NAME.get, "bfloat16"': ("ml_dtypes",),
        'run.arrays, [np.arange(2), np.ones(4, "f")], outputs=["waves"]': ("ziglang",),
    }
    lines = small("".join(f"print(failure({call}))\n" for call in needs))
    for (call, packages), line in zip(needs.items(), lines, strict=True):
        assert re.match(f"MissingPackage: .* the `?({'|'.join(packages)})`? package", line), (call, line)


def test_load_says_how_to_open_a_saved_file(small):
    (line,) = small('print(failure(onnxops.load, f"{folder}/model.onnxops"))')
    assert line.startswith("NotAModel") and "load_compiled" in line


def test_the_command_line_runs_a_saved_file_and_names_a_missing_package(small):
    code = """
from onnxops.tools.cli import main
sys.stderr = sys.stdout
print(main(["run", "--compiled", f"{folder}/model.onnxops", "--dim", "length=5"]))
print(main(["inspect", f"{folder}/model.onnx"]))
"""
    *shown, ran, message, status = small(code)
    assert ran == "0" and any(line.startswith("y ") for line in shown)
    assert status == "2" and message.startswith("onnxops: this needs the") and "pip install" in message
