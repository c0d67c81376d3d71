"""One small model with a numpy oracle, and helpers for the tests of how models are loaded, stored and served."""

import os
import subprocess
import sys
import textwrap

import numpy as np

from support import make_model, node, normal


def weights(width=8, seed=0):
    return {"w": normal(width, width, seed=seed) / np.float32(width**0.5), "b": normal(width, seed=seed)}


def layer(values=None):
    """y = relu(x @ w + b), for any number of rows."""
    values = values or weights()
    nodes = [node("MatMul", "x w", "product"), node("Add", "product b", "sum"), node("Relu", "sum")]
    model = make_model(nodes, {"x": normal(1, len(values["w"]))}, weights=values)
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    return model


def expected(x, values=None):
    values = values or weights()
    return np.maximum(x @ values["w"] + values["b"], 0)


def assert_answers(run, values=None, rows=3):
    values = values or weights()
    x = normal(rows, len(values["w"]))
    np.testing.assert_allclose(run.arrays({"x": x})["y"], expected(x, values), rtol=1e-4, atol=1e-4)


def python(code, *args, **environment):
    """Runs `code` in a new process, and returns what it printed."""
    done = subprocess.run(
        [sys.executable, "-c", code, *map(str, args)],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def in_new_process(code, **environment):
    done = subprocess.run(
        [sys.executable, "-c", "import os, numpy as np\n" + textwrap.dedent(code)],
        text=True,
        env=os.environ | environment,
        capture_output=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def resident():
    """The process's memory in bytes: its own, and pages of files."""
    with open("/proc/self/status") as file:
        status = dict(line.split(":", 1) for line in file)
    return tuple(int(status[key].split()[0]) << 10 for key in ("RssAnon", "RssFile"))
