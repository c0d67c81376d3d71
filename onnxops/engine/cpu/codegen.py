"""Writes the C for an element-wise expression, as an `Epilogue` in kernel.h. Sizes and strides are its arguments."""
from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...core.dtypes import BFLOAT16, FLOAT16
from ..trace.steps import RESULT, Check, Expr
from ..trace.symbols import Dim, hint, product, same
from ..trace.views import POSITIONS, View

_HALVES = {FLOAT16: "half", BFLOAT16: "bfloat"}
_LONG = 20
_SHORT_ROW = 8  # rows of a fixed length below this are not worth a vector loop


def cost(expr: Expr) -> int:
    """Roughly, the instructions for one element."""
    return sum(20 if "_f(" in part.code or "sine(" in part.code else 1 for part in expr.parts())


def c_type(dtype: np.dtype) -> str:
    """The type that elements of `dtype` are computed in."""
    if dtype.kind in "iub":
        return f"{'i' if dtype.kind == 'i' else 'u'}{8 * dtype.itemsize}"
    return "double" if dtype.itemsize == 8 else "float"


@dataclass(frozen=True)
class Function:
    name: str
    source: str
    args: list[Any]  # as for a Call; the first receives a fault, which counts `checks` from 1
    checks: list[Check]
    rows: Dim
    columns: Dim
    transposes: bool


def for_map(expr: Expr, out: View) -> Function:
    views = [out, *expr.views()]
    axes = [axis for axis in out.memory_order() if axis in out.axes]
    groups = _merged(axes, views)
    if len(groups) > 1 and isinstance(size := _size(groups[-1], out), int) and size < _SHORT_ROW:
        groups.append(groups.pop(max(range(len(groups) - 1)[::-1], key=lambda g: hint(_size(groups[g], out)) > 16)))
    across = [group for group in groups[:-1] for view in views if view.buffer is not POSITIONS
              and view.unit(group[-1]) and not view.unit(groups[-1][-1]) and not same(view.strides[groups[-1][-1]], 0)]
    if across:  # then a block of rows reads whole cache lines
        groups.insert(-1, groups.pop(groups.index(across[0])))
    return _write(expr, out, groups or [[]], stores=True, transposes=bool(across))


def for_epilogue(expr: Expr, out: View, staged: bool = False) -> Function:
    rows = _merged([axis for axis in out.axes if axis < out.ndim - 1], expr.views() + [out] * staged)
    return _write(expr, out, [*rows, [out.ndim - 1]], stores=staged, transposes=False)


def _merged(axes: list[int], views: list[View]) -> list[list[int]]:
    """Groups the neighbours among `axes` that every view can walk with one stride."""
    groups: list[list[int]] = []
    for axis in axes:
        if groups and all(same(v.strides[groups[-1][-1]], v.strides[axis] * v.shape[axis]) for v in views):
            groups[-1].append(axis)
        else:
            groups.append([axis])
    return groups


def _size(group: list[int], view: View) -> Dim:
    return product(view.shape[axis] for axis in group)


def _cursor_type(view: View) -> str:
    stored = view.buffer.dtype
    return "i64 " if view.buffer is POSITIONS else f"{'u16' if stored in _HALVES else c_type(stored)} *"


def _write(expr: Expr, out: View, groups: list[list[int]], stores: bool, transposes: bool) -> Function:
    args: list[Any] = [0]
    setup, rows, inner, advance = list[str](), list[str](), list[str](), ["r++"]
    row_groups = groups[:-1] or [[]]

    def argument(value: Any, kind: str = "i64 ") -> str:
        args.append(value)
        setup.append(f"{kind}a{len(args) - 1} = ({kind.strip()})a[{len(args) - 1}];")
        return f"a{len(args) - 1}"

    def stride(view: View, group: list[int]) -> Dim:
        return view.strides[group[-1]] if group and not same(_size(group, view), 1) else 0

    sizes = [argument(_size(group, out)) for group in row_groups]
    starts = [f"i64 i{at} = rest % {size}; rest /= {size};" for at, size in list(enumerate(sizes))[:0:-1]]
    starts = ["i64 rest = row + r;", *starts, "i64 i0 = rest;"]

    def address(view: View) -> str:
        return argument(view.offset if view.buffer is POSITIONS else view, _cursor_type(view))

    def element(view: View, shift: str) -> str:
        """Declares a cursor for `view`, and returns its element in column c."""
        kind, base = _cursor_type(view), address(view)
        step = stride(view, groups[-1])
        step_code = str(step) if isinstance(step, int) and -1 <= step <= 4 else argument(step)
        steps = [argument(stride(view, group)) for group in row_groups]
        cursor = f"p{base[1:]}"
        offset = "".join(f" + i{at} * {each}" for at, each in enumerate(steps))
        starts.append(f"{kind}{cursor} = {base}{offset} + column * {step_code};")
        advance.append(f"{cursor} += {steps[-1]}")
        index = ("0" if same(step, 0) else f"c * {step_code}") + shift
        return f"{cursor} + {index}" if view.buffer is POSITIONS else f"{cursor}[{index}]"

    names: dict[Expr, str] = {}
    varying: set[Expr] = {RESULT}
    checks: list[Check] = []
    reads: list[Expr] = []
    for part in expr.parts():
        operands = [names[arg] for arg in part.args]
        if part.view and not part.args:
            if twin := next((read for read in reads if read.view and read.view.same_as(part.view)), None):
                names[part] = names[twin]
                varying.update([part] if twin in varying else [])
                continue
            reads.append(part)
        single = part.view and not part.args and part.view.buffer is not POSITIONS and all(
            same(stride(part.view, group), 0) for group in groups)
        if part.view:
            code = f"*{address(part.view)}" if single else element(part.view, "".join(f" + {o}" for o in operands))
            code = f"from_{_HALVES[part.view.buffer.dtype]}({code})" if part.view.buffer.dtype in _HALVES else code
        else:
            code = part.code.format(*operands)
            if part.dtype in _HALVES:
                code = f"from_{_HALVES[part.dtype]}(to_{_HALVES[part.dtype]}({code}))"
        if part.view and not same(stride(part.view, groups[-1]), 0) or varying.intersection(part.args):
            varying.add(part)
        lines = inner if part in varying else setup if single else rows
        if part.check:
            checks.append(part.check)
            lines.append(f"fault = MAX(fault, ({part.check.failed.format(*operands)}) ? {len(checks)} : 0);")
        names[part] = f"v{len(names)}"
        lines.append(f"{c_type(part.dtype)} {names[part]} = {code};")
    if stores:
        half = _HALVES.get(out.buffer.dtype)
        inner.append(f"{element(out, '')} = {f'to_{half}({names[expr]})' if half else names[expr]};")
    else:
        inner.append(f"block[c] = {names[expr]};")
    if RESULT in names or not stores:
        advance.append("block += stride")

    def indented(lines: list[str], depth: int) -> str:
        return "".join(f"{'  ' * depth}{line}\n" for line in lines)

    run = f"{sizes[-1]} - i{len(sizes) - 1}"  # the rows left before an outer index moves
    body = f"""(const void *args, float *block, i64 stride, i64 row, i64 rows, i64 column, i64 columns) {{
  i64 *a = (i64 *)args;
  i32 fault = 0;
{indented(setup, 1)}  for (i64 r = 0; r < rows;) {{
{indented(starts, 2)}    for (i64 end = MIN(rows, r + {run}); r < end; {", ".join(advance)}) {{
{indented(rows, 3)}      {"EACH_LONG" if cost(expr) > _LONG else "EACH_SHORT"}(c, columns,
{indented(inner, 4)}      )
    }}
  }}
  if (fault) a[0] = fault;
}}
"""
    name = "map_" + hashlib.sha256(body.encode()).hexdigest()[:12]
    return Function(name, f"EXPORT void {name}{body}", args, checks, product(_size(g, out) for g in row_groups),
                    _size(groups[-1], out), transposes)
