"""Casts, and the packing of codes into bits."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto as Types
from onnx.helper import np_dtype_to_tensor_dtype
from support import by_reference, check_op, ints
from support.batches import INF, NAN, SEEDS, case, check_cases, check_refused, draw, floats, pick
from support.older import needs_new_onnx

NUMBERS = [
    np.float32,
    np.float16,
    np.float64,
    ml_dtypes.bfloat16,
    bool,
    np.int8,
    np.uint8,
    np.int16,
    np.uint16,
    np.int32,
    np.uint32,
    np.int64,
    np.uint64,
]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.thorough
def test_casts_between_drawn_types(seed):
    rng, cases = np.random.default_rng(seed), []
    for source in NUMBERS:
        x, target = draw(rng, (6,), source), np.dtype(pick(rng, NUMBERS))
        x = abs(x) if target.kind == "u" and x.dtype.kind != "i" else x  # a negative float has no unsigned value
        cases.append(case("Cast", x, to=np_dtype_to_tensor_dtype(target), want=x.astype(target)))
    check_cases(cases, rtol=0, atol=0)


def test_casts_of_special_values_and_strings():
    x, texts = floats(0, -0.0, 0.1, -2.5, 1e20, INF, -INF, NAN), np.array(["1e-5", "+inf", "-INF", "NaN", "7"], object)
    check_cases(
        [
            case("Cast", x, to=Types.BOOL),
            case("Cast", x, to=Types.STRING),
            case("Cast", texts, to=Types.FLOAT),
            case("CastLike", ints(2**60 + 1, -3), texts, want=np.array([str(2**60 + 1), "-3"], object)),
            case("Cast", np.array([str(2**60 + 1), "-100.5"], object), to=Types.INT64, want=ints(2**60 + 1, -100)),
            case("Cast", ints(200, -9, 7), to=Types.INT4, want=np.array([-8, 7, 7], ml_dtypes.int4)),
        ]
    )
    check_cases([case("Cast", floats(1.5), to="INT32", want=np.int32([1]))], opset=1)


@pytest.mark.parametrize("opset, saturate, want", [(21, 1, [240, NAN]), (24, 1, [240, -240]), (24, 0, [NAN, NAN])])
def test_float8_saturates_as_its_opset_says(opset, saturate, want):
    check_cases(
        [
            case(
                "Cast",
                floats(1e6, -INF),
                to=Types.FLOAT8E4M3FNUZ,
                saturate=saturate,
                want=floats(*want, dtype=ml_dtypes.float8_e4m3fnuz),
            )
        ],
        opset,
    )


@needs_new_onnx
def test_exponents_round_by_mode():
    modes = {"up": [2, 2, 4, 2.0**127], "down": [1, 1, 4, 2.0**127], "nearest": [1, 2, 4, 2.0**127]}
    check_cases(
        [
            case(
                "Cast",
                floats(1.2, 1.5, 4, INF),
                to=Types.FLOAT8E8M0,
                round_mode=mode,
                want=floats(*want).astype(ml_dtypes.float8_e8m0fnu),
            )
            for mode, want in modes.items()
        ],
        opset=24,
    )


def test_bit_casts_keep_the_bits():
    x = floats(1, -2.5, INF)
    check_cases(
        [
            case("BitCast", x, to=Types.INT32, want=x.view(np.int32)),
            case("BitCast", np.uint16([0x3F80]), to=Types.BFLOAT16, want=floats(1, dtype=ml_dtypes.bfloat16)),
        ],
        opset=26,
        place="generated",
    )
    check_refused(case("BitCast", x, to=Types.INT64), "width", opset=26)


@pytest.mark.parametrize("word", [Types.UINT8, Types.UINT32])
@pytest.mark.parametrize(
    "code",
    [
        {"bits": 3},
        {"bits": 8},
        {"radix": 3, "group_size": 5},
        {"radix": 256, "group_size": 7},
        {"radix": 2, "group_size": 62},
    ],
)
@needs_new_onnx
def test_unpack_undoes_pack(code, word):
    x = np.random.default_rng(0).integers(code.get("radix") or 2 ** code["bits"], size=(2, 67, 3), dtype=np.uint8)
    run = check_op("Pack", x, axis=1, output_type=word, opset=29, oracle=by_reference, place="host", **code)
    check_op("Unpack", run.arrays([x])["y0"], 67, axis=-2, opset=29, oracle=[x], place="host", **code)
