"""Between an image and the patches that a window sees of it."""

from __future__ import annotations

from ...parse.graph import Value
from ...tensors.builder import Builder
from ...tensors.protocol import kind_of
from .primitives import beside, dtype_of, filled, stored
from .window import Window


def patches(b: Builder, x: Value, window: Window, fill: float = 0) -> Value:
    """A view of [..., *sizes] as [..., *outputs, *kernel]."""
    lead, fill = x.ndim - len(window), beside(x, fill, dtype_of(x))
    if 0 in x.shape or any(axis.output == 0 for axis in window):
        return filled(x, (*x.shape[:lead], *(axis.output for axis in window), *(axis.kernel for axis in window)), fill)
    afters = [
        (axis.output - 1) * axis.stride + axis.span - axis.before - size for axis, size in zip(window, x.shape[lead:])
    ]
    x = stored(b.Pad(x, [*(axis.before for axis in window), *afters], fill, list(range(lead, x.ndim))))
    for at, axis in enumerate(window, lead):
        x = kind_of(x).unfold(x, at, axis.span, axis.stride)
        x = b.Slice(x, [0], [axis.span], [-1], [axis.dilation])
    return x


def overlap_add(b: Builder, x: Value, window: Window) -> Value:
    """Sums patches [N, C, *kernel, *positions] into the image [N, C, *outputs] of a transposed window."""

    def resized(x: Value, size: int) -> Value:
        return b.Pad(x, [0, size - x.shape[-1]], None, [-1])

    if 0 in x.shape or any(axis.output == 0 for axis in window):
        return filled(x, (*x.shape[:2], *(axis.output for axis in window)))
    for done, axis in enumerate(window):  # each pass takes a kernel axis and a position axis, and appends their sum
        pair = (2 + len(window) - done, 2)
        x = b.Transpose(x, perm=[*(at for at in range(x.ndim) if at not in pair), *pair])
        *lead, count, _ = x.shape
        x = resized(x.reshape((*x.shape, 1)), axis.dilation).reshape((*lead, count, axis.kernel * axis.dilation))
        rows = -(-axis.span // axis.stride)
        x = resized(x, rows * axis.stride).reshape((*lead, count, rows, axis.stride))
        x = b.Transpose(x, perm=[*range(len(lead)), -2, -3, -1]).reshape((*lead, rows, count * axis.stride))
        # Row r starts r strides in. Reading rows back at a shorter length than they were laid out with shifts them so.
        length = (count + rows - 1) * axis.stride
        x = resized(resized(x, length + axis.stride).reshape((*lead, rows * (length + axis.stride))), rows * length)
        x = b.ReduceSum(x.reshape((*lead, rows, length)), [-2], keepdims=0)
        x = stored(b.Slice(resized(x, axis.before + axis.output), [axis.before], [axis.before + axis.output], [-1]))
    return x
