"""Finds the rows at which the error jumps by more than rounding, and the one of them that costs the outputs most."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Sequence

import numpy as np

from ..pieces import Values
from .families import MOVES, family
from .measuring import Pairing, Row
from .ranges import RangeFault, range_fault

Rows = dict[str, Row]
Cost = Callable[[Values], float]  # the squared error of a set of outputs
MAX_TRIED = 4  # jumps whose effect on the outputs is measured
_MAX_PASSES = 3


def measure(pairing: Pairing, outputs: Collection[str]) -> Rows:
    """The rows, measured again without any matches that prove false."""
    rows = pairing.rows()
    for _ in range(_MAX_PASSES):
        if not (false := _false_matches(pairing, rows, outputs)):
            break
        pairing.matches = {name: one for name, one in pairing.matches.items() if name not in false}
        rows = pairing.rows()
    return rows


def _false_matches(pairing: Pairing, rows: Rows, outputs: Collection[str]) -> set[str]:
    """Values that differ only because the two models go different ways to the same result: their error leaves no trace
    in the next matched values, or those are better without the reference's value."""
    noise: dict[str, float] = {}  # the error before any that is unexplained
    tainted: set[str] = set()
    for name, record in pairing.ours.items():
        row = rows.get(name)
        if row and row.unexplained or not tainted.isdisjoint(record.sources):
            tainted.add(name)
        noise[name] = row.error if row and name not in tainted else max((noise[x] for x in record.sources), default=0)
    false, after, harmful = set[str](), dict[str, float](), set[str]()
    for name, record in reversed(pairing.ours.items()):
        row, later = rows.get(name), math.inf if name in outputs else after.get(name, 0)
        harms = name in harmful
        if row:
            vanishes = later <= min(max(pairing.bounds.floor, 1.3 * noise[name]), row.error / 20)
            if name in tainted and row.error > max(2 * later, pairing.bounds.floor) and (harms or vanishes):
                false.add(name)
                harms = harms and not row.unexplained
            else:
                later, harms = row.error, max(row.error, pairing.bounds.floor) < 0.7 * row.local
        after.update((source, max(after.get(source, 0), later)) for source in record.sources)
        harmful.update(record.sources if harms else ())
    return false


def worst_jump(pairing: Pairing, rows: Rows, cost: Cost, made_up: bool) -> list[Row]:
    """Its rows; none if there is only rounding. Inputs that are `made_up` need not suit a quantiser's range."""
    certain: list[list[Row]] = []
    doubtful: dict[str, tuple[float, list[Row]]] = {}  # by scale: the share that makes it a fault, and the rows
    for name, row in rows.items():
        fault = _telling_fault(pairing, row, made_up)
        if not (fault or row.unexplained) or any(row in group for group in certain):
            continue
        # Past a fault the contents say little, so a match may be wrong.
        if certain and row.reference.name != name and row.inherited > (0.1 if row.error > 0.5 else 0.5):
            continue
        group = group_from(pairing, rows, row)
        if fault and fault.share and not any(one.unexplained for one in group):
            # Quantisers that share a scale do the same harm, so they are repaired together.
            doubtful.setdefault(fault.grid.scale_name, (fault.share, []))[1].extend(group)
        elif not fault or not any(_has_scale(first, fault) for first, *_ in certain):
            certain.append(group)
    if certain:
        return certain[0] if len(certain) == 1 else costliest(pairing, certain, cost)[1]
    if not doubtful:
        return []
    share, group = costliest(pairing, [group for _, group in doubtful.values()], cost)
    return group if any(one is group and share >= needed for needed, one in doubtful.values()) else []


def _has_scale(row: Row, fault: RangeFault) -> bool:
    return row.record.grid is not None and row.record.grid.scale_name == fault.grid.scale_name


def _telling_fault(pairing: Pairing, row: Row, made_up: bool) -> RangeFault | None:
    fault = range_fault(pairing, row)
    is_lost_in_noise = fault and fault.share and row.local < row.inherited / 4
    return None if not fault or is_lost_in_noise or made_up and not fault.gross else fault


def group_from(pairing: Pairing, rows: Rows, first: Row) -> list[Row]:
    """A row, and the next ones if its reference's value does not repair them: the match may be off by a node."""
    group, depths = [first], {first.record.name: 0}
    for name, record in pairing.ours.items():
        depth = min((depths[source] for source in record.sources if source in depths), default=2)
        if depth < 2 and name in rows and rows[name].local > max(pairing.bounds.floor, min(first.local, 1) / 4):
            depths[name] = depth + 1
            group.append(rows[name])
        elif depth < 2 and (name not in rows or family(record.op) in MOVES):
            depths[name] = depth
    return group


def costliest(pairing: Pairing, groups: Sequence[list[Row]], cost: Cost) -> tuple[float, list[Row]]:
    """Repairs the model up to each group, and then past it. The drop in the cost is that group's share."""
    largest = sorted(groups[1:], key=lambda group: -group[0].local)[: MAX_TRIED - 1]
    groups = [groups[0], *sorted(largest, key=lambda group: group[0].record.index)]
    ends = [end for group in groups for end in (group[0].record.index - 1, max(row.record.index for row in group))]
    costs = np.minimum.accumulate([cost(outputs) for outputs in pairing.outputs_when_repaired([-1, *ends])])
    drops = costs[1::2] - costs[2::2]
    return drops.max() / (costs[0] or 1), groups[drops.argmax()]
