"""Every name that a release's user docs show keeps working. Add names here; never remove or change one."""

import importlib
import inspect
import re
import subprocess
import sys

import numpy as np
import pytest
from support import assert_same, make_model, node, normal

import onnxops
import onnxops.backend
import onnxops.ort
from onnxops.tools.cli import main

SIGNATURES = {
    "load": "source, *, device=None, threads=None, jit=True, precision=None, ops=None, cache=None, seed=None, "
    "unpad=None",
    "load_compiled": "path, *, device=None, threads=None, ops=None, cache=None, seed=None",
    "run_onnx": "source, inputs, *, outputs=None, debug=0",
    "devices": "",
    "validate": "source, inputs=None, *, rtol=None, atol=None, against=None, dims=None",
    "ort.install": "*, subprocesses=False",
    "Model.__call__": "self, inputs, *, outputs=None, debug=0, watch=None",
    "Model.arrays": "self, inputs, *, outputs=None, out=None, debug=0, watch=None",
    "Model.frozen": "self, inputs, *, outputs=None",
    "Model.stream": "self, state=None, initial=None",
    "Model.submit": "self, inputs, *, outputs=None, out=None, debug=0",
    "Model.compile": "self, inputs=None, *, dims=None",
    "Model.update_weights": "self, mapping",
    "Model.save": "self, path",
    "Model.to_onnx": "self",
    "Model.report": "self",
    "Model.clone": "self",
    "Model.close": "self",
    "Model.reload": "self",
}
ERRORS = {
    "OnnxError": (RuntimeError,),
    "ModelError": (onnxops.OnnxError,),
    "UnsupportedError": (onnxops.OnnxError, NotImplementedError),
    "InputError": (onnxops.OnnxError, ValueError),
    "NodeError": (onnxops.OnnxError,),
}
BACKEND = "Backend Prepared is_compatible prepare run_model run_node supports_device"
# Under `onnxops.ort`, and under `onnxruntime` after `install()`
STAND_IN = {
    "": """
        ExecutionMode ExecutionOrder GraphOptimizationLevel IOBinding InferenceSession ModelMetadata NodeArg
        OrtAllocatorType OrtArenaCfg OrtDevice OrtDeviceMemoryType OrtDeviceVendorId OrtExecutionProviderDevicePolicy
        OrtMemType OrtMemoryInfo OrtValue RunOptions SessionIOBinding SessionOptions create_and_register_allocator
        create_and_register_allocator_v2 disable_telemetry_events enable_telemetry_events get_all_providers
        get_available_providers get_build_info get_device get_version_string has_collective_ops preload_dlls
        set_default_logger_severity set_default_logger_verbosity set_global_thread_pool_sizes set_seed
        InferenceSession.run InferenceSession.run_async InferenceSession.run_with_ort_values
        InferenceSession.run_with_iobinding InferenceSession.io_binding InferenceSession.get_inputs
        InferenceSession.get_outputs InferenceSession.get_modelmeta InferenceSession.get_providers
        InferenceSession.end_profiling OrtValue.from_dlpack SessionOptions.add_initializer
        SessionOptions.add_external_initializers SessionOptions.add_free_dimension_override_by_name
        SessionOptions.add_session_config_entry""",
    ".capi.onnxruntime_pybind11_state": "Fail InvalidArgument InvalidGraph InvalidProtobuf NoSuchFile NotImplemented",
    ".capi._pybind_state": "",
    ".capi.onnxruntime_inference_collection": "InferenceSession",
    ".transformers.io_binding_helper": "TypeHelper.ort_type_to_numpy_type TypeHelper.ort_type_to_torch_type",
}
ENTRIES = {"onnxops.precision": "float16 bfloat16 float32 int8", "onnxops.cache": "0 1", "onnxops.compiled": "1"}
RUNNING = "--json --device --threads --precision -i --dim --seed"
COMMANDS = {
    "inspect": "--json",
    "run": f"{RUNNING} -o --output --debug --limit --dump --only --compiled --unpad",
    "validate": f"{RUNNING} --against --rtol --atol --save --html",
    "bench": f"{RUNNING} --iterations --against --variant --rtol --atol --logs --compiled",
    "profile": f"{RUNNING} --iterations --top --trace --html --compiled --unpad",
    "compile": f"{RUNNING} -o --unpad --range --max-kernels --max-image-reads --max-gated-image-reads",
    "cache": "--json --clear",
}
X = normal(2, 3)
MODEL = make_model(
    [node("Add", "x w", "sum", name="add"), node("Relu", "sum")], {"x": X}, weights={"w": normal(3)}, dynamic=True
)


def find(owner, dotted):
    for name in dotted.split("."):
        owner = getattr(owner, name)
    return owner


def assert_has(owner, names):
    assert not [name for name in names.split() if not hasattr(owner, name)], owner


def assert_takes(function, documented):
    """Arguments keep their names, places and defaults. There may be new ones that have a default."""
    actual = inspect.signature(function).parameters
    positional = documented.partition("*")[0]
    in_order = re.findall(r"(\w+)(?:=\w+)?", positional)
    assert [name for name, one in actual.items() if one.kind is one.POSITIONAL_OR_KEYWORD][: len(in_order)] == in_order
    for name, default in re.findall(r"(\w+)=(\w+)", documented):
        assert repr(actual[name].default) == default, name
    required = [name for name, one in actual.items() if one.default is one.empty and one.kind is not one.VAR_KEYWORD]
    assert set(required) <= set(in_order)


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions_and_methods(name):
    assert_takes(find(onnxops, name), SIGNATURES[name])


def test_errors_and_other_names():
    for name, bases in ERRORS.items():
        assert all(issubclass(getattr(onnxops, name), base) for base in bases), name
    assert_has(onnxops.backend, BACKEND)
    assert issubclass(onnxops.ort.capi.onnxruntime_pybind11_state.InvalidArgument, onnxops.InputError)
    assert_has(onnxops.ort.SessionOptions(), "intra_op_num_threads enable_profiling optimized_model_filepath")
    assert_has(onnxops.ort.RunOptions(), "terminate")


def test_nothing_else_is_exported():
    """Whatever is exported must keep working, so a name may not become public by accident."""
    methods = {name.removeprefix("Model.") for name in SIGNATURES if name.startswith("Model.")}
    public = {name for name in dir(onnxops.load(MODEL)) if not name.startswith("_")}
    assert public == {*methods, "inputs", "metadata", "outputs", "weights"} - {"__call__"}
    assert set(onnxops.__all__) == {name for name in (*SIGNATURES, *ERRORS, "Const", "Model") if "." not in name}
    assert set(onnxops.ort.__all__) == {name for name in STAND_IN[""].split() if "." not in name} | {"install"}
    assert set(onnxops.backend.__all__) == set(BACKEND.split())
    assert not hasattr(onnxops, "nothing")


def test_const_marks_an_input_of_a_custom_op():
    def add(x, w: onnxops.Const[list[float]]):
        assert isinstance(w, list)
        return x * 0 + len(w)

    assert_same(onnxops.load(MODEL, ops={"Add": add}, jit=False).arrays([X])["y"], np.full_like(X, 3))


def test_a_model_its_report_and_its_steps():
    steps = []
    with onnxops.load(MODEL) as run:
        assert isinstance(run, onnxops.Model) and list(run.weights) == ["w"]
        assert run.metadata == {}
        assert_has(run.inputs["x"], "dtype shape")
        assert_has(run.outputs["y"], "dtype shape")
        run.arrays([X])
        assert_has(run.report(), "nodes kernels fusions placement compiles")
        assert_has(run.report().kernels[0], "name nodes source")
        run.arrays([X], watch=steps.append)
        assert_has(steps[0], "index name op path inputs outputs seconds")


def test_a_stream():
    stream = onnxops.load(MODEL).stream(state={"x": "y"}, initial={"x": X})
    assert_has(stream, "state reset clone reorder")
    assert stream(inputs={}) == {}


def test_a_result_of_validate():
    result = onnxops.validate(MODEL, inputs={"x": X}, against="onnxruntime", threads=1)
    assert result
    assert_has(result, "ok node nodes kind reason checks layers can_save")
    layer = onnxops.validate(MODEL, {"x": X}, against=MODEL).layers[0]
    assert_has(layer, "name node op reference error local_error jump")
    assert_takes(result.save, "folder")
    assert_has(result.checks[0], "data output oracle difference")
    assert_has(result.checks[0].difference, "ok error l2")


@pytest.mark.embed
def test_the_torch_module():
    module = onnxops.torch.Module(MODEL, gradients=True, threads=1)
    assert isinstance(module.model, onnxops.Model)
    assert_has(importlib.import_module("torch").ops.onnxops, "run")
    assert onnxops.torch.Module(MODEL, outputs=list(module.model.outputs))


@pytest.mark.embed
def test_the_converters():
    for convert in onnxops.torch.convert, onnxops.jax.convert:
        parameters = inspect.signature(convert).parameters.values()
        assert [(p.name, p.kind == p.KEYWORD_ONLY) for p in parameters] == [("source", 0), ("outputs", 1), ("ops", 1)]
    assert_has(onnxops.torch.convert(MODEL), "weights")


def test_the_stand_in_under_both_names():
    code = f"""
import importlib, operator, onnxops.ort
onnxops.ort.install()
for module, names in {STAND_IN!r}.items():
    ours, theirs = (importlib.import_module(package + module) for package in ("onnxops.ort", "onnxruntime"))
    for get in map(operator.attrgetter, names.split()):
        assert get(ours) and get(theirs)
assert importlib.import_module("onnxruntime").InferenceSession is onnxops.ort.InferenceSession
"""
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize("entry", ENTRIES)
def test_the_stand_ins_configuration_entries(entry):
    """The stand-in refuses an entry under `onnxops.` that it does not know."""
    for value in ENTRIES[entry].split():
        options = onnxops.ort.SessionOptions()
        options.add_session_config_entry(entry, value)
        assert onnxops.ort.InferenceSession(MODEL.SerializeToString(), options).get_inputs()[0].name == "x"


@pytest.mark.parametrize("command", COMMANDS)
def test_commands_and_flags(command, capsys):
    assert main([command, "--help"]) == 0
    options = re.findall(r"^  (-.*?)(?:  |$)", capsys.readouterr().out, re.MULTILINE)
    assert set(COMMANDS[command].split()) <= set(re.findall(r"-[\w-]+", " ".join(options)))


def test_the_variables_of_debugging(monkeypatch, capsys):
    monkeypatch.setenv("DEBUGONNX", "1")
    monkeypatch.setenv("ONNXLIMIT", "add")
    assert list(onnxops.load(MODEL).arrays([X])) == ["sum"]
    assert "Add 'add'" in capsys.readouterr().out


def test_the_variables_of_the_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("ONNXOPS_CACHE", str(tmp_path / "elsewhere"))
    monkeypatch.setenv("ONNXOPS_CACHE_MB", "123")
    shown = subprocess.check_output([sys.executable, "-m", "onnxops", "cache", "--json"], text=True)
    assert "elsewhere" in shown and "123000000" in shown


def test_the_variables_of_the_compiler_and_the_device(monkeypatch):
    code = "import sys, onnxops; onnxops.load(sys.stdin.buffer, cache=False).compile()"
    for variable in "ONNXOPS_CC", "DEV":
        with monkeypatch.context() as patch:
            patch.setenv(variable, "NOTHING")
            done = subprocess.run([sys.executable, "-c", code], input=MODEL.SerializeToString(), capture_output=True)
        assert re.search(rb"onnxops\.errors\.\w+: .*NOTHING", done.stderr), done.stderr
