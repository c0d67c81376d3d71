"""Makes a `Program` from a graph, and a `Plan` from a stage and the values that have reached it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..errors import printable
from ..parse.branches import entering
from ..parse.graph import Definition, Graph, Node, Value, ValueInfo, describe
from ..precision.halves import keep_float32
from ..registry import Operators
from ..runtime.constants import Constants, weight_key
from ..runtime.native import prebuilt
from ..runtime.plan import Cache, Hints, HostStep, InPlace, Plan, Program, Result, Stage, rows_name
from ..runtime.shared import Shared
from ..shapes.symbols import Dim, Sym, level
from . import lower as lower  # importing them registers them
from .assemble import Assembler
from .rewrite import Fused, fuse
from .schedule import schedule
from .trace.emitter import Opaque
from .trace.integers import Ints
from .trace.sequences import Stack, unstacking
from .trace.stage import StageTracer
from .trace.tracer import LOG, Tracer
from .trace.views import Buffer, View


def make_program(
    definition: Definition,
    outputs: Sequence[str],
    overridden: Sequence[str],
    caches: tuple[Cache, ...],
    operators: Operators,
    constants: Constants,
) -> Program:
    inputs = (*definition.graph.inputs, *(info for info in definition.overridable if info.name in overridden))
    given = {cache.input: ValueInfo(cache.input, cache.dtype) for cache in caches}  # a stream may hold inner values
    given |= {info.name: info for info in inputs}
    graph = entering(definition.graph, [*outputs, *given])
    fused = fuse(replace(graph.select(outputs, given), inputs=tuple(given.values())), constants, operators)
    fused = replace(fused, graph=keep_float32(fused.graph, graph, constants.weights, operators))
    weights = {name: weight_key(name) for name in fused.graph.captured}
    root = replace(_root(fused, outputs, weights), writable=frozenset(cache.input for cache in caches))
    root.dims |= {rows_name(cache.input): (rows_name(""), None) for cache in caches if cache.shared}
    return Program(
        tuple(overridden),
        constants.digests(fused.assumed),
        operators.shape_like(fused.graph),
        dict(fused.fusions),
        root,
        caches,
    )


def _root(fused: Fused, outputs: Sequence[str], weights: Mapping[str, str]) -> Stage:
    root = _stage(fused.graph.nodes, outputs, weights, _declared(fused.graph.inputs), {})
    root.first_on_host = fused.first_on_host
    for node in root.nodes[: root.first_on_host]:
        if node.op == "EncodeStrings":  # codes have their strings' dims, and any that is not declared may vary
            root.dims |= {codes: root.dims.get(strings, ()) for strings, codes in zip(node.inputs, node.outputs)}
    return root


def program_for_node(node: Node, constants: Mapping[str, str], shape_like: frozenset[str]) -> Program:
    return Program((), {}, shape_like, {}, _stage([node], list(filter(None, node.outputs)), constants, {}, {}))


def _declared(inputs: Iterable[ValueInfo]) -> dict[str, Hints]:
    return {info.name: info.shape for info in inputs if info.shape is not None}


def _free(nodes: Sequence[Node], outputs: Sequence[str]) -> tuple[str, ...]:
    return Graph(tuple(nodes), (), tuple(map(ValueInfo, outputs))).captured


def _stage(
    nodes: Sequence[Node],
    outputs: Sequence[str],
    constants: Mapping[str, str],
    dims: dict[str, Hints],
    elements: dict[str, Hints],
    known: Iterable[Stage | None] = (),
    writable: frozenset[str] = frozenset(),
) -> Stage:
    """A stage for `nodes`; or one of those `known`, with its plans, if it is the same."""
    free = _free(nodes, outputs)
    stage = Stage(
        tuple(nodes),
        tuple(outputs),
        tuple(name for name in free if name not in constants),
        {name: constants[name] for name in free if name in constants},
        {name: dims[name] for name in free if name in dims},
        {name: elements[name] for name in free if name in elements},
        writable=writable,
    )

    def identity(stage: Stage) -> object:
        return stage.outputs, stage.constants, stage.writable, [(node.inputs, node.outputs) for node in stage.nodes]

    return next((other for other in known if other and identity(other) == identity(stage)), stage)


def make_plan(
    shared: Shared,
    constants: Constants,
    program: Program,
    stage: Stage,
    given: dict[str, Value],
    read_only: frozenset[str] = frozenset(),
) -> Plan:
    inputs = ", ".join(f"{printable(name)}: {describe(given[name])}" for name in stage.needs if name in given)
    LOG.info("compiling, as none of the %d plans so far covers these weights and (%s)", len(stage.plans), inputs)
    t = StageTracer(shared, constants, program, stage, given, _generate, read_only)
    t.trace()
    if merged := t.with_equal_variables_merged():
        t = merged
        t.trace()
    for outputs, sizes in t.specialised.items():
        program.specialised.setdefault(outputs, set()).add(sizes)
    for node in t.on_host:
        why = "it reads strings" if stage.first_on_host else t.why_on_host.get(node, "so do its inputs")
        LOG.info("%s has no kernel, and runs on the host: %s", node, why)

    t.symbols.speculates = True  # no node can wait any more
    _hand_over_sequences(t)

    # What outlives the kernels is a constant, another name for an input, a few sizes, or an array that they fill.
    keys, renames, ints, arrays = dict(stage.constants), dict[str, str](), dict[str, Ints](), dict[str, View]()
    kept: dict[str, View] = {}  # or it is a cache's output, in that cache's memory
    on_host = [name for node in t.on_host for name in node.reads]
    live = {name: t.values.get(name) for name in (*_free(t.later, stage.outputs), *on_host)}
    makers, taken = {view.buffer: step.nodes[-1] for step in t.steps for view in step.writes[:1]}, set[Buffer]()
    for name, value in live.items():
        if value is None or name in stage.needs:
            continue
        if isinstance(value, Ints) and any(map(level, value.array.flat)):
            value = t.view(value)
        if isinstance(value, Ints):
            ints[name] = value
        elif isinstance(value, View) and t.caches.holds(name, value):
            kept[name] = value
        elif isinstance(value, View) and not t.is_as_given(value):
            arrays[name] = _own_array(t, value, makers, taken)
            taken.add(arrays[name].buffer)
        elif key := t.key(value):
            keys[name] = key
        else:
            renames[name] = str(value.input if isinstance(value, Opaque) else value.buffer.input)

    steps = schedule(t, [*arrays.values(), *t.caches.written.values()])
    if clobbered := t.caches.clobbered(steps, live):
        return make_plan(shared, constants, program, stage, given, read_only | clobbered)
    readable = [t.values[name] for name, spec in t.inputs.items() if spec.dtype is not None]
    assembler = Assembler(steps, [view.buffer for view in (*readable, *arrays.values())])
    results = [
        Result(name, view.dtype, tuple(map(assembler.size, view.shape)), segment=assembler.segments.get(view.buffer))
        for name, view in arrays.items()
    ]
    results += [
        Result(name, value.dtype, tuple(map(assembler.size, value.shape)), tuple(map(assembler.size, value.array.flat)))
        for name, value in ints.items()
    ]
    in_place = tuple(
        InPlace(name, cache, tuple(map(assembler.size, view.shape)), None if used is None else assembler.size(used))
        for name, cache, view, used in t.caches.results(kept)
    )
    variables = [
        (name, part, index)
        for name, spec in t.inputs.items()
        for part, count in (("dim", spec.rank), ("stride", spec.spaced is not None), ("element", spec.elements))
        for index in range(count)
    ]
    host, rest = _following(t, keys, ints, t.caches.writable_later(live, on_host))
    if rest and not steps:
        rest.idle = stage.idle + 1
    fallback = next(filter(None, (plan.fallback for plan in stage.plans)), replace(stage, plans=(), measures=False))
    loaded = [name for node in t.on_host for name in node.inputs] + list(() if rest else stage.outputs)
    return Plan(
        inputs=tuple(t.inputs.values()),
        assumed=constants.digests(t.assumed),
        table=assembler.table(functools.partial(t.symbols.program, variables), lambda unit: prebuilt(unit, t.target)),
        results=tuple(results),
        in_place=in_place,
        kernels=assembler.kernels,
        renames=renames,
        loads={name: keys[name] for name in loaded if name in keys},
        host=host,
        rest=rest,
        fallback=fallback if assembler.measures else None,
        nodes=t.count,
        fusions=dict(t.fusions),
        unread=t.caches.unread(steps, {name: x for name, x in live.items() if host or rest or name not in kept}),
    )


def _generate(t: Tracer, node: Node, args: Sequence[Value]) -> Value:
    from .generic import generate  # it imports tinygrad, which most models never need

    return generate(t, node, args)


def _hand_over_sequences(t: StageTracer) -> None:
    """A traced sequence leaves the plan as one array, which the host or the next stage splits again."""
    on_host = {name for node in t.on_host for name in node.reads}
    for name in dict.fromkeys([*_free(t.later, t.stage.outputs), *sorted(on_host)]):
        if isinstance(stack := t.values.get(name), Stack):
            t.node = unstacking(f"{name}\0rows", name, Node("", (), (name,)))
            t.values[t.node.inputs[0]] = rows = t.Concat(*stack.parts, axis=0)
            if name in t.join_axes:  # items of length 0 leave no slices, and yet they can be concatenated
                t.symbols.assume(rows.shape[0] - 1)
            del t.values[name]
            (t.later if t.later and name not in on_host else t.on_host).insert(0, t.node)
            t.count -= 1  # it is none of the model's


def _following(
    t: StageTracer, keys: Mapping[str, str], ints: Mapping[str, Ints], writable: frozenset[str]
) -> tuple[tuple[HostStep, ...], Stage | None]:
    """The host steps and the next stage. They are told which of their sizes were fixed or equal in this trace."""
    traced = {name: value for name, value in t.values.items() if isinstance(value, View | Ints)}
    dims = t.stage.dims | {name: _hints(value.shape) for name, value in traced.items()}
    elements = {name: _hints(value.array.flat) for name, value in ints.items()}
    # Constants that were folded from other weights may have had other shapes, which the stages after them rely on.
    earlier = [plan for plan in t.stage.plans if t.constants.match(plan.assumed)]
    bodies = [body for plan in earlier for step in plan.host for body in step.bodies.values()]

    def stage_of(body: Graph) -> Stage:
        outputs = [info.name for info in body.outputs]
        return _stage(body.nodes, outputs, keys, dims | _declared(body.inputs), elements, bodies)

    host = tuple(HostStep(node, {key: stage_of(body) for key, body in node.graphs.items()}) for node in t.on_host)
    if not t.later:
        return host, None
    return host, _stage(t.later, t.stage.outputs, keys, dims, elements, [plan.rest for plan in earlier], writable)


def _own_array(t: Tracer, view: View, makers: Mapping[Buffer, Node], taken: set[Buffer]) -> View:
    """`view` as all of a buffer that the caller can be given. The `taken` ones are other results."""
    buffer = view.buffer
    shared = buffer.input is not None or buffer.constant is not None or buffer in taken
    if shared or not view.whole or not view.contiguous or buffer.dtype != view.dtype:
        t.node = makers.get(buffer, t.node)
        view = t.copy(view, stored=view.dtype)
    if any(map(level, view.shape)):  # even if another dim is 0
        view.buffer.extents.append(view.size)
    return view


def _hints(sizes: Iterable[Dim]) -> Hints:
    return tuple(size.name if isinstance(size, Sym) else size for size in sizes)
