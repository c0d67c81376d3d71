"""Sliding windows, for convolution and pooling: their attributes, their geometry, and the patches that they see.

An input's sizes may be symbolic. Each comparison of one adds a guard to a compiled plan, so keep them few.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import field, replace
from typing import Any, NamedTuple

from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.protocol import kind_of
from ...registry import Attributes
from .primitives import beside, dtype_of, filled, stored

Ints = Sequence[int] | None
_SAME = ("SAME_UPPER", "SAME_LOWER")


class Axis(NamedTuple):
    """Tap `k` of window `i` lies at `i * stride + k * dilation - before`: in the input, or if transposed the output."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int  # with ceil_mode the last window may reach past it; negative where a transposed output is extended
    output: int

    @property
    def span(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    def past_end(self, size: Any) -> Any:
        """How far the last window reaches past an input of `size`. Negative if it stops short."""
        return (self.output - 1) * self.stride + self.span - self.before - size


Window = tuple[Axis, ...]  # one for each spatial axis


class Sliding(Attributes):
    """The attributes that convolutions and pools share."""

    kernel_shape: Ints = None
    strides: Ints = None
    dilations: Ints = None
    pads: Ints = None
    auto_pad: str = "NOTSET"

    def over(self, sizes: Sequence[int], ceil_mode: int = 0, may_overhang: bool = False) -> Window:
        """The window over the spatial `sizes`. A pool's only window may overhang the input by less than a stride:
        ONNX's shape inference and onnxruntime both round the count of windows towards zero."""
        window = []
        for size, axis in zip(sizes, self._axes(len(sizes))):
            if self.auto_pad in _SAME:
                total = axis.span - 1 - ((size - 1) % axis.stride if axis.stride > 1 else 0)
                before, after = self._split(total if axis.span >= axis.stride else max(total, 0))
                window.append(axis._replace(before=before, after=after, output=(size - 1) // axis.stride + 1))
                continue
            round_up = axis.stride - 1 if ceil_mode and self.auto_pad != "VALID" else 0
            padded = size + axis.before + axis.after
            overhang = axis.span - padded
            if may_overhang and not round_up and axis.stride > 1 and 0 < overhang < axis.stride and size > 0:
                axis, padded = axis._replace(after=axis.after + overhang), axis.span
            output = (padded - axis.span + round_up) // axis.stride + 1
            may_start_in_padding = ceil_mode and axis.after + round_up >= axis.span
            if may_start_in_padding and (output - 1) * axis.stride >= size + axis.before:
                output -= 1
            if output < 0:
                raise ValueError(f"a window of {axis.span} does not fit a padded size of {padded}")
            window.append(axis._replace(output=output))
        return tuple(window)

    def transposed(self, sizes: Sequence[int], output_padding: Ints = None, output_shape: Ints = None) -> Window:
        """The window that each element of the spatial `sizes` spreads over the output."""
        rank = len(sizes)
        extras = _per_axis("output_padding", output_padding, rank, 0)
        if output_shape:  # some exporters include the batch and the channels
            output_shape = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
            output_shape = _per_axis("output_shape", output_shape, rank, 0)
        window = []
        for i, axis in enumerate(self._axes(rank)):
            full = (sizes[i] - 1) * axis.stride + axis.span
            before, total = axis.before, axis.before + axis.after
            if output_shape or self.auto_pad in _SAME:
                total = extras[i] + (full - output_shape[i] if output_shape else axis.span - axis.stride)
                before, _ = self._split(max(total, 0))
            output = full + extras[i] - total
            if output < 0:
                raise ValueError(f"pads of {total} exceed the output's size of {full + extras[i]}")
            window.append(axis._replace(before=before, after=total - before - extras[i], output=output))
        return tuple(window)

    def _axes(self, rank: int) -> list[Axis]:
        """The attributes, checked and with their defaults. No output size yet."""
        if self.auto_pad not in ("NOTSET", "", "VALID", *_SAME):
            raise ValueError(f"auto_pad {self.auto_pad!r} is unknown")
        if not self.kernel_shape:
            raise ValueError("kernel_shape is missing")
        pads = _per_axis("pads", self.pads if self.auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
        columns = [_per_axis(name, getattr(self, name), rank, 1) for name in ("kernel_shape", "strides", "dilations")]
        return [Axis(*values) for values in zip(*columns, pads[:rank], pads[rank:], [0] * rank)]

    def _split(self, total: int) -> tuple[int, int]:
        before = total // 2 if self.auto_pad == "SAME_UPPER" else total - total // 2
        return before, total - before


class Pooling(Sliding):
    kernel_shape: Ints = field()  # required
    ceil_mode: int = 0

    def window(self, x: Sequence[int]) -> Window:
        """From the shape of the input."""
        return self.over(x[2:], self.ceil_mode, may_overhang=True)


class Convolution(Sliding):
    group: int = 1

    def window(self, x: Sequence[Any], w: Sequence[Any]) -> Window:
        """From the shapes of the input and the weights."""
        sliding = self._with_kernel(x, w)
        if x[1] != w[1] * self.group:
            raise ValueError(f"the input has {x[1]} channels, and the weights are for {self.group} group(s) of {w[1]}")
        return sliding.over(x[2:])

    def _with_kernel(self, x: Sequence[int], w: Sequence[int]) -> Sliding:
        if len(x) != len(w):
            raise ValueError(f"the input has rank {len(x)}, and the weights {len(w)}")
        if len(x) < 3:
            raise ValueError(f"the input needs a batch, channels and a spatial axis, but has rank {len(x)}")
        if self.group < 1 or w[0] % self.group:
            raise ValueError(f"group {self.group} does not divide the weights' {w[0]} channels")
        if self.kernel_shape and list(self.kernel_shape) != list(w[2:]):
            raise ValueError(f"kernel_shape is {list(self.kernel_shape)}, and the weights' is {list(w[2:])}")
        return replace(self, kernel_shape=w[2:])


class TransposedConvolution(Convolution):
    output_padding: Ints = None
    output_shape: Ints = None

    def window(self, x: Sequence[Any], w: Sequence[Any]) -> Window:
        sliding = self._with_kernel(x, w)
        if x[1] != w[0]:
            raise ValueError(f"the input has {x[1]} channels, and the weights are for {w[0]}")
        return sliding.transposed(x[2:], self.output_padding, self.output_shape)


def _per_axis(name: str, values: Ints, count: int, least: int) -> Sequence[int]:
    values = values or [least] * count
    if len(values) != count or any(value < least for value in values):
        raise ValueError(f"{name} must be {count} value(s) of {least} or more, got {list(values)}")
    return values


def patches(b: Builder, x: Value, window: Window, fill: float = 0) -> Value:
    """A view of [..., *sizes] as [..., *outputs, *kernel]."""
    lead, fill = x.ndim - len(window), beside(x, fill, dtype_of(x))
    if 0 in x.shape or any(axis.output == 0 for axis in window):
        return filled(x, (*x.shape[:lead], *(axis.output for axis in window), *(axis.kernel for axis in window)), fill)
    afters = [axis.past_end(size) for axis, size in zip(window, x.shape[lead:])]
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
