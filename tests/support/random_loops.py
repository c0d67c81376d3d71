"""Random loops and branches over tensors whose length depends on data. All values are small whole numbers, so every
runtime takes the same branches."""

import itertools
import random

import numpy as np
from onnx import parser

WIDTH = 3


class Writer:
    """A value is float[any, WIDTH], or its transpose if `axis` is 1. An integer is int64[1]."""

    def __init__(self, seed):
        self.pick, self.names = random.Random(seed), map("v{}".format, itertools.count())
        self.axis, self.lines = self.pick.randrange(2), []

    def op(self, op, *inputs, outputs=1):
        names = [next(self.names) for _ in range(outputs)]
        inputs = [x if isinstance(x, str) else self.op(f"Constant<value = int64[1] {{{x}}}>") for x in inputs]
        self.lines.append(f"{', '.join(names)} = {op}({', '.join(inputs)})")
        return names[0] if outputs == 1 else names

    def graph(self, inputs, write):
        outer, self.lines = self.lines, []
        outputs = [self.op("Identity", name) for name in write()]
        text, self.lines = "\n".join(self.lines), outer
        return f"{next(self.names)}({inputs}) => ({', '.join(outputs)}) {{\n{text} }}"

    def recent(self, names):
        return names[-min(int(self.pick.expovariate(0.4)) + 1, len(names))]

    def length(self, x):
        return self.op("Gather", self.op("Shape", x), self.axis)

    def integer(self, values, integers):
        match self.pick.randrange(6):
            case 0:
                return self.op("Identity", self.pick.choice([0, 1, 2, -1, -2, 2**63 - 1, -9]))
            case 1:
                return self.length(self.recent(values))
            case 2:
                total = self.op("ReduceSum", self.op("Reshape", self.total(values), -1))
                return self.op("Sub", self.op("Mod", self.op("Cast<to = 7>", total), 7), 2)
            case 3:
                return self.op(self.pick.choice(["Add", "Sub"]), self.recent(integers), self.pick.randint(1, 3))
        return self.recent(integers)

    def total(self, values):
        return self.op("ReduceSum", self.recent(values), self.axis)

    def condition(self, values, integers):
        if self.pick.random() < 0.3:
            return self.op("Greater", self.length(self.recent(values)), self.pick.randrange(4))
        return self.op(
            "Less", self.op("Mod", self.op("Abs", self.integer(values, integers)), 3), self.pick.randint(1, 2)
        )

    def few(self, values, integers):
        """Up to three rows."""
        if self.pick.random() < 0.5:
            return self.op("Mod<fmod = 1>", self.total(values), "five")
        start = self.op("Mod", self.integer(values, integers), 9) if self.pick.random() < 0.5 else self.recent(integers)
        return self.op("Slice", self.recent(values), start, self.op("Add", start, self.pick.randint(1, 3)), self.axis)

    def value(self, values, integers, depth, x=None):
        x, axis = x or self.recent(values), self.axis
        match self.pick.randrange(15 if depth < 3 else 11):
            case 0 | 1 | 2:
                parts = [x, self.few(values, integers)]
                return [self.op(f"Concat<axis = {axis}>", *parts[:: self.pick.choice([1, 1, 1, -1])])]
            case 3:
                step = self.pick.choice([1, 1, 2, -1, -2])
                start, end = (self.op("Min", self.integer(values, integers), 2**40) for _ in range(2))
                return [self.op("Slice", x, start, end, axis, step)]
            case 4:
                return [self.op("Slice", x, *self.pick.choice([(1, 2**63 - 1), (-3, 2**31 - 1), (0, -1)]), axis)]
            case 5:
                mask = self.op("Greater", self.op("ReduceSum<keepdims = 0>", x, 1 - axis), "zero")
                if self.pick.random() < 0.5:
                    return [self.op(f"Compress<axis = {axis}>", x, mask)]
                return [self.op(f"Gather<axis = {axis}>", x, self.op("Squeeze", self.op("NonZero", mask), 0))]
            case 6:
                return [self.op("Mod<fmod = 1>", self.op("Add", x, self.total(values)), "five")]
            case 7:
                return [self.op("Mod<fmod = 1>", self.op("MatMul", *[x, "w"][:: 1 - 2 * axis]), "five")]
            case 8:
                count = self.op("Squeeze", self.op("Mod", self.integer(values, integers), 4))
                steps = self.op("Cast<to = 1>", self.op("Range", "none", count, "one"))
                return [self.op("Sub", self.op("Unsqueeze", steps, 1 - axis), "fill")]
            case 9:
                return [self.op("Neg", x)]
            case 10:
                return [x]
            case 11 | 12 | 13:
                return self.branch(values, integers, depth, [x])
        return self.loop(values, integers, depth)

    def grow(self, values, integers, depth, state):
        """The next value of each of `state`."""
        values, results = [*values, *state], []
        for x in state:
            for _ in range(self.pick.choice([0, 1, 1, 1, 2])):
                values += self.value(values, integers, depth, x if self.pick.random() < 0.8 else None)
                x = values[-1]
            results.append(x)
        return results

    def branch(self, values, integers, depth, state):
        state = state + [self.recent(values)] * self.pick.randrange(2)
        first, second = (self.graph("", lambda: self.grow(values, integers, depth + 1, state)) for _ in range(2))
        op = f"If<then_branch = {first}, else_branch = {second}>"
        results = self.op(op, self.condition(values, integers), outputs=len(state))
        return (results if len(state) > 1 else [results])[::-1]

    def loop(self, values, integers, depth):
        trip, going, counter, items, *state = (next(self.names) for _ in range(4 + self.pick.randint(1, 3)))

        def body():
            own = [*integers, counter, self.op("Unsqueeze", trip, 0)]
            if self.pick.random() < 0.3:
                results = [self.branch(values + state, own, depth + 1, [x])[-1] for x in state]
            else:
                results = self.grow(values, own, depth + 1, state)
            if self.pick.random() < 0.15:
                self.pick.shuffle(results)
            seen = [*values, *state, *results]
            more = going if self.pick.random() < 0.5 else self.op("Squeeze", self.condition(seen, own))
            item = self.total(seen)
            if not depth:  # an inner loop's list may have no reader, and then its items must be alike to be compiled
                item = self.op(f"Concat<axis = {self.axis}>", self.few(seen, own), item)
            longer = self.op("SequenceInsert", items, item)
            return more, self.op("Add", counter, 1), longer, *results, self.total(seen)

        inputs = f"int64 {trip}, bool {going}, {counter}, {items}, {', '.join(state)}"
        op = f"Loop<body = {self.graph(inputs, body)}>"
        trips = self.op("Add", self.op("Mod", self.integer(values, integers), 3), 1) if depth else "n"
        first = [
            self.integer(values, integers),
            self.op("SequenceConstruct", "fill"),
            *(self.recent(values) for _ in state),
        ]
        first[0] = self.op("Mod", first[0], 3)
        _, listed, *last, rows = self.op(op, self.op("Squeeze", trips), "yes", *first, outputs=len(state) + 3)
        rows = self.op("Reshape", rows, "matrix")
        rows = self.op("Transpose", rows) if self.axis else rows
        return [self.op(f"ConcatFromSequence<axis = {self.axis}>", listed), rows, *last]


def random_loop(seed):
    """A model, and inputs for it."""
    writer, rng = Writer(seed), np.random.default_rng(seed)

    def write():
        values, integers = ["x", "z"], ["k"]
        for _ in range(writer.pick.randrange(3)):
            values += writer.value(values, integers, 1)
        results = writer.loop(values, integers, 0)
        return results + writer.value(results, integers, 2)

    def oriented(*shape):
        return shape[:: 1 - 2 * writer.axis]

    def tensor(length):
        return rng.integers(-4, 5, oriented(length, WIDTH)).astype(np.float32)

    dims = [",".join(map(str, oriented(length, WIDTH))) for length in ("A", "B", 1)]
    graph = writer.graph(f"float[{dims[0]}] x, float[{dims[1]}] z, int64[1] n, int64[1] k", write)
    weights = f"""<float five = {{5}}, float zero = {{0}}, int64 none = {{0}}, int64 one = {{1}}, bool yes = {{1}},
        float[{dims[2]}] fill = {{1, -2, 3}}, int64[2] matrix = {{-1, {WIDTH}}},
        float[3,3] w = {{1, 0, 2, -1, 1, 0, 0, 3, 1}}>"""
    model = parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> ' + graph.replace(" {\n", f" {weights} {{\n", 1)
    )
    cases = [(9, 2, 5, 1), (6, 1, 7, 0), (3, 4, 1, 2), (1, 0, 4, -1), (12, 3, 6, 4)]
    return model, [{"x": tensor(a), "z": tensor(b), "n": np.array([n]), "k": np.array([k])} for a, b, n, k in cases]
