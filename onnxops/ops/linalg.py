"""Matrix products and determinants."""
from __future__ import annotations

import re
from collections import Counter

import numpy as np
from tinygrad import Tensor

from ..core.graph import Value
from ..core.registry import host_op, op
from .cast import convert, widen
from .lib import special
from .lib.common import in_float32
from .lib.either import both, check_range, dtype_of, take
from .reduce import indices_along, largest, position_of, total
from .shape import broadcast_shapes, transpose

_LARGEST_DET = 8  # elimination takes a few kernels for each row, so larger matrices go to the host
_LONGEST_SUM = 2**16  # terms; summing a product in stages takes memory, so it starts later than for a reduction


def _dot(a: Tensor, b: Tensor) -> Tensor:
    if a.shape[-1] <= _LONGEST_SUM:
        return a.dot(b, dtype=a.dtype)
    b = b.transpose(-1, -2) if b.ndim > 1 else b
    products = a.unsqueeze(-2) * b.unsqueeze(-3) if min(a.ndim, b.ndim) > 1 else a * b
    return total(products, (products.ndim - 1,)).squeeze(-1)


@both("MatMul")
def matmul(a: Value, b: Value) -> Value:
    if a.dtype != b.dtype:
        raise TypeError("the inputs differ in type")
    if not a.ndim or not b.ndim:
        raise ValueError("an input is a scalar")
    if a.shape[-1] != (inner := b.shape[-min(b.ndim, 2)]):
        raise ValueError(f"the inner sizes {a.shape[-1]} and {inner} differ")
    broadcast_shapes(a.shape[:-2], b.shape[:-2])
    left, right = widen(a), widen(b)
    if isinstance(a, Tensor) and a.device == "CPU" and left.dtype != a.dtype:
        # A float32 sum's own error would round one result in 200 the wrong way, depending on the order of its terms.
        return convert(_dot(left.double(), right.double()).float(), dtype_of(a))
    return convert(_dot(left, right) if isinstance(a, Tensor) else left @ right, dtype_of(a))


@both("Gemm")
def gemm(a: Value, b: Value, c: Value = None, *, alpha: float = 1.0, beta: float = 1.0, transA: int = 0,
         transB: int = 0, broadcast: int = 0) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if dtype_of(x).kind == "f":
            return x if factor == 1 else x * factor
        return x * int(factor) if factor == int(factor) else convert(x, np.dtype(np.float64)) * factor

    if b.ndim != 2:
        raise ValueError("B must be a matrix")
    if transA and a.ndim > 1:
        a = transpose(a, perm=[*range(a.ndim - 2), -1, -2])
    result = scaled(matmul(widen(a), widen(b.T if transB else b)), alpha)
    if c is not None and broadcast_shapes(result.shape, c.shape) != tuple(result.shape):
        raise ValueError(f"C does not broadcast to {list(result.shape)}")
    return convert(result + scaled(widen(c), beta) if c is not None and beta else result, dtype_of(a))


@op("GroupedMatMul")
@in_float32
def grouped_matmul(x: Tensor, weights: Tensor, groups: Tensor, bias: Tensor | None = None, *,
                   transB: int = 0) -> Tensor:
    if (x.ndim, weights.ndim, groups.ndim) != (2, 3, 2) or groups.shape[0] != x.shape[0]:
        raise ValueError("the shapes must be [M, K], [G, K, N] and [M, S]")
    weights = weights.transpose(1, 2) if transB else weights
    if bias is not None and bias.shape != weights.shape[::2]:
        raise ValueError(f"the bias must have shape {list(weights.shape[::2])}")
    check_range(groups, 0, int(weights.shape[0]) - 1, "group")
    result = matmul(x.reshape(x.shape[0], 1, 1, x.shape[1]), take(weights, groups)).squeeze(2)
    return result if bias is None else result + take(bias, groups)


def einsum_labels(equation: str, ranks: list[int]) -> tuple[list[list[str]], list[str]]:
    """A label for each dim of the inputs and of the output. Those under an ellipsis are numbered from its end."""
    def spell(term: str, rank: int) -> list[str]:
        head, dots, tail = term.partition("...")
        hidden = rank - len(head + tail)
        if not re.fullmatch("[a-zA-Z]*", head + tail) or hidden < 0 or hidden and not dots:
            raise ValueError(f"'{term}' does not fit rank {rank}")
        return [*head, *map(str, range(hidden, 0, -1)), *tail]

    left, arrow, right = "".join(equation.split()).partition("->")
    if left.count(",") + 1 != len(ranks):
        raise ValueError(f"'{equation}' does not have {len(ranks)} inputs")
    inputs = [spell(term, rank) for term, rank in zip(left.split(","), ranks)]
    counts = Counter(label for labels in inputs for label in labels)
    if not arrow:
        right = "..." + "".join(sorted(label for label, count in counts.items() if count == 1 and label.isalpha()))
    output = spell(right, len(right) + (sum(map(str.isdigit, counts)) - 3 if "..." in right else 0))
    if len(set(output)) < len(output) or not counts.keys() >= set(output):
        raise ValueError(f"'{right}' repeats a label, or has one that no input has")
    return inputs, output


def _laid_out(x: Tensor, labels: list[str], order: list[str]) -> Tensor:
    """`x` with one dim for each label in `order`, of size 1 if it lacks it. A repeated label takes a diagonal."""
    for axis in reversed(range(x.ndim)):
        if (first := labels.index(labels[axis])) != axis:
            if x.shape[first] != x.shape[axis]:
                raise ValueError(f"the dims labelled '{labels[axis]}' differ in size")
            x = indices_along(x, first).eq(indices_along(x, axis)).where(x, 0).sum(axis, dtype=x.dtype)
            labels = labels[:axis] + labels[axis + 1:]
    sizes = dict(zip(labels, x.shape))
    x = x.permute([labels.index(label) for label in order if label in sizes])
    return x.reshape(tuple(sizes.get(label, 1) for label in order))


@op("Einsum")
@in_float32
def einsum(*xs: Tensor, equation: str) -> Tensor:
    inputs, output = einsum_labels(equation, [x.ndim for x in xs])
    order = list(dict.fromkeys([*output, *(label for labels in inputs for label in labels)]))
    factors = [_laid_out(x, labels, order) for x, labels in zip(xs, inputs)]
    shape = broadcast_shapes(*(factor.shape for factor in factors))
    result = factors[0]
    for index, factor in enumerate(factors):  # a label is summed once no later input has it, to keep the work small
        result = result * factor if index else result
        needed = set(output).union(*inputs[index + 1:])
        axes = tuple(axis for axis, label in enumerate(order) if label not in needed)
        result = total(result, axes, _LONGEST_SUM)
    return result.reshape(shape[:len(output)])


def _check_square(x: Value) -> None:
    if x.ndim < 2 or x.shape[-1] != x.shape[-2]:
        raise ValueError("the input must hold square matrices")


@op("Det")
@in_float32
def det(x: Tensor) -> Value:
    _check_square(x)
    if x.shape[-1] > _LARGEST_DET or not x.numel():
        return NotImplemented
    rows, factors = x.ndim - 2, []
    while x.shape[-1] > 1:  # swap the row with the largest first element to the top, and eliminate with it
        best = position_of(largest, special.fold(x[..., :1]), rows)
        chosen = indices_along(x, rows).eq(best)
        top = total(chosen.where(x, 0), (rows,))
        pivot, others = top[..., :1], chosen.where(x[..., :1, :], x)[..., 1:, :]
        factors.append(best.eq(0).where(pivot, -pivot))
        x = (others[..., 1:] - others[..., :1] / pivot.eq(0).where(1, pivot) * top[..., 1:]).contiguous()
    for factor in factors:
        x = x * factor
    return x.reshape(x.shape[:-2])


@host_op("Det")
def det_array(x: np.ndarray) -> np.ndarray:
    _check_square(x)
    return np.linalg.det(widen(x)).astype(x.dtype)
