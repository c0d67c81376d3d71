"""Prints an element-wise expression as C: an `Epilogue` of kernel.h, which is given its sizes and strides."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from ..parse.dtypes import BOOL, FLOAT16, HALVES, is_float
from ..runtime import plan
from ..runtime.units import Unit
from ..shapes.symbols import Dim, hint, product, same
from .requantize import recognised
from .trace.expr import RESULT, Check, Expr
from .trace.steps import Field
from .trace.views import POSITIONS, View

Argument: TypeAlias = "Field | plan.Function"
TRANSPOSED = plan.Function(Unit("transpose"), "transposed")
_SHORT_ROW = 8  # rows of a fixed length below this are not worth a vector loop
_SMALL_MAP = 4096  # elements
_LITERAL_STEP = 4  # a stride up to this stands in the code, which then shuffles whole vectors
_UNROLLED_COST = 4  # up to this, a short row is unrolled, so that whole vectors are interleaved and stored
_MAX_TILES = 4  # of transposed operands in one function; they are on the stack, and should fit L1
_FUNCTION_COST = 20  # instructions, roughly, for one of `_FUNCTIONS`

# C for each primitive. {f} is libm's suffix for floats, and {t} scalar.h's: f, or d for doubles.
SPELLINGS = {
    "Add": "{0} + {1}",
    "Sub": "{0} - {1}",
    "Mul": "{0} * {1}",
    "Div": "{0} / {1}",
    "Neg": "-{0}",
    "MulAdd": "{0} * {1} + {2}",
    "Quotient": "{0} / {1}",
    "Remainder": "{0} % {1}",
    "Modulo": "MODULO({0}, {1})",
    "Equal": "{0} == {1}",
    "Less": "{0} < {1}",
    "Greater": "{0} > {1}",
    "LessOrEqual": "{0} <= {1}",
    "GreaterOrEqual": "{0} >= {1}",
    "IsNaN": "{0} != {0}",
    "Where": "{0} ? {1} : {2}",
    "And": "{0} & {1}",
    "Or": "{0} | {1}",
    "Xor": "{0} ^ {1}",
    "Not": "!{0}",
    "BitwiseNot": "~{0}",
    "ShiftLeft": "{0} << {1}",
    "ShiftRight": "{0} >> {1}",
    "Abs": "{0} < 0 ? -{0} : {0}",
    "Max": "{1} > {0} | {1} != {1} ? {1} : {0}",
    "Min": "{1} < {0} | {1} != {1} ? {1} : {0}",
    "AtLeast": "{0} < {1} ? {1} : {0}",
    "AtMost": "{0} > {1} ? {1} : {0}",
    "Relu": "{0} < 0 ? 0 : {0}",
    "Sign": "{0} > 0 ? 1 : {0} < 0 ? -1 : {0}",
    "Reciprocal": "1 / {0}",
    "Bits": "bits_of({0})",
    "Rank": "rank_of({0})",
    "Quantized": "quantized({0}, {1}, {2}, {3})",
}
_ON_FLOATS = {
    "Abs": "__builtin_fabs{f}({0})",
    "Sqrt": "__builtin_sqrt{f}({0})",
    "Floor": "__builtin_floor{f}({0})",
    "Ceil": "__builtin_ceil{f}({0})",
    "Round": "__builtin_rint{f}({0})",
    "Pow": "__builtin_pow{f}({0}, {1})",
    "Remainder": "__builtin_fmod{f}({0}, {1})",
    "Modulo": "modulo({0}, {1})",
    **{
        name: f"__builtin_{name.lower()}{{f}}({{0}})"
        for name in "Tan Asin Acos Atan Sinh Cosh Asinh Acosh Atanh Log1p".split()
    },
}
_FUNCTIONS = {
    name: name.lower() + "_{t}({0})"  # scalar.h has these for float and for double
    for name in "Exp Expm1 Log Tanh Erf Sin Cos Sigmoid Softplus Gelu".split()
}


def cost(expr: Expr) -> int:
    """Roughly, the instructions for one element."""
    return sum(_FUNCTION_COST if part.op in _FUNCTIONS else part.op != "number" for part in expr.parts()) or 1


def c_type(dtype: np.dtype) -> str:
    """The type that elements of `dtype` are computed in."""
    if dtype.kind in "iub":
        return f"{'i' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}"
    return "double" if dtype.itemsize == 8 else "float"


def half_name(dtype: np.dtype) -> str:
    """As in scalar.h's conversions."""
    return "half" if dtype == FLOAT16 else "bfloat"


def c_number(value: float, dtype: np.dtype) -> str:
    if not is_float(dtype):
        return f"({c_type(dtype)}){int(value) % 2**64}ull" if abs(value) >= 2**31 else f"({int(value)})"
    with np.errstate(over="ignore"):
        value = float(np.array(value, dtype))
    if math.isfinite(value):
        return f"({value.hex()}{'f' * (dtype.itemsize < 8)})"
    return "INF" if value > 0 else "(-INF)" if value < 0 else '__builtin_nanf("")'


def _c_cast(code: str, source: np.dtype, dtype: np.dtype) -> str:
    if dtype in HALVES:
        code = f"rounded_to_odd({code})" if source.itemsize == 8 and is_float(source) else code
        return f"from_{half_name(dtype)}(to_{half_name(dtype)}({code}))"
    if dtype == BOOL:
        return f"{code} != 0"
    if dtype.kind in "iu" and is_float(source):  # C leaves a value out of range undefined
        return f"to_{'i32' if np.can_cast(dtype, np.int32) else 'u64' if dtype == np.uint64 else 'i64'}({code})"
    return code


def _c_operation(part: Expr, operands: list[str]) -> str:
    dtype = part.args[-1].dtype
    if part.op == "cast":
        return _c_cast(operands[0], dtype, part.dtype)
    spelling = (_FUNCTIONS.get(part.op) or _ON_FLOATS.get(part.op)) if is_float(dtype) else None
    return (spelling or SPELLINGS[part.op]).format(*operands, f="f" * (dtype.itemsize < 8), t=c_type(dtype)[0])


@dataclass(frozen=True)
class Function:
    name: str
    unit: Unit  # its source alone, if it is generated
    args: list[Argument]  # the first two receive a fault, which counts `checks` from 1, and the value that failed
    checks: list[Check]
    rows: Dim
    columns: Dim
    transposes: bool


def for_map(expr: Expr, out: View) -> Function:
    """Chooses the loops: the columns run along memory, unless that would make them very short."""
    views = [out, *expr.views()]
    loops = _merged([axis for axis in out.memory_order() if axis in out.axes], views)
    if len(loops) > 1 and isinstance(size := _size(loops[-1], out), int) and size < _SHORT_ROW:
        longer = max(reversed(range(len(loops) - 1)), key=lambda at: hint(_size(loops[at], out)) > 2 * _SHORT_ROW)
        loops.append(loops.pop(longer))
        if cost(expr) <= _UNROLLED_COST and out.adjacent(loops[-2][-1]) and size <= _LITERAL_STEP:
            if same(_stride(loops[-1], out), size):  # as when an image's few channels go last
                unrolled = loops.pop(-2)
                return _Printer(out, loops, unrolled).function(expr, stores=True, transposes=False)
    strided = [
        view
        for view in views
        if loops
        and view.buffer is not POSITIONS
        and not view.adjacent(loops[-1][-1])
        and not same(view.strides[loops[-1][-1]], 0)
    ]
    across = next((loop for loop in loops[:-1] for view in strided if view.adjacent(loop[-1])), None)
    if across:  # then a block of rows reads whole cache lines
        loops.insert(-1, loops.pop(loops.index(across)))
    return _Printer(out, loops or [[]]).function(expr, stores=True, transposes=bool(across))


def for_epilogue(expr: Expr, out: View, staged: bool = False) -> Function:
    rows = _merged([axis for axis in out.axes if axis < out.ndim - 1], expr.views() + [out] * staged)
    return _Printer(out, [*rows, [out.ndim - 1]]).function(expr, stores=staged, transposes=False)


def _merged(axes: list[int], views: list[View]) -> list[list[int]]:
    """A loop for each run of `axes` that every view can walk with one stride."""
    loops: list[list[int]] = []
    for axis in axes:
        if loops and all(same(v.strides[loops[-1][-1]], v.strides[axis] * v.shape[axis]) for v in views):
            loops[-1].append(axis)
        else:
            loops.append([axis])
    return loops


def _size(loop: list[int], view: View) -> Dim:
    return product(view.shape[axis] for axis in loop)


def _stride(loop: list[int], view: View) -> Dim:
    return view.strides[loop[-1]] if loop and not same(_size(loop, view), 1) else 0


_ONCE, _EACH_ROW, _EACH_ELEMENT = range(3)  # how often a line runs
_TEMPLATE = """(const void *args, float *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns) {{
  i64 *a = (i64 *)args;
  {once}
  for (i64 r = 0; r < rows;) {{
    i64 rest = row + r;
    {starts}
    i64 end = {end};
    {tiles}
    for (; r < end; {advances}) {{
      {each_row}
      {loop}(c, columns,
        {each_element}
      );
    }}
    {leaves}
  }}
  {reports}
}}
"""


class _Printer:
    """The last loop is the columns, and the others together are the rows. Each view has a cursor, which is placed at
    the start of a run of rows in which no outer index moves, and then advanced.
    An `unrolled` loop runs in each column."""

    def __init__(self, out: View, loops: list[list[int]], unrolled: list[int] | None = None) -> None:
        self._unrolled = unrolled or []
        self._out, self._columns, self._rows = out, loops[-1], loops[:-1] or [[]]
        self._args: list[Argument] = [0, 0]
        self._lines: list[list[str]] = [[], [], []]
        self._tiles: list[str] = []  # the lines that transpose operands, for a run of rows
        self._advances, self._reports, self._checks = ["r++"], list[str](), list[Check]()
        self._values: dict[Expr, tuple[str, int]] = {RESULT: ("block[c]", _EACH_ELEMENT)}
        sizes = [self._argument(_size(loop, out)) for loop in self._rows]
        self._starts = [f"i64 i{at} = rest % {sizes[at]}; rest /= {sizes[at]};" for at in range(len(sizes) - 1, 0, -1)]
        self._starts.append("i64 i0 = rest;")
        self._rows_in_run = f"{sizes[-1]} - i{len(sizes) - 1}"

    def function(self, expr: Expr, stores: bool, transposes: bool) -> Function:
        sizes = product(_size(loop, self._out) for loop in self._rows), _size(self._columns, self._out)
        if len(self._rows) == 1 and not self._unrolled and (found := recognised(expr)):
            args = found.arguments(self._out, lambda view: (_stride(self._rows[0], view), _stride(self._columns, view)))
            if args:
                return Function(found.function, Unit("requantize"), [0, 0, *args], [], *sizes, transposes)
        for part in expr.parts():
            self._values[part] = self._values.get(part) or self._value(part)
        result = self._values[expr][0]
        if stores and self._out.buffer.dtype in HALVES:
            result = f"to_{half_name(self._out.buffer.dtype)}({result})"
        self._lines[_EACH_ELEMENT].append(f"{self._element(self._out) if stores else 'block[c]'} = {result};")
        if RESULT in expr.parts() or not stores:
            self._advances.append("block += stride")
        once, each_row, each_element = self._lines
        if self._unrolled:
            each_element = [
                f"FOR_UNROLLED (int j = 0; j < {_size(self._unrolled, self._out)}; j++) {{",
                *each_element,
                "}",
            ]
        run = f"MIN(TRANSPOSED_ROWS, {self._rows_in_run})" if self._tiles else self._rows_in_run
        is_one_run = len(self._rows) == 1 and not self._tiles  # saying so spares clang a loop
        body = _TEMPLATE.format(
            once="\n  ".join(once),
            starts="\n    ".join(self._starts),
            end="rows" if is_one_run else f"MIN(rows, r + {run})",
            leaves="break;" * is_one_run,
            tiles="\n    ".join(self._tiles),
            advances=", ".join(self._advances),
            each_row="\n      ".join(each_row),
            loop=self._loop(expr, is_map=stores and RESULT not in expr.parts()),
            each_element="\n        ".join(each_element),
            reports="\n  ".join(self._reports),
        )
        name = "map_" + hashlib.sha256(body.encode()).hexdigest()[:12]
        source = f"IN_TILES({name}){body}" if self._tiles else f"EXPORT void {name}{body}"
        return Function(name, Unit(code=source), self._args, self._checks, *sizes, transposes)

    def _loop(self, expr: Expr, is_map: bool) -> str:
        """One of kernel.h's loops. Vector code takes several times as long to compile."""
        if isinstance(columns := _size(self._columns, self._out), int) and columns < _SHORT_ROW:
            return "EACH_SCALAR"
        is_heavy_map = hint(self._out.size) > _SMALL_MAP and any(part.op in _FUNCTIONS for part in expr.parts())
        if is_heavy_map if is_map else cost(expr) > _FUNCTION_COST:
            return "EACH_LONG"
        steps = [_stride(self._columns, view) for view in (self._out, *expr.views())]
        interleaves = any(isinstance(step, int) and 1 < step <= _LITERAL_STEP for step in steps)  # masks would slow it
        return "EACH_MASKED" if is_map and not interleaves else "EACH_SHORT"

    def _value(self, part: Expr) -> tuple[str, int]:
        """C that names the part's value, and how often that changes."""
        operands = [self._values[arg][0] for arg in part.args]
        often = max((self._values[arg][1] for arg in part.args), default=_ONCE)
        if part.op == "number":
            return c_number(part.value, part.dtype), _ONCE  # type: ignore[arg-type]
        if part.op == "size":
            return self._argument(part.value), _ONCE  # type: ignore[arg-type]
        if isinstance(part.value, Check):
            self._check(part.value, operands[1], operands[2], max(often, _EACH_ROW))
            return self._values[part.args[0]]
        if part.op == "Quantized" and part.args[0].op == "Div":
            (x, _), (step, changes) = (self._values[arg] for arg in part.args[0].args)
            operands[0] = operands[0] if changes == _EACH_ELEMENT else f"steps_of({x}, {step})"
        if part.view:
            if twin := next((known for other, known in self._values.items() if _same_load(part, other)), None):
                return twin
            code, often = self._load(part.view, operands, often)
        else:
            code = _c_operation(part, operands)
        self._lines[often].append(f"{c_type(part.dtype)} v{len(self._values)} = {code};")
        return f"v{len(self._values)}", often

    def _load(self, view: View, shift: list[str], often: int) -> tuple[str, int]:
        if shift or not all(same(_stride(loop, view), 0) for loop in (*self._rows, self._columns, self._unrolled)):
            code = self._element(view, shift, in_tiles=not shift and self._lies_along_rows(view))
            varies = not all(same(_stride(loop, view), 0) for loop in (self._columns, self._unrolled))
            often = max(often, _EACH_ELEMENT if varies else _EACH_ROW)
        else:
            code = self._argument(view.offset) if view.buffer is POSITIONS else f"*{self._argument(view)}"
        return f"from_{half_name(view.buffer.dtype)}({code})" if view.buffer.dtype in HALVES else code, often

    def _lies_along_rows(self, view: View) -> bool:
        step, rows = _stride(self._columns, view), self._rows[-1]
        if view.buffer.dtype.itemsize != 4 or not same(_stride(rows, view), 1) or isinstance(step, int) and step <= 1:
            return False
        if len(self._tiles) == _MAX_TILES or self._unrolled:
            return False
        return min(hint(_size(loop, view)) for loop in (rows, self._columns)) >= _SHORT_ROW

    def _check(self, check: Check, value: str, failed: str, often: int) -> None:
        """Maxima, since a branch would keep the loop from becoming vector code."""
        self._checks.append(check)
        number = len(self._checks)
        self._lines[_ONCE].append(f"i32 failed{number} = 0; i64 wrong{number} = LOWEST;")
        self._lines[often] += [
            f"failed{number} |= {failed};",
            f"wrong{number} = MAX(wrong{number}, {failed} ? (i64){value} : LOWEST);",
        ]
        self._reports.insert(0, f"if (failed{number}) report_fault(a, {number}, wrong{number});")

    def _argument(self, value: Argument) -> str:
        kind = _pointer_type(value) if isinstance(value, View) else "Transpose *" if value is TRANSPOSED else "i64"
        at = len(self._args)
        self._args.append(value)
        self._lines[_ONCE].append(f"{kind} a{at} = ({kind})a[{at}];")
        return f"a{at}"

    def _step(self, step: Dim) -> str:
        return str(step) if isinstance(step, int) and -1 <= step <= _LITERAL_STEP else self._argument(step)

    def _element(self, view: View, shift: list[str] | None = None, in_tiles: bool = False) -> str:
        """Declares a cursor for `view`, and returns its element in column c."""
        counts = view.buffer is POSITIONS
        base, step = self._argument(view.offset if counts else view), _stride(self._columns, view)
        across = self._step(step)
        downs = [self._argument(_stride(loop, view)) for loop in self._rows]
        cursor, offset = f"p{base[1:]}", "".join(f" + i{at} * {down}" for at, down in enumerate(downs))
        self._starts.append(
            f"{'i64' if counts else _pointer_type(view)} {cursor} = {base}{offset} + column * {across};"
        )
        if in_tiles:
            tile, transposed = f"t{base[1:]}", self._argument(TRANSPOSED)
            call = f"{transposed}({cursor}, {across}, end - r, columns, {tile})"
            self._tiles.append(f"Transposed {tile}; {cursor} = {call};")
            across, downs[-1] = "1", "TRANSPOSED_COLUMNS"
        self._advances.append(f"{cursor} += {downs[-1]}")
        # A load that does not move with j may be hoisted out of the unrolled loop, where j is not declared.
        inner_step = _stride(self._unrolled, view)
        inner = [] if same(inner_step, 0) else [f"j * {self._step(inner_step)}"]
        index = " + ".join(["0" if same(step, 0) else f"c * {across}", *inner, *(shift or ())])
        return f"{cursor} + {index}" if counts else f"{cursor}[{index}]"


def _pointer_type(view: View) -> str:
    return f"{'u16' if view.buffer.dtype in HALVES else c_type(view.buffer.dtype)} *"


def _same_load(a: Expr, b: Expr) -> bool:
    return bool(a.view and b.view and not a.args and not b.args and a.view.same_as(b.view))
