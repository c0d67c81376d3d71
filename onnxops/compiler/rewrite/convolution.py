"""Merges per-channel arithmetic after a convolution into its weights and bias.

The new weights are nodes on the old ones, not numbers, so they follow an update of the weights.
"""

from __future__ import annotations

from functools import partial

import numpy as np

from ...parse.graph import Node
from ...system.records import record
from .pattern import Applied, Either, Match, Rule

_CONV = Either(Applied("Conv", "x", "weight", name="conv"), Applied("ConvTranspose", "x", "weight", name="conv"))


@record()
class _Layer:
    node: Node
    shape: tuple[int, ...]  # of its weight
    dtype: np.dtype
    channels: int
    bias: str | np.ndarray


def _layer(match: Match, *operands: str) -> _Layer | None:
    """The matched convolution, if it can take in `operands`. Half-precision weights would be rounded twice."""
    node, shape, dtype = match.node(match["conv"]), match.shape(match["weight"]), match.dtype(match["weight"])
    if not match.read_once(match["conv"]) or shape is None or len(shape) < 3 or 0 in shape:
        return None
    if dtype is None or dtype not in (np.float32, np.float64):
        return None
    if any(match.shape(match[key]) is None or match.dtype(match[key]) != dtype for key in operands):
        return None
    group = node.attrs.get("group", 1)
    if group < 1 or shape[0] % group:
        return None
    if any(node.inputs[2:]) and not match.moderate(node.inputs[2]):
        return None
    if match.has_exact_filter(match["weight"]):
        return None
    channels = shape[0] if node.op == "Conv" else shape[1] * group
    return _Layer(node, shape, dtype, channels, node.inputs[2] if any(node.inputs[2:]) else np.zeros(channels, dtype))


def _scaled_weight(match: Match, layer: _Layer, scale: str) -> str:
    """`scale` is a vector with an element for each channel, or one for all."""
    if layer.node.op == "Conv":
        return match.emit("Mul", match["weight"], match.emit("Reshape", scale, [-1] + [1] * (len(layer.shape) - 1)))
    group = layer.node.attrs.get("group", 1)
    weight = match.emit("Reshape", match["weight"], [group, layer.shape[0] // group, layer.shape[1], -1])
    scale = match.emit("Mul", scale, np.ones(layer.channels, layer.dtype))
    scaled = match.emit("Mul", weight, match.emit("Reshape", scale, [group, 1, -1, 1]))
    return match.emit("Reshape", scaled, list(layer.shape))


def _merge_batch_norm(match: Match) -> str | None:
    operands, attrs = ("scale", "shift", "mean", "variance"), match.root.attrs
    training = attrs.get("training_mode", 0) if match.root.version >= 7 else not attrs.get("is_test", 0)
    layer = _layer(match, *operands)
    if not layer or training or any(match.shape(match[key]) != (layer.channels,) for key in operands):
        return None
    variance = match.emit("Add", match["variance"], np.array(attrs.get("epsilon", 1e-5), layer.dtype))
    scale = match.emit("Div", match["scale"], match.emit("Sqrt", variance))
    if not match.moderate(match["weight"], scale, match["mean"], match["shift"]):
        return None
    bias = match.emit("Add", match.emit("Mul", match.emit("Sub", layer.bias, match["mean"]), scale), match["shift"])
    return match.emit(layer.node.op, match["x"], _scaled_weight(match, layer, scale), bias, **layer.node.attrs)


def _merge_arithmetic(op: str, match: Match) -> str | None:
    layer, shape = _layer(match, "operand"), match.shape(match["operand"])
    if not layer or shape is None or len(shape) > len(layer.shape):
        return None
    batch, channels, *spatial = (1,) * (len(layer.shape) - len(shape)) + shape
    if channels not in (1, layer.channels) or any(size != 1 for size in (batch, *spatial)):
        return None
    if not match.moderate(match["weight"], match["operand"]):
        return None
    vector = match.emit("Reshape", match["operand"], [-1])
    weight = _scaled_weight(match, layer, vector) if op == "Mul" else match["weight"]
    return match.emit(layer.node.op, match["x"], weight, match.emit(op, layer.bias, vector), **layer.node.attrs)


RULES = (
    Rule(
        "conv + batch norm",
        Applied("BatchNormalization", _CONV, "scale", "shift", "mean", "variance"),
        _merge_batch_norm,
    ),
    Rule("conv + scale", Applied("Mul", _CONV, "operand"), partial(_merge_arithmetic, "Mul")),
    Rule("conv + bias", Applied("Add", _CONV, "operand"), partial(_merge_arithmetic, "Add")),
)
