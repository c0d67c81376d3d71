"""Adding a tensor library needs no edit in ops/: a kind with nothing but the protocol passes ONNX's node cases."""

import operator

import numpy as np
import pytest
from support.older import needs_new_onnx

from devtools import conformance
from onnxops.arguments.interface import Interface
from onnxops.evaluators.draws import Draws
from onnxops.evaluators.on_arrays import ArrayWalk
from onnxops.ops import Operators
from onnxops.parse.dtypes import NATIVE
from onnxops.primitives.protocol import Declined, Kind, register
from onnxops.runner import read
from onnxops.system.source import resolve
from onnxops.tensors.arrays import ARRAYS
from onnxops.tensors.scalars import keeping_its_type


class Box:
    """A tensor with only what the protocol promises. numpy cannot look inside."""

    __array_ufunc__ = None

    def __init__(self, array):
        self._array, self.shape, self.ndim = np.asarray(array), array.shape, array.ndim

    def __array__(self, *args, **options):
        raise AssertionError("an op handed a tensor to numpy")

    def __bool__(self):
        raise AssertionError("an op took a tensor for a truth value")

    def __eq__(self, other):
        raise AssertionError("an op used == on a tensor")

    def reshape(self, shape):
        assert isinstance(shape, tuple | list)
        return Box(self._array.reshape(shape))

    def __getitem__(self, index):
        pieces = index if isinstance(index, tuple) else (index,)
        assert all(piece is None or piece is ... or isinstance(piece, int | slice) for piece in pieces)
        return Box(self._array[index])


def unboxed(value):
    if isinstance(value, list | tuple):
        return type(value)(map(unboxed, value))
    return keeping_its_type(value._array) if isinstance(value, Box) else value


def boxed(value):
    if isinstance(value, list):
        return list(map(boxed, value))
    return Box(value) if isinstance(value, np.ndarray | np.generic) and value.dtype in NATIVE else value


def on_boxes(function):
    return lambda *args: boxed(function(*unboxed(args)))


for name in "add sub mul truediv floordiv mod lshift rshift lt gt le ge and or xor neg invert".split():
    function = on_boxes(getattr(operator, f"__{name}__"))
    setattr(Box, f"__{name}__", function)
    setattr(Box, f"__r{name}__", lambda a, b, function=function: function(b, a))


class Boxes(Kind):
    types = (Box,)

    def dtype(self, x):
        return x._array.dtype

    def constant(self, array, beside):
        return boxed(array)

    def read(self, x):
        return x._array

    def cast(self, x, dtype):
        if dtype not in NATIVE:
            raise Declined
        return Box(x._array.astype(dtype))


for name in "apply permute expand unfold concat pad take take_along put reduce accumulate matmul top_indices".split():
    setattr(Boxes, name, staticmethod(on_boxes(getattr(ARRAYS, name))))
register(Boxes())


class BoxWalk(ArrayWalk):
    def compute(self, node, args, run_body=None):
        op, args, results = self.operators[node], boxed(list(args)), None
        if not (op.host_only or self.belongs_on_host(node, args)):
            with np.errstate(all="ignore"):
                results = self.apply(node, args, [op], lambda form: boxed, run_body)
        return super().compute(node, args, run_body) if results is None else results


@needs_new_onnx
@pytest.mark.parametrize("part", range(4))
def test_a_new_kind_of_tensor_passes_the_node_cases(part):
    known, failures, on_boxes = conformance.known_failures(), {}, 0
    cases = [case for name, case in conformance.load_suite("node").items() if (name, "walk") not in known]
    cases = [case for case in cases if "_expanded" not in case.name][part::4]  # the others repeat the same few ops
    for case in cases:
        operators = Operators()
        definition = read(resolve(case.model, None), operators)
        interface = Interface(definition)
        for inputs, outputs in case.data_sets:
            walk = BoxWalk(definition.graph, operators, definition.weights, Draws(None))
            try:
                results = walk.call(interface, list(inputs), interface.outputs)
                conformance.compare(list(results.values()), outputs, case.rtol, case.atol)
            except Exception as error:
                failures[case.name] = str(error)[:200]
            on_boxes += walk.placement["walk"] > 0
    assert not failures
    assert on_boxes > 0.8 * len(cases)
