"""Between an image and the patches that a window sees of it."""
from __future__ import annotations

from tinygrad import Tensor

from .common import dtype_of
from .either import beside, filled
from .window import Window


def _pad_for(x: Tensor, window: Window, fill: float = 0) -> Tensor:
    """`x`, whose last axes are the window's, padded or cropped to just what the window covers."""
    lead = x.ndim - len(window)
    pads = [(axis.before, (axis.output - 1) * axis.stride + axis.span - axis.before - int(size))
            for axis, size in zip(window, x.shape[lead:])]
    padded = x.pad([None] * lead + [(before, max(after, 0)) for before, after in pads], value=fill)
    return padded.pad([None] * lead + [(0, min(after, 0)) for _, after in pads])


def patches(x: Tensor, window: Window, fill: float = 0) -> Tensor:
    """A view of [..., *sizes] as [..., *outputs, *kernel]."""
    lead = x.ndim - len(window)
    if x.numel() == 0 or any(axis.output == 0 for axis in window):
        shape = (*shape_of(x)[:lead], *(axis.output for axis in window), *(axis.kernel for axis in window))
        return filled(x, shape, beside(x, fill, dtype_of(x)))
    x = _pad_for(x, window, fill).contiguous()  # with padding's masks in them, the kernels take seconds to lower
    for i, axis in enumerate(window):
        x = x.unfold(lead + i, axis.span, axis.stride)[..., ::axis.dilation]
    return x


def shape_of(x: Tensor) -> tuple[int, ...]:
    return tuple(map(int, x.shape))


def overlap_add(x: Tensor, window: Window) -> Tensor:
    """Sums patches [N, C, *kernel, *positions] into the image [N, C, *outputs] of a transposed window."""
    if x.numel() == 0 or any(axis.output == 0 for axis in window):
        return filled(x, (*shape_of(x)[:2], *(axis.output for axis in window)))
    for done, axis in enumerate(window):  # each pass takes a kernel axis and a position axis, and appends their sum
        pair = (2, 2 + len(window) - done)
        x = x.permute([i for i in range(x.ndim) if i not in pair] + list(pair))
        *lead, _, count = map(int, x.shape)
        x = _resize_last(x.transpose(-1, -2).unsqueeze(-1), axis.dilation).flatten(-2)
        rows = -(-axis.span // axis.stride)
        x = _resize_last(x, rows * axis.stride).reshape(*lead, count, rows, axis.stride).transpose(-2, -3).flatten(-2)
        # Row r starts r strides in. Reading rows back at a shorter length than they were laid out with shifts them so.
        length = (count + rows - 1) * axis.stride
        x = _resize_last(_resize_last(x, length + axis.stride).flatten(-2), rows * length)
        x = _resize_last(x.reshape(*lead, rows, length).sum(-2, dtype=x.dtype), axis.before + axis.output)
        x = x[..., axis.before:].contiguous()
    return x


def _resize_last(x: Tensor, size: int) -> Tensor:
    return x.pad((0, size - x.shape[-1]))
