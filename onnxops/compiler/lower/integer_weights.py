"""Packs 8-bit weights for integer.c.

Weights less their zero point may not fit a byte, and sums of them may not fit the 16 bits that most CPUs add bytes in.
So they are clipped until they do, and the few steps that lose something are repeated with what they lost. The result
is exact for any weights, and fastest for the usual ones, which are mostly small. If many are large, as with a scale
for each channel, the kernel is told to multiply in 32 bits.
"""

from __future__ import annotations

import numpy as np

from ...registry import host_op
from ...system.allocation import aligned

WEIGHT_LIMIT = 128  # 255 times this fits an int16, on either side of zero
IN_RUNS, IN_STEPS, WIDE = range(3)  # as in integer.c
# For each number of steps that may share a 16-bit sum, what a step costs on top of its products, in widenings of a sum.
# A run of 1 is widened in registers, and 0 stands for WIDE.
RUN_COSTS = {1: 0.7, **{run: 1 / run for run in (2, 3, 4, 5, 6, 8)}, 0: 1.8}
EXTRA_COST = 4  # of an extra step, in the same unit
MAX_WIDE_STEPS = 1 << 15  # so that a tile's widened rows fit the scratch too
SAMPLE = 1 << 15  # weights that the run is chosen on


def _clipped(steps: np.ndarray, run: int) -> np.ndarray:
    """As much of [panel, step, 2, lane] as fits. Each lane adds its two products, for `run` steps; 0 sets no limit."""
    kept = steps.clip(-128, 127)
    for start in range(run):
        if not start:
            above, below = (
                np.full(kept[:, ::run, 0].shape, limit, np.int16) for limit in (WEIGHT_LIMIT, -WEIGHT_LIMIT)
            )
        for half in range(2):
            part = kept[:, start::run, half]
            high, low = above[:, : part.shape[1]], below[:, : part.shape[1]]
            np.maximum(np.minimum(part, high, out=part), low, out=part)
            high -= np.maximum(part, 0)
            low -= np.minimum(part, 0)
    return kept


def _overflows(steps: np.ndarray, kept: np.ndarray, lanes: int) -> np.ndarray:
    """For each [panel, step, vector], whether any of its weights was clipped."""
    return (steps != kept).any(2).reshape(*steps.shape[:2], -1, 2 * lanes).any(3)


def _best_run(steps: np.ndarray, lanes: int) -> int:
    """0 if 32-bit sums are the quickest."""
    sample = steps[:: -(-steps.size // SAMPLE)]

    def cost(run: int) -> float:
        return RUN_COSTS[run] + EXTRA_COST * _overflows(sample, _clipped(sample, run), lanes).mean()

    return min((run for run in RUN_COSTS if run or steps.shape[1] <= MAX_WIDE_STEPS), key=cost)


def _words(steps: np.ndarray) -> np.ndarray:
    """[..., 2, lane] as a column's four bytes in each int32."""
    packed = aligned((*steps.shape[:-2], steps.shape[-1], 2), np.int8, zeroed=True)
    packed[..., 0], packed[..., 1] = steps[..., 0, :], steps[..., 1, :]
    return packed.reshape(*steps.shape[:-2], 2 * steps.shape[-1]).view(np.int32)


@host_op("PackIntegers", domain="onnxops")
def pack_integers(w: np.ndarray, zero: np.ndarray, *, panel: int, lanes: int, dot: int) -> tuple[np.ndarray, ...]:
    """`w` is [group, filter, depth]. Returns `weights`, `totals`, `index` and `extras`, as integer.c names them."""
    groups, filters, depth = w.shape
    centered = np.zeros((groups, filters + -filters % panel, depth + -depth % 4), np.int16)
    zero = np.broadcast_to(zero.ravel(), groups * filters).reshape(groups, filters, 1)
    np.subtract(w, zero, out=centered[:, :filters, :depth], dtype=np.int16)
    steps = centered.reshape(-1, panel, centered.shape[2] // 4, 2, 2).transpose(0, 2, 4, 1, 3)
    steps = steps.reshape(*steps.shape[:3], 2 * panel)
    run = 0 if dot else _best_run(steps, lanes)
    kept = _clipped(steps, run)
    places = np.argwhere(_overflows(steps, kept, lanes))
    chosen = (places[:, 0], places[:, 1], slice(None), places[:, 2])
    lost = np.subtract(*(part.reshape(*part.shape[:3], -1, 2 * lanes)[chosen] for part in (steps, kept)))
    found = [np.empty((0, 3 + lanes), np.int32)]
    while len(lost):
        part = _clipped(lost[None], min(run, 1))[0]
        found.append(np.hstack([places.astype(np.int32), _words(part)]))
        more = (lost != part).any((1, 2))
        places, lost = places[more], (lost - part)[more]
    extras = np.concatenate(found)
    extras = extras[np.argsort(extras[:, 0], kind="stable")]
    starts = np.searchsorted(extras[:, 0], np.arange(len(steps) + 1))
    way = IN_RUNS if dot or run > 1 else IN_STEPS if run else WIDE
    index = np.array([run or steps.shape[1], way, *starts], np.int32)
    return _words(kept), centered.sum(2, np.int32), index, extras[:, 1:].copy()


@host_op("PackDepthwiseIntegers", domain="onnxops")
def pack_depthwise(w: np.ndarray, zero: np.ndarray, *, across: int, terms: int, lanes: int) -> tuple[np.ndarray, ...]:
    """`w` is [channel, 1, tap], with `across` taps in a row. Returns `weights` and `parts` for integer_depthwise.c.

    `weights` is each channel's total, and then [part, row / terms, across, channel] words of `terms` rows each. A
    weight less its zero point is the sum of its parts, and needs more than one only if it does not fit its term.
    """
    rest = (w[:, 0].T.astype(np.int32) - zero.ravel()).reshape(-1, across, len(w))
    rest = np.pad(rest, [(0, -len(rest) % terms), (0, 0), (0, -len(w) % lanes)])
    term, words = np.iinfo(f"int{32 // terms}"), [rest.sum((0, 1), np.int32)[None]]
    while len(words) == 1 or rest.any():
        part = rest.clip(term.min, term.max)
        rest -= part
        stacked = part.reshape(-1, terms, *part.shape[1:]).transpose(0, 2, 3, 1)
        words.append(stacked.astype(term.dtype, order="C").view(np.int32).reshape(-1, part.shape[2]))
    packed = aligned((sum(map(len, words)), rest.shape[2]), np.int32)
    return np.concatenate(words, out=packed), np.array([len(words) - 1], np.int32)
