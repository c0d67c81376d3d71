"""Compiles the kernels that most models need into a folder of the package. setup.py runs it.

It traces small graphs, so the units are just those that the lowerings ask for, and are checked in the same way.
"""

from __future__ import annotations

import itertools
import shutil
import sys
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..parse.graph import NEWEST, Definition, Graph, Node, ValueInfo
from ..runtime import native, target
from ..runtime.engine import Engine
from ..runtime.shared import Shared
from ..runtime.units import RUNTIME, Unit
from ..system.parallel import map_all
from . import on_demand
from .build import build
from .compile import make_plan, make_program

Sample = tuple[list[Node], dict[str, np.ndarray], dict[str, np.ndarray]]  # nodes that make "y", inputs and weights


def _node(op: str, inputs: str, output: str = "y", domain: str = "", **attrs: object) -> Node:
    return Node(op, tuple(inputs.split()), (output,), attrs, domain, NEWEST)


def _ones(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.ones(shape, dtype)


def _samples() -> Iterator[Sample]:
    rows, image, product = {"x": _ones(32, 32)}, {"x": _ones(1, 64, 56, 56)}, _node("MatMul", "x x", "scores")
    for dtype in np.float32, np.float16:
        yield [_node("MatMul", "x w")], {"x": _ones(32, 32, dtype=dtype)}, {"w": _ones(32, 32, dtype=dtype)}
    yield [_node("MatMul", "x x")], rows, {}
    yield [product, _node("Softmax", "scores", "weights"), _node("MatMul", "weights x")], rows, {}
    for op in "Softmax", "ReduceSum", "ReduceMax":
        yield [_node(op, "x")], rows, {}
    yield (
        [_node("Mul", "x w", "terms"), _node("ReduceSum", "terms axes")],
        rows,
        {"w": _ones(32), "axes": np.array([1])},
    )
    yield [_node("Normalize", "x", domain="onnxops", axes=[1], epsilon=1e-5, center=1)], rows, {}
    yield [_node("MaxPool", "x", kernel_shape=[3, 3])], image, {}
    yield [_node("Conv", "x w", strides=[2, 2])], image, {"w": _ones(64, 64, 3, 3)}
    filters = np.random.default_rng(0).standard_normal((256, 256, 3, 3), np.float32)  # Winograd leaves out plain ones
    for size in 56, 8:  # its large tiles and its small ones
        yield [_node("Conv", "x w")], {"x": _ones(1, 256, size, size)}, {"w": filters}
    for kernel, stride, size in (3, 1, 56), (3, 2, 56), (3, 1, 64), (3, 2, 64), (5, 1, 56), (5, 2, 56), (3, 1, 4):
        node = _node("Conv", "x w", group=64, strides=[stride] * 2, auto_pad="SAME_UPPER")
        yield [node], {"x": _ones(1, 64, size, size)}, {"w": _ones(64, 1, kernel, kernel)}
    quantize = replace(_node("DynamicQuantizeLinear", "x"), outputs=("q", "scale", "zero"))
    yield [quantize, _node("MatMulInteger", "q w zero")], rows, {"w": _ones(32, 32, dtype=np.int8)}
    for level in 0, 4:
        node = _node("MatMulNBits", "x w s", domain="com.microsoft", K=32, N=32, block_size=32, accuracy_level=level)
        yield [node], rows, {"w": _ones(32, 1, 16, dtype=np.uint8), "s": _ones(32)}
    heads = _node(
        "GroupQueryAttention", "x x x past past last total", "y", "com.microsoft", num_heads=1, kv_num_heads=1
    )
    lengths = {"last": _ones(1, dtype=np.int32), "total": np.array(2, np.int32)}
    yield [heads], {"x": _ones(1, 1, 32), "past": _ones(1, 1, 1, 32)} | lengths, {}
    yield [_node("Attention", "x x x", is_causal=1)], {"x": _ones(1, 1, 32, 32)}, {}
    # The debugger runs each op by itself, and such a map serves any size.
    for op in "Relu", "Sigmoid", "Tanh", "Erf", "Sqrt", "ReduceMean":
        yield [_node(op, "x")], rows, {}
    for op, other in itertools.product(["Add", "Sub", "Mul", "Div"], [(32, 32), (32, 1), ()]):
        yield [_node(op, "x w")], rows, {"w": np.full(other, 3, np.float32)}
    yield [_node("Pow", "x w")], rows, {"w": np.array(2, np.float32)}
    yield [_node("Gather", "w x")], {"x": _ones(32, dtype=np.int64)}, {"w": _ones(32, 32)}
    yield [_node("ArgMax", "x")], rows, {}
    yield [_node("OneHotEncoder", "x", domain="ai.onnx.ml", cats_int64s=[0, 1])], rows, {}
    zeros = "nodes_treeids nodes_nodeids nodes_featureids nodes_truenodeids nodes_falsenodeids nodes_values".split()
    leaf = dict.fromkeys([*zeros, "target_treeids", "target_nodeids", "target_ids", "target_weights"], [0])
    yield [_node("TreeEnsembleRegressor", "x", "y", "ai.onnx.ml", nodes_modes=["LEAF"], **leaf)], rows, {}


def _units(sample: Sample, chosen: target.Target) -> set[Unit]:
    nodes, inputs, weights = sample
    graph = Graph(tuple(nodes), tuple(ValueInfo(name) for name in inputs), (ValueInfo("y"),))
    engine = Engine(shared := Shared(Definition(graph, {}), on_demand, target=chosen), weights)
    program = make_program(shared.definition, ["y"], [], (), shared.operators, engine.constants)
    return set(make_plan(shared, engine.constants, program, program.root, inputs).table.units)


def prebuild(folder: Path, targets: list[target.Target]) -> None:
    wanted = [(unit, one) for one in targets for unit in {RUNTIME}.union(*(_units(each, one) for each in _samples()))]
    wanted = list({native.key(*pair): pair for pair in wanted}.values())  # two targets may share a unit's code
    binaries = map_all(lambda pair: native.prebuilt(*pair) or build(*pair), wanted)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for pair, binary in zip(wanted, binaries):
        (folder / native.key(*pair)).write_bytes(binary)


if __name__ == "__main__":  # given a folder, for a wheel, which may be installed on any CPU of this kind
    prebuild(*(Path(sys.argv[1]), list(target.family())) if sys.argv[1:] else (native.PREBUILT, [target.best()]))
