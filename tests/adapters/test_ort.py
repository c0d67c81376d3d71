"""onnxops.ort against onnxruntime: most tests run the same code on both."""

import inspect
import json
import os
import pickle
import queue
import subprocess
import sys
import threading
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import onnxruntime
import pytest
from support import assert_same, normal

import onnxops
import onnxops.ort


def text_model(text):
    return onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["": 20, "ai.onnx.ml": 3], model_version: 7, '
        'producer_name: "maker", domain: "field", doc_string: "Adds.", '
        'metadata_props: ["labels": "a,b"]>' + text
    )


def content(text):
    return text_model(text).SerializeToString()


ADDER = """adder (float[n, 2] x, float[2] w) => (float[n, 2] y, float[a, b] z, float[] u) <float[2] w = {1, 2}> {
    y = Add(x, w)
    z = Neg(y)
    u = Abs(z) }"""
MODEL = content(ADDER)
MIXED = content("""mixed (seq(float[n]) s, optional(float[2]) p, string[k] t, float c, float[n, 2] x) =>
    (seq(float[n]) s2, optional(float[2]) p2, string[k] t2, float c2, seq(map(int64, float)) m) {
    s2 = Identity(s)
    p2 = Identity(p)
    t2 = Identity(t)
    c2 = Identity(c)
    m = ai.onnx.ml.ZipMap <classlabels_int64s = [4, 5]> (x) }""")
X, W = normal(3, 2), np.array([1, 2], np.float32)
Y = X + W
CPU = "CPUExecutionProvider"


@pytest.fixture(params=[onnxruntime, onnxops.ort], ids=["theirs", "ours"])
def ort(request):
    return request.param


def state(ort):
    return ort.capi.onnxruntime_pybind11_state


def public(thing):
    return {name for name in dir(thing) if not name.startswith("_")}


# For other providers, sparse tensors and onnxruntime's C objects
LACKING = {
    "InferenceSession": "create_ortvalue_from_shape_and_type get_input_epdevices get_provider_graph_assignment_info "
    "release_captured_graph run_with_ortvaluevector set_ep_dynamic_options set_tuning_results",
    "IOBinding": "get_outputs_as_ortvaluevector",
    "OrtValue": "as_sparse_tensor ort_value_from_sparse_tensor",
    "SessionOptions": "add_provider_for_devices clear_ep_context_data_read_func set_ep_context_data_read_func "
    "set_provider_selection_policy_delegate",
    "OrtDevice": "",
    "RunOptions": "",
}


@pytest.mark.parametrize("name", LACKING)
def test_classes_have_the_same_names_and_parameters(name):
    ours, theirs = getattr(onnxops.ort, name), getattr(onnxruntime, name)
    assert public(ours) <= public(theirs)
    if onnxruntime.__version__ == onnxops.ort.__version__:
        assert public(theirs) - public(ours) == set(LACKING[name].split())
    for method in public(ours):
        if inspect.isfunction(getattr(theirs, method)) or inspect.ismethod(getattr(theirs, method)):
            got, want = (
                [(p.name, p.default) for p in inspect.signature(getattr(side, method)).parameters.values()]
                for side in (ours, theirs)
            )
            assert got == want[: len(got)]
            assert all(default is not inspect.Parameter.empty for _, default in want[len(got) :])


def test_the_module_has_the_same_enums_defaults_and_exceptions():
    for name in set(onnxops.ort.__all__) - {"install"}:
        ours, theirs = getattr(onnxops.ort, name), getattr(onnxruntime, name)
        for key, member in getattr(ours, "__members__", {}).items():
            assert member.value == int(theirs.__members__[key])
    for name in "SessionOptions", "RunOptions":
        ours, theirs = getattr(onnxops.ort, name)(), getattr(onnxruntime, name)()
        for key in public(ours):
            if not callable(value := getattr(ours, key)):
                assert getattr(value, "name", value) == getattr(getattr(theirs, key), "name", getattr(theirs, key))
    for name in onnxops.ort.errors.__all__:
        assert issubclass(getattr(state(onnxruntime), name), Exception)
        error = pickle.loads(pickle.dumps(getattr(onnxops.ort.capi._pybind_state, name)("why")))
        assert isinstance(error, getattr(state(onnxops.ort), name)) and isinstance(error, onnxops.OnnxError)


@pytest.mark.parametrize("model", [MODEL, MIXED], ids=["adder", "mixed"])
def test_descriptions_are_the_same(model):
    def describe(session):
        meta = session.get_modelmeta()
        groups = session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()
        return (
            [[(arg.name, arg.type, arg.shape) for arg in group] for group in groups],
            {key: getattr(meta, key) for key in public(meta)},
            session.get_providers(),
            session.get_provider_options(),
            session._model_path,
            session.end_profiling(),
        )

    assert describe(onnxops.ort.InferenceSession(model)) == describe(onnxruntime.InferenceSession(model))


def test_run_gives_a_list_in_the_order_asked(ort, tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(MODEL)
    session = ort.InferenceSession(path, providers=[("CPUExecutionProvider", {})])
    assert session._model_path == str(path)
    for names, want in [
        (None, [Y, -Y, abs(Y)]),
        ([], [Y, -Y, abs(Y)]),
        (["u", "z", "y"], [abs(Y), -Y, Y]),
        (("z", "y", "z"), [-Y, Y, -Y]),
    ]:
        results = session.run(names, {"x": X})
        assert type(results) is list and all(type(result) is np.ndarray for result in results)
        assert_same(results, want)
    for x in X.tolist(), np.asfortranarray(X), ort.OrtValue.ortvalue_from_numpy(X):
        assert_same(session.run(output_names=["y"], input_feed={"x": x}), [Y])
    assert_same(session.run(["y"], {"x": X, "w": -W}), [X - W])


def test_sequences_maps_strings_and_optionals(ort):
    s, p, t, c, m = ort.InferenceSession(MIXED).run(None, {"s": [W], "t": ["é"], "c": np.array(2, np.float32), "x": X})
    assert_same([s, p, t, c], [[W], None, np.array(["é"], object), np.float32(2)])
    assert m == [{4: first, 5: second} for first, second in X.tolist()] and type(m[0][4]) is float


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("int64", np.int64([16000])),
        ("int64", [[1, 2], [3, 4]]),
        ("optional(float)", W),
        ("string[n]", np.array(["a", None, np.nan, 3], object)),
        ("string[n]", ["a", 1.5, None]),
        ("string", ["a", 1]),
        ("seq(string[n])", [np.array(["a", None], object)]),
    ],
    ids=str,
)
def test_loose_inputs_give_the_same_results(kind, value):
    model = content(f"g ({kind} x) => ({kind} y) {{ y = Identity(x) }}")
    assert_same(*(ort.InferenceSession(model).run(None, {"x": value}) for ort in (onnxops.ort, onnxruntime)))


def test_a_scalar_input_takes_one_shape_after_another(ort):
    model = content("""g (float[n, 2] x, float k) => (float[n, 2] y) <float[2] w = {1, 2}> {
        s = Add(x, w)
        y = Mul(s, k) }""")
    options = ort.SessionOptions()
    options.add_session_config_entry("onnxops.cache", "1")
    for _ in range(2):
        session = ort.InferenceSession(model, options)
        for k in np.array(2, np.float32), W[1:], W, X, np.array(3, np.float32):
            assert_same(session.run(None, {"x": X, "k": k}, ort.RunOptions()), [Y * k])
    assert session.get_inputs()[1].shape == []
    assert ort is onnxruntime or session._any_rank.report().compiles == 0  # the second session has it from the cache


def test_none_stands_for_an_input_that_is_not_needed(ort):
    session = ort.InferenceSession(content(ADDER.replace("float[2] w)", "float[2] w, int64[k, 3] unread)")))
    assert_same(session.run(["y"], {"x": X, "w": None, "unread": None, "unknown": None}), [Y])
    with pytest.raises((state(ort).Fail, state(ort).InvalidArgument)):
        session.run(["y"], {"x": None, "unread": None})


@pytest.mark.parametrize(
    "names",
    [lambda: np.array(["z"]), lambda: (name for name in "z"), lambda: {"z": 0}.keys(), lambda: [b"z"]],
    ids=["array", "generator", "keys", "bytes"],
)
def test_output_names_come_in_any_iterable(ort, names):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = np.int64(2)
    session, feeds = ort.InferenceSession(MODEL, options), {"x": ort.OrtValue.ortvalue_from_numpy(X)}
    assert_same(session.run(names(), feeds), [-Y])
    assert_same([value.numpy() for value in session.run_with_ort_values(names(), feeds)], [-Y])
    session.run_async(names(), {"x": X}, lambda results, *rest: calls.put(results), None)
    assert_same(calls.get(timeout=300), [-Y])


@pytest.mark.filterwarnings("ignore:.*provider")
@pytest.mark.parametrize(
    ("providers", "options"),
    [
        (CPU, None),
        ("CUDAExecutionProvider", None),
        ([CPU], {"a": 1}),
        ([CPU], [{}, {}]),
        (None, [{}]),
        ([CPU], {}),
        ((CPU, {}), None),
        ([[CPU, {}]], None),
        ([None], None),
        ({CPU}, None),
    ],
    ids=str,
)
def test_providers_come_in_any_form(ort, providers, options):
    assert ort.InferenceSession(MODEL, None, providers, options).get_providers() == [CPU]


def test_a_dlpack_capsule_shares_its_memory(ort):
    x = X.copy()
    value = ort.OrtValue.from_dlpack(x.__dlpack__())
    value.update_inplace(Y)
    assert_same([x, value.numpy()], [Y, Y])


def test_the_optimised_model_is_written_from_a_hugging_face_cache(ort, tmp_path):
    model, snapshot = text_model(ADDER.replace(", float[2] w)", ")")), tmp_path / "snapshots" / "commit"
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
    for folder in snapshot, tmp_path / "blobs":
        folder.mkdir(parents=True)
    onnx.save(model, tmp_path / "blobs" / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    for name in "m.onnx", "data":
        (tmp_path / "blobs" / name).rename(tmp_path / "blobs" / name.encode().hex())
        (snapshot / name).symlink_to(f"../../blobs/{name.encode().hex()}")
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "o.onnx")
    assert_same(ort.InferenceSession(snapshot / "m.onnx", options).run(["y"], {"x": X}), [Y])
    if ort is not onnxruntime:  # its file names the data, and does not hold it
        assert_same(onnxruntime.InferenceSession(tmp_path / "o.onnx").run(["y"], {"x": X}), [Y])


def run_on(model, names, **feeds):
    return lambda ort: ort.InferenceSession(model).run(names, feeds)


INDEXED = "g (float[n] x, int64[1] i) => (float[k] y) { y = %s(x, i) }"
REVERSED = "g (float[n, 1] x, int64[1] i) => (float[n, 1] y) { y = ReverseSequence(x, i) }"
PICKED = "g (float[n] x, int64 i) => (float[k] y) { s = SequenceConstruct(x, x) y = SequenceAt(s, i) }"
FAULTS = {
    "no file": (lambda ort: ort.InferenceSession("no such.onnx"), "NoSuchFile", onnxops.ModelError),
    "not a model": (lambda ort: ort.InferenceSession(b"abcdefgh"), "InvalidProtobuf", onnxops.ModelError),
    "cut short": (lambda ort: ort.InferenceSession(MODEL[:80]), "InvalidProtobuf", onnxops.ModelError),
    "not a source": (lambda ort: ort.InferenceSession(3), TypeError, TypeError),
    "missing input": (run_on(MODEL, None), ValueError, onnxops.InputError),
    "unknown input": (run_on(MODEL, None, x=X, k=X), "InvalidArgument", onnxops.InputError),
    "unknown output": (run_on(MODEL, ["x"], x=X), "InvalidArgument", onnxops.InputError),
    "bare name": (run_on(MODEL, "y", x=X), TypeError, TypeError),
    "dtype": (run_on(MODEL, None, x=X.astype(np.float64)), "InvalidArgument", onnxops.InputError),
    "rank": (run_on(MODEL, None, x=W), "InvalidArgument", onnxops.InputError),
    "index": (run_on(content(INDEXED % "Gather"), None, x=W, i=[7]), "InvalidArgument", onnxops.NodeError),
    "length": (run_on(content(REVERSED), None, x=W[:, None], i=[7]), "Fail", onnxops.NodeError),
    "position": (run_on(content(PICKED), None, x=W, i=np.array(7)), "InvalidArgument", onnxops.NodeError),
    "reshape": (run_on(content(INDEXED % "Reshape"), None, x=W, i=[7]), "Fail", onnxops.NodeError),
    "entry": (lambda ort: ort.SessionOptions().get_session_config_entry("a"), RuntimeError, onnxops.InputError),
    "misspelt option": (lambda ort: setattr(ort.SessionOptions(), "threads", 1), AttributeError, AttributeError),
    "gpu": (lambda ort: ort.OrtValue.ortvalue_from_numpy(X, "cuda"), RuntimeError, onnxops.UnsupportedError),
    "strings": (lambda ort: ort.OrtValue.ortvalue_from_numpy(np.array(["a"])), RuntimeError, onnxops.InputError),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_raises_the_same_class(ort, fault):
    act, kind, own = FAULTS[fault]
    with pytest.raises(getattr(state(ort), kind) if isinstance(kind, str) else kind) as raised:
        act(ort)
    assert ort is onnxruntime or isinstance(raised.value, own)


def test_what_would_change_results_is_refused():
    ort = onnxops.ort
    for act in (
        lambda: ort.SessionOptions().register_custom_ops_library("ops.so"),
        lambda: ort.RunOptions().add_active_adapter(None),
        lambda: ort.OrtValue.ortvalue_from_numpy_with_onnx_type(np.zeros(2, np.uint8), onnx.TensorProto.INT4),
        lambda: ort.InferenceSession(content(INDEXED % "Unheard")),
    ):
        with pytest.raises(state(ort).NotImplemented):
            act()


def test_tuning_options_are_read_back(ort):
    options, run_options = ort.SessionOptions(), ort.RunOptions()
    options.intra_op_num_threads, options.execution_mode = 3, ort.ExecutionMode.ORT_PARALLEL
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = ort.InferenceSession(MODEL, options, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert_same(session.run(["y"], {"x": X}, run_options), [Y])
    kept = session.get_session_options()
    assert (kept.intra_op_num_threads, kept.execution_mode) == (3, ort.ExecutionMode.ORT_PARALLEL)
    assert kept.get_session_config_entry("session.intra_op.allow_spinning") == "0"
    assert run_options.get_run_config_entry("memory.enable_memory_arena_shrinkage") == "cpu:0"
    assert session.get_providers() == ["CPUExecutionProvider"]
    assert ort is onnxruntime or session._runner._instance.threads == 3


@pytest.mark.parametrize("by", ["name", "denotation"])
def test_an_override_fixes_a_free_dim(ort, by):
    model, options = text_model(ADDER), ort.SessionOptions()
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"
    getattr(options, f"add_free_dimension_override_by_{by}")({"name": "n", "denotation": "data_batch"}[by], 3)
    session = ort.InferenceSession(model.SerializeToString(), options)
    assert [arg.shape for arg in session.get_inputs() + session.get_outputs()] == [[3, 2]] * 4
    assert_same(session.run(["y"], {"x": X}), [Y])
    with pytest.raises(state(ort).InvalidArgument):
        session.run(None, {"x": X[:2]})


@pytest.mark.parametrize("way", ["shared", "external", "file in memory", "folder"])
def test_initializers_can_come_from_the_options(ort, way, tmp_path):
    model, options, new = text_model(ADDER.replace(", float[2] w)", ")")), ort.SessionOptions(), 5 * W
    value, data = ort.OrtValue.ortvalue_from_numpy(new), bytes(8) + new.tobytes()
    if way != "shared":
        model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(W, "w"))
        onnx.external_data_helper.set_external_data(model.graph.initializer[0], "w.bin", offset=8, length=8)
        model.graph.initializer[0].ClearField("raw_data")
    if way == "shared":
        options.add_initializer("w", value)
    elif way == "external":
        options.add_external_initializers(["w"], [value])
    elif way == "file in memory":
        options.add_external_initializers_from_files_in_memory(["w.bin"], [data], [len(data)])
    else:
        (tmp_path / "w.bin").write_bytes(data)
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    assert_same(ort.InferenceSession(model.SerializeToString(), options).run(["y"], {"x": X}), [X + new])


def test_the_optimised_model_and_the_profile_are_written(ort, tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath, options.profile_file_prefix = str(tmp_path / "o.onnx"), str(tmp_path / "p")
    options.enable_profiling = True
    session = ort.InferenceSession(MODEL, options)
    session.run(None, {"x": X})
    events = json.loads(Path(session.end_profiling()).read_text())
    assert sum(event["name"] == "model_run" for event in events) == 1
    assert any("Add" in event["args"]["op_name"] for event in events if event["cat"] == "Node")
    assert_same(ort.InferenceSession(tmp_path / "o.onnx").run(["y"], {"x": X}), [Y])


def test_ort_values_share_memory(ort):
    x = X.copy()
    value = ort.OrtValue.ortvalue_from_numpy(x)
    assert (
        value.shape(),
        value.data_type(),
        value.element_type(),
        value.device_name(),
        value.data_ptr(),
        value.tensor_size_in_bytes(),
    ) == ([3, 2], "tensor(float)", 1, "cpu", x.ctypes.data, 24)
    assert value.is_tensor() and value.has_value() and not value.is_tensor_sequence()
    value.update_inplace(2 * X)
    assert_same([x, np.asarray(value), np.from_dlpack(value), ort.OrtValue.from_dlpack(x).numpy()], [2 * X] * 4)
    assert_same(ort.InferenceSession(MODEL).run_with_ort_values(["y"], {"x": value})[0].numpy(), 2 * X + W)
    bits = W.astype(ml_dtypes.bfloat16).view(np.uint16)
    assert ort.OrtValue.ortvalue_from_numpy_with_onnx_type(bits, 16).data_type() == "tensor(bfloat16)"
    for kind, text in (np.float64, "double"), (np.bool_, "bool"), (10, "float16"), (17, "float8e4m3fn"):
        assert ort.OrtValue.ortvalue_from_shape_and_type([2], kind).data_type() == f"tensor({text})"


def test_binding_reads_and_writes_the_callers_memory(ort):
    session = ort.InferenceSession(MODEL)
    binding, x, y = session.io_binding(), X.copy(), np.zeros_like(X)
    u = ort.OrtValue.ortvalue_from_shape_and_type([3, 2], np.float32)
    binding.bind_input("x", "cpu", 0, np.float32, x.shape, x.ctypes.data)
    binding.bind_output("z")
    binding.bind_output("y", "cpu", 0, onnx.TensorProto.FLOAT, y.shape, y.ctypes.data)
    binding.bind_ortvalue_output("u", u)
    for _ in range(2):
        x += 1
        session.run_with_iobinding(binding)
        assert_same([y, u.numpy()], [x + W, abs(x + W)])
        assert_same(binding.copy_outputs_to_cpu(), [-y, y, abs(y)])
    assert binding.get_outputs()[1].data_ptr() == y.ctypes.data
    binding.bind_cpu_input("x", X[:2])
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)
    binding.clear_binding_outputs()
    with pytest.raises(RuntimeError):
        session.run_with_iobinding(binding)


def test_a_bound_output_can_feed_the_next_run(ort):
    session = ort.InferenceSession(MODEL)
    binding, value = session.io_binding(), ort.OrtValue.ortvalue_from_numpy(X)
    for _ in range(3):
        binding.bind_ortvalue_input("x", value)
        binding.bind_output("y")
        session.run_with_iobinding(binding)
        value = binding.get_outputs()[0]
    assert_same(value.numpy(), X + 3 * W)


def test_a_null_pointer_is_only_for_an_empty_tensor():
    session = onnxops.ort.InferenceSession(MODEL)
    binding = session.io_binding()
    for shape in (3, 2), (-1, 2):
        with pytest.raises(onnxops.InputError):
            binding.bind_input("x", "cpu", 0, np.float32, shape, 0)
    binding.bind_input("x", "cpu", 0, np.float32, (0, 2), 0)
    binding.bind_output("y")
    session.run_with_iobinding(binding)
    assert binding.get_outputs()[0].shape() == [0, 2]


def test_run_async_reports_results_and_errors(ort):
    options, calls = ort.SessionOptions(), queue.Queue()
    options.intra_op_num_threads = 2
    session = ort.InferenceSession(MODEL, options)
    for x, want in (X, [Y]), (W, []):
        session.run_async(["y"], {"x": x}, lambda *args: calls.put((*args, threading.get_ident())), "tag")
        results, tag, error, thread = calls.get(timeout=300)
        assert_same(results, want)
        assert (tag, bool(error)) == ("tag", not want) and thread != threading.get_ident()


def test_terminate_stops_an_endless_loop(ort):
    session, options = (
        ort.InferenceSession(
            content("""g (int64 trips, float[2] x) => (float[2] y) {
        y = Loop(trips, , x) <body = b (int64 i, bool go, float[2] a) => (bool again, float[2] c) {
            again = Identity(go)
            c = Neg(a) }> }""")
        ),
        ort.RunOptions(),
    )
    assert_same(session.run(None, {"trips": np.array(3), "x": W}, options), [-W])
    threading.Timer(0.1, setattr, (options, "terminate", True)).start()
    for trips in 2**62, 1:
        with pytest.raises(state(ort).Fail, match="terminate"):
            session.run(None, {"trips": np.array(trips), "x": W}, options)
    options.terminate = False
    assert_same(session.run(None, {"trips": np.array(2), "x": W}, options), [W])


def test_set_seed_repeats_the_draws_of_later_sessions(monkeypatch):
    monkeypatch.setattr(onnxops.ort.session._defaults, "seed", None)

    def draws(seed):
        onnxops.ort.set_seed(seed)
        session = onnxops.ort.InferenceSession(content("g (float[2] x) => (float[2] y) { y = RandomNormalLike(x) }"))
        return [session.run(None, {"x": W})[0].tolist() for _ in range(2)]

    first = draws(1)
    assert first == draws(1) != draws(2) and first[0] != first[1]


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


CHILDREN = """
import importlib.metadata, importlib.util, multiprocessing, os, subprocess, sys

def look():
    assert importlib.util.find_spec("onnxruntime")
    found = importlib.metadata.distribution("onnxruntime")
    from onnxruntime.capi.onnxruntime_pybind11_state import Fail, SessionOptions
    import onnxruntime, onnxops.ort
    assert onnxruntime is onnxops.ort and Fail is onnxops.ort.errors.Fail
    assert SessionOptions is onnxruntime.SessionOptions
    assert found.version == onnxruntime.__version__ and "onnxops" in found.metadata["Summary"]
    assert not importlib.util.find_spec("onnxruntime.quantization")
    assert not {"tinygrad", "onnx", "ml_dtypes"} & set(sys.modules)
    from onnxruntime.transformers.io_binding_helper import TypeHelper
    assert TypeHelper.ort_type_to_numpy_type("tensor(double)").__name__ == "float64"
    return "found"

if __name__ == "__main__":
    import onnxops.ort
    before = dict(os.environ)
    onnxops.ort.install()
    path = sys.path[:]
    onnxops.ort.install()
    assert (sys.path, dict(os.environ)) == (path, before)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(look(), pool.apply(look), flush=True)
    onnxops.ort.install(subprocesses=True)
    subprocess.run([sys.executable, "-c", "import program; print(program.look())"], check=True)
"""


@pytest.mark.parametrize("real", ["present", "absent"])
def test_install_reaches_imports_metadata_and_children(real, tmp_path):
    (tmp_path / "program.py").write_text(CHILDREN)
    (packages := tmp_path / "packages").mkdir()
    for entry in Path(np.__file__).parents[1].iterdir():
        if real == "present" or not entry.name.startswith("onnxruntime"):
            (packages / entry.name).symlink_to(entry)
    paths = os.pathsep.join([str(packages), str(Path(onnxops.__file__).parents[1])])
    done = python("-S", "-Werror::RuntimeWarning", "program.py", cwd=tmp_path, env=os.environ | {"PYTHONPATH": paths})
    assert done.stdout.split() == ["found"] * 3


def test_install_warns_when_it_comes_too_late():
    done = python("-c", "import onnxruntime, onnxops.ort as o; o.install(); import onnxruntime.capi as c; print(c)")
    assert "imported already" in done.stderr and "onnxops.ort.capi" in done.stdout


def test_the_example_runs():
    words = python(Path(__file__).parents[2] / "examples" / "stand_in.py").stdout.split()
    assert words[0] == "onnxops" and int(words[-6]) > 0.9 * int(words[-4])
