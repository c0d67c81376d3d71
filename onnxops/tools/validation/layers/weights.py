"""Compares weights, in whichever layout, and whether or not a batch norm is folded into them."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ..comparison import relative_error
from .families import family
from .records import Record, Records, as_floats, in_order, orders, squeezed


def float_weights(records: Iterable[Record]) -> list[np.ndarray]:
    return [one.weight for one in records if one.weight is not None and one.is_float]


def past_copies(record: Record, run: Records) -> Record:
    """The value itself, or the one that casts and quantisers have made it from."""
    while family(record.op) == "copy":
        record = run[record.parents[0]]
    return record


def normalised_by(norm: Record, run: Records) -> Record:
    return past_copies(run[norm.parents[0]], run)


def folded(norm: Record, run: Records) -> tuple[np.ndarray, np.ndarray]:
    """The bias and the filters that a convolution gets if this batch norm is folded into it. They are empty if they
    cannot be told."""
    statistics, unknown = float_weights(run[name] for name in norm.parents[1:]), np.empty(0)
    if len(statistics) != 4:
        return unknown, unknown
    gain, bias, mean, variance = map(as_floats, statistics)
    factor = gain / np.sqrt(variance + (norm.node.attrs if norm.node else {}).get("epsilon", 1e-5))
    source = normalised_by(norm, run)
    weights = float_weights(run[name] for name in source.parents) if family(source.op) == "conv" else []
    if not weights or weights[0].shape[:1] != factor.shape:
        return bias - mean * factor, unknown
    filters, *own_bias = map(as_floats, weights)
    return bias + (sum(own_bias) - mean) * factor, (filters.T * factor).T


def least_gap(weight: np.ndarray, others: Sequence[np.ndarray]) -> float:
    """The relative error against the nearest weight of the same size, in any layout. It is inf if there is none."""
    weight, gaps = as_floats(weight), [math.inf]
    for other in (as_floats(one) for one in others if one.size == weight.size > 0):
        for order in (), *orders(weight.shape, [squeezed(other.shape)]):
            gaps.append(min(relative_error(in_order(weight, order).ravel(), other.ravel()), 1e9))
    return min(gaps)


def least_gap_to_parts(weight: np.ndarray, others: Sequence[np.ndarray]) -> float:
    """A fused op joins several weights, so this also tries the share of its elements that a larger weight lacks."""
    joined = [one for one in others if one.size / weight.size in (2, 3, 4) and one.dtype == weight.dtype]
    return min([least_gap(weight, others), *(float(np.isin(weight, one, invert=True).mean()) for one in joined)])


def has_wrong_scale(codes: np.ndarray, scale: np.ndarray, others: Sequence[np.ndarray]) -> bool:
    """Whether quantised weights are like one of the others, but only with another scale."""
    ours = as_floats(codes) - codes.mean()
    for other in (as_floats(one) - one.mean() for one in others if one.size == codes.size):
        right_scale = other.std() / ours.std()
        if least_gap(ours * right_scale, [other]) < 0.1 < abs(scale.mean() / right_scale - 1):
            return True
    return False
