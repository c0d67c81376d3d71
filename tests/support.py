"""Builds small models, and compares onnxops with an oracle on both paths."""

import contextlib
import os
import zlib

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

import onnxops
from onnxops.core import dtypes
from onnxops.core.parse.tensors import element_type, write_tensor

DEVICE = os.environ.get("TEST_DEVICE") or None
FULL = bool(os.environ.get("TEST_FULL") or DEVICE)  # all of each sweep that is otherwise sampled
THOROUGH_EVERY = 10
PATHS = {"walk": False, "compiled": True}
TOLERANCES = {"float16": (1e-2, 1e-3), "bfloat16": (4e-2, 1e-2), "float32": (1e-4, 1e-5), "float64": (1e-9, 1e-11)}

onnxruntime.set_default_logger_severity(4)  # under Wine, it crashes as it writes a warning


def thorough():
    """Whether the current test also makes the checks that are slow and seldom tell more. A fixed sample does."""
    name = os.environ.get("PYTEST_CURRENT_TEST", "").rpartition("::")[2].rpartition(" ")[0]
    return FULL or zlib.crc32(name.encode()) % THOROUGH_EVERY == 0


def normal(*shape, dtype=np.float32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def ints(*values):
    return np.array(values, np.int64)


def node(op, inputs, outputs="y", **attrs):
    """`inputs` and `outputs` are lists of names, or names between spaces."""
    inputs, outputs = (names.split() if isinstance(names, str) else names for names in (inputs, outputs))
    return helper.make_node(op, inputs, outputs, **attrs)


def make_model(nodes, inputs, outputs=("y",), weights=None, opset=21, dynamic=False, **extra):
    """`inputs` maps names to example arrays. With `dynamic`, no dim of theirs is fixed."""
    declared = [
        helper.make_tensor_value_info(name, element_type(array.dtype), [None] * array.ndim if dynamic else array.shape)
        for name, array in inputs.items()
    ]
    graph = helper.make_graph(
        nodes,
        "test",
        declared,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [write_tensor(array, name) for name, array in (weights or {}).items()],
    )
    opsets = {n.domain: 1 for n in nodes} | (opset if isinstance(opset, dict) else {"": opset})
    return helper.make_model(
        graph, opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()], ir_version=10, **extra
    )


def by_onnxruntime(model, feeds):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
    return session.run(None, feeds)


def by_reference(model, feeds):
    return ReferenceEvaluator(model).run(None, feeds)


def assert_same(got, want, rtol=None, atol=None, what=""):
    if isinstance(want, list):
        assert len(got) == len(want), what
        for pair in zip(got, want):
            assert_same(*pair, rtol, atol, what)
    elif want is None:
        assert got is None, what
    elif isinstance(want, dict):
        assert list(got) == list(want), what
        assert_same(np.array(list(got.values())), np.array(list(want.values())), rtol or 1e-4, atol or 1e-5, what)
    else:
        want = np.asarray(want)
        want = want.astype(object) if want.dtype.kind == "U" else want
        got = got.astype(object) if got.dtype.kind == "U" else got
        assert (got.dtype, got.shape) == (want.dtype, want.shape), (what, got.dtype, got.shape, want.dtype, want.shape)
        if "float" in want.dtype.name:
            usual = TOLERANCES.get(want.dtype.name, (0, 0))
            np.testing.assert_allclose(
                got.astype(np.float64),
                want.astype(np.float64),
                err_msg=what,
                rtol=usual[0] if rtol is None else rtol,
                atol=usual[1] if atol is None else atol,
            )
        else:
            np.testing.assert_array_equal(got, want, err_msg=what)


def check(model, *feeds, oracle=by_onnxruntime, rtol=None, atol=None, paths=PATHS):
    """Runs each of `feeds` in turn, on each path. `oracle` is a function or the list of expected outputs."""
    expected = [oracle(model, one) if callable(oracle) else oracle for one in feeds]
    for path in paths:
        run = onnxops.load(model, jit=PATHS[path], device=DEVICE, cache=True)  # so that workers share kernels
        for one, want in zip(feeds, expected):
            assert_same(list(run.arrays(one).values()), list(want), rtol, atol, what=f"on the {path} path")
    return run


def place_of(run):
    """Where the last call's slowest kind of node ran: "walk", "host", "generated" (by tinygrad) or "compiled"."""
    report = run.report()
    generated = any(kernel.name.startswith("tinygrad") for kernel in report.kernels)
    return next(
        (place for place in ("walk", "host") if place in report.placement), "generated" if generated else "compiled"
    )


def assert_place(run, place, values):
    """If one of `values` is of a kind that few kernels read, such as a string, the host will do too."""
    held = all(isinstance(value, np.ndarray | np.generic) and value.dtype in dtypes.NATIVE for value in values)
    assert DEVICE or place_of(run) in (place, place if held else "host"), f"it ran as {place_of(run)!r}"


def at_another_size(model, feeds, want, oracle, rtol, atol):
    """Larger feeds and their results, or None. Each size grows, in all the dims that have it, if the oracle agrees.

    `model` has open dims. If the results were given, ONNX's reference serves, provided that it gives them too.
    """
    if not callable(oracle):
        oracle = by_reference
        try:
            assert_same(oracle(model, feeds), list(want), rtol, atol)
        except Exception:
            return None
    found, first = None, next(iter(feeds), None)
    arrays = [name for name, x in feeds.items() if x.size and x.ndim]
    data = [name for name in arrays if feeds[name].ndim > 1 or name == first]
    sizes = {size for name in data for size in feeds[name].shape} - {1}
    if model.graph.node[0].domain == "com.microsoft":  # onnxruntime checks few of their sizes, and reads past the end
        sizes = {feeds[name].shape[0] for name in data[:1]}
    for size in sorted(sizes, reverse=True):
        for names in data, arrays:
            tried = feeds | {
                name: np.pad(feeds[name], [(0, int(dim == size)) for dim in feeds[name].shape], "wrap")
                for name in names
            }
            with contextlib.suppress(Exception):
                feeds, _ = found = tried, oracle(model, tried)
                break
    return found


def check_op(
    op,
    *inputs,
    outputs=1,
    opset=21,
    constant=(),
    oracle=by_onnxruntime,
    rtol=None,
    atol=None,
    paths=PATHS,
    place="compiled",
    resize=True,
    **attrs,
):
    """Checks one node. None omits an input; those at the positions in `constant` become initializers.

    Compiled, its dims are open, it must run in `place`, and it also runs at another size if one is found: pass
    `resize=False` if the oracle takes sizes that it should refuse. A `thorough` test compiles it with fixed dims too,
    as all of ONNX's own cases are.
    """
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, inputs) if name}
    weights = {names[i]: given.pop(names[i]) for i in constant if names[i]}
    results = [f"y{i}" for i in range(outputs)]
    fixed, opened = (
        make_model([node(op, names, results, **attrs)], given, results, weights, opset, dynamic)
        for dynamic in (False, True)
    )
    want = oracle(fixed, given) if callable(oracle) else oracle
    if with_fixed_dims := [path for path in paths if path == "walk" or thorough()]:
        run = check(fixed, given, oracle=want, rtol=rtol, atol=atol, paths=with_fixed_dims)
    if "compiled" in paths:
        run = check(opened, given, oracle=want, rtol=rtol, atol=atol, paths=["compiled"])
        assert_place(run, place, [*given.values(), *want] if given else [])
        if other := resize and at_another_size(opened, given, want, oracle, rtol, atol):
            assert_same(list(run.arrays(other[0]).values()), list(other[1]), rtol, atol, "at another size")
    return run
