"""Makes a `Program` from a graph, and a `Plan` from a stage and the values that have reached it."""
from __future__ import annotations

from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from ..core.graph import NEWEST, Definition, Graph, Node, Value, ValueInfo
from ..core.registry import Operators
from .constants import Constants, weight_key
from .cpu import lower as lower  # importing them registers them
from .cpu.assemble import Assembler
from .cpu.schedule import schedule
from .plan import Hints, HostStep, Plan, Program, Result, Stage
from .rewrite import fuse
from .trace.emitter import Ints, Opaque
from .trace.symbols import Dim, Sym, formula
from .trace.tracer import LOG, NeedsHost, NeedsValue, Tracer
from .trace.views import Buffer, View

_IDLE_STAGES = 3


def make_program(definition: Definition, outputs: Sequence[str], overridden: Sequence[str], operators: Operators,
                 constants: Constants) -> Program:
    inputs = (*definition.graph.inputs, *(info for info in definition.overridable if info.name in overridden))
    fused = fuse(replace(definition.graph.select(outputs), inputs=inputs), constants, operators)
    weights = {name: weight_key(name) for name in fused.graph.captured}
    return Program(tuple(overridden), constants.digests(fused.baked), operators.shape_like(fused.graph),
                   dict(fused.fusions), _stage(fused.graph.nodes, outputs, weights, _declared(inputs), {}))


def _declared(inputs: Iterable[ValueInfo]) -> dict[str, Hints]:
    return {info.name: info.shape for info in inputs if info.shape is not None}


def _free(nodes: Sequence[Node], outputs: Sequence[str]) -> tuple[str, ...]:
    return Graph(tuple(nodes), (), tuple(map(ValueInfo, outputs))).captured


def _stage(nodes: Sequence[Node], outputs: Sequence[str], constants: Mapping[str, str], dims: dict[str, Hints],
           elements: dict[str, Hints], known: Iterable[Stage | None] = ()) -> Stage:
    """A stage for `nodes`; or one of those `known`, with its plans, if it is the same."""
    free = _free(nodes, outputs)
    stage = Stage(tuple(nodes), tuple(outputs), tuple(name for name in free if name not in constants),
                  {name: constants[name] for name in free if name in constants},
                  {name: dims[name] for name in free if name in dims},
                  {name: elements[name] for name in free if name in elements})

    def identity(stage: Stage) -> object:
        return stage.outputs, stage.constants, [(node.inputs, node.outputs) for node in stage.nodes]
    return next((other for other in known if other and identity(other) == identity(stage)), stage)


def make_plan(t: Tracer) -> Plan:
    stage = t.stage
    values, host, later, count = _trace(t)
    if merged := t.with_equal_variables_merged():
        t = merged
        values, host, later, count = _trace(t)
    for outputs, values_relied_on in t.specialised.items():
        t.program.specialised.setdefault(outputs, set()).add(values_relied_on)
    for node in host:
        LOG.info("%s has no kernel, and runs on the host: %s", node, t.why_on_host.get(node, "so do its inputs"))
    made = {name for node in host for name in node.outputs}
    on_host = [name for node in host for name in node.reads]
    wanted = [name for name in dict.fromkeys([*_free(later, stage.outputs), *on_host]) if name not in made]
    keys = stage.constants | {name: key for name in wanted if name in values and (key := t.key(values[name]))}
    exports = {name: values[name] for name in wanted if name in values and name not in keys and name not in stage.needs}
    renames = {name: value.input if isinstance(value, Opaque) else value.buffer.input
               for name, value in exports.items() if isinstance(value, Opaque) or t.is_natural(value)}
    ints = {name: value for name, value in exports.items() if isinstance(value, Ints)}
    arrays: dict[str, View] = {}
    for name, view in exports.items():
        if name not in renames and name not in ints:
            arrays[name] = _own_array(t, view, arrays.values())

    steps = schedule(t, list(arrays.values()))
    readable = [name for name, spec in t.inputs.items() if spec.dtype is not None]
    outside: list[Buffer] = [view.buffer for view in (*map(values.__getitem__, readable), *arrays.values())]
    table = Assembler(steps, {buffer: index for index, buffer in enumerate(outside)})
    results = [Result(name, view.dtype, tuple(map(table.size, view.shape))) for name, view in arrays.items()]
    results += [Result(name, value.dtype, tuple(map(table.size, value.shape)), tuple(map(table.size, value.array.flat)))
                for name, value in ints.items()]

    dims = stage.dims | {name: _hints(value.shape) for name, value in values.items() if isinstance(value, View | Ints)}
    elements = {name: _hints(value.array.flat) for name, value in ints.items()}
    # Constants that were folded from other weights may have had other shapes, which the stages after them rely on.
    earlier = [plan for plan in stage.plans if t.constants.match(plan.baked)]
    bodies = [body for plan in earlier for step in plan.host for body in step.bodies.values()]
    host_steps = tuple(HostStep(node, {
        key: _stage(body.nodes, [out.name for out in body.outputs], keys, dims | _declared(body.inputs), elements,
                    bodies)
        for key, body in node.graphs.items()}) for node in host)
    rest = _stage(later, stage.outputs, keys, dims, elements, [plan.rest for plan in earlier]) if later else None
    if rest and not steps:
        rest.idle = stage.idle + 1
    loaded = [name for node in host for name in node.inputs] + list(() if later else stage.outputs)
    return Plan(tuple(t.inputs.values()), t.constants.digests(t.baked), t.symbols.source(table.sizes), table.table,
                table.patches, table.addresses, tuple(results), table.kernels, renames,  # type: ignore[arg-type]
                {name: keys[name] for name in loaded if name in keys}, host_steps, rest, count, dict(t.fusions))


def _trace(t: Tracer) -> tuple[dict[str, Value], list[Node], list[Node], int]:
    """Traces all that it can reach. Returns the values, the nodes for the host, those that must wait, and a count."""
    values: dict[str, Value] = {}

    def look_up(name: str) -> Value:
        if name and name not in values:
            values[name] = t.constant(t.stage.constants[name]) if name in t.stage.constants else t.input(name)
        return values.get(name)

    pending, host, later, count = deque(t.stage.nodes), list[Node](), list[Node](), 0
    waiting, postponed = set[str](), set[str]()
    # A long run of host nodes would take a stage each. Once it is seen to be one, it goes in ever larger batches.
    batch = 2 ** t.stage.idle if t.stage.idle >= _IDLE_STAGES else 0
    while pending:
        node = pending.popleft()
        try:
            if not waiting.isdisjoint(node.reads):
                follows = len(host) < batch and postponed.isdisjoint(node.reads) and t.operators[node].host
                raise NeedsHost if follows else NeedsValue
            results = t.apply(node, [look_up(name) for name in node.inputs])
        except (NeedsValue, NeedsHost) as obstacle:
            (host if isinstance(obstacle, NeedsHost) else later).append(node)
            waiting.update(node.outputs)
            postponed.update(node.outputs if isinstance(obstacle, NeedsValue) else ())
            continue
        if results and isinstance(branch := results[0], Graph):  # it stands for the node from here on
            links = [Node("Identity", (info.name,), (name,), version=NEWEST, name=node.label, place=node.place)
                     for info, name in zip(branch.outputs, node.outputs) if name]
            pending.extendleft(reversed([*branch.nodes, *links]))
            count += 1 - len(links)
        else:
            values.update((name, result) for name, result in zip(node.outputs, results) if name)
            count += len(node.fused) or node.domain != "onnxops"
    return values, host, later, count


def _own_array(t: Tracer, view: View, others: Iterable[View]) -> View:
    """`view` as all of a buffer that the caller can be given."""
    buffer = view.buffer
    taken = buffer.input is not None or buffer.constant is not None or any(other.buffer is buffer for other in others)
    if taken or not view.whole or not view.contiguous or buffer.dtype != view.dtype:
        t.node = next((step.nodes[-1] for step in reversed(t.steps) if step.writes[0].buffer is buffer), t.node)
        return t.copy(view, stored=view.dtype)
    return view


def _hints(sizes: Iterable[Dim]) -> Hints:
    return tuple(formula(size) if isinstance(size, Sym) else size for size in sizes)
