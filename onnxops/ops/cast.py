"""Conversions between element types."""

from __future__ import annotations

import math

import numpy as np

from ..parse import dtypes
from ..parse.graph import Value
from ..primitives.conversions import element_type, narrowed, widened
from ..primitives.protocol import kind_of
from ..registry import Context, op
from ..shapes.rules import unchanged
from .lib.primitives import cast, dtype_of, host_array, stored

_E8M0 = "float8_e8m0fnu"
_SPELLED = {"FLOAT": "float32", "DOUBLE": "float64", "STRING": "object"}  # opset 1 names its target in words


def widen(x: Value) -> Value:
    """`x` in float32, if its type is a shorter float. An omitted input stays omitted."""
    is_short = x is not None and dtypes.is_float(dtype_of(x)) and dtype_of(x).itemsize < 4
    return convert(x, dtypes.FLOAT32) if is_short else x


def convert(x: Value, dtype: np.dtype, saturate: int = 1, round_mode: str = "up") -> Value:
    """`x` in `dtype`, as Cast gives it. Unlike the primitive `cast`, it takes every ONNX type, and always rounds."""
    source = dtype_of(x)
    if source == dtype:
        return x
    if source in dtypes.NATIVE and dtype in dtypes.NATIVE:
        result = cast(x, dtype)
        return result if np.can_cast(source, dtype) else stored(result)  # a lazy library skips a cast that is undone
    x = host_array(x)
    if source.kind in "OU":
        return convert(_parse(x, dtype), dtype, saturate, round_mode)
    if source not in dtypes.NATIVE and source.kind != "c":  # ml_dtypes has few casts between its own types
        x = x.astype(np.float32 if dtypes.is_float(source) else np.int8)
    if dtype == dtypes.STRING:
        return np.array([_format(number) for number in widen(x).ravel().tolist()], object).reshape(x.shape)
    if dtype in dtypes.NATIVE or dtype.kind == "c":
        return x.astype(dtype)
    if not dtypes.is_float(dtype):
        return widen(x).astype(dtype)
    x = widen(x) if dtypes.is_float(x.dtype) else x.astype(np.float64)
    if dtype.name == _E8M0:
        return _power_of_two(x, saturate, round_mode)
    largest = float(dtypes.info(dtype).max)
    return np.asarray(np.clip(x, -largest, largest) if saturate else x).astype(dtype)


def _parse(texts: np.ndarray, dtype: np.dtype) -> np.ndarray:
    def whole(text: str) -> int:
        return int(text) if text.strip().lstrip("+-").isdigit() else int(float(text))

    if dtypes.is_float(dtype) or dtype == dtypes.BOOL:
        return np.array([float(text) for text in texts.flat], np.float64).reshape(texts.shape)
    return np.array([whole(text) % 2**64 for text in texts.flat], np.uint64).view(np.int64).reshape(texts.shape)


def _format(number: float) -> str:
    if isinstance(number, int):
        return str(int(number))
    return "NaN" if math.isnan(number) else f"{number:.8g}".replace("inf", "INF")


def _power_of_two(x: np.ndarray, saturate: int, round_mode: str) -> np.ndarray:
    """Rounds to float8e8m0, which is an exponent alone."""
    if round_mode not in ("up", "down", "nearest"):
        raise ValueError(f"round_mode is '{round_mode}', not up, down or nearest")
    size = np.abs(x.astype(np.float64))
    held = np.clip(size, 2.0**-127, 2.0**127)
    fraction, exponent = np.frexp(held)  # the fraction is in [0.5, 1)
    up = {"up": fraction > 0.5, "down": False, "nearest": fraction >= 0.75}[round_mode]
    valid = ~np.isnan(size) if saturate else held == size
    return np.where(valid, exponent + 126 + up, 255).astype(np.uint8).view(dtypes.BY_NAME[_E8M0])


def _cast(x: Value, dtype: np.dtype, saturate: int, round_mode: str, opset: int) -> Value:
    if opset < 24 and dtype.name.endswith("fnuz") and dtypes.is_float(dtype_of(x)):
        x = np.where(np.isinf(host_array(x)), np.nan, widen(x))  # these opsets do not saturate an infinity
    return convert(x, dtype, saturate, round_mode)


@op("Cast", shape=unchanged, halves="any")
def cast_to(x: Value, *, to: int | str, saturate: int = 1, round_mode: str = "up", ctx: Context) -> Value:
    dtype = dtypes.BY_NAME[_SPELLED.get(to, to.lower())] if isinstance(to, str) else dtypes.from_code(to)
    return _cast(x, dtype, saturate, round_mode, ctx.node.version)


@op("CastLike", shape=unchanged, halves="any", typed_like=(1,), flat_from=1)
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: str = "up", ctx: Context) -> Value:
    return _cast(x, dtype_of(like), saturate, round_mode, ctx.node.version)


def _bit_width(dtype: np.dtype) -> int:
    if dtype.kind in "bc":
        return 8 * dtype.itemsize
    return dtypes.info(dtype).bits


@op("BitCast", symbolic=False, halves="exact")
def bit_cast(x: Value, *, to: int) -> Value:
    source, dtype = dtype_of(x), dtypes.from_code(to)
    if dtypes.STRING in (source, dtype) or _bit_width(source) != _bit_width(dtype):
        raise TypeError(f"{source} and {dtype} differ in width")
    return kind_of(x).bitcast(x, dtype)


# precision/halves.py adds the next three ops to a graph. They take tensors, sequences and optionals.
@op("Widen", domain="onnxops")
def widen_halves(x: Value) -> Value:
    return widened(x)


@op("Narrow", domain="onnxops")
def narrow(x: Value, like: Value = None, *, to: int = 0) -> Value:
    """Rounds float32 to the half-precision type that `to` names, or else that `like` has."""
    return narrowed(x, dtypes.from_code(to) if to else element_type(like))


@op("Recast", domain="onnxops")
def recast(x: Value, like: Value, *, rounds_to: int) -> Value:
    """Rounds `x` to a half-precision type unless `like` has that type, and gives float32."""
    dtype = dtypes.from_code(rounds_to)
    return x if element_type(like) == dtype else widened(convert(x, dtype))
