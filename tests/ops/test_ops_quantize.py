import numpy as np
import pytest
from support import by_reference, check_op, normal
from support.batches import INF, SEEDS, case, check_cases, check_refused, draw, draw_shape, floats, pick
from support.older import needs_new_onnx

BLOCKS = {  # values and bytes
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "q8_1": (32, 36),
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q8_k": (256, 292),
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_nl": (32, 18),
    "iq4_xs": (256, 136),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "mxfp4": (32, 17),
    "nvfp4": (64, 36),
}


@pytest.mark.parametrize("seed", SEEDS)
def test_each_granularity_on_drawn_shapes(seed):
    rng, cases = np.random.default_rng(seed), []
    for granularity in ("tensor", "axis", "block"):
        shape, dtype = draw_shape(rng, 2), pick(rng, [np.int8, np.uint8, np.int16, np.uint16])
        axis, block = int(rng.integers(-len(shape), len(shape))), 2 if granularity == "block" else 0
        blocks = [-(-size // 2) if index == axis % len(shape) else size for index, size in enumerate(shape)]
        layout = {"tensor": (), "axis": (shape[axis],), "block": blocks}[granularity]
        block = block if np.prod(layout) > 1 else 0
        layout = layout if np.prod(layout) > 1 else ()
        scale, zero = abs(draw(rng, layout, np.float32)) / np.float32(100), draw(rng, layout, dtype)
        cases += [
            case("QuantizeLinear", draw(rng, shape, np.float32), scale, zero, axis=axis, block_size=block),
            case("DequantizeLinear", draw(rng, shape, dtype), scale, zero, axis=axis, block_size=block),
        ]
    check_cases(cases)


@pytest.mark.thorough
def test_ties_go_to_even_before_the_zero_point_is_added():
    x = floats(0.5, 1.5, 2.5, -0.5, -1.5, 1e9, -INF) * 41
    check_cases([case("QuantizeLinear", x, np.float32(41), np.int8(1), want=np.int8([1, 3, 3, 1, -1, 127, -128]))])
    check_refused(case("QuantizeLinear", normal(2, 3), floats(1, 2)), "needs \\[3\\]")


@pytest.mark.parametrize("x", [normal(40), abs(normal(40)), np.zeros(40, np.float32)])
def test_dynamic_ranges_hold_zero(x):
    check_op("DynamicQuantizeLinear", x, outputs=3)


def test_integer_products_take_parameters_by_row_and_column():
    rng = np.random.default_rng(0)
    a, b = rng.integers(0, 256, (2, 3, 3), np.uint8), rng.integers(-128, 128, (3, 3), np.int8)
    rows, columns, scales = np.uint8([1, 128, 255]), np.int8([-3, 0, 5]), floats(0.01, 0.02, 0.03)
    sums = (a.astype(np.int32) - rows[:, None]) @ (b.astype(np.int32) - columns)
    want = np.clip(np.rint(sums * (scales[:, None] * scales / np.float32(0.1))) + 100, 0, 255).astype(np.uint8)
    check_cases(
        [
            case("MatMulInteger", a, b, rows, columns, want=sums),
            case("QLinearMatMul", a, scales, rows, b, scales, columns, np.float32(0.1), np.uint8(100), want=want),
        ]
    )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", BLOCKS)
@needs_new_onnx
def test_gguf_blocks_of_random_bytes(name):
    count, size = BLOCKS[name]
    data = np.random.default_rng(size).integers(0, 256, 200 * size, np.uint8)
    check_op(
        "DequantizePacked",
        data,
        format=f"gguf:{name}",
        shape=[100, 2 * count],
        one_size="the attribute `shape` fixes the length",
        opset=29,
        oracle=by_reference,
        rtol=0,
        atol=0,
        place="host",
    )
