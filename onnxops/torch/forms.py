"""torch's own ops, for the nodes that mean the same. Each leaves all other cases to the op's function."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..consts import Const
from ..frameworks import rules
from ..ops import activation, attention, conv, linalg, norm, pad, pool, resize, sample, shape, signal
from ..ops.interpolation import Resizing
from ..ops.lib.common import axes_of, axis_of
from ..ops.lib.window import Axis, Convolution, TransposedConvolution, Window
from ..parse.graph import NEWEST, Value
from ..primitives.builder import Builder
from ..primitives.protocol import Function
from ..registry import Context, Forms, Operators
from .primitives import has_values, pad_widths

FORMS = Forms()
_HALVES = torch.float16, torch.bfloat16


def are_floats(first: Tensor, *others: Tensor | None) -> bool:
    """Of one type, unless autocast is on; and none is empty."""
    given = [first, *(x for x in others if x is not None)]
    if not all(x.is_floating_point() and 0 not in x.shape for x in given):
        return False
    return all(x.dtype == first.dtype for x in given) or autocast_type(first.device) is not None


def autocast_type(device: torch.device) -> torch.dtype | None:
    is_on = torch.amp.is_autocast_available(device.type) and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if is_on else None


def _have_shape(wanted: Sequence[int], *xs: Tensor | None) -> bool:
    return all(x is None or x.shape == tuple(wanted) for x in xs)


# Elementwise ops. Their own functions would first copy float16 to float32, which torch's kernels do not need.


def _elementwise(name: str, function: Function) -> None:
    @FORMS.of(Operators().find("", name, NEWEST).function)  # type: ignore[union-attr]
    def form(*xs: Tensor, broadcast: int = 0, axis: int | None = None) -> Value:
        return function(*xs) if not broadcast and are_floats(*xs) else NotImplemented


for _name, _function in {
    "Add": operator.add,
    "Sub": operator.sub,
    # Inductor takes `scores * scale` or `scores / scale` for part of attention, and fails if the scale is a tensor.
    "Mul": lambda a, b: b * a if b.ndim < a.ndim else a * b,
    "Div": lambda a, b: torch.div(a, b, rounding_mode=None),
    "Relu": torch.relu,
    "Sigmoid": torch.sigmoid,
    "Tanh": torch.tanh,
    "HardSwish": F.hardswish,
}.items():
    _elementwise(_name, _function)


@FORMS.of(activation.gelu)
def gelu(x: Tensor, *, approximate: str) -> Value:
    return F.gelu(x, approximate=approximate) if are_floats(x) else NotImplemented


@FORMS.of(activation.leaky_relu)
def leaky_relu(x: Tensor, *, alpha: float) -> Value:
    return F.leaky_relu(x, alpha) if are_floats(x) else NotImplemented


@FORMS.of(activation.softmax)
def softmax(x: Tensor, *, axis: int) -> Value:
    return x.softmax(axis_of(axis, x.ndim))


@FORMS.of(shape.slice_)
def slice_(
    x: Tensor,
    starts: Const[list[int]],
    ends: Const[list[int]],
    axes: Const[list[int] | None],
    steps: Const[list[int] | None],
) -> Value:
    """torch clamps the bounds itself, so a symbolic size gets no guard."""
    if not all(0 < step < 2**31 for step in steps or ()):
        return NotImplemented
    axes = axes_of(range(len(starts)) if axes is None else axes, x.ndim)
    for axis, start, end, step in zip(axes, starts, ends, steps or [1] * len(starts), strict=True):
        x = torch.ops.aten.slice(x, axis, start, end, step)
    return x


@FORMS.of(pad.pad)
def padded(x: Tensor, pads: Const[list[int]], value: Value, axes: Const[list[int] | None], *, mode: str) -> Value:
    """The op's own function builds indices in numpy, which would fix a symbolic size."""
    name = {"reflect": "reflect", "edge": "replicate"}.get(mode)
    if not name or axes is not None or not (3 <= x.ndim <= 5 and len(pads) == 2 * x.ndim and are_floats(x)):
        return NotImplemented
    borders = list(zip(pads, pads[x.ndim :]))
    fits = all(0 <= width < size for border, size in zip(borders, x.shape) for width in border)
    return F.pad(x, pad_widths(borders[2:]), name) if fits and borders[:2] == [(0, 0)] * 2 else NotImplemented


# Products


@FORMS.of(linalg.matmul)
def matmul(a: Tensor, b: Tensor) -> Value:
    return a @ b if are_floats(a, b) else NotImplemented


@FORMS.of(rules.linear)
def linear(x: Tensor, weights: Tensor, bias: Tensor | None, *, transposed: bool) -> Value:
    if not (are_floats(x, weights, bias) and weights.ndim == 2 and _have_shape([weights.shape[not transposed]], bias)):
        return NotImplemented
    return F.linear(x, weights if transposed else weights.T, bias)


@FORMS.of(linalg.gemm)
def gemm(left: Tensor, right: Tensor, c: Tensor | None, *, attrs: linalg.Scaling, broadcast: int) -> Value:
    if (attrs.alpha, attrs.beta, attrs.transA, right.ndim) != (1, 1, 0, 2):
        return NotImplemented
    return linear(left, right, c, transposed=bool(attrs.transB))


@FORMS.of(linalg.det)
def det(x: Tensor) -> Value:
    return torch.linalg.det(x) if are_floats(x) and x.dtype not in _HALVES else NotImplemented


@FORMS.of(attention.attention)
def attend(
    b: Builder, q: Tensor, k: Tensor, v: Tensor, mask: Value, *caches: Value, ctx: Context, **attrs: Any
) -> Value:
    windowed = max(attrs["left_window_size"], attrs["right_window_size"]) >= 0
    plain = not (attrs["softcap"] or attrs["softmax_precision"] or windowed or any(ctx.node.outputs[1:]))
    if not plain or any(x is not None for x in caches) or not are_floats(q, k, v):
        return NotImplemented
    if packed := q.ndim == 3:
        q = attention.split_heads(b, q, attrs["q_num_heads"])
        k, v = (attention.split_heads(b, x, attrs["kv_num_heads"]) for x in (k, v))
    attention.check_heads(q, k, v)
    if mask is not None:
        whole = mask.ndim >= 2 and mask.shape[-1] == k.shape[2]
        if attrs["is_causal"] or not whole or not (mask.dtype == torch.bool or are_floats(q, mask)):
            return NotImplemented
    grouped = bool(q.shape[1] != k.shape[1])
    y = F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=bool(attrs["is_causal"]), scale=attrs["scale"], enable_gqa=grouped
    )
    if mask is None:  # torch would then give zeros for a query that holds a NaN
        y = y.masked_fill(q.isnan().any(-1, keepdim=True), math.nan)
    return attention.merge_heads(b, y) if packed else y


@FORMS.of(rules.dot_product_attention)
def dot_product_attention(
    q: Tensor, transposed_k: Tensor, v: Tensor, mask: Tensor | None, *, factor: float, safe: bool
) -> Value:
    if not (safe and are_floats(q, transposed_k, v, mask) and q.ndim == transposed_k.ndim == v.ndim == 4):
        return NotImplemented
    scores = (*q.shape[:3], transposed_k.shape[3])
    if not q.shape[:2] == transposed_k.shape[:2] == v.shape[:2] or v.shape[2] != scores[3]:
        return NotImplemented
    if mask is not None and (mask.ndim < 2 or shape.broadcast_shapes(scores, mask.shape) != scores):
        return NotImplemented
    if torch._C._are_functorch_transforms_active():  # the fused kernel has no forward mode
        return NotImplemented
    return F.scaled_dot_product_attention(q, transposed_k.mT, v, mask, scale=factor * factor)


# Windows


def _is_usual(x: Tensor, window: Window) -> bool:
    return len(window) <= 3 and are_floats(x) and all(axis.output > 0 for axis in window)


def _geometry(window: Window) -> dict[str, list[int]]:
    return {"stride": [axis.stride for axis in window], "dilation": [axis.dilation for axis in window]}


@FORMS.of(conv.conv)
def convolve(x: Tensor, w: Tensor, bias: Tensor | None, *, attrs: Convolution) -> Value:
    window = attrs.window(x.shape, w.shape)
    if not (_is_usual(x, window) and are_floats(x, w, bias) and _have_shape(w.shape[:1], bias)):
        return NotImplemented
    padding = [axis.before for axis in window]
    if any(axis.before != axis.after for axis in window):
        x, padding = F.pad(x, pad_widths([(axis.before, axis.after) for axis in window])), [0] * len(window)
    if x.ndim == 4 and x.is_cpu and x.dtype == torch.float32 and has_values(x):
        x = x.contiguous(memory_format=torch.channels_last)  # later ops keep it, which saves a third of a step's time
    return getattr(F, f"conv{len(window)}d")(x, w, bias, padding=padding, groups=attrs.group, **_geometry(window))


@FORMS.of(conv.conv_transpose)
def convolve_transposed(x: Tensor, w: Tensor, bias: Tensor | None, *, attrs: TransposedConvolution) -> Value:
    window = attrs.window(x.shape, w.shape)
    if not (_is_usual(x, window) and are_floats(x, w, bias) and _have_shape([w.shape[1] * attrs.group], bias)):
        return NotImplemented
    extra = [axis.before - axis.after for axis in window]
    if not all(0 <= more < axis.stride for more, axis in zip(extra, window)):
        return NotImplemented
    function, padding = getattr(F, f"conv_transpose{len(window)}d"), [axis.before for axis in window]
    return function(x, w, bias, padding=padding, output_padding=extra, groups=attrs.group, **_geometry(window))


@FORMS.of(pool.pool)
def pooled(x: Tensor, *, window: Window, sums: bool) -> Value:
    window = tuple(map(Axis._make, window))
    if not _is_usual(x, window) or sums and (x.dtype in _HALVES or any(axis.dilation > 1 for axis in window)):
        return NotImplemented
    if len(window) == 1:  # torch's sums need two axes
        return pooled(x[..., None], window=(*window, Axis(1, 1, 1, 0, 0, 1)), sums=sums)[..., 0]
    borders = [(axis.before, axis.past_end(size)) for axis, size in zip(window, x.shape[2:])]
    padding = [axis.before for axis in window]
    if not all(
        0 <= before - after < axis.stride and 2 * before <= axis.kernel <= size
        for (before, after), axis, size in zip(borders, window, x.shape[2:])
    ):
        x, padding = F.pad(x, pad_widths(borders), value=0 if sums else -math.inf), [0] * len(window)
    kernel, geometry = [axis.kernel for axis in window], _geometry(window)
    if sums:
        return getattr(F, f"avg_pool{len(window)}d")(x, kernel, geometry["stride"], padding, divisor_override=1)
    return getattr(F, f"max_pool{len(window)}d")(x, kernel, padding=padding, **geometry)


@FORMS.of(resize.resize)
def resized(
    x: Tensor, roi: Value, scales: Const[list[float] | None], sizes: Const[list[int] | None], *, attrs: Resizing
) -> Value:
    if not (3 <= x.ndim <= 5 and are_floats(x)) or attrs.axes or attrs.antialias or attrs.exclude_outside:
        return NotImplemented
    if attrs.keep_aspect_ratio_policy != "stretch" or scales and not all(scale % 1 == 0 < scale for scale in scales):
        return NotImplemented  # torch would work the scales out from the sizes, and get others
    target = [size * int(scale) for size, scale in zip(x.shape, scales)] if scales else sizes or []
    if len(scales or sizes or ()) != x.ndim or scales and sizes or tuple(target[:2]) != x.shape[:2]:
        return NotImplemented
    mode, grid, target = attrs.mode, attrs.coordinate_transformation_mode, target[2:]
    if mode == "nearest":  # only whole factors, sampled at the centres, are safe from a difference in rounding
        repeats = all(new > 0 and new % old == 0 for new, old in zip(target, x.shape[2:]))
        is_same = repeats and grid == "asymmetric" and attrs.nearest_mode == "floor"
        return F.interpolate(x, target, mode="nearest-exact") if is_same else NotImplemented
    if grid not in ("half_pixel", "pytorch_half_pixel", "align_corners") or not all(size > 1 for size in target):
        return NotImplemented
    if mode == "cubic" and (x.ndim, attrs.cubic_coeff_a) != (4, -0.75):
        return NotImplemented
    name = {3: "", 4: "bi", 5: "tri"}[x.ndim] + mode
    return F.interpolate(x, target, mode=name, align_corners=grid == "align_corners")


@FORMS.of(sample.grid_sample)
def grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Value:
    if mode not in ("linear", "bilinear") or x.ndim not in (4, 5) or not are_floats(x, grid) or x.dtype in _HALVES:
        return NotImplemented
    return F.grid_sample(x, grid, "bilinear", padding_mode, bool(align_corners))


@FORMS.of(signal.dft)
def dft(x: Tensor, dft_length: Const[int | None], axis: Const[int], *, inverse: int, onesided: int) -> Value:
    n, axis = signal.dft_geometry(x, dft_length, axis, inverse, onesided)
    if not are_floats(x):
        return NotImplemented
    parts = x.float() if x.dtype in _HALVES else x
    z = parts[..., 0] if x.shape[-1] == 1 else torch.complex(parts[..., 0], parts[..., 1])
    z = getattr(torch.fft, "i" * bool(inverse) + "r" * bool(onesided) + "fft")(z, n, axis)
    return (z[..., None] if inverse and onesided else torch.view_as_real(z.resolve_conj())).to(x.dtype)


# Norms


@FORMS.of(norm.batch_norm, norm.batch_norm_1)
def batch_norm(x: Tensor, *inputs: Tensor, attrs: norm.BatchStatistics, ctx: Context, **modes: Any) -> Value:
    scale, bias, mean, var = inputs
    training = modes.get("training_mode") or modes.get("is_test") == 0 or any(ctx.node.outputs[1:])
    fits = x.ndim > 1 and are_floats(x, *inputs) and _have_shape(x.shape[1:2], *inputs)
    if training or not fits or mean.requires_grad or var.requires_grad:
        return NotImplemented
    return F.batch_norm(x, mean, var, scale, bias, eps=attrs.epsilon)


@FORMS.of(norm.normalize)
def normalize(x: Tensor, *, axes: list[int], epsilon: float, center: int) -> Value:
    first = x.ndim - len(axes)
    if not are_floats(x) or sorted(axes_of(axes, x.ndim)) != list(range(first, x.ndim)):
        return NotImplemented
    return (F.layer_norm if center else F.rms_norm)(x, x.shape[first:], eps=epsilon)


@FORMS.of(norm.layer_norm)
def layer_norm(x: Tensor, scale: Tensor, bias: Tensor | None, *, attrs: norm.LastAxes, ctx: Context) -> Value:
    sizes = x.shape[axis_of(attrs.axis, x.ndim) :]
    if any(ctx.node.outputs[1:]) or not (are_floats(x, scale, bias) and _have_shape(sizes, scale, bias)):
        return NotImplemented
    return F.layer_norm(x, sizes, scale, bias, attrs.epsilon)


@FORMS.of(norm.group_norm, norm.instance_norm)
def group_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, **attrs: int) -> Value:
    if x.ndim < 3 or not (are_floats(x, scale, bias) and _have_shape(x.shape[1:2], scale, bias)):
        return NotImplemented
    return torch.group_norm(x, attrs.get("num_groups", x.shape[1]), scale, bias, epsilon)
