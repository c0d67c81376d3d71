"""Runs a model's stages under one version of its weights, and compiles the plans that are missing."""
from __future__ import annotations

import time
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..core.draws import Draws
from ..core.graph import Definition, Graph, Node, Value, describe
from ..core.registry import Operators
from ..core.weights import Weights
from ..errors import printable
from ..system import forking, progress
from .constants import Constants
from .cpu import target
from .cpu.native import RUNTIME
from .cpu.replay import Bound, Linked
from .plan import Code, HostStep, Kernel, Plan, Program, Stage

MAX_PLANS = 32  # for one stage, and programs for one model; past it the oldest goes
MAX_SHAPES = 256  # remembered for one stage; another only costs running the plans' `bind`


@dataclass(eq=False)
class Shared:
    """What stays the same when weights change or a model is cloned."""
    definition: Definition  # its weights are not read
    operators: Operators
    precision: str | None
    cache: Any  # for tinygrad's kernels: a folder, or False
    code: Code = field(default_factory=Code)
    binaries: MutableMapping[str, bytes] = field(default_factory=dict)
    target: target.Target = field(default_factory=lambda: target.host())
    shape_like: frozenset[str] | None = None  # of the whole graph, once the walk has needed it
    lock: forking.Lock = field(default_factory=forking.Lock)  # held while compiling

    @contextmanager
    def compiling(self) -> Iterator[None]:
        with forking.postponed(), self.lock, progress.compiling():
            yield

    def drop_unused_binaries(self) -> None:
        units = {entry[0] for plan in self.code.plans() for entry in plan.addresses if not isinstance(entry, str)}
        for key in set(self.binaries) - {unit.key(self.target) for unit in (RUNTIME, *units)}:
            del self.binaries[key]


class Call:
    """One call of a model: how to run it, and then what it did."""
    __slots__ = ("compiled", "draws", "host_times", "kernels", "placement", "plans", "program", "stop",
                 "threads", "times", "whole")

    def __init__(self, threads: int, draws: Draws) -> None:
        self.threads, self.draws = threads, draws
        self.compiled = False
        self.program: Program | None = None
        self.whole: Bound | None = None  # set if that alone made the outputs, and would for any inputs of these shapes
        self.plans: dict[Plan, int] = {}  # how often each ran
        self.placement: Counter[str] | None = None  # of the nodes outside plans
        self.stop: Callable[[], None] | None = None  # called before each stage; it raises to end the call
        self.times: list[tuple[Bound, np.ndarray]] | None = None  # a list collects each kernel's nanoseconds
        # A list collects each host step: how many plans had run, its node, and its nanoseconds, its bodies' included.
        self.host_times: list[tuple[int, Node, int]] | None = None
        self.kernels: Sequence[Kernel] = ()  # those replayed on another device


class _Shapes:
    """The plans of a stage that suit these weights, by the shapes and values that they were last bound to."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self.plans = plans
        inputs = [spec for plan in plans for spec in plan.inputs]
        self.watched = list(dict.fromkeys(spec.name for spec in inputs))
        self.valued = list(dict.fromkeys(spec.name for spec in inputs if spec.elements or spec.content is not None))
        self.bound: dict[Any, Bound] = {}


class Engine:
    def __init__(self, shared: Shared, weights: Mapping[str, np.ndarray], constants: Constants | None = None) -> None:
        self.shared = shared
        self.constants = constants or Constants(weights, shared.code.recipes, _folder(shared))
        self.after_compile: Callable[[Engine], None] | None = None
        self.shortcuts: dict[Any, tuple[Bound, Call]] = {}  # by the inputs' layout, for calls that are one plan
        self._programs: dict[tuple[Any, ...], Program] = {}
        self._linked: weakref.WeakKeyDictionary[Stage, dict[Plan, Linked]] = weakref.WeakKeyDictionary()
        self._shapes: dict[Stage, _Shapes] = {}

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
        self.constants.pack_all({key for _, plan in used for key in plan.addresses if isinstance(key, str)})
        for stage, plan in used:
            self._link(stage, plan)

    def plans(self) -> list[Plan]:
        """Those that are compiled, and suit these weights."""
        return [plan for program in self.shared.code.programs if self._holds(program.baked)
                for plan in program.plans(lambda plan: self._holds(plan.baked))]

    def used_constants(self) -> dict[str, Value]:
        """What `plans` need besides the initializers."""
        keys = {key for program in self.shared.code.programs if self._holds(program.baked) for key in program.baked}
        keys = keys.union(*(plan.constants for plan in self.plans()))
        return {key: self.constants[key] for key in self.shared.code.recipes.copy() if key in keys}

    def program(self, outputs: tuple[str, ...], overridden: tuple[str, ...], call: Call) -> Program:
        if program := self._programs.get((outputs, overridden)):
            return program
        code = self.shared.code

        def find() -> Program | None:
            return next((p for p in code.programs
                         if (p.root.outputs, p.overridden) == (outputs, overridden) and self._holds(p.baked)), None)

        if not (program := find()):
            with self.shared.compiling():
                if not (program := find()):
                    from .compile import make_program
                    program = make_program(self.shared.definition, outputs, overridden, self.shared.operators,
                                           self.constants)
                    code.programs, call.compiled = (*code.programs[1 - MAX_PLANS:], program), True
        if len(self._programs) >= MAX_PLANS:
            self._programs, self._shapes = {}, {}
        self._programs[outputs, overridden] = program
        return program

    def run(self, program: Program, values: dict[str, Value], call: Call) -> dict[str, Value]:
        """The outputs, by name, in memory of their own. Arrays among `values` are contiguous, and aligned."""
        fresh: dict[str, Value] = {}
        call.program = program
        values = self._run(program, program.root, values, call, fresh)
        results = {name: fresh[name] if name in fresh else detached(values[name]) for name in program.root.outputs}
        if call.compiled:
            call.whole, values = None, {}  # they hold constants that may be about to be replaced
            with forking.postponed(), self.shared.lock:
                self.constants.trim(self.shared.code.constants())
                if self.after_compile:
                    self.after_compile(self)
        return results

    def _run(self, program: Program, stage: Stage, values: dict[str, Value], call: Call,
             fresh: dict[str, Value]) -> dict[str, Value]:
        while True:
            if call.stop:
                call.stop()
            bound = self._find(stage, values) or self._compile(program, stage, values, call)
            plan, linked, times = bound.plan, bound.linked, 0
            call.plans[plan] = call.plans.get(plan, 0) + 1
            if call.times is not None:
                call.times.append((bound, np.zeros(len(plan.kernels), np.int64)))
                times = call.times[-1][1].ctypes.data
            made = bound.run(values, call.threads, times)
            if stage is program.root and linked.makes_all(stage):
                call.whole = bound
            values = {**values, **made, **bound.ints, **linked.loads}
            for name, source in plan.renames.items():
                values[name] = values[source]
            for step in plan.host:
                began = time.perf_counter_ns()
                self._run_on_host(program, step, values, call)
                if call.host_times is not None:
                    call.host_times.append((len(call.times or ()), step.node, time.perf_counter_ns() - began))
            if not plan.rest:
                fresh.update(made)
                return values
            fresh.update((name, made[name]) for name in stage.outputs if name in made)
            stage = plan.rest
            values = {name: values[name] for name in stage.needs}

    def _run_on_host(self, program: Program, step: HostStep, values: dict[str, Value], call: Call) -> None:
        node = step.node

        def run_body(body: Graph, feeds: dict[str, Value]) -> list[Value]:
            stage = next(step.bodies[key] for key, graph in node.graphs.items() if graph is body)
            given = {name: _laid_out(feeds[name]) if name in feeds else values[name] for name in stage.needs}
            results = self._run(program, stage, given, call, {})
            return [results[name] for name in stage.outputs]

        if call.placement is None:
            call.placement = Counter()
        results = _apply(self.shared, self.constants.weights, node, [values.get(name) for name in node.inputs],
                         call.draws, call.placement, run_body)
        values.update((name, _laid_out(result)) for name, result in zip(node.outputs, results) if name)

    def _find(self, stage: Stage, values: dict[str, Value]) -> Bound | None:
        shapes = self._shapes.get(stage)
        if shapes is None or shapes.plans is not stage.plans:
            shapes = self._shapes[stage] = _Shapes(stage.plans)
        try:
            key: Any = tuple([((value := values[name]).shape, value.dtype) for name in shapes.watched])
            if shapes.valued:
                key = key, tuple([values[name].tobytes() for name in shapes.valued])
        except AttributeError:  # a sequence, a map or an empty optional
            key = None
        if bound := shapes.bound.get(key):
            return bound
        for plan in reversed(shapes.plans):
            if self._holds(plan.baked) and (bound := self._link(stage, plan).bind(values)):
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
            from .compile import make_plan
            from .trace.tracer import LOG, Tracer
            LOG.info("compiling: %s", _why(stage, values))
            plan = make_plan(Tracer(program, stage, values, shared.operators, self.constants, shared.target,
                                    shared.precision, shared.cache))
            bound = self._link(stage, plan).bind(values)
            assert bound, "a plan covers the call that it was traced on"
            stage.plans, call.compiled = (*stage.plans[1 - MAX_PLANS:], plan), True
            self._linked[stage] = {kept: linked for kept, linked in self._linked[stage].copy().items()
                                   if kept in stage.plans}
            if MAX_PLANS in (len(stage.plans), len(shared.code.programs)):
                shared.drop_unused_binaries()
            return bound

    def _holds(self, baked: dict[str, str]) -> bool:
        return self.constants.match(baked)

    def _link(self, stage: Stage, plan: Plan) -> Linked:
        linked = self._linked.setdefault(stage, {})
        if plan not in linked:
            linked[plan] = Linked(plan, self.constants, self.shared.target, self.shared.binaries)
        return linked[plan]


def _why(stage: Stage, values: dict[str, Value]) -> str:
    inputs = ", ".join(f"{printable(name)}: {describe(values[name])}" for name in stage.needs if name in values)
    if stage.plans:
        return f"none of the {len(stage.plans)} plans so far covers these weights and ({inputs})"
    return f"there is no plan yet for ({inputs})"


def _folder(shared: Shared) -> Callable[[Node, list[Value]], Sequence[Value]]:
    def fold(node: Node, args: list[Value]) -> Sequence[Value]:
        forking.imported("engine.cpu.lower")  # packing is done by ops that it registers
        return _apply(shared, {}, node, args, Draws(None), Counter(), None, Operators())
    return fold


def _apply(shared: Shared, weights: Mapping[str, np.ndarray], node: Node, args: list[Value], draws: Draws,
           placement: Counter[str], run_body: Any, operators: Operators | None = None) -> list[Value]:
    """One node, as the walk runs it: in numpy if it can be, and then without tinygrad's lock."""
    tiny, Walk = forking.imported("tiny"), forking.imported("core.runner").Walk
    operators = operators or shared.operators
    op = operators[node]
    walk = Walk(shared.definition.graph, operators, frozenset(), Weights(weights, "CPU"), draws, "CPU",
                placement=placement)
    with nullcontext() if op.host or op.main.structural else tiny.session(shared.cache):
        return [tiny.to_numpy(result) if tiny.is_tensor(result) or isinstance(result, list) and not op.host
                and not op.main.structural else result for result in walk.apply(node, args, run_body, host=True)]


def _laid_out(value: Value) -> Value:
    if isinstance(value, np.ndarray | np.generic) and not (type(value) is np.ndarray and value.flags.c_contiguous
                                                           and value.flags.aligned):
        return np.array(value, order="C")
    return value


def detached(value: Value) -> Value:
    """An equal value that shares no array with this one."""
    if isinstance(value, list):
        return [detached(item) for item in value]
    return value.copy() if isinstance(value, np.ndarray | dict) else value
