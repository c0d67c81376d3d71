"""Moves work from between DequantizeLinear and QuantizeLinear onto the 8-bit values themselves.

The results are standard ops on the old scales and zero points, so they follow an update of those.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from ...parse import dtypes
from .pattern import Applied, Either, Match, Rule

MAX_DEPTH = 2**31 // 255**2  # a longer sum of products might not fit an int32
MAX_BLOCKED_DEPTH = 12288  # the kernel of MatMulNBits takes this much on every CPU
_BLOCK_SIZE = 128  # where the model has one scale for a whole column
_CODE_BITS = {f"{sign}int{bits}": bits for sign in ("", "u") for bits in (2, 4, 8)}
_X = Applied("DequantizeLinear", name="x")
_WEIGHT = Applied("DequantizeLinear", "stored", name="weight")


@dataclass(frozen=True)
class _Quantized:
    values: str
    scale: str
    zero: str
    dtype: np.dtype


def _quantized(match: Match, key: str, shape: tuple[int, ...] = (), axis: int = 0) -> _Quantized | None:
    """The operands of a DequantizeLinear from 8 bits to float32. It may have a scale for each slice of `axis`."""
    node = match.node(match[key])
    values, scale, zero = (*node.inputs, "")[:3]
    dtype, scales = match.dtype(zero or values), match.shape(scale)
    if dtype is None or dtype not in (np.int8, np.uint8) or match.dtype(scale) != dtypes.FLOAT32:
        return None
    if scales is None or node.attrs.get("block_size") or node.attrs.get("output_dtype", 0) > 1:
        return None
    per_slice = shape and scales == (shape[axis],) and node.attrs.get("axis", 1) in (axis, axis - len(shape))
    if not (per_slice or scales in ((), (1,))) or zero and match.shape(zero) not in (scales, (), (1,)):
        return None
    return _Quantized(values, scale, zero, dtype) if match.moderate(scale) else None


def _scaled(match: Match, sums: str, x: _Quantized, weight: _Quantized, trailing: int = 0) -> str:
    scale = match.emit("Reshape", match.emit("Mul", x.scale, weight.scale), [-1] + [1] * trailing)
    return match.emit("Mul", match.emit("Cast", sums, to=1), scale)


def _integer_conv(match: Match) -> str | None:
    shape = match.shape(match["stored"])
    if shape is None or len(shape) < 3 or math.prod(shape[1:]) > MAX_DEPTH:
        return None
    x, weight, trailing = _quantized(match, "x"), _quantized(match, "weight", shape, 0), len(shape) - 2
    bias = "".join(match.root.inputs[2:3])
    if not x or not weight or bias and match.shape(bias) != shape[:1]:
        return None
    sums = match.emit("ConvInteger", x.values, weight.values, x.zero, weight.zero, **match.root.attrs)
    y = _scaled(match, sums, x, weight, trailing)
    return match.emit("Add", y, match.emit("Reshape", bias, [-1] + [1] * trailing)) if bias else y


def _integer_product(match: Match) -> str | None:
    shape, attrs = match.shape(match["stored"]), match.root.attrs
    columns = 0 if attrs.get("transB") else 1
    if shape is None or len(shape) != 2 or shape[1 - columns] > MAX_DEPTH:
        return None
    x, weight = _quantized(match, "x"), _quantized(match, "weight", shape, columns)
    bias = "".join(match.root.inputs[2:3])
    if not x or not weight or attrs.get("transA") or attrs.get("alpha", 1) != 1 or attrs.get("beta", 1) != 1:
        return None
    if bias and match.shape(bias) not in ((), (1,), (shape[columns],), (1, shape[columns])):
        return None
    right = weight.values if columns else match.emit("Transpose", weight.values)
    y = _scaled(match, match.emit("MatMulInteger", x.values, right, x.zero, weight.zero), x, weight)
    return match.emit("Add", y, bias) if bias else y


def _blocked_product(match: Match) -> str | None:
    """Keeps the weights of a float product as small as the model stores them."""
    node, shape, dtype = match.node(match["weight"]), match.shape(match["stored"]), match.dtype(match["stored"])
    scale, zero = (*node.inputs, "")[1:3]
    bits = _CODE_BITS.get(dtype.name) if dtype is not None else None
    if not bits or shape is None or len(shape) != 2 or not 0 < shape[0] <= MAX_BLOCKED_DEPTH or not shape[1]:
        return None
    if match.dtype(scale) not in (dtypes.FLOAT32, *dtypes.HALVES) or node.attrs.get("output_dtype"):
        return None
    axis, size = node.attrs.get("axis", 1), node.attrs.get("block_size") or _BLOCK_SIZE
    blocks = [-(-shape[0] // size), shape[1]]
    if node.attrs.get("block_size"):
        fitting = [tuple(blocks)] if axis in (0, -2) and size > 0 and size % 16 == 0 else []
    else:
        fitting = [(), (1,), shape[1:]] if axis in (1, -1) else [(), (1,)]
    if match.shape(scale) not in fitting or zero and (match.shape(zero) not in fitting or match.dtype(zero) != dtype):
        return None
    if not match.moderate(scale):
        return None
    codes = match.emit("BlockCodes", match["stored"], domain="onnxops", bits=bits, multiple=size)
    if zero or dtype is not None and dtype.name.startswith("u"):
        zeros = match.emit("Expand", zero or np.zeros((), dtype), blocks)
        zero = match.emit("BlockCodes", zeros, domain="onnxops", bits=bits, multiple=8 // bits)
    scale = match.emit("Transpose", match.emit("Expand", scale, blocks))
    return match.emit(
        "MatMulNBits",
        match["input"],
        codes,
        scale,
        zero,
        domain="com.microsoft",
        K=shape[0],
        N=shape[1],
        bits=bits,
        block_size=size,
    )


def _integer_max_pool(match: Match) -> str | None:
    """A negative scale reverses the order, as does flipping every bit."""
    x, attrs = _quantized(match, "x"), match.root.attrs
    may_be_all_padding = (
        max(attrs.get("pads") or [0]) >= min(attrs.get("kernel_shape") or [0]) or max(attrs.get("dilations") or [1]) > 1
    )
    if not x or may_be_all_padding:
        return None
    negative = match.emit("Less", x.scale, np.zeros((), np.float32))
    flip = match.emit("Where", negative, ~np.zeros((), x.dtype), np.zeros((), x.dtype))
    pooled = match.emit("MaxPool", match.emit("BitwiseXor", x.values, flip), **attrs)
    return match.emit("DequantizeLinear", match.emit("BitwiseXor", pooled, flip), x.scale, x.zero)


def _gather_first(match: Match) -> str | None:
    if not (table := _quantized(match, "x")):
        return None
    rows = match.emit("Gather", table.values, match["indices"], **match.root.attrs)
    return match.emit("DequantizeLinear", rows, table.scale, table.zero)


def _quantize_first(match: Match) -> str | None:
    """Then the parts are joined as bytes, and each can be quantised by the kernel that makes it."""
    joined, parameters = match.node(match["joined"]), match.root.inputs[1:]
    if not match.read_once(match["joined"]) or not match.root.attrs.keys() <= {"axis"}:
        return None
    if not all(match.shape(name) in ((), (1,)) for name in parameters if name):
        return None
    return match.emit("Concat", *(match.emit("QuantizeLinear", x, *parameters) for x in joined.inputs), **joined.attrs)


RULES = (
    Rule("integer conv", Applied("Conv", _X, _WEIGHT), _integer_conv),
    Rule("integer product", Either(Applied("MatMul", _X, _WEIGHT), Applied("Gemm", _X, _WEIGHT)), _integer_product),
    Rule("blocked product", Applied("MatMul", "input", _WEIGHT), _blocked_product),
    Rule("integer max pool", Applied("MaxPool", _X), _integer_max_pool),
    Rule("gather before dequantize", Applied("Gather", _X, "indices"), _gather_first),
    Rule("quantize before concat", Applied("QuantizeLinear", Applied("Concat", name="joined")), _quantize_first),
)
