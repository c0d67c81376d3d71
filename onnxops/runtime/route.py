"""A call that is host steps, one plan and host steps, as most tabular and text models are, with no bookkeeping."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING

import numpy as np

from ..errors import NodeError
from ..parse.graph import Value, detached
from .host import Step, is_edge, raise_if_unknown_string
from .plan import Plan, Program, Stage
from .replay import Bound

if TYPE_CHECKING:
    from .engine import Engine

Values = dict[str, Value]
_ONLY_STR, _FLAT, _FORM = {str}.issuperset, attrgetter("flat"), attrgetter("shape", "dtype")


@dataclass(eq=False)
class Route:
    engine: Engine  # a weak proxy, as that holds its routes
    stage: Stage
    plan: Plan
    before: list[Step]
    after: list[Step]
    constants: Values  # that those steps read
    fresh: bool  # whether all the outputs are new objects
    check: Callable[[Values], Values]
    names: set[str]  # of the inputs
    strings: list[str] | None  # the inputs that hold any, if the others need no check
    varying: list[str]  # the plan's inputs whose shapes may differ from call to call
    latest: tuple[object, Bound | None] = None, None

    def run(self, values: Values, threads: int) -> Values | None:
        """The outputs; or None, before any kernel has run, if these inputs take another way."""
        values = values.copy()
        get, strings = values.__getitem__, self.strings
        if strings is None or strings and not _ONLY_STR(map(type, chain.from_iterable(map(_FLAT, map(get, strings))))):
            if (values := self.check(values)).keys() != self.names:
                return None
            get = values.__getitem__
        values.update(self.constants)
        for step in self.before:
            step(values)
        forms, (known, bound) = list(map(_FORM, map(get, self.varying))), self.latest
        if forms != known or not bound:
            if not (bound := self.engine._find(self.stage, values)) or bound.plan is not self.plan:
                return None
            self.latest = forms, bound
        try:
            values.update(bound.run(values, threads))
        except NodeError as error:
            feeds = {name: values[name] for name in self.names}
            raise_if_unknown_string(error, self.engine.shared, self.engine.constants.weights, feeds)
            raise
        for step in self.after:
            step(values)
        results = {}
        for name in self.stage.outputs:
            results[name] = values[name] if self.fresh else detached(values[name])
        return results


def has_route(plans: Sequence[Plan]) -> bool:
    """Whether these, which one call ran, are a chain in which only the last has kernels, and all is in its table."""
    *earlier, last = plans
    return not (
        any(plan.kernels or plan.results or any(spec.dtype is not None for spec in plan.inputs) for plan in earlier)
        or any(plan.renames or any(step.bodies for step in plan.host) for plan in plans)
        or any(spec.elements or spec.content is not None for spec in last.inputs)
        or any(result.elements is not None for result in last.results)
    )


def make_route(
    engine: Engine,
    program: Program,
    plans: Sequence[Plan],
    feeds: Values,
    check: Callable[[Values], Values],
    same_layout: bool,
) -> Route | None:
    """For later calls like the one that ran `plans` on `feeds`. With `same_layout`, they bring just such arrays."""
    *earlier, last = plans
    nodes = [step.node for plan in plans for step in plan.host]
    if len(steps := list(filter(None, map(engine.host_step, nodes)))) < len(nodes):
        return None
    stage, count = earlier[-1].rest if earlier else program.root, len(nodes) - len(last.host)
    assert stage
    fresh = {result.name for result in last.results}
    fresh.update(name for node in nodes if is_edge(node, engine.shared) for name in node.outputs)
    fixed = set(feeds if same_layout else ())
    for node in nodes:
        if node.op == "EncodeStrings" and fixed.issuperset(node.inputs):
            fixed.update(node.outputs)
    return Route(
        weakref.proxy(engine),
        stage,
        last,
        steps[:count],
        steps[count:],
        {name: engine.constants[key] for plan in plans for name, key in plan.loads.items()},
        fresh.issuperset(stage.outputs),
        check,
        set(feeds),
        [name for name, value in feeds.items() if np.asarray(value).dtype.hasobject] if same_layout else None,
        [spec.name for spec in last.inputs if spec.dtype is not None and spec.name not in fixed],
    )
