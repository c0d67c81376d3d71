"""Small random graphs with dynamic dims, against onnxruntime. TEST_GRAPHS sets how many."""
import os

import numpy as np
import pytest
from batches import pick
from support import check, ints, make_model, node

COUNT = int(os.environ.get("TEST_GRAPHS", 6))
WALK_EVERY = 20  # the walk compiles its kernels again for each shape
SIZES = [{"n": 3, "m": 5}, {"n": 1, "m": 4}, {"n": 6, "m": 1}, {"n": 2, "m": 19}]


class RandomGraph:
    """Grows a graph by one op at a time. A dim is a number, or a Python expression in n and m."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs = {"a": ("n", "m", pick(self.rng, [3, 8, 17])), "b": ("n", 1, "m"), "c": ("m", 4)}
        self.shapes, self.nodes, self.weights = dict(self.inputs), [], {}
        steps = [self.unary, self.binary, self.binary, self.where, self.reduce, self.softmax, self.transpose,
                 self.reshape, self.slice, self.concat, self.expand, self.matmul]
        while len(self.nodes) < 10:
            x = pick(self.rng, [*self.shapes, *list(self.shapes)[-1:] * len(self.shapes)])
            pick(self.rng, steps)(x, self.shapes[x], int(self.rng.integers(len(self.shapes[x]))))
        read = {name for made in self.nodes for name in made.input}
        self.outputs = [made.output[0] for made in self.nodes if made.output[0] not in read]

    def add(self, op, inputs, shape, **attrs):
        name = f"v{len(self.nodes)}"
        self.nodes.append(node(op, inputs, name, **attrs))
        if shape is not None:
            self.shapes[name] = tuple(shape)
        return name

    def constant(self, array):
        name = f"w{len(self.weights)}"
        self.weights[name] = array
        return name

    def weight(self, shape):
        return self.constant(self.rng.uniform(-1, 1, shape).astype(np.float32))

    def partner(self, shape):
        """A value or a new weight that broadcasts to `shape`."""
        fitting = [name for name, other in self.shapes.items() if len(other) <= len(shape)
                   and all(size in (1, full) for size, full in zip(other[::-1], shape[::-1]))]
        if self.rng.random() < 0.7:
            return pick(self.rng, fitting)
        return self.weight([size if isinstance(size, int) else 1 for size in shape[self.rng.integers(len(shape)):]])

    def unary(self, x, shape, axis):
        self.add(pick(self.rng, ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Softplus", "Gelu"]), [x], shape)

    def binary(self, x, shape, axis):
        op = pick(self.rng, ["Add", "Sub", "Mul", "Max", "Min"])
        self.add(op, [x, self.partner(shape)][::pick(self.rng, [1, -1])], shape)

    def where(self, x, shape, axis):
        self.add("Where", [self.add("Less", [x, self.weight(())], None), self.partner(shape), x], shape)

    def reduce(self, x, shape, axis):
        axes = {axis, int(self.rng.integers(len(shape)))}
        keep = len(axes) == len(shape) or pick(self.rng, [False, True])
        result = [1 if index in axes else size for index, size in enumerate(shape) if keep or index not in axes]
        op = pick(self.rng, ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL2"])
        self.add(op, [x, self.constant(ints(*axes))], result, keepdims=int(keep))

    def softmax(self, x, shape, axis):
        self.add(pick(self.rng, ["Softmax", "LogSoftmax"]), [x], shape, axis=axis)

    def transpose(self, x, shape, axis):
        order = self.rng.permutation(len(shape)).tolist()
        self.add("Transpose", [x], [shape[index] for index in order], perm=order)

    def reshape(self, x, shape, axis):
        merged = "*".join(f"({size})" for size in shape[axis:])
        self.add("Reshape", [x, self.constant(ints(*[0] * axis, -1, 1))], [*shape[:axis], merged, 1])

    def slice(self, x, shape, axis):
        start, end, step, size = pick(self.rng, [(0, 2**62, 2, f"({shape[axis]}+1)//2"), (-1, 2**62, 1, 1),
                                                 (-1, -2**62, -1, shape[axis])])
        bounds = [self.constant(ints(value)) for value in (start, end, axis, step)]
        self.add("Slice", [x, *bounds], [*shape[:axis], size, *shape[axis + 1:]])

    def concat(self, x, shape, axis):
        other = pick(self.rng, [name for name in self.shapes if self.shapes[name] == shape])
        self.add("Concat", [x, other], [*shape[:axis], f"2*({shape[axis]})", *shape[axis + 1:]], axis=axis)

    def expand(self, x, shape, axis):
        self.add("Expand", [self.partner(shape), self.add("Shape", [x], None)], shape)

    def matmul(self, x, shape, axis):
        if isinstance(shape[-1], int):
            self.add("MatMul", [x, self.weight((shape[-1], 6))], [*shape[:-1], 6])
        elif shape[-1] == "m":
            self.add("MatMul", [x, "c"], [*shape[:-1], 4])
        elif len(shape) > 1:
            flipped = self.add("Transpose", [x], None, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            self.add("MatMul", [x, flipped], [*shape[:-1], shape[-2]])

    def feeds(self, sizes):
        return {name: self.rng.uniform(-1, 1, [sizes.get(size, size) for size in shape]).astype(np.float32)
                for name, shape in self.inputs.items()}


@pytest.mark.parametrize("seed", range(COUNT))
def test_a_random_graph_at_several_shapes(seed):
    graph = RandomGraph(seed)
    feeds = [graph.feeds(SIZES[index]) for index in graph.rng.permutation(len(SIZES))]
    model = make_model(graph.nodes, feeds[0], graph.outputs, graph.weights, dynamic=True)
    check(model, *feeds, rtol=1e-3, atol=1e-4, paths=["compiled"])
    if seed % WALK_EVERY == 0:
        check(model, feeds[0], rtol=1e-3, atol=1e-4, paths=["walk"])
