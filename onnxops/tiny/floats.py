"""In a session, tinygrad does no algebra on floats: x-x, x/x and x*0 stay NaN for an infinite x, and sums keep
their order. A cast to float16 always rounds, and OpenCL divides where it would multiply by a reciprocal."""
from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from tinygrad import dtypes
from tinygrad.codegen.late.coalesce import pm_simplify_add_image
from tinygrad.dtype import Invalid
from tinygrad.renderer.cstyle import ClangRenderer, CStyleLanguage, OpenCLRenderer
from tinygrad.uop import ops
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat
from tinygrad.uop.symbolic import sym

from .locking import IN_SESSION, Override

_ARITHMETIC = frozenset((Ops.ADD, Ops.MUL, Ops.RECIPROCAL))
_WATCHED = _ARITHMETIC | {Ops.CAST}
_FLOATS = frozenset(dtypes.floats)


def _parts(pattern: UPat) -> Iterator[UPat]:
    yield pattern
    sources = pattern._in_src or ()
    for source in (sources,) if isinstance(sources, UPat) else sources:
        yield from _parts(source)


def _is_algebra(pattern: UPat) -> bool:
    """`x * 1` and the rules about padding and masks are exact, and other passes depend on them."""
    parts = list(_parts(pattern))
    times_one = pattern.op == (Ops.MUL,) and len(parts) == 3 and parts[2].arg == 1
    masks = any(Ops.WHERE in (part.op or ()) or part.arg is Invalid for part in parts)
    return _ARITHMETIC.issuperset(pattern.op or ()) and not (times_one or masks)


_INEXACT = {id(pattern) for pattern, _ in sym.patterns if _is_algebra(pattern)} | {
    id(pattern) for pattern, _ in pm_simplify_add_image.patterns if pattern.op == (Ops.CAST,)}


@functools.lru_cache(maxsize=256)
def _without_algebra(matcher: PatternMatcher) -> PatternMatcher:
    exact = PatternMatcher([])
    exact.pdict = {op: [rule for rule in matcher.pdict.get(op, ()) if id(rule[0]) not in _INEXACT] for op in _WATCHED}
    return exact


def _rewrite_exactly(matcher: PatternMatcher, uop: UOp, ctx: Any = None) -> Any:
    if uop.op in _WATCHED and uop.dtype in _FLOATS:
        matcher = _without_algebra(matcher)
    return _rewrite(matcher, uop, ctx)


def _spellings(language: type[CStyleLanguage]) -> Iterator[Override]:
    codes = dict(language.code_for_op)
    if Ops.NEG in codes:  # with no algebra two negations can meet, and C would read them as a decrement
        codes[Ops.NEG] = lambda x, dtype: f"(-{x})"
    if language is OpenCLRenderer:
        del codes[Ops.RECIPROCAL]
        codes[Ops.FDIV] = ClangRenderer.code_for_op[Ops.FDIV]
    yield language, "code_for_op", codes
    for dialect in language.__subclasses__():
        if "code_for_op" in vars(dialect) or dialect is OpenCLRenderer:
            yield from _spellings(dialect)


_rewrite = PatternMatcher.rewrite
# tinygrad's constants are floats whose NaN equals itself, also when it folds a comparison.
_FOLDING = ops.python_alu | {Ops.CMPNE: lambda x, y: x != y or isinstance(x, float) and math.isnan(x)}
IN_SESSION.extend([(PatternMatcher, "rewrite", _rewrite_exactly), (ops, "python_alu", _FOLDING),
                   *_spellings(CStyleLanguage)])
