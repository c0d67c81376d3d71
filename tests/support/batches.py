"""Checks many one-node cases in one model, which costs far less than a model for each."""

import os
from dataclasses import dataclass

import numpy as np

import onnxops
from support import (
    DEVICE,
    PATHS,
    assert_place,
    assert_same,
    at_another_size,
    by_onnxruntime,
    has_sizes,
    make_model,
    node,
    oracle_that_gives,
)

SEEDS = range(int(os.environ.get("TEST_SEEDS", 1)))  # raise it for a longer search
NAN, INF = np.nan, np.inf


@dataclass
class Case:
    op: str
    inputs: list
    attrs: dict
    want: object  # an array, a tuple of them, or None for what onnxruntime gives
    one_size: str | None  # why it cannot run at a second size


def case(op, *inputs, want=None, one_size=None, **attrs):
    return Case(op, [None if x is None else np.asarray(x) for x in inputs], attrs, want, one_size)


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


def check_cases(cases, opset=21, rtol=None, atol=None, place="compiled"):
    """Runs them on the walk; compiled with open dims, in `place` and at two sizes; and folded from constant inputs."""
    assert cases, "nothing would be checked"
    nodes, feeds, expected, other_feeds, other_expected = [], {}, {}, {}, {}
    for index, one in enumerate(cases):
        made, given = _node(index, one)
        alone = make_model([made], given, made.output, opset=opset, dynamic=True)
        oracle = by_onnxruntime if one.want is None else None
        want = oracle(alone, given) if oracle else one.want if isinstance(one.want, tuple) else [one.want]
        other = given, want
        if has_sizes(given) and not one.one_size:
            other = at_another_size(alone, given, oracle or oracle_that_gives(want, alone, given, rtol, atol))
        for inputs, outputs, (arrays, results) in [
            (feeds, expected, (given, want)),
            (other_feeds, other_expected, other),
        ]:
            label = f"{one.op} {one.attrs} on {[(x.dtype.name, x.shape) for x in arrays.values()]}"
            inputs |= arrays
            outputs |= {name: (y, label) for name, y in zip(made.output, results)}
        nodes.append(made)

    def compare(run, inputs, outputs, path):
        got = run.arrays(inputs)
        for name, (want, label) in outputs.items():
            assert_same(got[name], want, rtol, atol, f"{label}, {path}")

    for path, inputs, weights in [("walk", feeds, {}), ("compiled", feeds, {}), ("folded", {}, feeds)]:
        model = make_model(nodes, inputs, list(expected), weights, opset, dynamic=path == "compiled")
        run = onnxops.load(model, jit=path != "walk", device=DEVICE)
        compare(run, inputs, expected, path)
        if path == "compiled":
            assert_place(run, place, [*feeds.values(), *(want for want, _ in expected.values())])
            compare(run, other_feeds, other_expected, "at another size")


def check_refused(one, message, opset=21):
    made, given = _node(0, one)
    for jit in PATHS.values():
        with np.testing.assert_raises_regex(onnxops.NodeError, message):
            onnxops.load(make_model([made], given, made.output, opset=opset), jit=jit, device=DEVICE).arrays(given)
