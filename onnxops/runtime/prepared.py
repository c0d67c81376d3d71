"""Prepared calls. A call whose inputs are laid out like an earlier one's skips the checks and the search for a plan.

A call can be prepared if it is one plan, with perhaps a host prologue and epilogue, as in tabular and text models.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter

import numpy as np

from ..errors import NodeError
from ..parse.graph import Value, detached, has_odd_bools
from .engine import Call, Engine
from .host import explain_fault, is_conversion, shaped_like_inputs
from .plan import Plan, Stage
from .replay import Bound

Values = dict[str, Value]
Check = Callable[[Values], Values]
_MAX_PREPARED = 256
_ONLY_STR, _FLAT, _SHAPE_AND_TYPE = {str}.issuperset, attrgetter("flat"), attrgetter("shape", "dtype")


def layout(inputs: Mapping[str, np.ndarray], outputs: Sequence[str] | None) -> tuple[object, ...]:
    """A call's key in `Engine.prepared`. The flags say whether an array is contiguous and aligned."""
    key: list[object] = [None if outputs is None else repr(list(outputs))]
    try:
        for name, a in inputs.items():
            key += name, type(a), a.shape, (dtype := a.dtype), a.flags.num, dtype.kind == "b" and has_odd_bools(a)
    except AttributeError:  # a map or a list, which is checked at each call
        key[1:] = inputs
    return tuple(key)


def prepare(
    engine: Engine,
    call: Call,
    inputs: Values,
    outputs: Sequence[str] | None,
    feeds: Values,
    check: Check,
    only_if: Callable[[Values], bool] | None,
) -> None:
    """Prepares later calls like `call`, if it can. `check` turned the caller's `inputs` into `feeds`.

    Inputs that fail `only_if` are left to the full path.
    """
    if not call.program or not _is_one_plan(plans := list(call.plans)):
        return
    if (known := engine.prepared.get(key := layout(inputs, outputs))) and known[1].plans == call.plans:
        return
    nodes = [step.node for plan in plans for step in plan.host]
    if not all(map(engine.host_function, nodes)):
        return
    stage = len(plans) > 1 and plans[-2].rest or call.program.root
    as_given = all(type(value) is np.ndarray and value is inputs.get(name) for name, value in feeds.items())
    numeric = as_given and not any(value.dtype.hasobject for value in feeds.values())
    bound = engine.find(stage, feeds) if numeric and not nodes and stage is call.program.root else None
    alone = bound and bound.linked.writes == stage.outputs
    if len(engine.prepared) >= _MAX_PREPARED:
        engine.prepared.clear()
    run = bound.run if bound and alone else _WithHostNodes(engine, stage, plans, feeds, check, as_given).run

    def run_if(values: Values, threads: int) -> Values | None:
        return run(values, threads) if only_if and only_if(values) else None

    engine.prepared[key] = run_if if only_if else run, call


def _is_one_plan(plans: Sequence[Plan]) -> bool:
    """Whether only the last of the plans that a call ran has kernels, and the inputs' shapes alone select it."""
    *earlier, last = plans
    return not (
        any(plan.kernels or plan.results or any(spec.dtype is not None for spec in plan.inputs) for plan in earlier)
        or any(plan.renames or any(step.bodies for step in plan.host) for plan in plans)
        or any(spec.elements or spec.content is not None for spec in last.inputs)
        or any(result.elements is not None for result in last.results)
    )


class _WithHostNodes:
    """A plan between its prologue and its epilogue."""

    def __init__(
        self, engine: Engine, stage: Stage, plans: Sequence[Plan], feeds: Values, check: Check, as_given: bool
    ) -> None:
        """With `as_given`, inputs of this layout need no conversion."""
        self.engine = weakref.proxy(engine)  # the engine holds its prepared calls
        self.stage, self.plan, self.check, self.names = stage, plans[-1], check, set(feeds)
        before = [step.node for plan in plans[:-1] for step in plan.host]
        after = [step.node for step in self.plan.host]
        self.prologue, self.epilogue = (list(filter(None, map(engine.host_function, part))) for part in (before, after))
        self.constants = {name: engine.constants[key] for plan in plans for name, key in plan.loads.items()}
        made = {result.name for result in self.plan.results}
        made.update(name for node in before + after if is_conversion(node, engine.shared) for name in node.outputs)
        self.needs_no_copy = made.issuperset(stage.outputs)
        # A layout does not show what an array of objects holds, so those are looked at in each call.
        self.objects = [name for name, value in feeds.items() if value.dtype.hasobject] if as_given else None
        fixed = shaped_like_inputs(before, feeds if as_given else ())
        self.varying = [spec.name for spec in self.plan.inputs if spec.dtype is not None and spec.name not in fixed]
        self.latest: tuple[object, Bound | None] = None, None  # the varying inputs' shapes, and the plan for them

    def run(self, values: Values, threads: int) -> Values | None:
        """The outputs; or None if these inputs need another plan."""
        values = values.copy()
        get, objects = values.__getitem__, self.objects
        if objects is None or objects and not _ONLY_STR(map(type, chain.from_iterable(map(_FLAT, map(get, objects))))):
            if (values := self.check(values)).keys() != self.names:
                return None
            get = values.__getitem__
        values.update(self.constants)
        for function in self.prologue:
            function(values)
        shapes, (known, bound) = list(map(_SHAPE_AND_TYPE, map(get, self.varying))), self.latest
        if shapes != known or not bound:
            if not (bound := self.engine.find(self.stage, values)) or bound.plan is not self.plan:
                return None
            self.latest = shapes, bound
        try:
            if (made := bound.run(values, threads)) is None:
                return None
            values.update(made)
        except NodeError as error:
            explain_fault(error, self.engine.shared, self.engine.weights, {name: get(name) for name in self.names})
            raise
        for function in self.epilogue:
            function(values)
        results = {}
        for name in self.stage.outputs:
            results[name] = values[name] if self.needs_no_copy else detached(values[name])
        return results
