"""In a session, tinygrad does no algebra on floats: x-x, x/x and x*0 stay NaN for an infinite x, and sums keep
their order."""
from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from tinygrad import dtypes
from tinygrad.dtype import Invalid
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat
from tinygrad.uop.symbolic import sym

from .locking import IN_SESSION

_ARITHMETIC = frozenset((Ops.ADD, Ops.MUL, Ops.RECIPROCAL))
_FLOATS = frozenset(dtypes.floats)


def _parts(pattern: UPat) -> Iterator[UPat]:
    yield pattern
    sources = pattern._in_src or ()
    for source in (sources,) if isinstance(sources, UPat) else sources:
        yield from _parts(source)


def _is_algebra(pattern: UPat) -> bool:
    """Rules about padding and masks are exact, and later passes depend on them."""
    return _ARITHMETIC.issuperset(pattern.op or ()) and not any(
        Ops.WHERE in (part.op or ()) or part.arg is Invalid for part in _parts(pattern))


_ALGEBRA = frozenset(id(pattern) for pattern, _ in sym.patterns if _is_algebra(pattern))


@functools.lru_cache(maxsize=256)
def _without_algebra(matcher: PatternMatcher) -> PatternMatcher:
    exact = PatternMatcher([])
    exact.pdict = {op: [rule for rule in matcher.pdict.get(op, ()) if id(rule[0]) not in _ALGEBRA]
                   for op in _ARITHMETIC}
    return exact


def _rewrite_exactly(matcher: PatternMatcher, uop: UOp, ctx: Any = None) -> Any:
    if uop.op in _ARITHMETIC and uop.dtype in _FLOATS:
        matcher = _without_algebra(matcher)
    return _rewrite(matcher, uop, ctx)


_rewrite = PatternMatcher.rewrite
IN_SESSION.append((PatternMatcher, "rewrite", _rewrite_exactly))
