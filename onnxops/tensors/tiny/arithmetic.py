"""Arithmetic as the hardware does it: each float operation rounds, and each integer one wraps around.

tinygrad and C simplify both as if they were exact numbers. `isolated` stops that between two nodes, whoever compiles
the graph and for any device. patches.py uses the rest of this file to stop it inside a node too.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
from tinygrad import Tensor, dtypes
from tinygrad.codegen.late.coalesce import pm_simplify_add_image
from tinygrad.dtype import DType, Invalid, PyConst
from tinygrad.renderer import Renderer
from tinygrad.renderer.cstyle import CStyleLanguage
from tinygrad.renderer.wgsl import WGSLRenderer
from tinygrad.uop import ops, symbolic
from tinygrad.uop.ops import Ops, PatternMatcher, UOp, UPat

from .state import state

_Value = TypeVar("_Value")
_ARITHMETIC = frozenset((Ops.ADD, Ops.MUL, Ops.RECIPROCAL))
_STORED = frozenset((Ops.BUFFER, Ops.AFTER, Ops.CONTIGUOUS, Ops.COPY, Ops.PARAM))
_FLOATS, _INTEGERS = frozenset(dtypes.floats), frozenset(dtypes.ints)  # not the types of indices, which are exact
# The operations that tinygrad does algebra at, and the types of operand for which that is wrong.
_UNSAFE = dict.fromkeys((Ops.CAST, Ops.CMPNE), _FLOATS) | dict.fromkeys(
    (*_ARITHMETIC, Ops.CMPLT, Ops.FLOORDIV, Ops.REDUCE), _FLOATS | _INTEGERS
)
_exact_bounds = vars(UOp)["_min_max"].func


def opaque(x: Tensor) -> Tensor:
    """A float `x`, behind a selection that neither tinygrad's algebra nor a fused multiply-add can see through."""
    return x.isnan().where(-x, x)


def is_opaque(uop: UOp) -> bool:
    """Whether it is `opaque` of its last source."""
    return uop.op is Ops.WHERE and uop.src[0].op is Ops.CMPNE and opaque(Tensor(uop.src[2])).uop is uop


def in_memory(value: Tensor) -> Tensor:
    """`value`, computed once if it is not stored, or a view of what is stored."""
    return value if value.uop.base.op in _STORED else value.contiguous()


def isolated(value: _Value) -> _Value | Tensor:
    """A node's result, rounded or wrapped to its type before any other node reads it."""
    if not isinstance(value, Tensor) or value.dtype == dtypes.bool:
        return value
    last = value.uop.base.op
    if value.dtype in (dtypes.float32, dtypes.float64):
        return opaque(value) if last in _ARITHMETIC else value
    return in_memory(value)


def _parts(pattern: UPat) -> Iterator[UPat]:
    yield pattern
    sources = pattern._in_src or ()
    for source in (sources,) if isinstance(sources, UPat) else sources:
        yield from _parts(source)


def _is_algebra(pattern: UPat, op: Ops) -> bool:
    """Whether a rule for `op` takes numbers for exact. Those that lower an operation or a mask must stay."""
    _, *inner = _parts(pattern)
    if any(part.arg is Invalid for part in inner):
        return False
    if op is Ops.CAST:
        return any(pattern is rule for rule, _ in pm_simplify_add_image.patterns)  # it skips a cast that is undone
    if op in _ARITHMETIC:
        times_one = op is Ops.MUL and len(inner) == 2 and inner[1].arg == 1
        simplifies = any(pattern is rule for rule, _ in symbolic.sym.patterns)
        return simplifies and _ARITHMETIC.issuperset(pattern.op or ()) and not times_one
    return any(part.op in ((Ops.ADD,), (Ops.MUL,), (Ops.FLOORDIV,)) for part in inner)


@functools.lru_cache(maxsize=256)
def _without_algebra(matcher: PatternMatcher) -> PatternMatcher:
    exact = PatternMatcher([])
    exact.pdict = {op: [rule for rule in matcher.pdict.get(op, ()) if not _is_algebra(rule[0], op)] for op in _UNSAFE}
    return exact


def exact_rewrite(original: Callable[[PatternMatcher, UOp, object], object]) -> Callable[..., object]:
    """It runs for every node in every pass, so it tests for a session itself, and only where that matters."""

    def rewrite(matcher: PatternMatcher, uop: UOp, ctx: object = None) -> object:
        types = _UNSAFE.get(uop.op)
        if types and (uop.src[0].dtype in types or uop.src[-1].dtype in types) and state.in_session:
            matcher = _without_algebra(matcher)
        return original(matcher, uop, ctx)

    return rewrite


def bounds(uop: UOp) -> tuple[PyConst, PyConst]:
    """The least and the greatest value. An integer that may overflow can be anything."""
    if not (found := vars(uop).get("wrapped_bounds")):
        found = _exact_bounds(uop)
        low, high = bounds(uop.src[0]) if uop.op is Ops.CAST else found
        if uop.dtype in _INTEGERS and uop.op is not Ops.CONST and (low < uop.dtype.min or high > uop.dtype.max):
            found = uop.dtype.min, uop.dtype.max
        vars(uop)["wrapped_bounds"] = found
    return found


def _divide(a: float, b: float) -> float:
    with np.errstate(all="ignore"):
        return float(np.divide(a, b))


IN_PYTHON = ops.python_alu | {
    Ops.FDIV: _divide,
    Ops.CMPNE: lambda x, y: x != y or isinstance(x, float) and math.isnan(x),
}


def exact_renderer(renderer: Renderer) -> Renderer:
    """A copy that divides where `renderer` multiplies by a reciprocal, and whose C keeps each operation's type."""
    from tinygrad.renderer.ptx import PTXRenderer
    from tinygrad.runtime import ops_python

    exact = object.__new__(type(renderer))
    vars(exact).update(vars(renderer))
    spellings = exact.code_for_op = dict(renderer.code_for_op)
    if isinstance(renderer, PTXRenderer):
        spellings[Ops.FDIV] = _divide_in_ptx
    elif isinstance(renderer, CStyleLanguage):
        spellings |= {Ops.FDIV: lambda a, b, dtype: f"({a}/{b})", Ops.NEG: lambda x, dtype: f"(-({x}))"}
        for op in Ops.ADD, Ops.SUB, Ops.MUL, Ops.FDIV, Ops.NEG, Ops.SHL:
            spellings[op] = functools.partial(_spell_in_c, renderer, spellings[op])
    elif isinstance(renderer, ops_python.PythonRenderer):
        spellings[Ops.FDIV] = _divide
    spellings.pop(Ops.RECIPROCAL, None)
    return exact


def _divide_in_ptx(out: str, a: str, b: str, dtype: DType, name: str) -> str:
    return f"div.rn.{name} {out}, {a}, {b};"


def _spell_in_c(renderer: CStyleLanguage, spell: Callable[..., str], first: str, *rest: str | DType) -> str:
    """tinygrad writes a + (b + c) with no brackets, and C computes with types under 4 bytes in wider ones."""
    *others, dtype = rest
    assert isinstance(dtype, DType)
    text = spell(first, *(f"({other})" for other in others), dtype)
    promoted = dtype.itemsize < 4 and not isinstance(renderer, WGSLRenderer)
    return f"(({renderer.render_dtype(dtype)}){text})" if promoted else text
