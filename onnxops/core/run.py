"""The core at work: parse a model, bind its nodes to the ops, and walk it."""

from __future__ import annotations

from collections.abc import Sequence

from .. import tiny
from ..ops import Operators
from ..system.source import cache_root, resolve
from .draws import Draws
from .graph import Definition, Value
from .inputs import holds_tensor
from .interface import Inputs, Interface
from .options import Options, debug_level
from .parse import parse
from .runner import Walk
from .weights import Weights


def read(source: object, operators: Operators) -> Definition:
    definition = parse(source, lambda *key: operators.find(*key) is not None)
    operators.bind(definition.graph)
    return definition


def run_onnx(
    source: object, inputs: Inputs, *, outputs: Sequence[str] | None = None, debug: int = 0
) -> dict[str, Value]:
    """Loads a model and walks it once."""
    operators, device = Operators(), Options().choose_device()
    definition = read(resolve(source, cache_root()), operators)
    interface, lazy = Interface(definition), holds_tensor(inputs) or tiny.capturing()
    walk = Walk(definition.graph, operators, Weights(definition.weights, device), Draws(None), device, lazy)
    results = walk.call(interface, inputs, interface.names(outputs), debug_level(debug))
    return results if lazy else {name: tiny.adopt(value, device) for name, value in results.items()}
