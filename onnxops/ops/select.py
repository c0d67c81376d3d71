"""Ops that pick elements by their values. But for TopK, the values decide the result's shape."""

from __future__ import annotations

import math

import numpy as np

from ..consts import Const
from ..parse.graph import Value
from ..primitives.protocol import kind_of
from ..registry import host_op, op
from .cast import widen
from .lib.common import axis_of, check_choice
from .lib.primitives import beside, read, swapped, take, take_along

_BLOCK = 128  # NonMaxSuppression compares this many candidates with each other at a time


def top_k_axis(x: Value, k: int, axis: int) -> int:
    """`axis` from the front, checked to have `k` elements."""
    axis = axis_of(axis, x.ndim)
    if not 0 <= k <= x.shape[axis]:
        raise ValueError(f"k is {k}, and axis {axis} has {x.shape[axis]} elements")
    return axis


@op("TopK", symbolic=False, typed_like=(0, None))
def top_k(x: Value, k: Const[int], *, axis: int = -1, largest: int = 1, sorted: int = 1) -> tuple[Value, Value]:
    """NaN counts as the largest value, and of equal values the first wins."""
    axis = top_k_axis(x, k, axis)
    rows = swapped(x, axis, -1)
    if 0 in (shape := (*rows.shape[:-1], k)):
        indices = beside(x, np.empty(shape, np.int64))
    else:
        indices = kind_of(x).top_indices(rows.reshape((math.prod(shape[:-1]), x.shape[axis])), k, bool(largest))
    indices = swapped(indices.reshape(shape), axis, -1)
    return take_along(x, indices, axis), indices


@host_op("NonZero", since=9, typed_like=(None,), flat_from=0)
def non_zero(x: np.ndarray) -> np.ndarray:
    return np.argwhere(x != "" if x.dtype.hasobject else x.astype(bool, copy=False)).T.astype(np.int64, order="C")


@op("Compress", since=9, reads_values=True)
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    x, axis = (x.reshape((math.prod(x.shape),)), 0) if axis is None else (x, axis_of(axis, x.ndim))
    if condition.ndim != 1:
        raise ValueError("the condition must have rank 1")
    return take(x, beside(x, np.flatnonzero(read(condition)[: x.shape[axis]])), axis)


@op("Unique", since=11, reads_values=True, typed_like=(0, None))
def unique(x: Value, *, axis: int | None = None, sorted: int = 1) -> tuple[Value, ...]:
    keys = widen(read(x)).reshape(-1)
    if axis is None:
        x, axis = x.reshape(keys.shape), 0
    else:  # slices are compared by their elements' ranks, which works for strings and NaN too
        axis = axis_of(axis, x.ndim)
        ranks: np.ndarray = np.moveaxis(np.unique(keys, return_inverse=True)[1].reshape(x.shape), axis, 0)
        ranks = ranks.reshape(len(ranks), math.prod(ranks.shape[1:])).astype(">u8", order="C")
        keys = ranks.view(f"V{ranks.shape[1] * 8}").reshape(-1) if ranks.size else np.zeros(len(ranks))
    _, first, inverse, counts = np.unique(keys, return_index=True, return_inverse=True, return_counts=True)
    if not sorted:
        order = np.argsort(first)
        first, inverse, counts = first[order], np.argsort(order)[inverse], counts[order]
    return take(x, beside(x, first), axis), *(part.astype(np.int64) for part in (first, inverse, counts))


def check_boxes(boxes: Value, scores: Value, center_point_box: int) -> None:
    if scores.ndim != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise ValueError("it needs boxes of [batches, boxes, 4] and scores of [batches, classes, boxes]")
    check_choice("center_point_box", center_point_box, (0, 1))


@host_op("NonMaxSuppression", since=10)
def non_max_suppression(
    boxes: np.ndarray,
    scores: np.ndarray,
    limit: np.ndarray | None = None,
    iou_threshold: np.ndarray | None = None,
    score_threshold: np.ndarray | None = None,
    *,
    center_point_box: int = 0,
) -> np.ndarray:
    """A row of image, class and box for each box that stays."""
    check_boxes(boxes, scores, center_point_box)
    most, overlap, floor = _scalar(limit, 0), _scalar(iou_threshold, 0.0), _scalar(score_threshold, None)
    if not 0 <= overlap <= 1:
        raise ValueError("iou_threshold must lie in [0, 1]")
    first, second = np.split(widen(boxes).transpose(0, 2, 1), 2, axis=1)
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    corners = np.concatenate([np.minimum(first, second), np.maximum(first, second)], 1)
    scores, picks = widen(scores), []
    passing = scores == scores if floor is None else scores > floor
    for batch, kind in np.argwhere(passing.any(2)) if most > 0 else ():
        candidates = np.flatnonzero(passing[batch, kind])
        candidates = candidates[np.argsort(-scores[batch, kind, candidates], kind="stable")]
        picks += [(batch, kind, box) for box in _survivors(corners[batch], candidates, most, overlap)]
    return np.array(picks, np.int64).reshape(-1, 3)


def _scalar(x: np.ndarray | None, default: Value) -> Value:
    return default if x is None or not x.size else x.item()


def _survivors(corners: np.ndarray, candidates: np.ndarray, most: int, overlap: float) -> list[int]:
    """Up to `most` of the candidates, best first, that no earlier survivor overlaps."""
    kept: list[int] = []
    for start in range(0, len(candidates), _BLOCK):
        block = candidates[start : start + _BLOCK]
        if kept:
            block = block[~_overlapping(corners[:, kept], corners[:, block], overlap).any(0)]
        clashes = np.packbits(_overlapping(corners[:, block], corners[:, block], overlap), axis=1, bitorder="little")
        suppressed = 0  # a bit for each box of the block
        for at, box in enumerate(block.tolist()):
            if not suppressed >> at & 1:
                kept.append(box)
                if len(kept) == most:
                    return kept
                suppressed |= int.from_bytes(clashes[at].tobytes(), "little")
    return kept


def _overlapping(a: np.ndarray, b: np.ndarray, overlap: float) -> np.ndarray:
    """For each pair of a box from `a` and one from `b`, whether their intersection over union is above `overlap`."""
    a, b = a[:, :, None], b[:, None]
    height, width = np.maximum(np.minimum(a[2:], b[2:]) - np.maximum(a[:2], b[:2]), 0)
    shared = height * width
    return shared / ((a[2] - a[0]) * (a[3] - a[1]) + (b[2] - b[0]) * (b[3] - b[1]) - shared) > overlap
