"""The stand-in's options that share values, write files, or reach `load`."""

import gc
import json

import numpy as np
import onnx
import onnxruntime
import pytest
from support import assert_same, make_model, node, normal
from support.serving import expected, layer, weights

import onnxops
from onnxops import ort

X = normal(3, 8)
EXTERNAL = "session.optimized_model_external_initializers"


def configured(entries, library=ort):
    options = library.SessionOptions()
    for entry in entries.items():
        options.add_session_config_entry(*entry)
    return options


@pytest.mark.parametrize("library", [ort, onnxruntime])
def test_sessions_share_an_added_initializer(library):
    ones = np.ones(3, np.float32)
    model, array = make_model([node("Mul", "x w")], {"x": ones}, weights={"w": ones}), 2 * ones
    value, options = library.OrtValue.ortvalue_from_numpy(array), library.SessionOptions()
    options.add_initializer("w", value)
    sessions = [library.InferenceSession(model.SerializeToString(), options) for _ in range(2)]

    def answers():
        return [session.run(None, {"x": ones})[0].tolist() for session in sessions for _ in range(2)]

    assert answers() == [[2, 2, 2]] * 4
    value.update_inplace(3 * ones)
    assert answers() == [[3, 3, 3]] * 4
    array[2] = 4
    assert answers() == [[3, 3, 4]] * 4


@pytest.mark.parametrize(("least", "moved"), [(None, ["w"]), ("0", ["w", "b"]), ("100000", [])])
def test_the_optimized_model_keeps_its_large_initializers_in_the_named_file(least, moved, tmp_path):
    values, x = weights(32), normal(3, 32)
    options = configured(
        {f"{EXTERNAL}_file_name": "w.bin"} | ({f"{EXTERNAL}_min_size_in_bytes": least} if least else {})
    )
    options.optimized_model_filepath = path = str(tmp_path / "out.onnx")
    ort.InferenceSession(layer(values).SerializeToString(), options)
    ort.InferenceSession(path, options)  # over its own files
    if moved:
        options.optimized_model_filepath = str(tmp_path / "other.onnx")
        with pytest.raises(onnxops.OnnxError, match="holds the data"):
            ort.InferenceSession(path, options)
    stored = onnx.load(path, load_external_data=False).graph.initializer
    assert [tensor.name for tensor in stored if tensor.external_data] == moved
    assert (tmp_path / "w.bin").stat().st_size == sum(values[name].nbytes for name in moved)
    assert_same(onnxruntime.InferenceSession(path).run(None, {"x": x})[0], expected(x, values))


@pytest.mark.parametrize(
    "entries",
    [{f"{EXTERNAL}_file_name": "../w"}, {f"{EXTERNAL}_file_name": "out.onnx"}, {"session.save_model_format": "ORT"}],
)
def test_an_optimized_model_that_cannot_be_written_as_asked_is_refused(entries, tmp_path):
    options = configured(entries)
    options.optimized_model_filepath = str(tmp_path / "out.onnx")
    with pytest.raises(onnxops.OnnxError):
        ort.InferenceSession(layer().SerializeToString(), options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("library", [ort, onnxruntime])
def test_a_profile_is_written_when_its_session_ends(library, tmp_path):
    options = library.SessionOptions()
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    library.InferenceSession(layer().SerializeToString(), options).run(None, {"x": X})
    gc.collect()
    [file] = tmp_path.iterdir()
    assert "model_run" in [event["name"] for event in json.loads(file.read_text())]


def test_entries_give_the_precision_and_the_cache(tmp_path):
    options = configured({"onnxops.precision": "bfloat16", "onnxops.cache": str(tmp_path)})
    want = onnxops.load(layer(), precision="bfloat16").arrays([X])["y"]
    for compiles in 1, 0:
        session = ort.InferenceSession(layer().SerializeToString(), options)
        assert_same(session.run(None, {"x": X})[0], want, 0, 0)
        assert session._runner._instance.compiles == compiles
    assert options.get_session_config_entry("onnxops.precision") == "bfloat16"


@pytest.mark.parametrize("entry", [{"onnxops.cach": "1"}, {"onnxops.precision": "half"}, {"onnxops.compiled": "no"}])
def test_an_unknown_entry_of_ours_is_refused(entry):
    with pytest.raises(onnxops.InputError, match="onnxops"):
        configured(entry)


def test_a_saved_file_opens_only_if_it_is_allowed(tmp_path):
    onnxops.load(layer()).compile([X]).save(path := tmp_path / "m.onnxops")
    allowed = {"onnxops.compiled": "1"}
    for source in path, path.read_bytes():
        for entries in {}, {"onnxops.compiled": "0"}, allowed | {"onnxops.precision": "float16"}:
            with pytest.raises(onnxops.OnnxError, match="compiled model|saved with"):
                ort.InferenceSession(source, configured(entries))
        session = ort.InferenceSession(source, configured(allowed))
        assert_same(session.run(None, {"x": X})[0], expected(X))
        assert session._runner._instance.compiles == 0 and session.get_outputs()[0].shape == []
    assert_same(
        ort.InferenceSession(layer().SerializeToString(), configured(allowed)).run(None, {"x": X})[0], expected(X)
    )
