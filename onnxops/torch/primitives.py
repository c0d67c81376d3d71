"""The primitives on torch's tensors."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.nn import functional as F

from ..arguments.inputs import from_torch
from ..frameworks.walk import Unreadable
from ..ops.lib.elementwise import DERIVED
from ..parse import dtypes
from ..parse.graph import Value
from ..primitives.protocol import Accumulation, Declined, Function, Kind, Reduction, register
from ..tensors.arrays import ARRAYS
from .tensors import DTYPES, copied, numpy_dtype

_SAME_NAME = """Abs Ceil Floor Round Reciprocal Sqrt Exp Expm1 Log Log1p Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh
    Acosh Atanh Erf Relu Sigmoid Where IsNaN Pow""".split()
_ELEMENTWISE: dict[str, Function] = {
    **{name: getattr(torch, name.lower()) for name in _SAME_NAME},
    "Equal": operator.eq,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
    "AtLeast": torch.clamp_min,
    "AtMost": torch.clamp_max,
    "Sub": operator.sub,
    "Div": operator.truediv,
    "Quotient": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "Remainder": torch.fmod,
    "Modulo": torch.remainder,
    "Sign": lambda x: torch.where(x.isnan(), x.detach(), x.sign()),
    "Softplus": lambda x: F.softplus(x, threshold=40),  # the default of 20 shows in float64
    "Gelu": F.gelu,
}
_COMBINE = {"mul": "prod", "max": "amax", "min": "amin"}


def has_values(x: Tensor) -> bool:
    """Not on the meta device, nor under torch.compile, torch.export or torch.vmap."""
    return not (x.is_meta or is_fake(x) or is_batched(x) or get_proxy_mode())


def is_batched(x: Tensor) -> bool:
    return torch.func.debug_unwrap(x).ndim != x.ndim


def pad_widths(borders: Sequence[tuple[int, int]]) -> list[int]:
    """As `F.pad` takes them. A negative one crops."""
    return [width for border in reversed(borders) for width in border]


class Tensors(Kind):
    types = (Tensor,)
    differentiable = True

    def dtype(self, x: Tensor) -> np.dtype:
        return numpy_dtype(x.dtype)

    def constant(self, array: np.ndarray, beside: Tensor) -> Value:
        if array.dtype not in DTYPES:
            raise Declined
        return copied(array, beside.device)

    def positions(self, shape: Sequence[int], axis: int, beside: Tensor) -> Tensor:
        return torch.arange(shape[axis], device=beside.device).reshape(shape)

    def read(self, x: Tensor) -> np.ndarray:
        if not has_values(x):
            raise Unreadable(
                "and there are none on the meta device, or under torch.compile, torch.export or torch.vmap"
            )
        with torch._C._DisableFuncTorch():
            return from_torch(torch.func.debug_unwrap(x))

    def checked(self, x: Tensor, is_wrong: Function, message: str, *sizes: int) -> Tensor:
        """An assertion on the device, which needs no wait for it, and which a traced program keeps."""
        try:
            torch._assert_async(
                torch._is_all_true(~torch.as_tensor(is_wrong(x))), message.format("value", *["?"] * len(sizes))
            )
        except RuntimeError:
            if has_values(x):
                super().checked(x, is_wrong, message, *sizes)  # its message has the element
            raise
        return x

    def apply(self, name: str, *operands: Value) -> Tensor:
        return (_ELEMENTWISE.get(name) or DERIVED[name])(*operands)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        if dtype not in DTYPES:
            raise Declined
        return x.to(DTYPES[dtype])

    def bitcast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        if dtype not in DTYPES:
            raise Declined
        return x.to(DTYPES[dtype]) if dtypes.BOOL in (self.dtype(x), dtype) else x.view(DTYPES[dtype])

    def sliced(self, x: Tensor, axis: int, piece: slice) -> Tensor:
        if piece.step is not None and piece.step < 0:
            start, stop = (None if at is None else x.shape[axis] - 1 - at for at in (piece.start, piece.stop))
            x, piece = x.flip(axis), slice(start, stop, -piece.step)
        return super().sliced(x, axis, piece)

    def unfold(self, x: Tensor, axis: int, size: int, step: int) -> Tensor:
        return x.unfold(axis, size, step)

    def concat(self, xs: Sequence[Tensor], axis: int) -> Tensor:
        return torch.cat(list(xs), axis)

    def pad(self, x: Tensor, borders: Sequence[tuple[int, int]], value: Tensor | None) -> Tensor:
        widths = pad_widths(borders)
        if value is None:
            return F.pad(x, widths)
        return torch.where(F.pad(torch.ones_like(x, dtype=torch.bool), widths), F.pad(x, widths), value)

    def take(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        taken = x.index_select(axis, indices.reshape(-1))
        return taken.reshape((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))

    def take_along(self, x: Tensor, indices: Tensor, axis: int) -> Tensor:
        others = torch.broadcast_shapes(*((*one.shape[:axis], 1, *one.shape[axis + 1 :]) for one in (x, indices)))
        shape = (*others[:axis], -1, *others[axis + 1 :])
        return x.expand(shape).gather(axis, indices.long().expand(shape))

    def put(self, x: Tensor, rows: Tensor, updates: Tensor, reduction: str, lines: tuple[int, int]) -> Tensor:
        places = rows.long()[:, None].expand(updates.shape)
        if reduction == "none":
            return x.scatter(0, places, updates)
        if reduction == "add":
            return x.index_add(0, rows, updates)
        return x.scatter_reduce(0, places, updates, _COMBINE[reduction])

    def reduce(self, name: Reduction, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        if not axes:  # to torch, that would mean all of them
            return x
        if name == "sum":
            return x.sum(axes, keepdim=True, dtype=x.dtype)
        if name == "product":
            for axis in axes:
                x = x.prod(axis, keepdim=True, dtype=x.dtype)
            return x
        if 0 in x.shape:  # the result follows from the shape alone
            return self.constant(ARRAYS.reduce(name, np.empty(x.shape, self.dtype(x)), axes), x)
        return (x.amax if name == "max" else x.amin)(axes, keepdim=True)

    def accumulate(self, name: Accumulation, x: Tensor) -> Tensor:
        if name == "log_sum_exp":
            return x.logcumsumexp(-1)
        return (x.cumsum if name == "sum" else x.cumprod)(-1, dtype=x.dtype)

    def matmul(self, a: Tensor, b: Tensor) -> Tensor:
        if not (a.is_floating_point() or a.is_cpu or a.is_meta):  # GPUs have no such product
            raise Declined
        return (a @ b).to(a.dtype)  # autocast may have changed the type

    def top_indices(self, rows: Tensor, k: int, largest: bool) -> Tensor:
        return rows.argsort(dim=1, descending=largest, stable=True)[:, :k]

    def detached(self, x: Tensor) -> Tensor:
        return x.detach()


TENSORS = register(Tensors())
