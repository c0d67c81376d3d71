"""Runs a model's stages under one version of its weights, and compiles the plans that are missing."""

from __future__ import annotations

import functools
import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from ..errors import NodeError
from ..evaluators.draws import Draws
from ..parse.graph import Graph, Node, Value, detached
from ..system import forking
from .caches import Caches
from .constants import Constants
from .host import HostFunction, appending_in_place, as_function, explain_fault, is_counted, laid_out
from .plan import HostStep, Kernel, Plan, Program, Stage
from .replay import Bound, DroppedResults, Linked, variables_of
from .shared import Shared

MAX_PLANS = 32  # for one stage, and programs for one model; past it the oldest goes
MAX_SHAPES = 256  # whose sizes are remembered, for each stage
MAX_DRY_FLOPS = 2e11  # of a stage that is run only to compile the next: a few seconds


class Call:
    """One call of a model: how to run it, and then what it did."""

    def __init__(self, threads: int, draws: Draws) -> None:
        self.threads, self.draws = threads, draws
        self.node_by_node, self.debug = False, 0
        self.watch: Any = None
        self.compiled = False
        self.caches: Caches | None = None
        self.program: Program | None = None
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


class Engine:
    """A model under one version of its weights. Clones share it until one of them is updated."""

    def __init__(self, shared: Shared, weights: Mapping[str, np.ndarray], constants: Constants | None = None) -> None:
        self.shared, self.weights = shared, weights
        self.constants = constants or Constants(weights, shared.code.recipes, shared.fold)
        self.after_compile: Callable[[Engine], None] | None = None
        # The one cache of calls: from their inputs' layout to a function of the inputs and threads. See prepared.py.
        self.prepared: dict[object, tuple[Callable[[dict[str, Value], int], dict[str, Value] | None], Call]] = {}
        self.derived: dict[type, Any] = {}  # what other modules work out from these weights, by its class
        self._host_functions: dict[Node, HostFunction | None] = {}
        self._linked: weakref.WeakKeyDictionary[Stage, dict[Plan, Linked]] = weakref.WeakKeyDictionary()
        self._sized: dict[tuple[Plan, tuple[int, ...]], Bound | None] = {}  # the results of `Linked.bind`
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
        self._sized, self.prepared = {}, {}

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
            if self.constants.match(program.assumed)
            for plan in program.plans(lambda plan: self.constants.match(plan.assumed))
        ]

    def used_constants(self) -> dict[str, Value]:
        """What `plans` need besides the initializers."""
        keys = {
            key
            for program in self.shared.code.programs
            if self.constants.match(program.assumed)
            for key in program.assumed
        }
        keys = keys.union(*(plan.constants for plan in self.plans()))
        return {key: self.constants[key] for key in self.shared.code.recipes.copy() if key in keys}

    def run(
        self, call: Call, feeds: dict[str, Value], outputs: tuple[str, ...], caches: Caches | None = None
    ) -> dict[str, Value]:
        """The outputs, by name, in memory of their own. Arrays among `feeds` are contiguous, and aligned."""
        fresh: dict[str, Value] = {}
        program = call.program = self._program(feeds, outputs, caches)
        try:
            call.caches = caches
            values = self.run_stage(program, program.root, feeds, call, fresh)
        except NodeError as error:
            explain_fault(error, self.shared, self.weights, feeds)
            raise
        finally:
            call.caches = None  # a call is kept for the report, and must not keep the buffers
        results = {name: fresh[name] if name in fresh else detached(values[name]) for name in outputs}
        if call.compiled:
            del values  # they hold constants that may be about to be replaced
            self._settle()
        return results

    def first_plan(self, call: Call, feeds: dict[str, Value], outputs: tuple[str, ...]) -> Bound:
        """The plan that a call on `feeds` would start with."""
        program = self._program(feeds, outputs, None)
        if not (bound := self.find(program.root, feeds)):
            bound = self._compile(program, program.root, feeds, call)
            self._settle()
        call.program, call.plans = program, {bound.plan: 1}
        return bound

    def compile(self, call: Call, feeds: dict[str, Value], outputs: tuple[str, ...], caches: Caches | None) -> None:
        """Compiles what `run` would. It runs a stage only to reach the next, and gives up at one that takes long."""
        program, call.caches = self._program(feeds, outputs, caches), caches
        self.run_stage(program, program.root, feeds, call, {}, dry=True)
        if call.compiled:
            self._settle()

    def _program(self, feeds: dict[str, Value], outputs: tuple[str, ...], caches: Caches | None) -> Program:
        shared = self.shared
        overridden = tuple([info.name for info in shared.definition.overridable if info.name in feeds])
        key = outputs, overridden, caches.specs if caches else ()
        if program := self._known_program(key):
            return program
        with shared.compiling():
            if not (program := self._known_program(key)):  # another thread may have just made it
                program = shared.compiler.make_program(shared.definition, *key, shared.operators, self.constants)
                shared.code.programs = *shared.code.programs[1 - MAX_PLANS :], program
                self._sized = {}  # or it would keep the program that went
        return program

    def _known_program(self, key: object) -> Program | None:
        for program in self.shared.code.programs:
            if (program.root.outputs, program.overridden, program.caches) == key and self.constants.match(
                program.assumed
            ):
                return program
        return None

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
            bound = self.find(stage, values) or self._compile(program, stage, values, call)
            plan, linked, times = bound.plan, bound.linked, 0
            if dry and (not plan.rest or sum(bound.sizes[kernel.flops] for kernel in plan.kernels) > MAX_DRY_FLOPS):
                return values
            call.plans[plan] = call.plans.get(plan, 0) + 1
            if call.times is not None:
                call.times.append((bound, np.zeros((len(plan.kernels), 2), np.int64)))
                times = call.times[-1][1].ctypes.data
            claimed, journal = (call.caches.claim(bound), call.caches.journal) if call.caches else ({}, 0)
            if (made := bound.run(values, call.threads, times, journal, call.stop)) is None:
                assert plan.fallback
                call.plans[plan], stage = call.plans[plan] - 1, plan.fallback
                continue
            made |= claimed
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

    def host_function(self, node: Node) -> HostFunction | None:
        if node not in self._host_functions:
            self._host_functions[node] = as_function(node, self.shared)
        return self._host_functions[node]

    def _run_on_host(self, program: Program, step: HostStep, values: dict[str, Value], call: Call) -> None:
        node = step.node
        call.placement = Counter() if call.placement is None else call.placement
        if not program.caches and (direct := self.host_function(node)):
            call.placement["host"] += is_counted(node)
            return direct(values)

        def run_body(body: Graph, feeds: dict[str, Value]) -> list[Value]:
            stage = next(step.bodies[key] for key, graph in node.graphs.items() if graph is body)
            given = {name: laid_out(feeds[name]) if name in feeds else values[name] for name in stage.needs}
            results = self.run_stage(program, stage, given, call, {})
            return [results[name] for name in stage.outputs]

        walk = self.shared.host_walk(self.weights, call.draws)
        walk.placement = call.placement
        # A cache may be stored in float16, and the node must see the model's own type.
        stored = {name: cache.dtype for cache in program.caches for name in (cache.input, cache.output)}
        args = [np.asarray(values[name], stored[name]) if name in stored else values.get(name) for name in node.inputs]
        is_loop = (node.domain, node.op, list(node.graphs)) == ("", "Loop", ["body"])
        results = walk.run_node(node, args, appending_in_place(node, run_body) if is_loop else run_body)
        values.update((name, laid_out(result)) for name, result in zip(node.outputs, results) if name)

    def find(self, stage: Stage, values: dict[str, Value]) -> Bound | None:
        """The oldest plan that covers `values`, so that a call gives the same bits before and after later compiles."""
        for plan in stage.plans:
            if (variables := variables_of(plan, values)) is None:
                continue
            bound = self._sized.get((plan, variables), False)
            if bound is False and self.constants.match(plan.assumed):
                bound = (linked := self._link(stage, plan)).bind(variables)
                if len(self._sized) >= MAX_SHAPES * len(self._linked):
                    self._sized = {}
                if not linked.grows:  # a growing cache never has the same shape again
                    self._sized[plan, variables] = bound
            if isinstance(bound, Bound):
                return bound
        return None

    def _compile(self, program: Program, stage: Stage, values: dict[str, Value], call: Call) -> Bound:
        shared = self.shared
        with shared.compiling():
            if bound := self.find(stage, values):  # another thread has just compiled it
                return bound
            given = dict(values)
            try:
                plan = shared.compiler.make_plan(shared, self.constants, program, stage, given)
            finally:
                given.clear()  # a trace has cycles, which would hold the call's arrays until the collector runs
            variables = variables_of(plan, values)
            assert variables is not None
            if not (bound := self._link(stage, plan).bind(variables)):  # its guards hold, so a size has overflowed
                raise NodeError("the model cannot run: it needs more than 2**63 bytes of memory")
            stage.plans, call.compiled = (*stage.plans[1 - MAX_PLANS :], plan), True
            self._linked[stage] = {
                kept: linked for kept, linked in self._linked[stage].copy().items() if kept in stage.plans
            }
            if MAX_PLANS in (len(stage.plans), len(shared.code.programs)):
                self._sized = {}
                shared.drop_unused_binaries()
            return bound

    def _link(self, stage: Stage, plan: Plan) -> Linked:
        linked = self._linked.setdefault(stage, {})
        if plan not in linked:
            recycler = functools.partial(self._dropped.recycler, stage.outputs)
            linked[plan] = Linked(plan, self.constants, self.shared.libraries(plan), recycler)
        return linked[plan]
