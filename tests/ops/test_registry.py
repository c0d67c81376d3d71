"""What an op declares at its function: shared attributes, the values that it covers, and its shape rule."""

from typing import Literal

import numpy as np
import pytest
from support import DEVICE, make_model, node, normal

import onnxops
from onnxops.ops import equations_of
from onnxops.registry import OPS, Attributes, Form, Op

X = {"x": normal(1, 2, 5, 5)}


class Line(Attributes):
    slope: float
    offset: float = 1.0
    order: Literal[1] = 1


def line(x, *, attrs: Line, sign: int = 1):
    return sign * (attrs.slope * x + attrs.offset)


@pytest.fixture
def load_line(monkeypatch):
    monkeypatch.setitem(OPS, ("", "Affine"), {1: Op(line)})
    return lambda **attrs: onnxops.load(make_model([node("Affine", ["x"], **attrs)], X), device=DEVICE, cache=False)


def test_a_dataclass_gets_its_attributes_and_keeps_its_defaults(load_line):
    (y,) = load_line(slope=3.0, sign=-1).arrays(X).values()
    np.testing.assert_allclose(y, -(3 * X["x"] + 1), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("attrs", "error", "message"),
    [
        (dict(slope=3.0, slop=1.0), onnxops.UnsupportedError, "attribute 'slop' of Affine"),
        (dict(slope=3.0, attrs=1), onnxops.UnsupportedError, "attribute 'attrs' of Affine"),
        (dict(slope=3.0, order=2), onnxops.UnsupportedError, "this order of Affine"),
        (dict(offset=3.0), onnxops.ModelError, "slope"),
    ],
)
def test_a_node_that_does_not_fit_the_dataclass_is_refused_at_load(load_line, attrs, error, message):
    with pytest.raises(error, match=message):
        load_line(**attrs)


def test_a_form_takes_the_attributes_together_or_apart():
    def apart(x, *, slope, offset, order, sign):
        return slope, offset, sign

    def together(x, *, attrs: Line, sign):
        return attrs.slope, attrs.offset, sign

    for function in apart, together:
        assert Form(function).bind(Op(line), None, [0], {"slope": 3}, None)() == (3, 1, 1)


@pytest.mark.parametrize(("custom", "shape"), [((), (1, 2, 5, 5)), (["Relu"], None), (["ai.onnx:Relu"], None)])
def test_a_users_op_does_not_borrow_the_shape_rule_of_its_name(custom, shape):
    definition = onnxops.load(make_model([node("Relu", ["x"])], X), device=DEVICE)._instance.definition
    (known,) = equations_of(definition, custom).outputs.values()
    assert known.shape == shape
