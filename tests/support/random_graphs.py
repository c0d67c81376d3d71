"""Small random float32 graphs with dynamic dims."""

import numpy as np
from onnx import ValueInfoProto, helper

from support import ints, node
from support.batches import pick


class RandomGraph:
    """Grows a graph by one op at a time. A dim is a number, or a Python expression in n and m."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.inputs = {"a": ("n", "m", pick(self.rng, [3, 8, 17])), "b": ("n", 1, "m"), "c": ("m", 4)}
        self.shapes, self.nodes, self.weights = dict(self.inputs), [], {}
        steps = [
            self.unary,
            self.binary,
            self.binary,
            self.where,
            self.reduce,
            self.softmax,
            self.transpose,
            self.reshape,
            self.slice,
            self.concat,
            self.expand,
            self.matmul,
            self.matmul,
            self.transpose,
            self.split,
            self.pad,
            self.gather,
            self.scatter,
            self.cumsum,
            self.top_k,
            self.normalize,
            self.attention,
            self.regroup,
            self.positions,
            self.convolve,
            self.recur,
            self.branch,
            self.pool,
            self.sample,
            self.spread,
            self.spectrum,
        ]
        while len(self.nodes) < 16:
            x = pick(self.rng, [*self.shapes, *list(self.shapes)[-1:] * len(self.shapes)])
            pick(self.rng, steps)(x, self.shapes[x], int(self.rng.integers(len(self.shapes[x]))))
        read = {name for made in self.nodes for name in made.input}
        self.outputs = [name for name in self.shapes if name not in read and name not in self.inputs]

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
        fitting = [
            name
            for name, other in self.shapes.items()
            if len(other) <= len(shape) and all(size in (1, full) for size, full in zip(other[::-1], shape[::-1]))
        ]
        if fitting and self.rng.random() < 0.7:
            return pick(self.rng, fitting)
        return self.weight([size if isinstance(size, int) else 1 for size in shape[self.rng.integers(len(shape)) :]])

    def unary(self, x, shape, axis):
        self.add(pick(self.rng, ["Relu", "Tanh", "Sigmoid", "Neg", "Abs", "Erf", "Softplus", "Gelu"]), [x], shape)

    def binary(self, x, shape, axis):
        op = pick(self.rng, ["Add", "Sub", "Mul", "Max", "Min"])
        self.add(op, [x, self.partner(shape)][:: pick(self.rng, [1, -1])], shape)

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
        start, end, step, size = pick(
            self.rng, [(0, 2**62, 2, f"({shape[axis]}+1)//2"), (-1, 2**62, 1, 1), (-1, -(2**62), -1, shape[axis])]
        )
        bounds = [self.constant(ints(value)) for value in (start, end, axis, step)]
        self.add("Slice", [x, *bounds], [*shape[:axis], size, *shape[axis + 1 :]])

    def concat(self, x, shape, axis):
        other = pick(self.rng, [name for name in self.shapes if self.shapes[name] == shape])
        self.add("Concat", [x, other], [*shape[:axis], f"2*({shape[axis]})", *shape[axis + 1 :]], axis=axis)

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

    def size(self, x, axis):
        return self.add("Shape", [x], None, start=axis, end=axis + 1)

    def split(self, x, shape, axis):
        doubled = self.add("Tile", [x, self.constant(ints(*(1 + (a == axis) for a in range(len(shape)))))], None)
        self.nodes.append(
            node(
                "Split",
                [self.add("Sin", [doubled], None)],
                [f"h{len(self.nodes)}", f"v{len(self.nodes)}"],
                axis=axis,
                num_outputs=2,
            )
        )
        self.shapes[self.nodes[-1].output[1]] = shape

    def pad(self, x, shape, axis):
        self.add(
            "Pad",
            [x, self.constant(ints(2, 1)), "", self.constant(ints(axis))],
            [*shape[:axis], f"({shape[axis]})+3", *shape[axis + 1 :]],
            mode=pick(self.rng, ["constant", "edge"]),
        )

    def gather(self, x, shape, axis):
        self.add("Gather", [x, self.constant(ints(-1, 0, 0))], [*shape[:axis], 3, *shape[axis + 1 :]], axis=axis)

    def scatter(self, x, shape, axis):
        row = self.add("Gather", [self.add("Cos", [x], None), self.constant(ints(0))], None)
        self.add(
            "ScatterND",
            [x, self.constant(ints(-1).reshape(1, 1)), row],
            shape,
            reduction=pick(self.rng, ["none", "add"]),
        )

    def cumsum(self, x, shape, axis):
        self.add(
            "CumSum",
            [x, self.constant(np.array(axis))],
            shape,
            exclusive=int(self.rng.integers(2)),
            reverse=int(self.rng.integers(2)),
        )

    def top_k(self, x, shape, axis):
        name = f"v{len(self.nodes) + 1}"
        self.nodes.append(node("TopK", [x, self.size(x, axis)], [name, f"unused{name}"], axis=axis))
        self.shapes[name] = shape

    def normalize(self, x, shape, axis):
        centred = self.add("Sub", [x, self.add("ReduceMean", [x, self.constant(ints(axis))], None)], None)
        variance = self.add("ReduceMean", [self.add("Mul", [centred] * 2, None), self.constant(ints(axis))], None)
        spread = self.add("Sqrt", [self.add("Add", [variance, self.constant(np.array(0.1, np.float32))], None)], None)
        self.add("Div", [centred, spread], shape)

    def attention(self, x, shape, axis):
        if len(shape) > 1:
            other = pick(self.rng, [name for name in self.shapes if self.shapes[name] == shape])
            keys = self.add("Transpose", [other], None, perm=[*range(len(shape) - 2), len(shape) - 1, len(shape) - 2])
            scores = self.add("MatMul", [self.add("Tanh", [x], None), keys], None)
            masked = self.add("Add", [scores, self.partner((*shape[:-1], shape[-2]))], None)
            self.add("MatMul", [self.add("Softmax", [masked], None), other], shape)

    def regroup(self, x, shape, axis):
        flat = self.add(pick(self.rng, ["Sigmoid", "Neg"]), [self.add("Flatten", [x], None, axis=axis)], None)
        self.add("Reshape", [flat, self.add("Shape", [x], None)], shape)

    def positions(self, x, shape, axis):
        end = self.add("Squeeze", [self.size(x, len(shape) - 1)], None)
        steps = self.add("Range", [self.constant(np.array(0)), end, self.constant(np.array(1))], None)
        self.add("Add", [x, self.add("Cos", [self.add("Cast", [steps], None, to=1)], None)], shape)

    def convolve(self, x, shape, axis):
        if len(shape) in (3, 4) and isinstance(shape[1], int):
            filters, size = pick(self.rng, [5, 16, 24]), pick(self.rng, [1, 3])
            kernel = self.weight((filters, shape[1], *[size] * (len(shape) - 2)))
            self.add(
                "Conv", [x, kernel, self.weight((filters,))], [shape[0], filters, *shape[2:]], auto_pad="SAME_UPPER"
            )

    def pool(self, x, shape, axis):
        if 1 <= (rank := len(shape) - 2) <= 3:
            op, attrs = pick(self.rng, [("MaxPool", {}), ("AveragePool", {}), ("LpPool", {"p": 2})])
            window = dict(kernel_shape=[3] * rank, strides=[2] * rank, pads=[1] * 2 * rank)
            self.add(op, [x], [*shape[:2], *(f"(({size})+1)//2" for size in shape[2:])], **window, **attrs)

    def sample(self, x, shape, axis):
        """At the places that an affine map of each image's own gives."""
        if len(shape) == 4:
            sizes = self.add("Concat", [self.size(x, 0), self.constant(ints(2, 3))], None, axis=0)
            theta = self.add("Expand", [self.weight((2, 3)), sizes], None)
            grid = self.add("AffineGrid", [theta, self.add("Shape", [x], None)], None)
            mode, padding = pick(self.rng, ["linear", "cubic"]), pick(self.rng, ["zeros", "border", "reflection"])
            self.add("GridSample", [x, grid], shape, mode=mode, padding_mode=padding)

    def spread(self, x, shape, axis):
        if len(shape) in (3, 4) and isinstance(shape[1], int):
            rank, size = len(shape) - 2, pick(self.rng, [2, 3])
            result = [shape[0], 5, *(f"2*({own})+{size - 2}" for own in shape[2:])]
            self.add("ConvTranspose", [x, self.weight((shape[1], 5, *[size] * rank))], result, strides=[2] * rank)

    def spectrum(self, x, shape, axis):
        if len(shape) == 2:
            signal = self.add("Pad", [x, self.constant(ints(0, 3, 0, 4))], None)
            signal = self.add("Unsqueeze", [signal, self.constant(ints(2))], None)
            inputs = [signal, self.constant(np.array(2)), self.weight((8,))]
            self.add("STFT", inputs, [shape[0], f"(({shape[1]})+1)//2", 5, 2])

    def recur(self, x, shape, axis):
        if len(shape) == 3 and isinstance(shape[2], int):
            op, gates = pick(self.rng, [("LSTM", 4), ("GRU", 3)])
            weights = list(map(self.weight, [(2, gates * 5, shape[2]), (2, gates * 5, 5), (2, gates * 10)]))
            self.add(op, [x, *weights], [shape[0], 2, shape[1], 5], hidden_size=5, direction="bidirectional")

    def branch(self, x, shape, axis):
        long = self.add("Greater", [self.size(x, axis), self.constant(ints(3))], None)
        names = [f"{side}{len(self.nodes)}" for side in ("then", "else")]
        bodies = {
            f"{name[:4]}_branch": helper.make_graph([node(op, [x], name)], name, [], [ValueInfoProto(name=name)])
            for name, op in zip(names, ["Tanh", "Relu"])
        }
        self.add("If", [long], shape, **bodies)

    def feeds(self, sizes):
        return {
            name: self.rng.uniform(-1, 1, [sizes.get(size, size) for size in shape]).astype(np.float32)
            for name, shape in self.inputs.items()
        }
