"""Builds small models, and compares onnxops with an oracle on both paths."""

import os

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator

import onnxops

DEVICE = os.environ.get("TEST_DEVICE") or None
PATHS = {"walk": False, "compiled": True}
TOLERANCES = {"float16": (1e-2, 1e-3), "bfloat16": (4e-2, 1e-2), "float32": (1e-4, 1e-5), "float64": (1e-9, 1e-11)}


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
        helper.make_tensor_value_info(
            name, helper.np_dtype_to_tensor_dtype(array.dtype), [None] * array.ndim if dynamic else array.shape
        )
        for name, array in inputs.items()
    ]
    graph = helper.make_graph(
        nodes,
        "test",
        declared,
        [onnx.ValueInfoProto(name=name) for name in outputs],
        [numpy_helper.from_array(array, name) for name, array in (weights or {}).items()],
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
        run = onnxops.load(model, jit=PATHS[path], device=DEVICE)
        for one, want in zip(feeds, expected):
            assert_same(list(run.arrays(one).values()), list(want), rtol, atol, what=f"on the {path} path")
    return run


def check_op(
    op, *inputs, outputs=1, opset=21, constant=(), oracle=by_onnxruntime, rtol=None, atol=None, paths=PATHS, **attrs
):
    """Checks one node. None omits an input; those at the positions in `constant` become initializers."""
    names = ["" if value is None else f"x{i}" for i, value in enumerate(inputs)]
    given = {name: np.asarray(value) for name, value in zip(names, inputs) if name}
    weights = {names[i]: given.pop(names[i]) for i in constant if names[i]}
    results = [f"y{i}" for i in range(outputs)]
    model = make_model([node(op, names, results, **attrs)], given, results, weights, opset)
    return check(model, given, oracle=oracle, rtol=rtol, atol=atol, paths=paths)
