"""`run.compile`: has a model's code made ahead of its calls, by running it on given or made-up inputs."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from ..arguments.interface import Inputs
from ..arguments.samples import Sampler, corners, has_open_dims
from ..errors import InputError, NodeError
from ..evaluators.draws import Draws
from .caches import Caches, Outgrown
from .engine import Call
from .instance import Instance, Results
from .stream import default_calls

_SAMPLE_SIZES = (None, 64, 512, 1)  # for open dims: a model may need a least size, or fit only one


def warm_up(instance: Instance, inputs: Inputs | None, dims: Mapping[str, int | tuple[int, int]] | None) -> None:
    engine, definition, names = instance.open(), instance.definition, instance.interface.outputs
    sampler = Sampler(definition, instance.options.ops or ())

    def new_call() -> Call:
        call = Call(instance.threads, Draws(0))  # the model's own draws are left alone
        call.node_by_node = not instance.options.jit
        return call

    def compile_only(feeds: Results, caches: Caches | None = None) -> None:
        try:
            engine.compile(call := new_call(), feeds, names, caches)
        finally:
            instance.compiles += call.compiled

    def run(feeds: Inputs) -> None:
        instance.run(feeds, None, new_call(), engine=engine)
        if not instance.has_plans:
            return
        checked = instance.interface.check(feeds, names)
        for part in instance.unpadder.samples(definition, checked) if instance.unpadder else ():
            with suppress(NodeError):  # the model may need longer rows
                compile_only(part)
        for turn in sampler.conversation(checked):
            with suppress(NodeError, Outgrown):  # many decoders take only some kinds of call
                compile_only(turn)
                for given, caches in default_calls(instance, new_call(), turn):
                    with caches:
                        compile_only(given, caches)

    def run_samples(sizes: dict[str, int]) -> None:
        failure = None
        for size in _SAMPLE_SIZES:
            try:
                run(sampler.inputs(sizes, size=size))
            except NodeError as error:
                failure = failure or error
            else:
                if not dims and has_open_dims(definition):
                    with suppress(NodeError):  # many models take only a batch of one
                        run(sampler.inputs(sizes, batch=2, size=size))
                return
        raise InputError(f"the model does not run on made-up inputs, so pass real ones to compile(): {failure}")

    choices = list(corners({} if dims is None else dims)) if inputs is None or dims else []
    if inputs is not None:
        run(inputs)
    for sizes in choices:
        run_samples(sizes)
