import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from support import PATHS, assert_same, make_model, node, normal
from tinygrad import Tensor, TinyJit

import onnxops
from onnxops import InputError
from onnxops.arguments.inputs import check_inputs
from onnxops.parse.model import parse
from onnxops.parse.tensors import element_type


def echo(dtype, shape=None):
    """A model whose output is its input."""
    return echo_type(helper.make_tensor_type_proto(element_type(np.dtype(dtype)), shape))


def echo_type(declared):
    info = helper.make_value_info("x", declared)
    return helper.make_model(helper.make_graph([], "echo", [info], [info]), opset_imports=[helper.make_opsetid("", 21)])


def passed(model, value):
    return onnxops.load(model, jit=False).arrays({"x": value})["x"]


def checked(model, value):
    return check_inputs(parse(model, lambda *key: True), {"x": value})["x"]


@pytest.fixture(params=PATHS)
def adder(request):
    model = make_model([node("Add", "a b", "y"), node("Neg", "a", "z")], {"a": normal(2), "b": normal(2)}, "yz")
    return onnxops.load(model, jit=PATHS[request.param])


@pytest.mark.parametrize(
    "value, dtype",
    [
        (3, np.float32),
        (0.1, np.float32),
        (True, np.int8),
        ([[1, 2], [3, 4]], np.uint8),
        ([1.0, -2.0], np.int64),
        ([0, 1], bool),
        ([], np.int64),
        ([2**63 + 1, 0], np.uint64),
        ([2**53 + 1, 1.0], np.int64),
        (np.int8(-3), np.int64),
        (np.array([0.1, np.nan, np.inf]), np.float16),
        (np.arange(6, dtype=">i4"), np.int32),
        ([1.5], ml_dtypes.bfloat16),
        (np.arange(6, dtype=">f4"), np.float32),
        (normal(3, 4).T[::-1], np.float32),
        ([-8, 7], ml_dtypes.int4),
        (np.array([3], ml_dtypes.int4), ml_dtypes.uint4),
        (np.array([2], ml_dtypes.bfloat16), np.int32),
        (np.array([2], ml_dtypes.float8_e5m2), ml_dtypes.bfloat16),
        ([1, 2], np.complex64),
        ([1j], np.complex64),
        (["a\0", "é"], object),
        ("word", object),
        (range(3), np.int32),
    ],
)
def test_casts_that_are_made(value, dtype):
    want = np.array(value, dtype) if not isinstance(value, np.ndarray) else value.astype(np.float64).astype(dtype)
    assert_same(passed(echo(dtype), value), want, rtol=0, atol=0)


@pytest.mark.parametrize("value", [np.array(["a", "é"]), np.array([b"a", "é".encode()]), [b"a", np.str_("é")]])
def test_strings_arrive_as_str(value):
    assert [(type(item), item) for item in passed(echo(object), value)] == [(str, "a"), (str, "é")]


@pytest.mark.parametrize(
    "value, dtype",
    [
        ([1.5], np.int64),
        (np.array([np.nan]), np.int32),
        ([np.nan], np.int32),
        ([256], np.uint8),
        ([-1], np.uint64),
        ([2], bool),
        (np.array([2**63], np.uint64), np.int64),
        ([2**24 + 1], np.float32),
        ([2**53 + 1], np.float64),
        ([2**70], np.int64),
        ([8], ml_dtypes.int4),
        (["1"], np.float32),
        ([1], object),
        (["a", 1], object),
        ([b"\xff"], object),
        ([1j], np.float32),
        ([[1], [2, 3]], np.int64),
        (None, np.float32),
        ({"a": 1}, np.float32),
        ([None], np.float32),
        (np.array(["2020"], "datetime64[Y]"), np.int64),
        (object(), np.float32),
    ],
)
def test_casts_that_are_refused(value, dtype):
    with pytest.raises(InputError, match="input 'x' must be .*, got "):
        passed(echo(dtype), value)


@pytest.mark.parametrize(
    "inputs, message",
    [
        ({"a": [1, 2]}, r"missing input 'b' \(float32\[2\]\): got 'a'"),
        ({"a": [1, 2], "c": [1, 2]}, r"no input 'c': it takes 'a' \(float32\[2\]\), 'b'"),
        ([[1, 2]] * 3, "got 3 inputs, and the model takes 2"),
        (normal(2, 2), "mapping by name or a list in graph order, got ndarray"),
        ([normal(2), normal(1, 2)], r"'b' must be float32\[2\], got float32\[1, 2\]: rank 2, not 1"),
        ([normal(3), normal(2)], r"'a' must be float32\[2\], got float32\[3\]: size 3 on axis 0, not 2"),
    ],
)
def test_errors_say_what_was_expected_and_what_came(adder, inputs, message):
    with pytest.raises(InputError, match=message):
        adder.arrays(inputs)


def test_inputs_by_position_and_inputs_that_are_not_needed(adder):
    assert adder.arrays(([1, 2], [3, 4]))["y"].tolist() == [4, 6]
    assert adder.arrays({"a": [1, 2]}, outputs=["z"])["z"].tolist() == [-1, -2]


def test_a_dim_name_may_stand_for_unequal_sizes():
    assert passed(echo(np.float32, ["n", "n", None]), normal(2, 3, 4)).shape == (2, 3, 4)


@pytest.mark.parametrize("jit", PATHS.values())
def test_an_initializer_is_overridden_for_one_call(jit):
    model = make_model([node("Add", "a b")], {"a": normal(2), "b": normal(2)})
    model.graph.initializer.append(numpy_helper.from_array(np.float32([10, 20]), "b"))
    run = onnxops.load(model, jit=jit)
    answers = [run.arrays({"a": [1, 2]} | extra)["y"].tolist() for extra in ({}, {"b": [1, 1]}, {})]
    assert answers == [[11, 22], [2, 3], [11, 22]]


def test_sequences_optionals_and_maps():
    floats = helper.make_tensor_type_proto(TensorProto.FLOAT, [])
    sequence = echo_type(helper.make_sequence_type_proto(floats))
    assert_same(passed(sequence, ([1], normal(2, 3))), [np.float32([1]), normal(2, 3)])
    optional = onnxops.load(echo_type(helper.make_optional_type_proto(floats)), jit=False)
    assert [optional.arrays(given)["x"] for given in ({}, [None], [2])] == [None, None, 2]
    by_text = helper.make_map_type_proto(TensorProto.STRING, floats)
    assert passed(echo_type(by_text), {"k": 0.1}) == {"k": np.float32(0.1)}
    assert passed(echo_type(helper.make_sequence_type_proto(by_text)), [{"k": 1}]) == [{"k": 1}]
    for model, value in (sequence, normal(2)), (sequence, [["a"]]), (echo_type(by_text), {1: 1}):
        with pytest.raises(InputError):
            passed(model, value)


def test_arrays_are_copied_only_when_they_must_be():
    class Foreign:
        def __dlpack__(self, **options):
            return array.__dlpack__(**options)

        def __dlpack_device__(self):
            return array.__dlpack_device__()

    array, model = normal(4), echo(np.float32)
    assert checked(model, array) is array
    assert np.shares_memory(checked(model, Foreign()), array)
    misaligned = np.frombuffer(b"." + array.tobytes(), np.float32, offset=1)
    assert checked(model, misaligned).flags.aligned and checked(model, array[::2]).flags.c_contiguous


@pytest.mark.embed
def test_torch_tensors_are_not_copied():
    torch = pytest.importorskip("torch")
    for kind, dtype in (torch.float32, np.float32), (torch.bfloat16, ml_dtypes.bfloat16):
        tensor = torch.tensor([1.5, -2], dtype=kind, requires_grad=True)
        array = checked(echo(dtype), tensor)
        assert (array.tolist(), array.dtype, array.ctypes.data) == ([1.5, -2], dtype, tensor.data_ptr())


def test_tensors_follow_the_same_rules():
    run = onnxops.load(echo(np.int8, [2]))
    assert_same(run([Tensor([1, -2], device="CPU")])["x"].numpy(), np.int8([1, -2]))
    assert_same(run.arrays([Tensor([1, -2], device="CPU")])["x"], np.int8([1, -2]))
    for values in [1, 200], [1, 2, 3]:
        with pytest.raises(InputError):
            run([Tensor(values, device="CPU")])
    step = TinyJit(lambda x: run([x])["x"])
    step(Tensor([1, 2], device="CPU"))
    with pytest.raises(InputError, match="cast it yourself"):
        step(Tensor([1, 2], device="CPU"))


@pytest.mark.parametrize("path", PATHS)
def test_any_byte_but_zero_is_true(path):
    plain, odd = np.array([True, False, True]), np.uint8([255, 0, 2]).view(bool)
    model = make_model([node("Not", "x"), node("Cast", "x", "z", to=TensorProto.FLOAT)], {"x": plain}, "yz")
    run = onnxops.load(model, jit=PATHS[path])
    for x in (odd, plain, plain, plain, odd, odd, odd):
        assert_same(list(run.arrays({"x": x}).values()), [~plain, plain.astype(np.float32)])
