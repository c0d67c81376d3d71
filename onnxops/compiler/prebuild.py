"""Compiles the kernels into a folder of the package, in all but their rare variants. setup.py runs it.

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
from ..runtime.units import Unit, with_dependencies
from ..system.parallel import map_all
from . import on_demand
from .assemble import generated_unit
from .build import build
from .compile import make_plan, make_program

Sample = tuple[list[Node], dict[str, np.ndarray], dict[str, np.ndarray]]  # nodes that make "y", inputs and weights
MICROSOFT = "com.microsoft"


def _node(op: str, inputs: str, output: str = "y", domain: str = "", **attrs: object) -> Node:
    return Node(op, tuple(inputs.split()), (output,), attrs, domain, NEWEST)


def _ones(*shape: int, dtype: type = np.float32) -> np.ndarray:
    return np.ones(shape, dtype)


def _samples() -> Iterator[Sample]:
    """For their kernels."""
    for family in _products, _attention, _windows, _quantised, _reductions, _selections:
        yield from family()


def _map_samples() -> Iterator[Sample]:
    """For their generated code, which serves any size."""
    return itertools.chain(_single_ops(), _layers())


def _rows(dtype: type = np.float32) -> dict[str, np.ndarray]:
    return {"x": _ones(32, 32, dtype=dtype)}


def _products() -> Iterator[Sample]:
    for dtype in np.float32, np.float64:
        yield [_node("MatMul", "x w")], _rows(dtype), {"w": _ones(32, 32, dtype=dtype)}
        yield [_node("MatMul", "x x")], _rows(dtype), {}
    yield [_node("RNN", "x w w", hidden_size=32)], {"x": _ones(2, 1, 32)}, {"w": _ones(1, 32, 32)}


def _attention() -> Iterator[Sample]:
    for dtype in np.float32, np.float16:
        heads = _node("GroupQueryAttention", "x x x past past last total", "y", MICROSOFT, num_heads=1, kv_num_heads=1)
        lengths = {"last": _ones(1, dtype=np.int32), "total": np.array(2, np.int32)}
        yield [heads], {"x": _ones(1, 1, 32, dtype=dtype), "past": _ones(1, 1, 1, 32, dtype=dtype)} | lengths, {}
    yield [_node("Attention", "x x x", is_causal=1)], {"x": _ones(1, 1, 32, 32)}, {}


def _windows() -> Iterator[Sample]:
    for dtype in np.float32, np.float16:
        image, filters = _ones(1, 64, 8, 8, dtype=dtype), _ones(64, 64, 3, 3, dtype=dtype)
        yield [_node("Conv", "x w", strides=[2, 2])], {"x": image}, {"w": filters}
    for sizes, taps in ((56, 56), (3, 3)), ((8, 8), (3, 3)), ((4096,), (3,)), ((4096,), (7,)):  # Winograd's tiles
        filters = np.random.default_rng(0).standard_normal((256, 256, *taps), np.float32)  # it leaves out plain ones
        yield [_node("Conv", "x w")], {"x": _ones(1, 256, *sizes)}, {"w": filters}
    for kernel, stride, size in (3, 1, 4), (4, 1, 64), *itertools.product([3, 5, 7], [1, 2], [56, 64]):
        node = _node("Conv", "x w", group=64, strides=[stride], auto_pad="SAME_UPPER")
        yield [node], {"x": _ones(1, 64, size)}, {"w": _ones(64, 1, kernel)}
    for width in 4, 8:
        yield [_node("Conv", "x w", group=64 // width)], {"x": _ones(1, 64, 8)}, {"w": _ones(64, width, 3)}
    for op, element in ("AveragePool", np.float32), *itertools.product(["MaxPool"], [np.float32, np.uint8, np.int8]):
        yield [_node(op, "x", kernel_shape=[3, 3])], {"x": _ones(1, 64, 8, 8, dtype=element)}, {}
    regions = {"x": _ones(1, 8, 8, 8), "boxes": _ones(1, 4), "images": np.zeros(1, np.int64)}
    yield [_node("RoiAlign", "x boxes images")], regions, {}


def _quantised() -> Iterator[Sample]:
    quantize = replace(_node("DynamicQuantizeLinear", "x"), outputs=("q", "scale", "zero"))
    yield [quantize, _node("MatMulInteger", "q w zero")], _rows(), {"w": _ones(32, 32, dtype=np.int8)}
    image, filters = _ones(1, 64, 8, 8, dtype=np.uint8), _ones(64, 1, 3, 3, dtype=np.int8)
    yield [_node("ConvInteger", "x w", group=64)], {"x": image}, {"w": filters}
    weights = {"w": _ones(32, 1, 16, dtype=np.uint8), "s": _ones(32), "zeros": _ones(32, dtype=np.uint8)}
    for level, inputs in itertools.product([0, 4], ["x w s", "x w s zeros"]):
        node = _node("MatMulNBits", inputs, domain=MICROSOFT, K=32, N=32, block_size=32, accuracy_level=level)
        yield [node], _rows(), weights


def _in_8_bits() -> Iterator[Sample]:
    yield [_node("MatMul", "x w")], {"x": _ones(32, 128)}, {"w": _ones(128, 128)}
    yield [_node("Attention", "x x x")], {"x": _ones(1, 1, 32, 32)}, {}


def _reductions() -> Iterator[Sample]:
    first, last = {"axes": np.array(0)}, {"axes": np.array([1]), "w": _ones(32)}
    for dtype in np.float32, np.int64, np.int32:
        for op in "ReduceSum", "ReduceMax", "ReduceMin", "ArgMax":
            yield [_node(op, "x")], _rows(dtype), {}
        yield [_node("CumSum", "x axes")], _rows(dtype), first
    yield [_node("ReduceSum", "x")], _rows(np.float64), {}
    yield [_node("ArgMin", "x")], _rows(), {}
    for op in "ReduceSum", "ReduceMax":
        yield [_node("Mul", "x w", "terms"), _node(op, "terms axes")], _rows(), last
    for axis in 0, 1:
        yield [_node("Normalize", "x", domain="onnxops", axes=[axis], epsilon=1e-5, center=1)], _rows(), {}
    yield [_node("Softmax", "x")], _rows(), {}


def _selections() -> Iterator[Sample]:
    places = {"at": np.zeros((32, 32), np.int64)}
    for dtype, how in (np.int64, "none"), *itertools.product([np.float32], ["none", "add", "max"]):
        yield [_node("ScatterElements", "x at x", reduction=how)], _rows(dtype) | places, {}
    yield [replace(_node("TopK", "x k"), outputs=("y", "at"))], _rows(), {"k": np.array([2])}
    yield [_node("NonMaxSuppression", "boxes scores")], {"boxes": _ones(1, 8, 4), "scores": _ones(1, 1, 8)}, {}
    yield [_node("NonZero", "x")], _rows(np.bool_), {}
    yield [_node("OneHotEncoder", "x", domain="ai.onnx.ml", cats_int64s=[0, 1])], _rows(), {}
    zeros = "nodes_treeids nodes_nodeids nodes_featureids nodes_truenodeids nodes_falsenodeids nodes_values".split()
    leaf = dict.fromkeys([*zeros, "target_treeids", "target_nodeids", "target_ids", "target_weights"], [0])
    yield [_node("TreeEnsembleRegressor", "x", "y", "ai.onnx.ml", nodes_modes=["LEAF"], **leaf)], _rows(), {}


def _single_ops() -> Iterator[Sample]:
    """Copies are common, and the debugger runs each op by itself."""
    for op in "Relu", "Sigmoid", "Tanh", "Erf", "Sqrt", "ReduceMean":
        yield [_node(op, "x")], _rows(), {}
    for op, other in itertools.product(["Add", "Sub", "Mul", "Div"], [(32, 32), (32, 1), ()]):
        yield [_node(op, "x w")], _rows(), {"w": np.full(other, 3, np.float32)}
    yield [_node("Transpose", "x")], _rows(), {}
    yield [_node("Transpose", "x", perm=[0, 2, 1])], {"x": _ones(32, 32, 32)}, {}
    yield [_node("Transpose", "x", perm=[1, 0, 2])], {"x": _ones(32, 32, 32)}, {}
    yield [_node("Transpose", "x")], {"x": _ones(3, 32)}, {}
    yield [_node("Concat", "x x", axis=1)], _rows(), {}
    yield [_node("Expand", "w size")], {"size": np.array([32, 32])}, {"w": _ones()}
    yield [_node("Pow", "x w")], _rows(), {"w": np.array(2, np.float32)}
    yield [_node("Gather", "w x")], {"x": _ones(32, dtype=np.int64)}, {"w": _ones(32, 32)}


def _layers() -> Iterator[Sample]:
    """The generated code that most networks have."""
    product, matrix = _node("MatMul", "x w", "sum"), {"w": _ones(32, 32)}
    for op in "Gelu", "Sigmoid", "HardSwish":
        yield [product, _node(op, "sum")], _rows(), matrix
    yield [product, _node("Sigmoid", "sum", "gate"), _node("Mul", "sum gate")], _rows(), matrix
    yield [_node("LayerNormalization", "x w w2")], _rows(), {"w": _ones(32), "w2": _ones(32)}
    for batch in 1, 2:
        stem = _node("Conv", "x w", strides=[2, 2], pads=[1] * 4)
        yield [stem], {"x": _ones(batch, 3, 64, 64)}, {"w": _ones(32, 3, 3, 3)}
    for order in [0, 2, 1, 3], [0, 3, 2, 1]:
        yield [_node("Transpose", "x", perm=order)], {"x": _ones(32, 32, 32, 32)}, {}


def _units(sample: Sample, precision: str | None, chosen: target.Target) -> set[Unit]:
    nodes, inputs, weights = sample
    shapes = {name: tuple(size if size in (1, 3) else None for size in x.shape) for name, x in inputs.items()}
    graph = Graph(tuple(nodes), tuple(ValueInfo(name, shape=shapes[name]) for name in inputs), (ValueInfo("y"),))
    engine = Engine(shared := Shared(Definition(graph, {}), on_demand, precision=precision, target=chosen), weights)
    program = make_program(shared.definition, ["y"], [], (), shared.operators, engine.constants)
    plan = make_plan(shared, engine.constants, program, program.root, inputs)
    kernels = with_dependencies(unit for unit in plan.table.units if unit.file)
    functions = {generated_unit(unit.code) for step in plan.kernels for unit in step.units if not unit.file}
    return kernels | functions


def prebuild(folder: Path, targets: list[target.Target]) -> None:
    samples = [*((sample, None) for sample in _samples()), *((sample, "int8") for sample in _in_8_bits())]
    kernels = [(unit, one) for one in targets for sample in samples for unit in _units(*sample, one) if unit.file]
    maps = [(unit, one) for one in targets for sample in _map_samples() for unit in _units(sample, None, one)]
    # Two targets may share a unit's code. The short jobs go last, so that all cores finish together.
    wanted = list({native.key(*pair): pair for pair in kernels + maps}.values())
    binaries = map_all(lambda pair: native.prebuilt(*pair) or build(*pair), wanted)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for pair, binary in zip(wanted, binaries):
        (folder / native.key(*pair)).write_bytes(binary)


if __name__ == "__main__":  # given a folder, for a wheel, which may be installed on any CPU of this kind
    prebuild(*(Path(sys.argv[1]), list(target.family())) if sys.argv[1:] else (native.PREBUILT, [target.best()]))
