"""Checks many one-node cases in one model, which costs far less than a model for each."""

import os
from dataclasses import dataclass

import numpy as np
from support import DEVICE, PATHS, assert_same, by_onnxruntime, make_model, node

import onnxops

SEEDS = range(int(os.environ.get("TEST_SEEDS", 1)))  # raise it for a longer search
NAN, INF = np.nan, np.inf


@dataclass
class Case:
    op: str
    inputs: list
    attrs: dict
    want: object  # an array, a tuple of them, or None for what onnxruntime gives


def case(op, *inputs, want=None, **attrs):
    return Case(op, [None if x is None else np.asarray(x) for x in inputs], attrs, want)


def floats(*values, dtype=np.float32):
    return np.array(values, dtype)


def pick(rng, options):
    return options[rng.integers(len(options))]


def draw(rng, shape, dtype):
    """Small values, none of them zero."""
    if np.dtype(dtype).kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    signs = 1 if np.dtype(dtype).kind == "u" else rng.choice([-1, 1], shape)
    return np.asarray(rng.uniform(1, 9, shape) * signs).astype(dtype)


def draw_shape(rng, least=0, most=4):
    return tuple(rng.choice([1, 2, 3, 5], rng.integers(least, most + 1)).tolist())


def narrowed(rng, shape):
    """A shape that broadcasts to `shape`."""
    return tuple(pick(rng, [size, size, 1]) for size in shape[rng.integers(len(shape) + 1) :])


def _node(index, one):
    names = ["" if x is None else f"x{index}_{i}" for i, x in enumerate(one.inputs)]
    outputs = [f"y{index}_{i}" for i in range(len(one.want) if isinstance(one.want, tuple) else 1)]
    return node(one.op, names, outputs, **one.attrs), {name: x for name, x in zip(names, one.inputs) if name}


def check_cases(cases, opset=21, rtol=None, atol=None):
    """Runs them on both paths, and again with constant inputs, which the numpy forms fold."""
    nodes, feeds, expected = [], {}, {}
    for index, one in enumerate(cases):
        made, given = _node(index, one)
        want = one.want
        if want is None:
            want = by_onnxruntime(make_model([made], given, made.output, opset=opset), given)[0]
        label = f"{one.op} {one.attrs} on {[(x.dtype.name, x.shape) for x in given.values()]}"
        expected |= {name: (y, label) for name, y in zip(made.output, want if isinstance(want, tuple) else [want])}
        nodes.append(made)
        feeds |= given
    for path, inputs, weights in [("walk", feeds, {}), ("compiled", feeds, {}), ("compiled", {}, feeds)]:
        model = make_model(nodes, inputs, list(expected), weights, opset)
        got = onnxops.load(model, jit=PATHS[path], device=DEVICE).arrays(inputs)
        for name, (want, label) in expected.items():
            assert_same(got[name], want, rtol, atol, f"{label}, {'folded' if weights else path}")


def check_refused(one, message, opset=21):
    made, given = _node(0, one)
    for jit in PATHS.values():
        with np.testing.assert_raises_regex(onnxops.NodeError, message):
            onnxops.load(make_model([made], given, made.output, opset=opset), jit=jit, device=DEVICE).arrays(given)
