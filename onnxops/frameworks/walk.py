"""The evaluator on a framework's tensors. It computes shapes in numpy, so it reads no tensor unless an op must."""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from ..arguments.inputs import LOWEST, Mismatch
from ..errors import OnnxError, Untraceable
from ..evaluators.draws import Draws
from ..evaluators.on_arrays import ArrayWalk
from ..ops.lib.elementwise import equal
from ..ops.lib.primitives import cast, checked, dtype_of
from ..ops.math import absolute
from ..parse import dtypes
from ..parse.graph import Graph, Node, Value, describe
from ..primitives.protocol import Kind
from ..registry import SMALL, Form, Forms, Operators
from ..walk import Move, RunBody, Values
from .lost_gradients import LostGradients
from .retyping import Retyped, Retyper

_LAST_RESULTS: weakref.WeakKeyDictionary[Node, tuple[object, list[np.ndarray]]] = weakref.WeakKeyDictionary()


class Unreadable(Exception):
    """A tensor has no values, since the framework is only tracing. The message says what to do instead."""


class FrameworkWalk(ArrayWalk):
    """One call. `held` are the weights that the framework holds, which replace those of `arrays`."""

    kind: Kind
    forms: Forms

    def __init__(
        self,
        model: Graph,
        operators: Operators,
        arrays: Mapping[str, np.ndarray],
        *,
        held: Values,
        retyped: Retyped,
        on_cpu: bool,
        draws: Draws,
    ) -> None:
        super().__init__(model, operators, arrays, draws)
        self.held, self.retyped, self.keep = held, retyped, self._as_declared
        # "CPU" keeps float32 between the nodes of a half-precision model, as on our other paths.
        self.device = "CPU" if on_cpu and not retyped else "other"
        self.guard = LostGradients(
            operators, self.look_up, self.wants_gradient, self.refusing_gradients, self.as_tensor
        )
        self._retyper = Retyper(operators, retyped)
        self.observers += [self.guard, self._retyper] if retyped else [self.guard]

    # What each framework provides

    def holds(self, dtype: np.dtype) -> bool:
        """Whether its tensors compute in this type. Other values stay on the host."""
        return dtype in dtypes.NATIVE

    def actual_type(self, declared: np.dtype) -> np.dtype:
        """The type that stands for a declared one."""
        return self.retyped.get(declared, declared)

    def from_host(self, array: np.ndarray) -> Value:
        raise NotImplementedError

    def rounded(self, x: Value, dtype: np.dtype) -> Value:
        """To a float type that it stores but does not compute in."""
        raise NotImplementedError

    def wants_gradient(self, x: Value) -> bool:
        """Of a float tensor."""
        raise NotImplementedError

    def refusing_gradients(self, sources: Sequence[Value], message: str) -> Value:
        """A scalar 1 that depends on `sources`, and whose gradient raises an UnsupportedError."""
        raise NotImplementedError

    def gradients(self, function: Callable[[Values], Value], variables: Values) -> Values:
        raise NotImplementedError

    # Inputs and outputs

    def _as_declared(self, value: Value, declared: np.dtype | None) -> Value:
        if not isinstance(value, self.kind.types) or not self.holds(source := dtype_of(value)):
            return None
        if declared is None or (dtype := self.actual_type(declared)) == source:
            return value
        if not self.holds(dtype):
            return None
        try:
            return cast(checked(value, lambda x: _is_lost(x, dtype), "{} does not fit"), dtype)
        except ValueError:
            raise Mismatch(f"{describe(value)}, with values that {dtype.name} cannot hold") from None

    @contextmanager
    def entering(self, feeds: Mapping[str, Value]) -> Iterator[Values]:
        shapes = self.operators.shape_like(self.model)
        yield {name: x if name in shapes and _is_small(x) else self.as_tensor(x) for name, x in feeds.items()}

    def leave(self, graph: Graph, results: list[Value]) -> list[Value]:
        """An output such as a float8 was computed on the host. As a tensor it must still refuse a gradient."""
        for at, (info, result) in enumerate(zip(graph.outputs, results)):
            mark = self.guard.mark_of(info.name)
            if mark is not None and isinstance(result, np.ndarray) and result.dtype.name.startswith("float8"):
                results[at] = self.rounded(self.from_host(result.astype(np.float32)) * mark, result.dtype)
        return self._retyper.follow(results)

    def as_tensor(self, value: Value) -> Value:
        if isinstance(value, list):
            return [self.as_tensor(item) for item in value]
        is_movable = isinstance(value, np.ndarray | np.generic) and self.holds(value.dtype)
        return self.from_host(np.asarray(value)) if is_movable else value

    # Nodes

    def captured(self, name: str) -> Value:
        return self.held[name] if name in self.held else self.arrays[name]

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        op, results = self.operators[node], None
        if run_body and op.on_arrays and op.foldable and all(map(_is_small, args)):
            return self._shape_arithmetic(node, args)
        if not self.belongs_on_host(node, args):
            forms = self.forms.then_own(op, own=not op.host_only)
            results = self.apply(node, args, forms, lambda form: self.move_for(form, node, args), run_body)
        self.guard.note(node, args, on_host=results is None)
        return super().compute(node, args, run_body) if results is None else results

    def _shape_arithmetic(self, node: Node, args: Sequence[np.ndarray]) -> Sequence[Value]:
        """Such nodes are a third of an exported graph, and most calls repeat the last one's sizes."""
        key, last = [(x.dtype, x.shape, x.tobytes()) for x in args], _LAST_RESULTS.get(node)
        if last and last[0] == key:
            return last[1]
        results = super().compute(node, args)
        if all(map(_is_small, results)):
            _LAST_RESULTS[node] = key, [x.copy() for x in results]
        return results

    def move_for(self, form: Form, node: Node, args: Sequence[Value]) -> Move:
        return self.as_tensor

    def belongs_on_host(self, node: Node, args: Sequence[Value]) -> bool:
        op = self.operators[node]
        leads = args and isinstance(args[0], self.kind.types) and not op.const(0)
        if leads and not any(isinstance(x, np.ndarray | list) for x in args):
            return op.structural and not op.on_arrays  # the usual case, found quickly
        arrays = (x for at, x in enumerate(args) if isinstance(x, np.ndarray) and not op.const(at))
        return super().belongs_on_host(node, args) or op.on_arrays and not all(self.holds(x.dtype) for x in arrays)

    def count(self, node: Node, results: Sequence[Value]) -> None:
        """No report is made of these calls."""

    def blame(self, node: Node, args: Sequence[Value], error: Exception) -> OnnxError:
        if isinstance(error, Unreadable):
            return Untraceable(f"{node} needs the values of a tensor, {error}")
        return super().blame(node, args, error)

    def differentiate(self, variables: Values, others: Values, name: str) -> Sequence[Value]:
        def total(variables: Values) -> Value:
            self.values, feeds = {}, variables | others
            (result,) = self.run(self.model.select([name], feeds), feeds)
            return self.as_tensor(result).sum()

        values = self.values
        try:
            found = self.gradients(total, {key: self.as_tensor(value) for key, value in variables.items()})
        finally:
            self.values = values
        return [found[key] for key in variables]


def _is_small(value: Value) -> bool:
    return type(value) is np.ndarray and value.size <= SMALL and not value.dtype.hasobject


def _is_lost(x: Value, dtype: np.dtype) -> Value:
    """Where a cast would do more than round. The lowest float, with which masks are filled, may become -inf."""
    source, result = dtype_of(x), cast(x, dtype)
    if not (dtypes.is_float(source) and dtypes.is_float(dtype)):
        return ~equal(cast(result, source), x) | ((result < 0) ^ (x < 0))
    is_mask = equal(cast(x, dtypes.FLOAT32), LOWEST[0]) | equal(x, float(dtypes.info(source).min))
    return equal(absolute(result), math.inf) & (absolute(x) < math.inf) & ~is_mask
