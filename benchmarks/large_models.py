"""Graphs of any size, and two models that take gigabytes. They are quick to make, so they are not kept in the zoo."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx.parser
from onnx import helper, numpy_helper

Arrays = Mapping[str, np.ndarray]
Built = tuple[onnx.ModelProto, Arrays]  # with its inputs
rng = np.random.default_rng(0)


def floats(*shape: int) -> np.ndarray:
    return rng.standard_normal(shape, np.float32)


def node(op: str, inputs: str, outputs: str, **attrs: Any) -> onnx.NodeProto:
    domain, _, op = op.rpartition(":")
    return helper.make_node(op, inputs.split(","), outputs.split(","), domain=domain, **attrs)


def model(
    nodes: list[onnx.NodeProto], feeds: Arrays, outputs: Sequence[str] = ("y",), weights: Arrays | None = None
) -> Built:
    """The first axis of each input is open."""
    graph = helper.make_graph(
        nodes,
        "g",
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), ("n", *x.shape[1:]))
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
        [numpy_helper.from_array(value, name) for name, value in (weights or {}).items()],
    )
    opsets = [helper.make_opsetid(*pair) for pair in (("", 21), ("ai.onnx.ml", 3))]
    return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def chain(n: int) -> Built:
    """Add and Tanh in turn, with a constant for each."""
    nodes = [x for i in range(n // 2) for x in (node("Add", f"x{i},c{i}", f"t{i}"), node("Tanh", f"t{i}", f"x{i + 1}"))]
    return model(nodes, {"x0": floats(8, 64)}, [f"x{n // 2}"], {f"c{i}": floats(64) for i in range(n // 2)})


def mixed(n: int) -> Built:
    """Element-wise ops at random, each on recent values, so that few fused kernels are alike."""
    pick, nodes = random.Random(0), []
    for i in range(n):
        op = pick.choice(["Add", "Sub", "Max", "Min", "Tanh", "Sigmoid", "Neg", "Abs"])
        other = f",x{max(i - pick.randint(1, 4), 0)}" * (op in ("Add", "Sub", "Max", "Min"))
        nodes.append(node(op, f"x{i}{other}", f"x{i + 1}"))
    return model(nodes, {"x0": floats(8, 64)}, [f"x{n}"])


def folded(n: int) -> Built:
    """A sum of n initializers."""
    nodes = [node("Add", f"s{i},c{i}", f"s{i + 1}") for i in range(n)] + [node("Add", f"x,s{n}", "y")]
    return model(nodes, {"x": floats(8, 4)}, weights={"s0": floats(4)} | {f"c{i}": floats(4) for i in range(n)})


def inputs(n: int) -> Built:
    """One column each, as a data frame is exported."""
    feeds = {f"x{i}": floats(8, 1) for i in range(n)}
    nodes = [node("Concat", ",".join(feeds), "t", axis=1), node("MatMul", "t,w", "y")]
    return model(nodes, feeds, weights={"w": floats(n, 4)})


def outputs(n: int) -> Built:
    names = [f"y{i}" for i in range(n)]
    nodes = [node("Tanh", "x", "t"), node("Split", "t", ",".join(names), axis=1, num_outputs=n)]
    return model(nodes, {"x": floats(8, n)}, names)


def forest(n: int, rows: int = 1000) -> Built:
    ids = np.tile(np.arange(127), n)
    trees, leaf = np.repeat(np.arange(n), 127), ids >= 63
    columns = dict(
        nodes_treeids=trees,
        nodes_nodeids=ids,
        nodes_featureids=rng.integers(0, 50, len(ids)),
        nodes_values=floats(len(ids)),
        nodes_truenodeids=(2 * ids + 1) * ~leaf,
        nodes_falsenodeids=(2 * ids + 2) * ~leaf,
        nodes_modes=np.where(leaf, "LEAF", "BRANCH_LEQ"),
        target_treeids=trees[leaf],
        target_nodeids=ids[leaf],
        target_ids=0 * ids[leaf],
        target_weights=floats(leaf.sum()),
    )
    attrs = {name: column.tolist() for name, column in columns.items()}
    return model([node("ai.onnx.ml:TreeEnsembleRegressor", "x", "y", n_targets=1, **attrs)], {"x": floats(rows, 50)})


def vocabulary(n: int) -> Built:
    words = [f"w{i}" for i in range(n)]
    feeds = {"x": np.array([words[i] for i in rng.integers(0, n, 1000)], object)}
    return model([node("ai.onnx.ml:LabelEncoder", "x", "y", keys_strings=words, values_int64s=list(range(n)))], feeds)


def growing_trips(n: int) -> Built:
    """The state grows, and the body reads it."""
    source = """<ir_version: 10, opset_import: ["": 23]>
    g (int64 n, float[k] x) => (float[] y, float[] ys) <bool yes = {1}> {
        y, ys = Loop(n, yes, x) <body = b (int64 i, bool c, float[k] s) => (bool c2, float[k] s2, float[1] o) {
            c2 = Less(i, n) t = ReduceMax(s) s2 = Concat<axis = 0>(s, t) o = Neg(t)
        }>
    }"""
    return onnx.parser.parse_model(source), {"n": np.array(n), "x": floats(4)}


def weights(folder: Path, layers: int = 40, width: int = 4096) -> Built:
    """Products by 2.7 GB of weights, which it writes to `folder`."""
    nodes = [node("MatMul", f"x{i},w{i}", f"x{i + 1}") for i in range(layers)]
    built, feeds = model(nodes, {"x0": floats(4, width)}, [f"x{layers}"])
    matrix = floats(width, width) / np.float32(width**0.5)
    with open(folder / "weights", "wb") as file:
        for i in range(layers):
            tensor = built.graph.initializer.add(name=f"w{i}", data_type=onnx.TensorProto.FLOAT, dims=matrix.shape)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            for key, value in ("location", "weights"), ("offset", file.tell()), ("length", matrix.nbytes):
                tensor.external_data.add(key=key, value=str(value))
            file.write(np.roll(matrix, i, 0))
    return built, feeds


def argmax(folder: Path, rows: int = 2000, columns: int = 10**6) -> Built:
    """Over 2 GB of bytes. Sending them to a worker would hold them twice, so they are a file in `folder`."""
    x = np.lib.format.open_memmap(folder / "x.npy", "w+", np.uint8, (rows, columns))
    x[:] = rng.integers(0, 255, columns, np.uint8)
    x[np.arange(rows), rng.integers(0, columns, rows)] = 255
    return model([node("ArgMax", "x", "y", axis=1)], {"x": x})[0], {}
