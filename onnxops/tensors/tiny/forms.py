"""tinygrad's own versions of whole ops, and the cases in which numpy is the better choice."""

from __future__ import annotations

from tinygrad import Tensor

from ...consts import Const
from ...ops import conv, linalg, roi, signal
from ...ops.lib.common import in_float32
from ...ops.lib.window import Convolution
from ...parse.graph import Value
from ...primitives.builder import Builder
from ...primitives.protocol import Declined
from ...registry import Forms
from . import fourier
from .state import keeps_gradients, must_stay_lazy

FORMS = Forms()
_LARGEST_DET = 8  # elimination takes a few kernels for each row


@FORMS.of(conv.conv)
@in_float32
def convolve(b: Builder, x: Tensor, w: Tensor, bias: Tensor | None, *, attrs: Convolution) -> Value:
    window = attrs.window(x.shape, w.shape)
    if not x.numel() or not w.shape[0] or not all(axis.output for axis in window):
        return NotImplemented
    y = x.conv2d(
        w,
        groups=attrs.group,
        stride=[axis.stride for axis in window],
        dilation=[axis.dilation for axis in window],
        padding=[pad for axis in reversed(window) for pad in (axis.before, axis.after)],
    )
    return conv.add_bias(b, y, bias)


@FORMS.of(signal.dft)
def dft(x: Tensor, dft_length: Const[int | None], axis: Const[int], *, inverse: int, onesided: int) -> Value:
    if x.device == "CPU" and not must_stay_lazy():  # numpy's needs no compile for each length
        raise Declined
    return fourier.transform(x, *signal.dft_geometry(x, dft_length, axis, inverse, onesided), inverse, onesided)


@FORMS.of(linalg.det)
def det(x: Tensor) -> Value:
    if x.ndim and x.shape[-1] > _LARGEST_DET and not keeps_gradients():
        raise Declined
    return NotImplemented


@FORMS.of(roi.roi_align)
def roi_align(*inputs: Tensor, sampling_ratio: int, **others: object) -> Value:
    if sampling_ratio <= 0 and not keeps_gradients():  # each size of region would need kernels of its own
        raise Declined
    return NotImplemented
