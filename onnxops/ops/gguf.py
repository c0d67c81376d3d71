"""DequantizePacked: the block formats of GGUF files.

A decoder takes the blocks as rows of bytes, and gives each block's values as a row of float32.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from pathlib import Path

import numpy as np

from ..parse import dtypes
from ..registry import host_op
from .cast import convert

Array = np.ndarray
_CURVE = np.array([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], np.int8)
_TWICE_FP4 = np.array([sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)], np.int8)


@functools.cache
def _codebook(name: str) -> Array:
    """A lookup table of the IQ formats, as GGUF defines it: rows of 4 or 8 small integers."""
    with np.load(Path(__file__).with_name("gguf_codebooks.npz")) as tables:
        return tables[name]


def _number(blocks: Array, start: int, kind: str = "<f2") -> Array:
    return blocks[:, start : start + np.dtype(kind).itemsize].copy().view(kind).astype(np.float32)


def _fields(data: Array, bits: int, run: int) -> Array:
    """Within each `run` of bytes: the lowest field of every byte, then the next field of every byte, and so on."""
    shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
    return (data.reshape(len(data), -1, 1, run) >> shifts & 2**bits - 1).reshape(len(data), -1).astype(np.int16)


def _scaled(codes: Array, scales: Array, offsets: Array | None = None) -> Array:
    """Each scale and offset serves an equal share of a block's codes."""
    values = codes.reshape(*scales.shape, -1).astype(np.float32) * scales[..., None]
    return values if offsets is None else values + offsets[..., None]


def _five_bits(data: Array) -> Array:
    return _fields(data[:, 4:], 4, 16) + 16 * _fields(data[:, :4], 1, 1)


def _q2_k(b: Array) -> Array:
    return _scaled(_fields(b[:, 16:80], 2, 32), _number(b, 80) * (b[:, :16] & 15), -_number(b, 82) * (b[:, :16] >> 4))


def _q3_k(b: Array) -> Array:
    scales = _fields(b[:, 96:104], 4, 8) + 16 * _fields(b[:, 104:108], 2, 4) - 32
    return _scaled(_fields(b[:, 32:96], 2, 32) + 4 * _fields(b[:, :32], 1, 32) - 4, _number(b, 108) * scales)


def _with_six_bit_scales(b: Array, codes: Array) -> Array:
    """Four scales and four offsets have a byte each. The other eight borrow those bytes' two top bits."""
    first, others = b[:, 4:12] & 63, _fields(b[:, 12:16], 4, 4) + 16 * (b[:, 4:12] >> 6)
    scales, offsets = (np.hstack([first[:, part], others[:, part]]) for part in (slice(4), slice(4, 8)))
    return _scaled(codes, _number(b, 0) * scales, -_number(b, 2) * offsets)


def _q6_k(b: Array) -> Array:
    codes = _fields(b[:, :128], 4, 64) + 16 * _fields(b[:, 128:192], 2, 32) - 32
    return _scaled(codes, _number(b, 208) * b[:, 192:208].view(np.int8))


def _iq4_xs(b: Array) -> Array:
    scales = _fields(b[:, 4:8], 4, 1) + 16 * _fields(b[:, 2:4], 2, 1) - 32
    return _scaled(_CURVE[_fields(b[:, 8:], 4, 16)], _number(b, 0) * scales)


def _tq1_0(b: Array) -> Array:
    """A byte is a fraction of 256, and its codes are that fraction's first digits in base 3."""
    runs = [(b[:, :32], 5), (b[:, 32:48], 5), (b[:, 48:52], 4)]
    fractions = np.hstack([run * np.uint8(3**place) for run, places in runs for place in range(places)])
    return _scaled((fractions * np.int16(3) >> 8) - 1, _number(b, 52))


def _mxfp4(b: Array) -> Array:
    return _scaled(_TWICE_FP4[_fields(b[:, 1:], 4, 16)], np.ldexp(np.float32(1), b[:, :1].astype(np.int32) - 128))


def _nvfp4(b: Array) -> Array:
    scales = np.where(b[:, :4] == 255, 480, (b[:, :4] & 127).view(dtypes.BY_NAME["float8_e4m3fn"]).astype(np.float32))
    return _scaled(_TWICE_FP4[_fields(b[:, 4:], 4, 8)], np.nan_to_num(scales) / 2)


def _parts(words: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each word, side by side."""
    return (words[..., None] >> bits * np.arange(count) & 2**bits - 1).reshape(len(words), -1)


def _words(data: Array, size: int) -> Array:
    return data.copy().view(f"<u{size}").astype(np.int64)


def _with_parity(signs: Array) -> Array:
    """Seven sign bits imply the eighth, which makes their count even."""
    return signs + 128 * (_parts(signs, 1, 7).reshape(*signs.shape, 7).sum(-1) & 1)


def _signed_rows(table: Array, indices: Array, signs: Array, scales: Array) -> Array:
    """Rows of a codebook, where each byte of `signs` negates some of eight values."""
    return _scaled(table[indices].reshape(len(indices), -1) * (1 - 2 * _parts(signs, 1, 8)), scales)


def _xxs(table: Array, indices: Array, words: Array, step: Array) -> Array:
    """Each word has four groups of signs, and a scale."""
    scales = step * (0.5 + (words >> 28)).astype(np.float32)
    return _signed_rows(table, indices, _with_parity(_parts(words, 7, 4)), scales)


def _iq2_xxs(b: Array) -> Array:
    words = _words(b[:, 2:], 4)
    return _xxs(_codebook("iq2xxs"), _parts(words[:, ::2], 8, 4), words[:, 1::2], _number(b, 0) / 4)


def _iq2_scales(b: Array) -> Array:
    return _number(b, 0) / 8 * (2 * _fields(b[:, -8:], 4, 1) + 1)


def _iq2_xs(b: Array) -> Array:
    words = _words(b[:, 2:66], 2)
    return _signed_rows(_codebook("iq2xs"), words & 511, _with_parity(words >> 9), _iq2_scales(b))


def _iq2_s(b: Array) -> Array:
    indices = b[:, 2:34] + 256 * _fields(b[:, 66:74], 2, 1)
    return _signed_rows(_codebook("iq2s"), indices, b[:, 34:66], _iq2_scales(b))


def _iq3_s(b: Array) -> Array:
    indices, scales = b[:, 2:66] + 256 * _fields(b[:, 66:74], 1, 1), 2 * _fields(b[:, 106:], 4, 1) + 1
    return _signed_rows(_codebook("iq3s"), indices, b[:, 74:106], _number(b, 0) * scales)


def _iq1(low: Array, high: Array, lowered: Array, scales: Array, step: Array) -> Array:
    """Rows of -1, 0 and 1, each moved up or down by an eighth."""
    rows = _codebook("iq1s")[low + 256 * high] + (0.125 - 0.25 * lowered)[..., None]
    return _scaled(rows, step * (2 * scales + 1).astype(np.float32))


def _iq1_s(b: Array) -> Array:
    words = _words(b[:, 34:], 2)
    return _iq1(b[:, 2:34], _parts(words, 3, 4), np.repeat(words >> 15, 4, 1), words >> 12 & 7, _number(b, 0))


def _iq1_m(b: Array) -> Array:
    nibbles, words = _fields(b[:, 32:48], 4, 1), _words(b[:, 48:], 2)
    step = ((words >> 12) @ 16 ** np.arange(4)[:, None]).astype(np.uint16).view(np.float16)  # a nibble in each word
    return _iq1(b[:, :32], nibbles & 7, nibbles >> 3, _parts(words, 3, 4), step.astype(np.float32))


_FORMATS: dict[str, tuple[int, int, Callable[[Array], Array]]] = {  # a block's values, its bytes, and its decoder
    "gguf:q1_0": (128, 18, lambda b: _scaled(2 * _fields(b[:, 2:], 1, 1) - 1, _number(b, 0))),
    "gguf:q2_0": (64, 18, lambda b: _scaled(_fields(b[:, 2:], 2, 1) - 1, _number(b, 0))),
    "gguf:q4_0": (32, 18, lambda b: _scaled(_fields(b[:, 2:], 4, 16) - 8, _number(b, 0))),
    "gguf:q4_1": (32, 20, lambda b: _scaled(_fields(b[:, 4:], 4, 16), _number(b, 0), _number(b, 2))),
    "gguf:q5_0": (32, 22, lambda b: _scaled(_five_bits(b[:, 2:]) - 16, _number(b, 0))),
    "gguf:q5_1": (32, 24, lambda b: _scaled(_five_bits(b[:, 4:]), _number(b, 0), _number(b, 2))),
    "gguf:q8_0": (32, 34, lambda b: _scaled(b[:, 2:].view(np.int8), _number(b, 0))),
    "gguf:q8_1": (32, 36, lambda b: _scaled(b[:, 4:].view(np.int8), _number(b, 0))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, lambda b: _with_six_bit_scales(b, _fields(b[:, 16:], 4, 32))),
    "gguf:q5_k": (
        256,
        176,
        lambda b: _with_six_bit_scales(b, _fields(b[:, 48:], 4, 32) + 16 * _fields(b[:, 16:48], 1, 32)),
    ),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, lambda b: _scaled(b[:, 4:260].view(np.int8), _number(b, 0, "<f4"))),
    "gguf:iq1_s": (256, 50, _iq1_s),
    "gguf:iq1_m": (256, 56, _iq1_m),
    "gguf:iq2_xxs": (256, 66, _iq2_xxs),
    "gguf:iq2_xs": (256, 74, _iq2_xs),
    "gguf:iq2_s": (256, 82, _iq2_s),
    "gguf:iq3_xxs": (256, 98, lambda b: _xxs(_codebook("iq3xxs"), b[:, 2:66], _words(b[:, 66:], 4), _number(b, 0) / 2)),
    "gguf:iq3_s": (256, 110, _iq3_s),
    "gguf:iq4_nl": (32, 18, lambda b: _scaled(_CURVE[_fields(b[:, 2:], 4, 16)], _number(b, 0))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda b: _scaled(_fields(b[:, :64], 2, 32) - 1, _number(b, 64))),
    "gguf:mxfp4": (32, 17, _mxfp4),
    "gguf:nvfp4": (64, 36, _nvfp4),
}


@host_op("DequantizePacked")
def dequantize_packed(x: Array, *, format: str, shape: list[int], output_dtype: int = 1) -> Array:
    if format not in _FORMATS:
        raise ValueError(f"format '{format}' is not one of {', '.join(_FORMATS)}")
    count, size, decode = _FORMATS[format]
    if not shape or min(shape) < 0 or shape[-1] % count:
        raise ValueError(f"shape {shape} does not end with a multiple of {count}")
    if x.dtype != np.uint8 or x.shape != (length := math.prod(shape) // count * size,):
        raise ValueError(f"shape {shape} needs a vector of {math.prod(shape) // count * size} bytes")
    values = decode(np.ascontiguousarray(x).reshape(-1, size)) if length else np.empty(0, np.float32)
    return convert(values.reshape(shape), dtypes.from_code(output_dtype))
