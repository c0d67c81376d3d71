"""Random graphs in many element types, which carry their own oracle: a rule of bounds.py for each step.

The oracle follows the graph, and takes over each output's actual value once that is found within its bounds. So what
is computed from an output, such as its ArgMax, must agree with that very output.
"""

import math
import operator
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
from onnx import helper

from support import DEVICE, make_model, node, windows
from support.batches import pick
from support.bounds import Bounds, is_float, monotonic, normalized, softmax, summing

FLOATS = list(map(np.dtype, [np.float16, ml_dtypes.bfloat16, np.float32] * 3 + [np.float64]))
BYTES = list(map(np.dtype, [np.int8, np.uint8]))
INTEGERS = BYTES + list(map(np.dtype, [np.int16, np.uint16, np.int32, np.uint32, np.int64, np.uint64]))
BOOL, FLOAT32, INT32, INT64 = map(np.dtype, [bool, np.float32, np.int32, np.int64])
SIZES = [dict(zip("nmk", sizes)) for sizes in [(3, 5, 4), (1, 4, 1), (2, 1, 7), (1, 1, 1), (4, 4, 4), (2, 19, 9)]]
MOST_ELEMENTS = 40_000
FUNCTIONS = {
    "Tanh": np.tanh,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Erf": np.vectorize(math.erf, [float]),
    "Softplus": lambda x: np.logaddexp(0, x),
}
COMPARISONS = {"Less": np.less, "Greater": np.greater, "LessOrEqual": np.less_equal, "GreaterOrEqual": np.greater_equal}


@dataclass
class Step:
    name: str
    dtype: np.dtype
    reads: list
    rule: object
    held: list  # the types that its result may be held in, for its readers


def code_of(dtype):
    return helper.np_dtype_to_tensor_dtype(dtype)


def computed_in(dtype):
    return FLOAT32 if is_float(dtype) and dtype.itemsize == 2 and not DEVICE else dtype


def quantized(steps, zero):
    limits = np.iinfo(zero.dtype)
    return np.clip(np.where(steps != steps, -np.inf, np.rint(steps)) + zero, limits.min, limits.max).astype(zero.dtype)


def scattered(reduction, axis, x, updates):
    """In reverse order; or with a reduction, to places that repeat."""
    if reduction == "none":
        return np.flip(updates, axis)
    y, combine = np.moveaxis(x, axis, 0).copy(), dict(add=np.add, mul=np.multiply, max=np.maximum, min=np.minimum)
    combine[reduction].at(y, np.arange(len(y)) ** 2 % len(y), np.moveaxis(updates, axis, 0))
    return np.moveaxis(y, 0, axis)


class Values:
    """The nodes, and what is known of their values. Shapes are found by running the rules on zeros of each size."""

    def __init__(self, seed):
        self.rng = np.random.default_rng([seed, 1])
        self.nodes, self.weights, self.steps, self.outputs = [], {}, [], []
        self.dtypes, self.shapes, self.inputs, self.certain = {}, {}, {}, set()
        self.declares_dims = self.pick(False, True, True)

    def pick(self, *options):
        return pick(self.rng, options)

    def declare(self, name, dtype, dims):
        self.inputs[name], self.dtypes[name] = dims, dtype
        self.shapes[name] = [tuple(sizes.get(dim, dim) for dim in dims) for sizes in SIZES]
        self.certain.add(name)

    def constant(self, array, dtype=None):
        name, array = f"w{len(self.weights)}", np.asarray(array, dtype)
        self.weights[name], self.dtypes[name], self.shapes[name] = array, array.dtype, [array.shape] * len(SIZES)
        self.certain.add(name)
        return name

    def draw(self, shape, dtype, odd=False):
        """With ties. If `odd`, a few floats are not finite or are huge, and a few integers are at their limits."""
        if dtype == BOOL:
            return np.asarray(self.rng.random(shape) < 0.5)
        if is_float(dtype):
            x = np.where(self.rng.random(shape) < 0.3, self.rng.integers(-4, 5, shape) / 2, self.rng.normal(size=shape))
            most = float(ml_dtypes.finfo(dtype).max)
            rare = self.pick(
                [np.nan], [np.inf], [-np.inf], [np.inf, -np.inf, np.nan], [most**0.6, -(most**0.8)], [most]
            )
        else:
            limits = np.iinfo(dtype)
            x = self.rng.integers(limits.min, limits.max, shape, dtype) >> self.pick(0, limits.bits - 5)
            rare = [limits.min, limits.max, 0, 1]
        x = np.array(x, dtype)
        if odd:
            x.flat[self.rng.integers(x.size, size=3)] = self.rng.choice(np.array(rare, dtype), 3)
        return x

    def weight(self, shape, dtype, odd=False):
        return self.constant(self.draw(shape, dtype, odd))

    def node(self, op, *inputs, outputs=1, **attrs):
        """One that the oracle does not follow by itself. Lists become constants."""
        names = [f"v{len(self.nodes)}_{at}" for at in range(outputs)]
        inputs = [one if isinstance(one, str) else self.constant(one) for one in inputs]
        self.nodes.append(node(op, inputs, names, **attrs))
        return names[0] if outputs == 1 else names

    def follow(self, name, reads, rule, dtype=None, exact=False, rounds="no"):
        """Says how `name` comes from `reads`. If it is `exact`, it is as certain as they are. `rounds` says whether
        a result in half precision is rounded for its readers on the CPU."""
        dtype = self.dtypes[reads[0]] if dtype is None else dtype
        held = {"no": [computed_in(dtype)], "yes": [dtype], "maybe": [computed_in(dtype), dtype]}[rounds]
        step = Step(name, dtype, reads, rule, [dtype] if DEVICE else held)
        self.steps.append(step)
        self.dtypes[name], self.shapes[name] = step.dtype, []
        for shapes in zip(*(self.shapes[read] for read in reads)):
            zeros = [Bounds.exactly(np.zeros(shape, self.dtypes[read])) for shape, read in zip(shapes, reads)]
            self.shapes[name].append(rule(step.dtype, *zeros).low.shape)
        if exact and self.certain.issuperset(reads):
            self.certain.add(name)
        return name

    def move(self, name, reads, function):
        return self.follow(name, reads, monotonic(function), exact=True)

    def exactly(self, name, reads, function, dtype=None):
        """For any `function`, since its inputs are made certain."""
        return self.follow(name, list(map(self.expose, reads)), monotonic(function), dtype, exact=True)

    def sums(self, name, reads, function, **options):
        if not is_float(self.dtypes[reads[0]]):
            return self.exactly(name, reads, function)
        return self.follow(name, reads, summing(function, **options))

    def expose(self, name):
        if name not in self.certain:
            self.outputs.append(name)
            self.certain.add(name)
        return name

    def dims(self, name):
        """A number for a fixed dim, and else its sizes."""
        return [sizes[0] if len(set(sizes)) == 1 else sizes for sizes in zip(*self.shapes[name])]

    def model(self):
        examples = {name: np.zeros(self.shapes[name][0], self.dtypes[name]) for name in self.inputs}
        probes = [node("Cast", name, f"{name}_wide", to=1) for name in self._probed()]
        outputs = [*self.outputs, *(probe.output[0] for probe in probes)]
        model = make_model([*self.nodes, *probes], examples, outputs, self.weights, opset=23, dynamic=True)
        for info, dims in zip(model.graph.input, self.inputs.values()):
            for declared, dim in zip(info.type.tensor_type.shape.dim, dims):
                if self.declares_dims:
                    setattr(declared, "dim_param" if isinstance(dim, str) else "dim_value", dim)
        return model

    def _probed(self):
        """The outputs in half precision that steps read. A Cast to float32 shows what those steps see."""
        read = {name for step in self.steps for name in step.reads}
        return [name for name in self.outputs if name in read and computed_in(self.dtypes[name]) != self.dtypes[name]]

    def check(self, feeds, results):
        """Returns, for each output, the share of its elements whose bounds were tight."""
        known, tight = {name: Bounds.exactly(array) for name, array in (feeds | self.weights).items()}, []
        for step in self.steps:
            found = step.rule(step.dtype, *(known[name] for name in step.reads))
            known[step.name] = found = found.rounded(*step.held)
            if step.name in self.outputs:
                got = results[step.name]
                assert (got.dtype, got.shape) == (step.dtype, found.low.shape), step.name
                if (wide := results.get(f"{step.name}_wide")) is not None:
                    assert Bounds.exactly(wide.astype(got.dtype)).holds(got).all(), step.name
                    got = wide
                else:
                    found = found.rounded(step.dtype)
                for at in map(tuple, np.argwhere(~found.holds(got))):
                    sizes = {name: array.shape for name, array in feeds.items()}
                    raise AssertionError(
                        f"{step.name}{list(map(int, at))} is {got[at]}, not in [{found.low[at]}, {found.high[at]}], "
                        f"for {sizes}"
                    )
                tight.append(found.is_tight(step.dtype).mean())
                known[step.name] = Bounds.exactly(got)
        return tight


class TypedGraph(Values):
    """Grows by one step at a time. A step is given a value and one of its axes, and passes if it cannot use them."""

    def __init__(self, seed):
        super().__init__(seed)
        floats = self.pick(*FLOATS)
        self.declare("rows", floats, ("n", "m", self.pick(3, 8, 17, 32)))
        self.declare("image", floats, ("n", self.pick(2, 4, 9, 16), "m", "k"))
        self.declare("counts", self.pick(*INTEGERS), ("n", self.pick(1, 6), "m"))
        self.usable = list(self.inputs)
        self.declare("grid", floats, ("n", "k", 3, 2))
        steps = [getattr(self, name) for name in dir(self) if name.startswith("draw_")]
        steps += [self.draw_arithmetic, self.draw_quantized_layer, self.draw_own_extreme] * 2 + [self.draw_conv]
        with np.errstate(all="ignore"):
            while len(self.usable) < 12:
                self.grow(self.pick(*steps))
        read = {name for step in self.steps for name in step.reads}
        self.outputs += [step.name for step in self.steps if step.name not in {*read, *self.outputs}]

    def grow(self, step):
        """From the newest value more often than not, which makes chains that can fuse."""
        for x in [*self.usable[-1:] * self.pick(0, 1, 1), *self.rng.permutation(self.usable).tolist()]:
            if made := step(x, self.dtypes[x], int(self.rng.integers(len(self.dims(x))))):
                self.usable += [made] * (max(map(math.prod, self.shapes[made])) <= MOST_ELEMENTS)
                return

    def feeds(self, index, odd):
        feeds = {name: self.draw(self.shapes[name][index], self.dtypes[name], odd) for name in self.inputs}
        places = self.rng.integers(-12, 13, feeds["grid"].shape) / 8  # so that no position is rounded
        return feeds | {"grid": places.astype(self.dtypes["grid"])}

    def partner(self, x):
        """A value or a new weight of `x`'s type that broadcasts to its shape."""
        dims, dtype = self.dims(x), self.dtypes[x]
        fitting = [
            name
            for name in self.usable
            if self.dtypes[name] == dtype
            and len(self.dims(name)) <= len(dims)
            and all(size in (1, full) for size, full in zip(self.dims(name)[::-1], dims[::-1]))
        ]
        if fitting and self.rng.random() < 0.5:
            return self.pick(*fitting)
        shape = [size if isinstance(size, int) else 1 for size in dims[self.rng.integers(len(dims) + 1) :]]
        return self.weight(shape, dtype, odd=self.rng.random() < 0.15)

    def twin(self, x):
        return self.pick(*(name for name in (*self.usable, x) if self.is_like(name, x)))

    def is_like(self, a, b):
        return (self.dtypes[a], self.shapes[a]) == (self.dtypes[b], self.shapes[b])

    def window(self, x, ceil=False):
        axes = [(1, 1, 0, 0), (2, 1, 1, 0), (2, 1, 0, 1), (3, 1, 1, 1), (3, 1, 2, 1)] + [(3, 2, 2, 2)] * (not ceil)
        chosen = [(*self.pick(*axes), self.pick(1, 1, 2, 3)) for _ in self.dims(x)[2:]]
        return windows.Window(*map(list, zip(*chosen)), ceil_mode=int(ceil))

    def has_channels(self, x):
        return len(self.dims(x)) in (3, 4) and isinstance(self.dims(x)[1], int) and self.dims(x)[1] <= 32

    # Element-wise steps

    def draw_arithmetic(self, x, dtype, axis):
        functions = {"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Max": np.maximum, "Min": np.minimum}
        op, operands = self.pick(*functions, "Add", "Mul"), [x, self.partner(x)][:: self.pick(1, -1)]
        if not is_float(dtype):
            return self.exactly(self.node(op, *operands), operands, functions[op])
        # A factor or a bias may be folded into the sums before it, so the last bits are open.
        rule = monotonic(functions[op], relative=op in ("Add", "Mul"))
        return self.follow(self.node(op, *operands), operands, rule)

    def draw_function(self, x, dtype, axis):
        if is_float(dtype):
            op = self.pick(*FUNCTIONS)
            return self.follow(self.node(op, x), [x], monotonic(FUNCTIONS[op], 8, 2))

    def draw_piecewise(self, x, dtype, axis):
        smooth = {"Neg": np.negative, "Abs": np.abs, "Relu": lambda x: np.maximum(x, 0)}
        functions = smooth | {"Sign": np.sign, "Floor": np.floor, "Round": np.rint}
        if is_float(dtype):
            op = self.pick(*functions)
            return self.follow(self.node(op, x), [x], monotonic(functions[op]))
        op = self.pick(*smooth, "Sign") if dtype.kind == "i" else "Abs"
        return self.exactly(self.node(op, x), [x], functions[op])

    def draw_clip(self, x, dtype, axis):
        reads = [x, self.weight((), dtype), self.weight((), dtype)]
        rule = monotonic(lambda x, low, high: np.minimum(np.maximum(x, low), high))
        return self.follow(self.node("Clip", *reads), reads, rule)

    def draw_division(self, x, dtype, axis):
        if is_float(dtype):
            by = self.constant(self.pick(3, -0.1, 1e-3, 2), dtype)
            return self.follow(self.node("Div", x, by), [x, by], monotonic(np.divide))
        by = self.partner(x)
        by = self.exactly(self.node("BitwiseOr", by, dtype.type(1)), [by], lambda by: by | 1)
        op, attrs, function = self.pick(
            ("Div", {}, lambda a, b: (a - np.fmod(a, b)) // b), ("Mod", {}, np.mod), ("Mod", {"fmod": 1}, np.fmod)
        )
        return self.exactly(self.node(op, x, by, **attrs), [x, by], function)

    def draw_selection(self, x, dtype, axis):
        other, op = self.partner(x), self.pick(*COMPARISONS, *["IsNaN", "IsInf"] * is_float(dtype))
        reads = [x, other] if op in COMPARISONS else [x]
        function = COMPARISONS.get(op) or getattr(np, op.lower())
        test = self.follow(self.node(op, *reads), reads, monotonic(function), BOOL, exact=True)
        reads = [test, self.partner(x), self.twin(x)]
        return self.follow(self.node("Where", *reads), reads, monotonic(np.where), dtype, exact=True)

    def tamed(self, x, low):
        """Within [low, 100], and with no NaN."""
        low, high = (self.dtypes[x].type(bound) for bound in (low, 100))
        made = self.node("Where", self.node("IsNaN", x), low, self.node("Clip", x, low, high))
        return self.follow(made, [x], monotonic(lambda x: np.fmin(np.fmax(x, float(low)), 100)), exact=True)

    def draw_cast(self, x, dtype, axis):
        to = self.pick(*FLOATS, *INTEGERS[:: 1 + is_float(dtype)])
        if is_float(to):
            rule = monotonic(lambda x: x.astype(np.float64), relative=dtype.itemsize > 2 and dtype != FLOAT32)
            return (
                None if to == dtype else self.follow(self.node("Cast", x, to=code_of(to)), [x], rule, to, rounds="yes")
            )
        if is_float(dtype):
            x = self.tamed(x, -100 if to.kind == "i" else 0)
            return self.follow(self.node("Cast", x, to=code_of(to)), [x], monotonic(np.trunc), to, exact=True)
        return self.exactly(self.node("Cast", x, to=code_of(to)), [x], lambda x: x.astype(to), to)

    def draw_hashed_size(self, x, dtype, axis):
        """Shape arithmetic that overflows for some sizes only."""
        if not is_float(dtype):
            factor = self.constant([np.iinfo(dtype).max // 3], dtype)
            size = self.node("Cast", self.node("Shape", x, start=axis, end=axis + 1), to=code_of(dtype))
            made = self.node("Add", x, self.node("Div", self.node("Mul", size, factor), dtype.type(2)))

            def function(x, factor):
                product = np.array([x.shape[axis]]).astype(dtype) * factor
                return x + (product - np.fmod(product, 2)) // 2

            return self.exactly(made, [x, factor], function)

    # Steps that move elements

    def draw_transpose(self, x, dtype, axis):
        order = self.rng.permutation(len(self.dims(x))).tolist()
        return self.move(self.node("Transpose", x, perm=order), [x], lambda x: x.transpose(order))

    def draw_reshape(self, x, dtype, axis):
        made = self.node("Reshape", x, [0] * min(axis, 2) + [-1, 1])
        return self.move(made, [x], lambda x: x.reshape(*x.shape[: min(axis, 2)], -1, 1))

    def draw_slice(self, x, dtype, axis):
        step = self.pick(2, -1, -3)
        made = self.node("Slice", x, [0 if step > 0 else -1], [step * 2**40], [axis], [step])
        return self.move(made, [x], lambda x: x[(slice(None),) * axis + (slice(None, None, step),)])

    def draw_concat(self, x, dtype, axis):
        parts = [x, self.twin(x)]
        made, rule = self.node("Concat", *parts, axis=axis), monotonic(lambda *xs: np.concatenate(xs, axis))
        return self.follow(made, parts, rule, rounds="maybe")  # what is added to an input may be a cache

    def draw_pad(self, x, dtype, axis):
        mode, widths = (
            self.pick("constant", "edge"),
            [(2, 1) if at == axis else (0, 0) for at in range(len(self.dims(x)))],
        )
        return self.move(self.node("Pad", x, [2, 1], "", [axis], mode=mode), [x], lambda x: np.pad(x, widths, mode))

    def draw_gather(self, x, dtype, axis):
        return self.move(self.node("Gather", x, [-1, 0, 0], axis=axis), [x], lambda x: x.take([-1, 0, 0], axis))

    def draw_scatter(self, x, dtype, axis):
        reduction = self.pick("none", "add", "max", "min", *["mul"] * (not is_float(dtype)))
        updates, op = self.twin(x), self.pick("ScatterElements", "ScatterND")
        axis = 0 if op == "ScatterND" else axis
        size = self.node("Squeeze", self.node("Shape", x, start=axis, end=axis + 1))
        steps = self.node("Range", 0, size, 1)
        if reduction == "none":
            indices = self.node("Sub", -1, steps)
        else:
            indices = self.node("Mod", self.node("Mul", steps, steps), size)
        if op == "ScatterND":
            made = self.node(op, x, self.node("Unsqueeze", indices, [1]), updates, reduction=reduction)
        else:
            indices = self.node("Reshape", indices, [-1] + [1] * (len(self.dims(x)) - axis - 1))
            indices = self.node("Expand", indices, self.node("Shape", x))
            made = self.node(op, x, indices, updates, axis=axis, reduction=reduction)
        follow = self.sums if reduction in ("add", "mul") else self.move
        return follow(made, [x, updates], partial(scattered, reduction, axis))

    # Reductions, and comparisons with them

    def draw_total(self, x, dtype, axis):
        def total(function):
            return lambda x: function(x, axis, x.dtype, keepdims=True)

        op = self.pick("ReduceSum", "CumSum", "ReduceMean" if is_float(dtype) else "ReduceProd")
        if op == "CumSum":
            return self.sums(self.node(op, x, axis), [x], lambda x: x.cumsum(axis, x.dtype))
        function = {"ReduceSum": np.sum, "ReduceMean": np.mean, "ReduceProd": np.prod}[op]
        return self.sums(self.node(op, x, [axis]), [x], total(function), magnitude=total(np.sum))

    def draw_extreme(self, x, dtype, axis):
        op, function = self.pick(("ReduceMax", np.max), ("ReduceMin", np.min))
        rule = monotonic(partial(function, axis=axis, keepdims=True))
        return self.follow(self.node(op, x, [axis]), [x], rule, exact=True)

    def draw_arg_extreme(self, x, dtype, axis):
        (op, function), last = self.pick(("ArgMax", np.argmax), ("ArgMin", np.argmin)), self.pick(0, 1)

        def oracle(x):
            found = function(np.flip(x, axis) if last else x, axis, keepdims=True)
            return x.shape[axis] - 1 - found if last else found

        self.exactly(self.node(op, x, axis=axis, select_last_index=last), [x], oracle, INT64)
        return self.draw_extreme(x, dtype, axis)

    def same_number(self, a, b, dtype):
        equal = self.node("Equal", a, b)
        nans = self.node("And", self.node("IsNaN", a), self.node("IsNaN", b)) if is_float(dtype) else None
        return self.node("Or", equal, nans) if nans else equal

    def draw_own_extreme(self, x, dtype, axis):
        """Statements that hold for any numbers, so `x` need not be an output, which would keep it from fusing."""
        spelling = self.pick("mask", "index", "top", *["gap"] * is_float(dtype))
        side = "Max" if spelling == "top" else self.pick("Max", "Min")  # for TopK, NaN is the largest
        extreme = self.node(f"Reduce{side}", x, [axis])
        if spelling == "mask":
            holds = self.node("ReduceMax", self.same_number(x, extreme, dtype), [axis])
        elif spelling == "gap":  # 0, or NaN from an infinity or a NaN
            gap = self.node(f"Reduce{side}", self.node("Sub", x, extreme), [axis])
            holds = self.node("Not", self.node("Greater", self.node("Abs", gap), dtype.type(0)))
        else:
            if spelling == "top":
                places = self.node("TopK", x, [1], axis=axis, outputs=2)[1]
            else:
                places = self.node(f"Arg{side}", x, axis=axis)
            holds = self.same_number(self.node("GatherElements", x, places, axis=axis), extreme, dtype)
        self.follow(holds, [x], monotonic(lambda x: np.ones_like(x, bool).all(axis, keepdims=True)), BOOL)
        return self.draw_arithmetic(x, dtype, axis)

    def draw_softmax(self, x, dtype, axis):
        if is_float(dtype):
            op = self.pick("Softmax", "LogSoftmax")
            return self.follow(self.node(op, x, axis=axis), [x], softmax(axis, op == "LogSoftmax"))

    def draw_norm(self, x, dtype, axis):
        if is_float(dtype) and isinstance(width := self.dims(x)[-1], int):
            op = self.pick("LayerNormalization", "RMSNormalization")
            made = self.node(op, self.expose(x), np.ones(width, dtype), epsilon=2.0**-10)
            return self.follow(made, [x], normalized(op == "LayerNormalization", 2.0**-10))

    # Products

    def flipped(self, x):
        rank = len(self.dims(x))
        made = self.node("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])
        return self.move(made, [x], lambda x: x.swapaxes(-1, -2))

    def product(self, a, b):
        return self.sums(self.node("MatMul", a, b), [a, b], partial(np.einsum, "...ij,...jk->...ik"))

    def is_narrow(self, x):
        return max(math.prod(shape[:-1]) * shape[-2] for shape in self.shapes[x]) <= MOST_ELEMENTS

    def draw_product(self, x, dtype, axis):
        if is_float(dtype) or dtype.itemsize >= 4:
            if isinstance(depth := self.dims(x)[-1], int):
                return self.product(x, self.weight((depth, self.pick(1, 6, 19)), dtype, odd=self.rng.random() < 0.1))
            return self.is_narrow(x) and self.product(x, self.flipped(self.twin(x)))

    def draw_attention(self, x, dtype, axis):
        if is_float(dtype) and self.is_narrow(x):
            scores = self.product(x, self.flipped(self.twin(x)))
            scores = self.draw_arithmetic(scores, dtype, -1)
            weights = self.follow(self.node("Softmax", scores), [scores], softmax(-1, False))
            return self.product(weights, self.twin(x))

    def draw_blocked_product(self, x, dtype, axis):
        if not is_float(dtype) or dtype == np.float64 or not isinstance(depth := self.dims(x)[-1], int):
            return None
        bits, width, size = self.pick(2, 4, 4, 8), self.pick(1, 5, 20), self.pick(16, 32)
        blocks, shifts = -(-depth // size), np.arange(0, 8, bits)

        def packed(codes):
            codes = np.pad(codes, [(0, 0)] * (codes.ndim - 1) + [(0, -codes.shape[-1] % len(shifts))])
            return (codes.reshape(*codes.shape[:-1], -1, len(shifts)) << shifts).sum(-1).astype(np.uint8)

        codes, zeros = (
            self.rng.integers(2**bits, size=(width, blocks, size)),
            self.rng.integers(2**bits, size=(width, blocks)),
        )
        scales = (self.rng.normal(size=(width, blocks)) / 2**bits).astype(dtype)
        given = self.pick([], [packed(zeros)], [zeros.astype(dtype)])
        centred = codes - (zeros[..., None] if given else 2 ** (bits - 1))
        weight = self.constant((centred * scales[..., None].astype(np.float64)).reshape(width, -1)[:, :depth].T)
        attrs = dict(domain="com.microsoft", K=depth, N=width, bits=bits, block_size=size)
        made = self.node("MatMulNBits", x, packed(codes), scales, *given, **attrs)
        return self.sums(made, [x, weight], partial(np.einsum, "...j,jk->...k"))

    # Windows

    def filters(self, x):
        """A window, a count of groups, and the shape of the weights."""
        channels, window = self.dims(x)[1], self.window(x)
        group = self.pick(1, 1, channels, math.gcd(channels, 2))
        return window, group, (group * self.pick(1, 2, 17 if group < 3 else 1), channels // group, *window.kernel)

    def draw_conv(self, x, dtype, axis):
        if is_float(dtype) and self.has_channels(x):
            window, group, shape = self.filters(x)
            w, bias = self.weight(shape, dtype), self.weight(shape[:1], dtype)
            return self.sums(
                self.node("Conv", x, w, bias, group=group, **window.attrs()),
                [x, w, bias],
                lambda x, w, bias: windows.conv(window, group, x, w) + bias.reshape(-1, *[1] * (x.ndim - 2)),
            )

    def draw_conv_transpose(self, x, dtype, axis):
        if is_float(dtype) and self.has_channels(x) and max(map(math.prod, self.shapes[x])) < MOST_ELEMENTS / 8:
            window, group, (filters, channels, *kernel) = self.filters(x)
            w = self.weight((channels * group, filters // group, *kernel), dtype)
            made = self.node("ConvTranspose", x, w, group=group, strides=window.strides, dilations=window.dilations)
            return self.sums(made, [x, w], partial(windows.conv_transpose, window, group))

    def draw_average_pool(self, x, dtype, axis):
        if is_float(dtype) and len(self.dims(x)) > 2:
            window, padded = self.window(x, self.pick(False, True)), self.pick(0, 1)
            made = self.node("AveragePool", x, count_include_pad=padded, ceil_mode=window.ceil_mode, **window.attrs())
            average = partial(windows.average_pool, window, padded)
            return self.sums(made, [x], average, magnitude=lambda x: window.taps(x, 0).sum(-1))

    def draw_max_pool(self, x, dtype, axis):
        if not (is_float(dtype) or dtype in BYTES) or len(self.dims(x)) < 3:
            return None
        window, indices = self.window(x, self.pick(False, True)), self.pick(None, "checked", "followed")
        made = self.node("MaxPool", x, ceil_mode=window.ceil_mode, outputs=2, **window.attrs())
        if indices == "checked":
            self.exactly(made[1], [x], partial(windows.max_pool_indices, window), INT64)
        elif indices == "followed":
            holds = self.same_number(self.node("Gather", self.node("Reshape", x, [-1]), made[1]), made[0], dtype)
            self.follow(holds, [x], monotonic(lambda x: np.ones_like(windows.max_pool(window, x), bool)), BOOL)
        else:
            self.nodes[-1].output.pop()
        return self.follow(made[0], [x], monotonic(partial(windows.max_pool, window)), exact=True)

    def draw_grid_sample(self, x, dtype, axis):
        if is_float(dtype) and len(self.dims(x)) == 4 and self.dims(x)[0] == self.dims("grid")[0]:
            how = self.pick("linear", "nearest"), self.pick("zeros", "border", "reflection"), self.pick(0, 1)
            made = self.node("GridSample", x, "grid", **dict(zip(["mode", "padding_mode", "align_corners"], how)))

            def rule(dtype, x, grid):
                sample = partial(windows.grid_sample, *how, grid=grid.low)
                return (monotonic if how[0] == "nearest" else summing)(sample)(dtype, x)

            return self.follow(made, [x, "grid"], rule)

    def draw_stft(self, x, dtype, axis):
        if not is_float(dtype):
            return None
        window, step = self.weight((self.pick(4, 7, 16),), dtype), self.pick(3, 8)
        signal = self.node("Pad", self.node("Reshape", x, [0, -1, 1]), [0, *self.dims(window)], "", [1])

        def spectrum(x, window):
            bins = np.fft.rfft(windows.frames(x.reshape(len(x), -1), window, step))
            return np.stack([bins.real, bins.imag], -1) + 0 * magnitude(x, window)  # a NaN may reach any bin

        def magnitude(x, window):
            return windows.frames(x.reshape(len(x), -1), window, step).sum(-1)[..., None, None]

        made = self.node("STFT", signal, step, window)
        return self.sums(made, [x, window], spectrum, magnitude=magnitude, finite_only=True)

    # Quantised chains

    def quantize(self, x):
        dtype, to = self.dtypes[x], self.pick(*BYTES, *BYTES, *INTEGERS[2:4])
        scale, zero = self.constant(self.pick(0.5, 0.1, 0.02, -0.25), dtype), self.weight((), to)

        def function(x, scale, zero):
            return quantized((x / scale).astype(np.float32).astype(computed_in(dtype)).astype(np.float64), zero)

        reads = [x, scale, zero]
        return self.follow(self.node("QuantizeLinear", *reads), reads, monotonic(function), to, exact=True)

    def dequantize(self, x, dtype, axis=None):
        """With a scale for each slice of `axis`, if that is given."""
        dims = self.dims(x)
        shape, trailing = ((), ()) if axis is None else ((dims[axis],), (1,) * (len(dims) - axis - 1))
        scale = self.constant(self.rng.choice([2**-7, 0.013, -0.02], shape), dtype)
        reads = [x, scale, self.weight(shape, self.dtypes[x])]

        def function(x, scale, zero):
            return (x.astype(np.float64) - zero.reshape(shape + trailing)) * scale.reshape(shape + trailing)

        made = self.node("DequantizeLinear", *reads, axis=axis or 0)
        return self.follow(made, reads, monotonic(function), dtype, rounds="maybe" if x in self.weights else "no")

    def as_bytes(self, x):
        x = self.quantize(x) if self.dtypes[x] in FLOATS[:3] else x
        return x if self.dtypes[x] in BYTES else None

    def draw_quantized_layer(self, x, dtype, axis):
        """As quantisers write it: floats between DequantizeLinear and QuantizeLinear."""
        floats = dtype if is_float(dtype) else FLOAT32
        if not (x := self.as_bytes(x)):
            return None
        y, dims, layer = self.dequantize(x, floats), self.dims(x), self.pick("conv", "product", "other")
        if layer == "conv" and self.has_channels(x):
            window, group, shape = self.filters(x)
            w = self.dequantize(self.weight(shape, self.pick(*BYTES)), floats, self.pick(None, 0))
            made = self.node("Conv", y, w, group=group, **window.attrs())
            y = self.sums(made, [y, w], partial(windows.conv, window, group))
        elif layer != "other" and isinstance(dims[-1], int):
            y = self.product(
                y, self.dequantize(self.weight((dims[-1], 7), self.pick(*BYTES)), floats, self.pick(None, 1))
            )
        else:
            y = self.pick(self.draw_max_pool, self.draw_gather, self.draw_arithmetic)(y, floats, axis) or y
        return self.dequantize(self.quantize(y), floats) if self.pick(False, True) else y

    def draw_quantized_weights(self, x, dtype, axis):
        if dtype in FLOATS[:3] and isinstance(depth := self.dims(x)[-1], int):
            return self.product(
                x, self.dequantize(self.weight((depth, 9), self.pick(*BYTES)), dtype, self.pick(None, 1))
            )

    def draw_integer_layer(self, x, dtype, axis):
        """Its scales are powers of two, so even ties are exact."""
        if not (x := self.as_bytes(x)):
            return None
        if self.has_channels(x) and self.pick(False, True):
            window, group, shape = self.filters(x)
            op, attrs, sums = "Conv", dict(group=group, **window.attrs()), partial(windows.conv, window, group)
            w = self.weight(shape, self.pick(*BYTES))
        else:
            op, attrs, sums, depth = "MatMul", {}, operator.matmul, self.dims(x)[-1]
            if not (isinstance(depth, int) or self.is_narrow(x)):
                return None
            w = self.weight((depth, 5), self.pick(*BYTES)) if isinstance(depth, int) else self.flipped(x)
        reads = [x, w, self.weight((), self.dtypes[x]), self.weight((), self.dtypes[w])]

        def function(x, w, x_zero, w_zero):
            return sums(x.astype(np.int32) - x_zero, w.astype(np.int32) - w_zero)

        if self.pick(False, True):
            return self.exactly(self.node(f"{op}Integer", *reads, **attrs), reads, function, INT32)
        zero, one, scale = self.draw((), self.dtypes[x]), np.float32(1), np.float32(self.pick(4, 512))
        made = self.node(f"QLinear{op}", x, one, reads[2], w, one, reads[3], scale, zero, **attrs)
        return self.exactly(made, reads, lambda *given: quantized(function(*given) / scale, zero))

    def draw_dynamic_quantize(self, x, dtype, axis):
        if dtype != FLOAT32:
            return None
        x = self.tamed(x, -100)

        def results(x):
            x = x.astype(np.float32)
            low, high = x.min(initial=0), x.max(initial=0)
            scale = (high - low) / np.float32(255) if high > low else np.float32(1)
            zero = quantized(-low / scale, np.uint8(0))
            return quantized(x / scale, zero), np.float64(scale), zero

        made = self.node("DynamicQuantizeLinear", x, outputs=3)
        for at, to in enumerate([BYTES[1], FLOAT32, BYTES[1]]):
            self.exactly(made[at], [x], lambda x, at=at: results(x)[at], to)
        return made[0]
