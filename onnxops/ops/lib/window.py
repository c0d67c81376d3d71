"""The geometry of sliding windows, for convolution and pooling.

Only integer arithmetic, so that an input's sizes may be symbolic. Each comparison on one is a guard: keep them few.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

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


Window = tuple[Axis, ...]  # one for each spatial axis


def sliding_window(
    sizes: Sequence[int],
    kernel_shape: Ints,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    may_overhang: bool = True,
) -> Window:
    """The window of a pool or a convolution over the spatial `sizes`. A pool's only window may overhang the input by
    less than a stride: ONNX's shape inference and onnxruntime both round the count of windows towards zero."""
    window = []
    for size, axis in zip(sizes, _declared(len(sizes), kernel_shape, strides, dilations, pads, auto_pad)):
        if auto_pad in _SAME:
            total = axis.span - 1 - ((size - 1) % axis.stride if axis.stride > 1 else 0)
            before, after = _split(total if axis.span >= axis.stride else max(total, 0), auto_pad)
            window.append(axis._replace(before=before, after=after, output=(size - 1) // axis.stride + 1))
            continue
        round_up = axis.stride - 1 if ceil_mode and auto_pad != "VALID" else 0
        overhang = axis.span - (size + axis.before + axis.after)
        if may_overhang and not round_up and axis.stride > 1 and 0 < overhang < axis.stride and size > 0:
            axis = axis._replace(after=axis.after + overhang)
        output = (size + axis.before + axis.after - axis.span + round_up) // axis.stride + 1
        may_start_in_padding = ceil_mode and axis.after + round_up >= axis.span
        if may_start_in_padding and (output - 1) * axis.stride >= size + axis.before:
            output -= 1
        if output < 0:
            raise ValueError(f"a window of {axis.span} does not fit a padded size of {size + axis.before + axis.after}")
        window.append(axis._replace(output=output))
    return tuple(window)


def transposed_window(
    sizes: Sequence[int],
    kernel_shape: Ints,
    *,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Window:
    """The window that each element of the spatial `sizes` spreads over the output."""
    rank = len(sizes)
    extras = _per_axis("output_padding", output_padding, rank, 0)
    if output_shape:  # some exporters include the batch and the channels
        output_shape = output_shape[2:] if len(output_shape) == rank + 2 else output_shape
        output_shape = _per_axis("output_shape", output_shape, rank, 0)
    window = []
    for i, axis in enumerate(_declared(rank, kernel_shape, strides, dilations, pads, auto_pad)):
        full = (sizes[i] - 1) * axis.stride + axis.span
        before, total = axis.before, axis.before + axis.after
        if output_shape or auto_pad in _SAME:
            total = extras[i] + (full - output_shape[i] if output_shape else axis.span - axis.stride)
            before, _ = _split(max(total, 0), auto_pad)
        output = full + extras[i] - total
        if output < 0:
            raise ValueError(f"pads of {total} exceed the output's size of {full + extras[i]}")
        window.append(axis._replace(before=before, after=total - before - extras[i], output=output))
    return tuple(window)


def conv_window(
    x: Sequence[int],
    w: Sequence[int],
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
) -> Window:
    """Conv's window, from the shapes of its input and weights, and its attributes."""
    kernel = _kernel(x, w, group, kernel_shape)
    if x[1] != w[1] * group:
        raise ValueError(f"the input has {x[1]} channels, and the weights are for {group} group(s) of {w[1]}")
    return sliding_window(
        x[2:], kernel, strides=strides, dilations=dilations, pads=pads, auto_pad=auto_pad, may_overhang=False
    )


def conv_transpose_window(
    x: Sequence[int],
    w: Sequence[int],
    *,
    group: int = 1,
    kernel_shape: Ints = None,
    strides: Ints = None,
    dilations: Ints = None,
    pads: Ints = None,
    auto_pad: str = "NOTSET",
    output_padding: Ints = None,
    output_shape: Ints = None,
) -> Window:
    """ConvTranspose's window, from the shapes of its input and weights, and its attributes."""
    kernel = _kernel(x, w, group, kernel_shape)
    if x[1] != w[0]:
        raise ValueError(f"the input has {x[1]} channels, and the weights are for {w[0]}")
    return transposed_window(
        x[2:],
        kernel,
        strides=strides,
        dilations=dilations,
        pads=pads,
        auto_pad=auto_pad,
        output_padding=output_padding,
        output_shape=output_shape,
    )


def _kernel(x: Sequence[int], w: Sequence[int], group: int, kernel_shape: Ints) -> Sequence[int]:
    if len(x) != len(w):
        raise ValueError(f"the input has rank {len(x)}, and the weights {len(w)}")
    if len(x) < 3:
        raise ValueError(f"the input needs a batch, channels and a spatial axis, but has rank {len(x)}")
    if group < 1 or w[0] % group:
        raise ValueError(f"group {group} does not divide the weights' {w[0]} channels")
    if kernel_shape and list(kernel_shape) != list(w[2:]):
        raise ValueError(f"kernel_shape is {list(kernel_shape)}, and the weights' is {list(w[2:])}")
    return w[2:]


def _declared(rank: int, kernel: Ints, strides: Ints, dilations: Ints, pads: Ints, auto_pad: str) -> list[Axis]:
    """The attributes, checked and with their defaults. No output size yet."""
    if auto_pad not in ("NOTSET", "", "VALID", *_SAME):
        raise ValueError(f"auto_pad {auto_pad!r} is unknown")
    if not kernel:
        raise ValueError("kernel_shape is missing")
    pads = _per_axis("pads", pads if auto_pad in ("NOTSET", "") else None, 2 * rank, 0)
    columns = (
        _per_axis("kernel_shape", kernel, rank, 1),
        _per_axis("strides", strides, rank, 1),
        _per_axis("dilations", dilations, rank, 1),
        pads[:rank],
        pads[rank:],
        [0] * rank,
    )
    return [Axis(*values) for values in zip(*columns)]


def _per_axis(name: str, values: Ints, count: int, least: int) -> Sequence[int]:
    values = values or [least] * count
    if len(values) != count or any(value < least for value in values):
        raise ValueError(f"{name} must be {count} value(s) of {least} or more, got {list(values)}")
    return values


def _split(total: int, auto_pad: str) -> tuple[int, int]:
    before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return before, total - before
