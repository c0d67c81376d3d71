"""`run_onnx`, which is the core at work: it parses a model, binds its nodes to the ops, and walks it on tinygrad."""

from __future__ import annotations

from collections.abc import Sequence

from .arguments.inputs import holds_tensor
from .arguments.interface import Inputs, Interface
from .arguments.options import Options, debug_level
from .arguments.weights import Weights
from .evaluators.draws import Draws
from .evaluators.on_tinygrad import TensorWalk
from .ops import Operators
from .parse.graph import Definition, Value
from .parse.model import parse
from .system.source import cache_root, resolve
from .tensors import tiny


def read(source: object, operators: Operators) -> Definition:
    definition = parse(source, lambda *key: operators.find(*key) is not None)
    operators.bind(definition.graph)
    return definition


def run_onnx(
    source: object, inputs: Inputs, *, outputs: Sequence[str] | None = None, debug: int = 0
) -> dict[str, Value]:
    """Loads a model and walks it once."""
    local, operators = resolve(source, cache_root()), Operators()
    options = Options(in_memory=local.in_memory)
    device, definition, cache = options.choose_device(), read(local, operators), options.choose_cache()
    interface, weights = Interface(definition), Weights(definition.weights, device)
    lazy = holds_tensor(inputs) or tiny.capturing()
    walk = TensorWalk(definition.graph, operators, weights, Draws(None), device, lazy, cache)
    results = walk.call(interface, inputs, interface.names(outputs), debug_level(debug))
    return results if lazy else {name: tiny.adopt(value, device) for name, value in results.items()}
