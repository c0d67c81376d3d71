import numpy as np
import pytest
from support import ints, normal
from support.batches import INF, NAN, SEEDS, case, check_cases, check_refused, draw, draw_shape, floats, pick

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REDUCTIONS = {
    "ReduceSum": np.sum,
    "ReduceMean": np.mean,
    "ReduceProd": np.prod,
    "ReduceMax": np.max,
    "ReduceMin": np.min,
    "ReduceL1": lambda x, **how: np.sum(abs(x), **how),
    "ReduceSumSquare": lambda x, **how: np.sum(x * x, **how),
    "ReduceL2": lambda x, **how: np.sqrt(np.sum(x * x, **how)),
    "ReduceLogSumExp": np.logaddexp.reduce,
    "ReduceLogSum": lambda x, **how: np.log(np.sum(x, **how)),
}


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("seed", SEEDS)
def test_reductions_on_drawn_axes(seed, opset):
    rng, cases = np.random.default_rng([seed, opset]), []
    for op, function in REDUCTIONS.items():
        types = [np.float32, np.float16, np.float64] + ([] if "Log" in op or "Prod" in op else [np.int32, np.int64])
        x, keep, noop = draw(rng, draw_shape(rng), pick(rng, types)), pick(rng, [0, 1]), pick(rng, [0, 1])
        x = np.asarray(x / 4) if op == "ReduceProd" else x
        axes = [axis - pick(rng, [0, x.ndim]) for axis in rng.permutation(x.ndim).tolist() if rng.random() < 0.5]
        reduced = tuple(axes) or (() if noop and opset == 18 else None)
        want = np.asarray(function(x.astype(np.float64), axis=reduced, keepdims=bool(keep))).astype(x.dtype)
        if opset == 18:
            one_size = None if x.ndim else "a scalar has no dims"
            cases.append(
                case(op, x, ints(*axes), keepdims=keep, noop_with_empty_axes=noop, want=want, one_size=one_size)
            )
        else:
            cases.append(case(op, x, keepdims=keep, want=want, **({"axes": axes} if axes else {})))
    for op in ("ArgMax", "ArgMin"):
        x = draw(rng, draw_shape(rng, 1), np.int32) // 4
        ties = {"select_last_index": pick(rng, [0, 1])} if opset == 18 else {}
        cases.append(case(op, x, axis=int(rng.integers(-x.ndim, x.ndim)), keepdims=pick(rng, [0, 1]), **ties))
    check_cases(cases, opset)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, np.uint8, np.int64])
def test_the_place_of_an_extreme_in_long_rows_and_columns(dtype):
    """With ties far apart, and for floats with NaNs, which beat any number."""
    x = np.random.default_rng(0).integers(1, 100, (4, 2500)).astype(dtype)
    x[0, [1030, 2499]], x[1, [0, 1024]], x[2] = 101, 0, 7
    x[3, [1023, 1476]] = NAN if x.dtype.kind == "f" else 0
    cases = []
    for op, function in ("ArgMax", np.argmax), ("ArgMin", np.argmin):
        for last, want in (0, function(x, 1)), (1, 2499 - function(x[:, ::-1], 1)):
            for axis, laid in (1, x), (0, x.T.copy()):
                cases.append(case(op, laid, axis=axis, keepdims=0, select_last_index=last, want=want))
    check_cases(cases)


def test_empty_sets_give_the_neutral_value():
    values = dict.fromkeys(REDUCTIONS, 0) | {
        "ReduceProd": 1,
        "ReduceMax": -INF,
        "ReduceMin": INF,
        "ReduceLogSum": -INF,
        "ReduceLogSumExp": -INF,
    }
    check_cases(
        [
            *(case(op, normal(2, 0), ints(1), keepdims=0, want=floats(v, v)) for op, v in values.items()),
            case("ReduceMin", np.int8([]), want=np.int8([127])),
            case("ReduceMax", normal(0, 2), ints(1)),
            case("ReduceMax", np.bool_([]), want=np.bool_([False])),
            case("CumSum", normal(0, 2), 0),
        ]
    )
    check_refused(case("ArgMax", normal(0)), "no elements")


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.thorough
def test_running_totals_across_blocks(seed):
    rng, cases = np.random.default_rng(seed), []
    for op, function, size in [("CumSum", np.add, 40), ("CumProd", np.multiply, 5)]:
        axis, exclusive, reverse = (pick(rng, [0, 1]) for _ in range(3))
        x = draw(rng, (2, size) if axis else (size, 2), pick(rng, [np.int64, np.float64]))
        rows = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
        rows = np.insert(rows[:-1], 0, function.identity, 0) if exclusive else rows
        want = np.moveaxis(function.accumulate(rows)[:: -1 if reverse else 1], 0, axis)
        cases.append(case(op, x, axis - 2, exclusive=exclusive, reverse=reverse, want=want))
    x = floats(-INF, -INF, -900, *normal(8), 900, INF, 1, NAN, 1)
    check_cases([*cases, case("LogCumSumExp", x, want=np.logaddexp.accumulate(x))], opset=29, place="generated")
