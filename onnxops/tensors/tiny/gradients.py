"""Tells where tinygrad's gradients flow, and refuses one that it would give as zeros because the graph has a gap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

from tinygrad import Tensor, UOp, dtypes
from tinygrad import tensor as tensor_module
from tinygrad.uop.ops import Ops

from ...errors import UnsupportedError
from ...system import progress
from .arithmetic import is_opaque
from .state import changed_state, state


class _Follower(Tensor):
    """A Tensor that `backward` skips. It is held so that tinygrad updates its graph as parts of that are realised."""

    __slots__ = ()


class Gap:
    """A value varies with `source` through `place`, and its graph does not show that.

    `constant` is for a weight that is only a setting, such as the scales of a Resize.
    """

    def __init__(self, place: str, source: UOp, constant: bool = False) -> None:
        self.place, self.constant = place, constant
        self._source, self._follower = source, _Follower(source)

    def sources(self) -> tuple[UOp, UOp]:
        return self._source, self._follower.uop


class Precomputed:
    """Marks results that were computed at once, with no graph. A loss may use them as constants, as distillation uses
    a teacher's outputs. But a weight that the loss reaches only through them would get a false gradient of zero."""

    def __init__(self, weights: Callable[[], Iterable[Tensor]]) -> None:
        self.weights = weights

    def mark(self, results: Iterable[object]) -> None:
        for result in results:
            if isinstance(result, Tensor) and result.is_floating_point():
                vars(result.uop.base)["precomputed"] = self


class LostGradient(UnsupportedError):
    def __init__(self, place: str) -> None:
        super().__init__(
            f"there is no gradient through {place}: detach the Tensors before it, or call is_param_(False) on them"
        )


def mark(stored: Tensor, gaps: Collection[Gap]) -> None:
    """A gradient that reaches this Tensor's buffer goes on through `gaps`. No later rewrite of a graph replaces it."""
    vars(stored.uop.base)["gaps"] = tuple(gaps)


def gradient(original: Callable[..., list[Tensor]], root: Tensor, *targets: Tensor, **options: Any) -> list[Tensor]:
    if root is not state.backward_from:
        for gap, _ in _lost(root, targets):
            raise LostGradient(gap.place)
        _check_precomputed(root, targets)
    state.may_compile = True
    with progress.compiling():
        return original(root, *targets, **options)


def backward(original: Callable[..., Tensor], root: Tensor, *args: Any, **options: Any) -> Tensor:
    """`Tensor.backward` targets every live Tensor, so a lost gradient is an error only for one that is trained."""
    alive = (reference() for reference in list(tensor_module.all_tensors))
    lost = list(_lost(root, [x for x in alive if type(x) is Tensor and x.device]))
    for gap, target in lost:
        if target.is_param and (not gap.constant or target.uop in _reachable([root.uop], _passes_gradient)):
            raise LostGradient(gap.place)
    with changed_state(backward_from=root):
        original(root, *args, **options)
    for _, target in lost:
        target.grad = None
    return root


def _check_precomputed(root: Tensor, targets: Sequence[Tensor]) -> None:
    graph = set(_reachable([root.uop], _passes_gradient))
    marks = {vars(uop)["precomputed"] for uop in graph if "precomputed" in vars(uop)}
    weights = {id(weight) for mark in marks for weight in mark.weights()}
    if any(id(target) in weights and target.uop not in graph for target in targets):
        raise UnsupportedError("a call on arrays has no gradient for the model's weights: give it a Tensor as an input")


def _lost(root: Tensor, targets: Sequence[Tensor]) -> Iterator[tuple[Gap, Tensor]]:
    """The targets that a gradient from `root` reaches through a gap."""
    gaps = [gap for uop in _reachable([root.uop], _passes_gradient) for gap in vars(uop).get("gaps", ())]
    by_graph: dict[UOp, list[Tensor]] = defaultdict(list)
    for target in targets if gaps else ():
        by_graph[target.uop] += [target] * target.is_floating_point()
    seen: dict[bool, set[UOp]] = defaultdict(set)
    while gaps:
        gap = gaps.pop()
        for uop in _reachable(gap.sources(), _passes_gradient, seen[gap.constant]):
            yield from ((gap, target) for target in by_graph.get(uop, ()))
            gaps += vars(uop).get("gaps", ())


def of_sum(terms: Sequence[Tensor], variables: Sequence[Tensor]) -> list[Tensor | None]:
    """The gradient of the sum of the scalar `terms` for each variable. None if it is no float, or there is no term."""
    wanted = [x for x in variables if terms and x.is_floating_point()]
    found = dict(zip(map(id, wanted), sum(terms[1:], terms[0]).gradient(*wanted))) if wanted else {}
    return [found.get(id(x)) for x in variables]


def under_views(uop: UOp) -> UOp:
    """What holds the same elements, before any reshapes, transposes and `opaque`."""
    while uop.op in (Ops.RESHAPE, Ops.PERMUTE) or is_opaque(uop):
        uop = uop.src[2 if uop.op is Ops.WHERE else 0]
    return uop


def reached(results: Iterable[Tensor], args: set[UOp], by_gradient: bool) -> set[UOp]:
    """The `args` that `results` are computed from, other than by their bits; or only those that a gradient flows to."""
    passes = _passes_gradient if by_gradient else lambda uop: uop.op is not Ops.BITCAST
    return args.intersection(_reachable([x.uop for x in results], lambda uop: uop not in args and passes(uop)))


def _reachable(roots: Iterable[UOp], passes: Callable[[UOp], bool], seen: set[UOp] | None = None) -> list[UOp]:
    """The UOps under `roots`, going only through those that `passes` accepts. It skips `seen`, and adds to it."""
    pending, found, seen = list(roots), [], set() if seen is None else seen
    while pending:
        if (uop := pending.pop()) not in seen:
            seen.add(uop)
            found.append(uop)
            pending += uop.src if passes(uop) else ()
    return found


def _passes_gradient(uop: UOp) -> bool:
    return uop.op not in (Ops.DETACH, Ops.BITCAST) and not dtypes.is_int(uop.dtype) and uop.dtype != dtypes.bool
