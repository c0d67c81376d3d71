"""Which dims of a model's inputs and outputs are the batch and the length of the mask that `unpad` names.

Equal sizes prove nothing, as a length may happen to equal any other dim. So names decide first. Where they say
nothing, the graph's shape rules decide for an input, and a few trial runs for an output.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np

from ..errors import InputError
from ..parse.graph import Definition, Graph, Value, ValueInfo, describe
from ..system.imports import importing

BATCH, LENGTH = 0, 1  # the mask's axes
Shape = tuple[int, ...]
Axes = tuple[int | None, ...]  # for each dim of a value: the axis of the mask that it is, or None
Place = tuple[str, int]  # an input and an axis
_MARKERS = 1_000_003, 1_000_033  # a batch and a length that no other dim has


def check_mask(graph: Graph, name: str) -> ValueInfo:
    """Refuses a model whose declared types rule out unpadding."""
    if not (mask := next((info for info in graph.inputs if info.name == name), None)):
        raise InputError(f"unpad names {name!r}, and the inputs are {', '.join(repr(x.name) for x in graph.inputs)}")
    if mask.kind != "tensor" or mask.dtype == object or mask.shape is not None and len(mask.shape) != 2:
        raise InputError(f"unpad needs a mask of numbers, of shape [batch, length], and {name!r} is {mask}")
    batch, length = mask.shape or (None, None)
    if isinstance(length, int) or isinstance(batch, int) and batch != 1:
        fixed = "length" if isinstance(length, int) else "batch"
        raise InputError(f"unpad cannot cut {name!r}, which is {mask}: its {fixed} is fixed")
    for info in graph.outputs:
        all_fixed = info.shape is not None and all(isinstance(dim, int) for dim in info.shape)
        if info.kind != "tensor" or all_fixed and (batch != 1 or 1 not in (info.shape or ())):
            raise InputError(f"unpad needs the batch dim in each output, and {info.name!r} is {info}")
    return mask


def input_axes(
    definition: Definition, custom_ops: Collection[str], mask: ValueInfo, shapes: Mapping[str, Shape]
) -> dict[str, Axes]:
    """For the inputs that share a dim with the mask."""
    sizes, names = shapes[mask.name], _dim_names(mask)
    vague = {dim for dim in mask.shape or () if isinstance(dim, str)} - names.keys()
    infos = [
        replace(
            info, shape=tuple(None if dim in vague else dim for dim in info.shape or [None] * len(shapes[info.name]))
        )
        for info in (*definition.graph.inputs, *definition.overridable)
        if info.name in shapes
    ]
    found: dict[Place, int] = {}
    unsettled: dict[Place, int] = {}  # the other open dims, with their sizes
    for info in infos:
        for axis, (dim, size) in enumerate(zip(info.shape or (), shapes[info.name])):
            role = axis if info.name == mask.name else names.get(dim)
            if role is not None and size == sizes[role]:
                found[info.name, axis] = role
            elif role is not None and size != 1:  # 1 is broadcast
                raise InputError(f"the dim {dim!r} is {sizes[role]} in {mask.name!r}, and {size} in {info.name!r}")
            elif not isinstance(dim, int) and (size != 1 or sizes[BATCH] == 1):
                unsettled[info.name, axis] = size
    if any(size in sizes for size in unsettled.values()):
        ranked = replace(definition, graph=replace(definition.graph, inputs=tuple(infos)))
        _settle_by_graph(ranked, custom_ops, mask.name, sizes, found, unsettled)
    if not _shares_length(mask.name, found):
        if fixed := [name for name, shape in shapes.items() if name != mask.name and shape[:2] == sizes]:
            raise InputError(f"unpad cannot cut {fixed[0]!r} along with {mask.name!r}: its length is fixed")
        if any(size != 1 for place, size in unsettled.items() if place not in found):
            raise InputError(f"unpad finds no other input with the length of {mask.name!r}, which is {sizes[LENGTH]}")
    found = {place: role for place, role in found.items() if role == BATCH or sizes[role] > 1}
    return {name: tuple(found.get((name, axis)) for axis in range(len(shapes[name]))) for name, _ in found}


def _settle_by_graph(
    definition: Definition,
    custom_ops: Collection[str],
    mask: str,
    sizes: Shape,
    found: dict[Place, int],
    unsettled: Mapping[Place, int],
) -> None:
    """Adds to `found` the dims that the graph requires to be the mask's."""
    with importing():
        from ..ops import equations_of
        from ..shapes.batch import MEANINGLESS
        from ..shapes.sizes import Sizes
    equations = equations_of(definition, custom_ops)
    solver = Sizes(equations)
    for place in (place for place, size in unsettled.items() if size == 0):  # such as a decoder's empty cache
        solver.assume(equations.axes[place], 0)

    def propagate() -> list[Place]:
        """Returns the dims of which the graph still says nothing."""
        for place in found.keys() & equations.axes.keys():
            solver.assume(equations.axes[place], _MARKERS[found[place]])
        solver.solve()
        for place, size in unsettled.items():
            for role in BATCH, LENGTH:
                if solver[equations.axes[place]] == _MARKERS[role] and size == sizes[role]:
                    found[place] = role
        return [place for place in unsettled if solver[equations.axes[place]] is None]

    lengths = [place for place in propagate() if unsettled[place] == sizes[LENGTH] and place[1] > 0]
    if lengths and not _shares_length(mask, found):  # a mask masks some input: these, if the graph ties them
        found[lengths[0]] = LENGTH
        if others := [place for place in propagate() if place in lengths]:
            raise _undecided(f"{_dim(lengths[0])} or {_dim(others[0])} is the length of {mask!r}")
    for name, _ in [place for place, role in found.items() if role == LENGTH]:
        if (name, 0) in propagate() and unsettled[name, 0] == sizes[BATCH]:
            found[name, 0] = BATCH
    labels = {info.name: info.shape[0] for info in definition.graph.inputs if info.shape}
    for place in propagate():
        may_be_batch = place[1] == 0 and unsettled[place] == sizes[BATCH] > 1 and equations.loses(equations.axes[place])
        if may_be_batch and MEANINGLESS.fullmatch(str(labels[place[0]] or "")):
            raise _undecided(f"{_dim(place)} is the batch of {mask!r}")


def _dim(place: Place) -> str:
    return f"dim {place[1]} of {place[0]!r}"


def _undecided(claim: str) -> InputError:
    return InputError(f"unpad cannot tell whether {claim}: give the dims that are equal one name in the model")


def _shares_length(mask: str, found: Mapping[Place, int]) -> bool:
    return any(role == LENGTH and name != mask for (name, _), role in found.items())


def _dim_names(mask: ValueInfo) -> dict[object, int]:
    """Some exporters give all open dims one name, which then says nothing."""
    batch, length = mask.shape or (None, None)
    return {dim: axis for axis, dim in enumerate([batch, length]) if isinstance(dim, str) and batch != length}


def declared_axes(mask: ValueInfo, info: ValueInfo | None, value: Value, sizes: Shape) -> Axes | None:
    """An output's axes by their names. None unless its declared shape is that of `value` under a mask of `sizes`."""
    if info is None or info.shape is None or not isinstance(value, np.ndarray):
        return None
    axes = tuple(map(_dim_names(mask).get, info.shape))
    return axes if value.shape == sized(info.shape, axes, sizes) else None


def tried_axes(name: str, values: Mapping[Shape, Value]) -> Axes:
    """For an output, from its values under masks of several sizes."""
    if not all(isinstance(x, np.ndarray) for x in values.values()) or len({x.ndim for x in values.values()}) > 1:
        raise misfit(name, values)
    roles = {series: role for role, series in enumerate(zip(*values)) if len(set(series)) > 1}
    dims = list(zip(*(x.shape for x in values.values())))
    if any(len(set(series)) > 1 and series not in roles for series in dims):
        raise misfit(name, values)
    return tuple(map(roles.get, dims))


def sized(shape: tuple[object, ...], axes: Axes, sizes: Shape) -> tuple[object, ...]:
    """`shape` under a mask of `sizes`."""
    return tuple(dim if role is None else sizes[role] for dim, role in zip(shape, axes))


def misfit(name: str, values: Mapping[Shape, Value]) -> InputError:
    seen = " and ".join(f"{describe(value)} for a mask of {list(size)}" for size, value in values.items())
    return InputError(
        f"unpad needs each dim of an output to be the batch, the length or independent of both, and {name!r} is {seen}"
    )
