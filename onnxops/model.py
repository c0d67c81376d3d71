"""`Model`: checks inputs and picks the path."""
from __future__ import annotations

from typing import Any

from .draws import Draws
from .registry import Operators
from .weights import Weights


class Model:
    def __init__(self, source: Any, *, device: str | None = None, ops: Any = None, seed: int | None = None,
                 **options: Any) -> None:
        from . import runner  # noqa: F401
        from .parse import parse
        self._operators = Operators(ops)
        self._definition = parse(source, lambda *key: self._operators.find(*key) is not None)
        self._operators.bind(self._definition.graph)
        self._device, self._draws = device or "CPU", Draws(seed)
        self.weights = Weights(self._definition.weights, self._device)
        self.inputs = {info.name: info for info in self._definition.graph.inputs}
        self.outputs = {info.name: info for info in self._definition.graph.outputs}

    def _walk(self, inputs: Any, outputs: Any, finish: Any) -> dict[str, Any]:
        from . import tiny
        from .runner import Walk
        whole = self._definition.graph
        graph = whole.select(outputs) if outputs else whole
        with tiny.session():
            walk = Walk(whole, self._operators, self._operators.shape_like(whole), self.weights, self._draws,
                        self._device)
            results = walk.run(graph, inputs if isinstance(inputs, dict) else dict(zip(self.inputs, inputs)))
            return {info.name: finish(value) for info, value in zip(graph.outputs, results)}

    def __call__(self, inputs: Any, *, outputs: Any = None) -> dict[str, Any]:
        from . import tiny
        return self._walk(inputs, outputs, lambda value: tiny.to_tensor(value, self._device))

    def arrays(self, inputs: Any, *, outputs: Any = None) -> dict[str, Any]:
        from . import tiny
        return self._walk(inputs, outputs, tiny.to_numpy)


load = Model


def run_onnx(source: Any, inputs: Any, *, outputs: Any = None) -> dict[str, Any]:
    return load(source, jit=False)(inputs, outputs=outputs)
