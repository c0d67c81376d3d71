"""The ways to compute a call other than by the CPU's plans."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

from ..arguments.inputs import holds_tensor
from ..arguments.interface import Inputs
from ..debug import Watch
from ..evaluators.on_tinygrad import TensorWalk
from ..runtime.engine import Call, Engine
from ..runtime.instance import Instance, Results
from ..system.imports import importing
from ..tensors import tiny
from ..tensors.resident import Resident
from ..tensors.tiny.native import can_call_python

_MAX_RECORDERS = 32


def lazily(
    instance: Instance, inputs: Inputs, outputs: Sequence[str] | None, debug: int, watch: Watch | None
) -> Results:
    """Tensors that are not computed yet, so that gradients and a TinyJit see the whole model."""
    instance.refuse_unpad("a call on Tensors, or under TinyJit,")
    names, call = instance.interface.names(outputs), instance.new_call(debug, watch)
    return instance.record(call, walk, instance, instance.check_open(), inputs, names, True)


def on_device(instance: Instance, inputs: Inputs, outputs: Sequence[str] | None) -> Results:
    """Computed results, which stay on their device where they can."""
    engine, names = instance.open(), instance.interface.names(outputs)
    feeds = instance.interface.check(inputs, names)
    results = instance.record(instance.new_call(), replay, instance, engine, feeds, names, names)
    return {name: x.whole() if isinstance(x, Resident) else x for name, x in results.items()}


def new_walk(call: Call, instance: Instance, engine: Engine, lazy: bool = False) -> TensorWalk:
    """Only a lazy walk uses the Tensors of `run.weights`. Any other has the engine's weights."""
    if lazy and instance.has_plans and not call.node_by_node and can_call_python():
        with importing():
            from .compiled_walk import CompiledWalk
        return CompiledWalk(instance, call)
    shared, weights = instance.shared, instance.live_weights() if lazy else instance.tensors.updated(engine.weights)
    return TensorWalk(
        shared.definition.graph, shared.operators, weights, call.draws, instance.device, lazy, shared.cache
    )


def walk(
    call: Call, instance: Instance, engine: Engine, inputs: Inputs, names: tuple[str, ...], lazy: bool = False
) -> Results:
    """Node by node: on the engine's kernels where it may, and else on tinygrad's."""
    if instance.has_plans and not lazy and not holds_tensor(inputs):
        with importing():
            from ..compiler.stepper import NodeEngine, Stepper
        if NodeEngine not in engine.derived:
            engine.derived[NodeEngine] = NodeEngine(instance.shared, engine.weights)
        return Stepper(engine.derived[NodeEngine], call).call(instance.interface, inputs, names, call.debug, call.watch)
    walk = new_walk(call, instance, engine, lazy)
    with tiny.session(walk.cache):
        before = tiny.kernels_compiled()
        results = walk.call(instance.interface, inputs, names, call.debug, call.watch)
        call.compiled, call.placement = call.compiled or tiny.kernels_compiled() > before, walk.placement
    return results


def replay(
    call: Call, instance: Instance, engine: Engine, feeds: Results, names: tuple[str, ...], kept: Collection[str]
) -> Results:
    """By recorded kernels on another device, where the outputs that are `kept` may stay."""
    with importing():
        from ..gpu.recorder import Recorder
    if call.stop:
        call.stop()
    overridden = tuple(info for info in instance.shared.definition.overridable if info.name in feeds)
    key, recorders = (names, tuple(info.name for info in overridden)), instance.recorders
    weights = instance.tensors.updated(engine.weights)
    with tiny.session(instance.shared.cache):
        if key not in recorders:
            if len(recorders) >= _MAX_RECORDERS:
                recorders.clear()
            graph = instance.interface.select(names)
            recorders[key] = Recorder(instance.shared, replace(graph, inputs=(*graph.inputs, *overridden)), weights)
        return dict(zip(names, recorders[key].run(feeds, weights, call, kept)))
