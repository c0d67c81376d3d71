"""Codes packed into bits. These ops decode weights, so they run once, on the host."""

from __future__ import annotations

import numpy as np

from ..consts import Const
from ..parse import dtypes
from ..registry import Attributes, host_op
from .lib.common import axis_of


class Packing(Attributes):
    axis: int = -1
    bits: int | None = None
    radix: int | None = None
    group_size: int | None = None

    def grouping(self) -> tuple[int, int, int]:
        """The radix, the codes in a group, and the bits that a group takes."""
        bits, radix, size = self.bits, self.radix, self.group_size
        if bits is not None and radix is None and size is None and 1 <= bits <= 8:
            return 2**bits, 1, bits
        if bits is None and radix and size and 2 <= radix <= 256 and 0 < size < 63 and radix**size < 2**63:
            return radix, size, (radix**size - 1).bit_length()
        raise ValueError("it needs bits in [1, 8], or else a radix in [2, 256] and a group_size that fits 63 bits")


def _in_groups(x: np.ndarray, size: int) -> np.ndarray:
    """Cuts the last axis into groups, and fills the last one with zeros."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % size)])
    return padded.reshape(*x.shape[:-1], padded.shape[-1] // size, size)


def _digits(numbers: np.ndarray, radix: int, count: int) -> np.ndarray:
    """Replaces each number on the last axis by its `count` digits, the lowest first."""
    digits = np.empty((*numbers.shape, count), np.uint8)
    for place in range(count):
        digits[..., place] = numbers // radix**place % radix if count > 1 else numbers
    return digits.reshape(*numbers.shape[:-1], numbers.shape[-1] * count)


def _numbers(digits: np.ndarray, radix: int, count: int) -> np.ndarray:
    """The inverse of `_digits`."""
    places = np.array([radix**place for place in range(count)], np.min_scalar_type(radix**count - 1))
    return _in_groups(digits, count) @ places


@host_op("Pack")
def pack(x: np.ndarray, *, attrs: Packing, output_type: int = 2) -> np.ndarray:
    (radix, group_size, width), word = attrs.grouping(), dtypes.from_code(output_type)
    if word not in (np.uint8, np.uint32):
        raise TypeError("output_type must be uint8 or uint32")
    groups = _numbers(np.moveaxis(x, axis_of(attrs.axis, x.ndim), -1), radix, group_size)
    return np.moveaxis(_numbers(_digits(groups, 2, width), 2, 8 * word.itemsize), -1, attrs.axis)


@host_op("Unpack")
def unpack(x: np.ndarray, count: Const[int], *, attrs: Packing) -> np.ndarray:
    radix, group_size, width = attrs.grouping()
    words, word_bits = np.moveaxis(x, axis_of(attrs.axis, x.ndim), -1), 8 * x.dtype.itemsize
    used = -(-count // group_size) * width
    if count < 0 or words.shape[-1] != -(-used // word_bits):
        raise ValueError(f"{words.shape[-1]} words are not the packing of {count} codes")
    groups = _numbers(_digits(words, 2, word_bits)[..., :used], 2, width)
    return np.moveaxis(_digits(groups, radix, group_size)[..., :count], -1, attrs.axis)
