"""Runs a model's stages under one version of its weights, and compiles the plans that are missing."""

from __future__ import annotations

import dataclasses
import functools
import operator
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import NodeError
from ..parse.graph import Graph, Node, Value, detached
from ..system import forking
from ..tensors.draws import Draws
from .caches import Caches
from .constants import Constants
from .host import Step, appending_in_place, laid_out, prepared, raise_if_unknown_string
from .plan import Cache, HostStep, Kernel, Plan, Program, Stage
from .replay import Bound, DroppedResults, Linked
from .route import Route
from .shared import Shared

MAX_PLANS = 32  # for one stage, and programs for one model; past it the oldest goes
MAX_SHAPES = 256  # remembered for one stage; another only costs running the plans' size programs
MAX_DRY_FLOPS = 2e11  # of a stage that is run only to compile the next: a few seconds
_CACHE_FIELDS = operator.attrgetter(*(field.name for field in dataclasses.fields(Cache)))  # hashed with no Python call


class Call:
    """One call of a model: how to run it, and then what it did."""

    __slots__ = (
        "caches",
        "compiled",
        "draws",
        "fusions",
        "host_times",
        "kernels",
        "placement",
        "plans",
        "program",
        "stop",
        "threads",
        "times",
        "whole",
    )

    def __init__(self, threads: int, draws: Draws) -> None:
        self.threads, self.draws = threads, draws
        self.compiled = False
        self.caches: Caches | None = None
        self.program: Program | None = None
        self.whole: Bound | None = None  # set if that alone made the outputs, and would for any inputs of these shapes
        self.plans: dict[Plan, int] = {}  # how often each ran
        self.placement: Counter[str] | None = None  # of the nodes outside plans
        self.stop: Callable[[], None] | None = None  # called between stages and trips; it raises to end the call
        self.times: list[tuple[Bound, np.ndarray]] | None = None  # a list collects kernels' nanoseconds and runs
        # A list collects each host step: how many plans had run, its node, and its nanoseconds less its bodies'.
        self.host_times: list[tuple[int, Node, int]] | None = None
        self.kernels: Sequence[Kernel] = ()  # those replayed on another device
        self.fusions: Mapping[str, int] | None = None  # and the rewrites there

    @contextmanager
    def timing(self, node: Node) -> Iterator[None]:
        plans, steps, began = len(self.times or ()), len(self.host_times or ()), time.perf_counter_ns()
        yield
        if self.host_times is not None and self.times is not None:
            spent = time.perf_counter_ns() - began - sum(int(times[:, 0].sum()) for _, times in self.times[plans:])
            self.host_times.append((len(self.times), node, spent - sum(own for *_, own in self.host_times[steps:])))


class _Shapes:
    """The plans of a stage that suit these weights, by the shapes and values that they were last bound to."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.plans = plans
        inputs = [spec for plan in plans for spec in plan.inputs]
        self.watched = list(dict.fromkeys(spec.name for spec in inputs))
        self.valued = list(dict.fromkeys(spec.name for spec in inputs if spec.elements or spec.content is not None))
        self.grows = any(spec.spaced is not None for spec in inputs)
        self.bound: dict[object, Bound] = {}

    def key(self, values: Mapping[str, Value]) -> object:
        """None if a plan is not worth remembering for these, as a growing cache never has the same shape again."""
        if self.grows:
            return None
        try:
            shapes = tuple([((value := values[name]).shape, value.dtype) for name in self.watched])
            return (shapes, tuple([values[name].tobytes() for name in self.valued])) if self.valued else shapes
        except AttributeError:  # a sequence, a map or an empty optional
            return None


class Engine:
    def __init__(self, shared: Shared, weights: Mapping[str, np.ndarray], constants: Constants | None = None) -> None:
        self.shared = shared
        self.constants = constants or Constants(weights, shared.code.recipes, functools.partial(_fold, shared))
        self.after_compile: Callable[[Engine], None] | None = None
        self.shortcuts: dict[Any, tuple[Bound | Route, Call]] = {}  # by the inputs' layout, for calls of one plan
        self._host_steps: dict[Node, Step | None] = {}
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._linked: weakref.WeakKeyDictionary[Stage, dict[Plan, Linked]] = weakref.WeakKeyDictionary()
        self._shapes: dict[Stage, _Shapes] = {}
        self._dropped = DroppedResults()

    def updated(self, weights: Mapping[str, np.ndarray], changed: Collection[str]) -> Engine:
        """An engine for new weights, with all that this one has used already packed."""
        fresh = Engine(self.shared, weights, self.constants.updated(weights, changed))
        fresh._link_all(self._linked)
        fresh.constants.trim(self.shared.code.constants())
        return fresh

    def replace_constants(self, values: Mapping[str, Value]) -> None:
        """Equal values in other memory. The old ones are freed once no call is using them."""
        self.constants.values.update(values)
        linked, self._linked = self._linked, weakref.WeakKeyDictionary()
        self._link_all(linked)
        self._shapes, self.shortcuts = {}, {}

    def _link_all(self, others: weakref.WeakKeyDictionary[Stage, dict[Plan, Linked]]) -> None:
        valid = set(self.plans())
        stages = filter(None, [reference() for reference in others.keyrefs()])  # a copy: other threads may add to it
        used = [(stage, plan) for stage in stages for plan in valid.intersection(others[stage].copy())]
        for key in (key for _, plan in used for key in plan.table.constants):
            self.constants.pack_ahead(key)
        for stage, plan in used:
            self._link(stage, plan)

    def plans(self) -> list[Plan]:
        """Those that are compiled, and suit these weights."""
        return [
            plan
            for program in self.shared.code.programs
            if self._holds(program.assumed)
            for plan in program.plans(lambda plan: self._holds(plan.assumed))
        ]

    def used_constants(self) -> dict[str, Value]:
        """What `plans` need besides the initializers."""
        keys = {key for program in self.shared.code.programs if self._holds(program.assumed) for key in program.assumed}
        keys = keys.union(*(plan.constants for plan in self.plans()))
        return {key: self.constants[key] for key in self.shared.code.recipes.copy() if key in keys}

    def program(self, outputs: tuple[str, ...], overridden: tuple[str, ...], call: Call) -> Program:
        caches = call.caches.specs if call.caches else ()
        if program := self._programs.get(quick := (outputs, overridden, *map(_CACHE_FIELDS, caches))):
            return program
        key, code = (outputs, overridden, caches), self.shared.code

        def find() -> Program | None:
            return next(
                (
                    p
                    for p in code.programs
                    if (p.root.outputs, p.overridden, p.caches) == key and self._holds(p.assumed)
                ),
                None,
            )

        if not (program := find()):
            with self.shared.compiling():
                if not (program := find()):
                    from ..compiler.compile import make_program

                    program = make_program(self.shared.definition, *key, self.shared.operators, self.constants)
                    code.programs = *code.programs[1 - MAX_PLANS :], program
        if len(self._programs) >= MAX_PLANS:
            self._programs, self._shapes = {}, {}
        self._programs[quick] = program
        return program

    def run(self, program: Program, values: dict[str, Value], call: Call) -> dict[str, Value]:
        """The outputs, by name, in memory of their own. Arrays among `values` are contiguous, and aligned."""
        fresh: dict[str, Value] = {}
        call.program = program
        try:
            values = self.run_stage(program, program.root, values, call, fresh)
        except NodeError as error:
            raise_if_unknown_string(error, self.shared, self.constants.weights, values)
            raise
        results = {name: fresh[name] if name in fresh else detached(values[name]) for name in program.root.outputs}
        if call.compiled:
            call.whole, values = None, {}  # they hold constants that may be about to be replaced
            self._settle()
        return results

    def bind(self, program: Program, values: dict[str, Value], call: Call) -> Bound:
        """The first plan that a call on `values` would run."""
        if not (bound := self._find(program.root, values)):
            bound = self._compile(program, program.root, values, call)
            self._settle()
        call.program, call.plans = program, {bound.plan: 1}
        return bound

    def prepare(self, program: Program, values: dict[str, Value], call: Call) -> None:
        """Compiles what `run` would. It runs a stage only to reach the next, and gives up at one that takes long."""
        self.run_stage(program, program.root, values, call, {}, dry=True)
        if call.compiled:
            self._settle()

    def _settle(self) -> None:
        with forking.postponed():
            with self.shared.lock:
                self.constants.trim(self.shared.code.constants())
            if self.after_compile:
                self.after_compile(self)

    def run_stage(
        self,
        program: Program,
        stage: Stage,
        values: dict[str, Value],
        call: Call,
        fresh: dict[str, Value],
        dry: bool = False,
    ) -> dict[str, Value]:
        while True:
            if call.stop:
                call.stop()
            bound = self._find(stage, values) or self._compile(program, stage, values, call)
            plan, linked, times = bound.plan, bound.linked, 0
            if dry and (not plan.rest or sum(bound.sizes[kernel.flops] for kernel in plan.kernels) > MAX_DRY_FLOPS):
                return values
            call.plans[plan] = call.plans.get(plan, 0) + 1
            if call.times is not None:
                call.times.append((bound, np.zeros((len(plan.kernels), 2), np.int64)))
                times = call.times[-1][1].ctypes.data
            if caches := call.caches:
                claimed = caches.claim(bound)
                made = bound.run(values, call.threads, times, caches.journal, call.stop) | claimed
            else:
                made = bound.run(values, call.threads, times, 0, call.stop)
            if stage is program.root and linked.makes_all(stage):
                call.whole = bound
            values = {**values, **made, **bound.ints, **linked.loads}
            for name, source in plan.renames.items():
                values[name] = values[source]
            for step in plan.host:
                with call.timing(step.node):
                    self._run_on_host(program, step, values, call)
            if not plan.rest:
                fresh.update(made)
                return values
            fresh.update((name, made[name]) for name in stage.outputs if name in made)
            stage = plan.rest
            values = {name: values[name] for name in stage.needs}

    def host_step(self, node: Node) -> Step | None:
        if node not in self._host_steps:
            self._host_steps[node] = prepared(node, self.shared)
        return self._host_steps[node]

    def _run_on_host(self, program: Program, step: HostStep, values: dict[str, Value], call: Call) -> None:
        node = step.node
        call.placement = Counter() if call.placement is None else call.placement
        if not program.caches and (direct := self.host_step(node)):
            call.placement["host"] += node.op not in ("EncodeStrings", "DecodeStrings")  # they are not the model's
            return direct(values)

        def run_body(body: Graph, feeds: dict[str, Value]) -> list[Value]:
            stage = next(step.bodies[key] for key, graph in node.graphs.items() if graph is body)
            given = {name: laid_out(feeds[name]) if name in feeds else values[name] for name in stage.needs}
            results = self.run_stage(program, stage, given, call, {})
            return [results[name] for name in stage.outputs]

        walk = self.shared.host_walk(self.constants.weights, call.draws)
        walk.placement = call.placement
        stored = {name: cache.dtype for cache in program.caches for name in (cache.input, cache.output)}  # in halves?
        args = [np.asarray(values[name], stored[name]) if name in stored else values.get(name) for name in node.inputs]
        is_loop = (node.domain, node.op, list(node.graphs)) == ("", "Loop", ["body"])
        results = walk.run_node(node, args, appending_in_place(node, run_body) if is_loop else run_body)
        values.update((name, laid_out(result)) for name, result in zip(node.outputs, results) if name)

    def _find(self, stage: Stage, values: dict[str, Value]) -> Bound | None:
        shapes = self._shapes.get(stage)
        if shapes is None or shapes.plans is not stage.plans:
            shapes = self._shapes[stage] = _Shapes(stage.plans)
        if bound := shapes.bound.get(key := shapes.key(values)):
            return bound
        # The oldest first, so that a call gives the same bits before and after later compiles.
        for plan in shapes.plans:
            if self._holds(plan.assumed) and (bound := self._link(stage, plan).bind(values)):
                if len(shapes.bound) >= MAX_SHAPES:
                    shapes.bound = {}
                if key is not None:
                    shapes.bound[key] = bound
                return bound
        return None

    def _compile(self, program: Program, stage: Stage, values: dict[str, Value], call: Call) -> Bound:
        shared = self.shared
        with shared.compiling():
            if bound := self._find(stage, values):  # another thread has just compiled it
                return bound
            from ..compiler.compile import make_plan

            given = dict(values)
            try:
                plan = make_plan(shared, self.constants, program, stage, given)
            finally:
                given.clear()  # a trace has cycles, which would hold the call's arrays until the collector runs
            if not (bound := self._link(stage, plan).bind(values)):  # its guards hold, so a size must have overflowed
                raise NodeError("the model cannot run: it needs more than 2**63 bytes of memory")
            stage.plans, call.compiled = (*stage.plans[1 - MAX_PLANS :], plan), True
            self._linked[stage] = {
                kept: linked for kept, linked in self._linked[stage].copy().items() if kept in stage.plans
            }
            if MAX_PLANS in (len(stage.plans), len(shared.code.programs)):
                shared.drop_unused_binaries()
            return bound

    def _holds(self, assumed: dict[str, str]) -> bool:
        return self.constants.match(assumed)

    def _link(self, stage: Stage, plan: Plan) -> Linked:
        linked = self._linked.setdefault(stage, {})
        if plan not in linked:
            recycler = functools.partial(self._dropped.recycler, stage.outputs)
            linked[plan] = Linked(plan, self.constants, self.shared.target, self.shared.binaries, recycler)
        return linked[plan]


def _fold(shared: Shared, node: Node, args: list[Value]) -> Sequence[Value]:
    return shared.host_walk({}, Draws(None)).run_node(node, args)
