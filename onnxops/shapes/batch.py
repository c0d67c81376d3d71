"""Finds the axis along which each of a model's inputs counts the batch."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ..errors import InputError
from ..parse.graph import ValueInfo
from .equations import Equations
from .sizes import Sizes
from .symbols import Sym

_MARK = 1_000_003  # a batch size that no other dim has, so a dim that solves to it is tied to the batch
_BATCH = re.compile(r"\w*batch\w*|b|bs", re.IGNORECASE)
_FOLDED = re.compile(r"batch.*(head|\*| x )|(head|\*| x ).*batch", re.IGNORECASE)  # such as `batch_size x num_heads`
MEANINGLESS = re.compile(r"|unk_.*|.*dynamic_axes.*|.*dim_?\d+|[su]\d+", re.IGNORECASE)  # made-up names


def batch_axes(
    e: Equations, kept: Mapping[str, ValueInfo], names: Sequence[str], nexts: Mapping[str, ValueInfo]
) -> tuple[dict[str, int], list[tuple[str, int]]]:
    """The batch axis of each of `names` that has one; and the axes of the others that may yet be the batch.

    `kept` has all the inputs that a stream keeps, and `nexts` has the output that is the next value of each state.
    """
    unmarked, marked = _solved(e, []), _marked(e, list(kept.values()))
    found, suspects = dict[str, int](), list[tuple[str, int]]()
    for info in (kept[name] for name in names):
        axes, doubtful = [], info.kind != "tensor" or info.shape is None or marked is None and bool(info.shape)
        following = nexts.get(info.name)
        for axis, dim in enumerate(info.shape or ()):
            label = _label(info, axis) or _label(following, axis)
            variable, size = e.axes.get((info.name, axis)), None
            if marked and variable is not None and (size := marked[variable]) is None and following:
                shape = e.outputs[following.name].shape or ()
                size = marked[shape[axis]] if axis < len(shape) else None
            if _is_batch(label) or size == _MARK and not _FOLDED.search(label):
                axes.append(axis)
            elif not isinstance(dim, int) and unmarked[variable] is None and variable not in e.growing:
                doubtful |= bool(following or size or MEANINGLESS.fullmatch(label) or _FOLDED.search(label))
        if len(axes) > 1:  # the equations may wrongly tie a length to the batch through a broadcast, so names decide
            axes = [axis for axis in axes if _is_batch(_label(info, axis))] or axes
        if len(axes) > 1 or doubtful and not axes:
            raise unknown_batch(info)
        if axes:
            found[info.name] = axes[0]
            continue
        leading = {axis: size for axis, size in e.open_axes(info).items() if axis < 2}  # time may come first
        suspects += [(info.name, axis) for axis, size in leading.items() if unmarked[size] is None and e.loses(size)]
    return found, suspects


def unknown_batch(info: ValueInfo) -> InputError:
    return InputError(
        f"nothing tells which dim of {info.name!r}, {info}, is the batch: name that dim 'batch' in the model"
    )


def _marked(e: Equations, infos: Sequence[ValueInfo]) -> Sizes | None:
    """The sizes that follow from a batch of `_MARK`. None if no open dim can be taken for the batch."""
    unmarked = _solved(e, [])
    free = {
        (info, axis): variable
        for info in e.inputs
        for axis, variable in e.open_axes(info).items()
        if unmarked[variable] is None and variable not in e.growing
    }
    if named := [variable for place, variable in free.items() if _is_batch(_label(*place))]:
        return _solved(e, named)
    # With no such name, the batch is the first or second dim of a call's input: the one tied to most dims of `infos`.
    kept = [variable for (info, _), variable in free.items() if info in infos]
    given = [info for info in e.inputs if info not in infos] or infos
    choices: dict[tuple[int, bool], dict[tuple[bool, ...], Sizes]] = {}
    for (info, axis), variable in free.items():
        if info in given and axis < 2 and (info, 0) in free:
            sizes = _solved(e, [variable])
            reached = tuple(sizes[other] == _MARK for other in kept)
            choices.setdefault((sum(reached), _label(info, axis).lower() == "n"), {})[reached] = sizes
    best = max(choices, default=(0, False))
    return next(iter(choices[best].values())) if best[0] and len(choices[best]) == 1 else None


def _solved(e: Equations, batch: Sequence[Sym]) -> Sizes:
    sizes = Sizes(e)
    sizes.assume_windows()
    for variable in batch:
        sizes.assume(variable, _MARK)
    sizes.solve()
    return sizes


def _label(info: ValueInfo | None, axis: int) -> str:
    dims = info.shape[axis : axis + 1] if info and info.shape else ()
    return next((dim for dim in dims if isinstance(dim, str)), "")


def _is_batch(label: str) -> bool:
    return bool(_BATCH.fullmatch(label)) and not _FOLDED.search(label)
