"""Whether a quantiser's range suits the values that it is given."""

from __future__ import annotations

from dataclasses import dataclass

from .grids import Grid
from .measuring import Pairing, Row
from .records import Record

# How many times its range the values span. A healthy quantiser clips a little, on inputs that it was not calibrated on.
_CLIPS, _CLIPS_BADLY = 1.75, 3
_HARMFUL, _RUINOUS, _MANY = 0.05, 0.3, 256  # errors from clipping. The second is too much for any overshoot.
_COARSE, _VERY_COARSE = 0.25, 0.135  # of its range, which the values do not reach
_SHIFTED = 0.1  # of its range, which is clipped at one end and unused at the other


@dataclass(frozen=True)
class RangeFault:
    grid: Grid
    kind: str
    reason: str
    share: float  # it is a fault if so much of the outputs' error comes from it
    gross: bool = False  # so that even inputs unlike the calibration's are no excuse


def range_fault(pairing: Pairing, row: Row) -> RangeFault | None:
    """That of the row's quantiser, or of one before it that the reference has no value for."""
    for record in pairing.region(row.record.name) if row.local > pairing.bounds.floor else ():
        if record.grid and record.grid.node is record.node:
            given = pairing.ours[record.parents[0]] if record.op == "QuantizeLinear" else record
            if fault := _judge(
                record.grid, row.reference if record is row.record else given, record is row.record, row.local
            ):
                return fault
    return None


def _judge(grid: Grid, values: Record, of_reference: bool, error: float) -> RangeFault | None:
    (low, high), top = grid.range, values.high
    bottom = values.low if of_reference or low < 0 else 0  # the quantiser may stand for a Relu
    if values.has_mask or not values.samples:
        return None
    reach = max(top, -bottom) / max(high, -low)
    overshoot = max(reach, (max(high, top) - min(low, bottom)) / (high - low))
    ranges = f"range is {low:.3g} to {high:.3g}, and the values span {bottom:.3g} to {top:.3g}"
    gross = overshoot > _CLIPS_BADLY or overshoot > 1.25 and error > _RUINOUS and values.size >= _MANY
    if gross or overshoot > _CLIPS:
        share = 0 if gross or error > _HARMFUL else 0.5
        return RangeFault(grid, "clipped", f"it is clipped by the quantiser, whose {ranges}", share, gross)
    shift = max(min(top - high, bottom - low), min(low - bottom, high - top)) / (high - low)
    if shift > _SHIFTED and error > _HARMFUL:
        return RangeFault(grid, "clipped", f"the quantiser's zero point is off: its {ranges}", 0.5)
    if reach < _COARSE or values.grid and values.grid.dtype == grid.dtype and grid.step > 1.5 * values.grid.step:
        is_far = reach < _VERY_COARSE and (low, round(high, 1)) != (0, 1)  # probabilities have that range by right
        share = 0.5 if not is_far else 0 if error > _HARMFUL else 0.15
        return RangeFault(grid, "coarse", f"the quantiser's scale is too large: its {ranges}", share)
    return None
