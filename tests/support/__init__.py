"""Builds small models, and compares onnxops with an oracle on both paths."""

import itertools
import os

import numpy as np
import onnx
import onnxruntime
from onnx import helper
from onnx.reference import ReferenceEvaluator

import onnxops
from onnxops.parse import dtypes
from onnxops.parse.tensors import element_type, write_tensor

DEVICE = os.environ.get("TEST_DEVICE") or None
FULL = bool(os.environ.get("TEST_FULL") or DEVICE)  # all of each sweep that is otherwise sampled
THOROUGH = FULL  # conftest.py also sets it during each test that is marked `thorough`
PATHS = {"walk": False, "compiled": True}
TOLERANCES = {"float16": (1e-2, 1e-3), "bfloat16": (4e-2, 1e-2), "float32": (1e-4, 1e-5), "float64": (1e-9, 1e-11)}

onnxruntime.set_default_logger_severity(4)  # under Wine, it crashes as it writes a warning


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


def by_walk(model, feeds):
    return list(onnxops.load(model, jit=False, device=DEVICE).arrays(feeds).values())


def assert_same(got, want, rtol=None, atol=None, what=""):
    if isinstance(want, list):
        assert len(got) == len(want), what
        for pair in zip(got, want):
            assert_same(*pair, rtol, atol, what)
    elif want is None:
        assert got is None, what
    elif isinstance(want, dict):
        assert list(got) == list(want), what
        bounds = 1e-4 if rtol is None else rtol, 1e-5 if atol is None else atol
        assert_same(np.array(list(got.values())), np.array(list(want.values())), *bounds, what)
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
    assert feeds and paths, "nothing would be checked"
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


def oracle_that_gives(want, model, feeds, rtol, atol):
    """ONNX's reference if it gives `want`. Otherwise the walk, which the caller has to hold to `want`."""
    try:
        assert_same(by_reference(model, feeds), list(want), rtol, atol)
    except Exception:  # the reference lacks the op, or is wrong here
        return by_walk
    return by_reference


def grown(feeds, size):
    """Yields feeds in which dims of `size` are one larger: first all such dims, then only the leading ones."""
    data = [name for at, (name, x) in enumerate(feeds.items()) if x.ndim > 1 or at == 0]
    for leading_only, names in itertools.product((False, True), (data, feeds)):
        larger = {}
        for name in names:
            pads = [(0, int(dim == size and not (leading_only and axis))) for axis, dim in enumerate(feeds[name].shape)]
            if any(after for _, after in pads):
                larger[name] = np.pad(feeds[name], pads, "wrap" if feeds[name].size else "constant")
        if larger:
            yield feeds | larger


def at_another_size(model, feeds, oracle):
    """Larger feeds that the oracle accepts, and its results. It fails if there are none. `model` has open dims."""
    arrays = [x for x in feeds.values() if x.ndim]
    sizes = {size for x in arrays if x.ndim > 1 or x is arrays[0] for size in x.shape}
    if model.graph.node[0].domain == "com.microsoft":  # onnxruntime checks few of their sizes, and reads past the end
        sizes &= {len(arrays[0])}
    found, refusal = None, None
    for size in sorted(sizes, reverse=True):
        if size <= 1 and found:  # a dim of 0 or 1 is often the point of a test, so it grows only if no other can
            break
        for tried in grown(feeds, size):
            try:
                feeds, _ = found = tried, oracle(model, tried)
                break
            except Exception as error:  # the oracles' errors share no other base
                refusal = error
    assert found, f"no second size for {model.graph.node[0].op_type}: pass `second` or `one_size`. {refusal}"
    return found


def has_sizes(feeds):
    return any(x.ndim for x in feeds.values())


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
    second=None,
    one_size=None,
    **attrs,
):
    """Checks one node. None omits an input; those at the positions in `constant` become initializers.

    Compiled, its dims are open, it must run in `place`, and it runs again at a second size. That size is searched for,
    unless `second` maps positions to the inputs that change, or `one_size` says why there is none. A `thorough` test
    compiles it with fixed dims too, as all of ONNX's own cases are.
    """
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, inputs) if name}
    weights = {names[i]: given.pop(names[i]) for i in constant if names[i]}
    results = [f"y{i}" for i in range(outputs)]
    nodes = [node(op, names, results, **attrs)]
    fixed, opened = (make_model(nodes, given, results, weights, opset, dynamic) for dynamic in (False, True))
    want = oracle(fixed, given) if callable(oracle) else oracle
    if with_fixed_dims := [path for path in paths if path == "walk" or THOROUGH]:
        run = check(fixed, given, oracle=want, rtol=rtol, atol=atol, paths=with_fixed_dims)
    if "compiled" in paths:
        run = check(opened, given, oracle=want, rtol=rtol, atol=atol, paths=["compiled"])
        assert_place(run, place, [*given.values(), *want] if given else [])
        if has_sizes(given) and not one_size:
            oracle = oracle if callable(oracle) else oracle_that_gives(want, opened, given, rtol, atol)
            if second:
                feeds = given | {names[at]: np.asarray(value) for at, value in second.items()}
                assert any(feeds[name].shape != given[name].shape for name in given), "`second` has the same sizes"
                want = oracle(make_model(nodes, feeds, results, weights, opset), feeds)
            else:
                feeds, want = at_another_size(opened, given, oracle)
            assert_same(list(run.arrays(feeds).values()), list(want), rtol, atol, "at another size")
    return run
