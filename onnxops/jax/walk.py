"""The evaluator on JAX's arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from jax import numpy as jnp

from ..debug import Watcher
from ..errors import InputError, NodeError, UnsupportedError, Untraceable
from ..evaluators.draws import Draws
from ..frameworks.walk import Unreadable
from ..ops import control
from ..parse.graph import Node, Value, leaves
from ..walk import RunBody, Values
from . import checks
from .control import ROLLED, Walk
from .forms import FORMS
from .primitives import ARRAYS, actual_type, from_host, is_traced

_MOST_UNROLLED = 16  # iterations; XLA's time to compile grows with each


class JaxWalk(Walk):
    kind, forms = ARRAYS, FORMS

    def __init__(self, *args: Any, key: Value, **options: Any) -> None:
        super().__init__(*args, on_cpu=jax.default_backend() == "cpu", draws=Draws(None), **options)
        self._key, self._drawn = key, 0

    def call(self, interface: Any, inputs: Any, *args: Any) -> Values:
        given = leaves(list(inputs.values()) if isinstance(inputs, Mapping) else inputs)
        self.can_read = not is_traced(jnp.zeros(()), self._key, *given, *self.held.values())
        with checks.collecting() as failed:
            try:
                results = super().call(interface, inputs, *args)
            except OverflowError as error:  # of an input or an output; a node's is a NodeError
                raise InputError(str(error)) from None
        return dict(zip(results, checks.applied(list(results.values()), checks.any_of(failed)))) if failed else results

    def actual_type(self, declared: np.dtype) -> np.dtype:
        return actual_type(super().actual_type(declared))

    def from_host(self, array: np.ndarray) -> Array:
        return from_host(array)

    def rounded(self, x: Array, dtype: np.dtype) -> Array:
        return x.astype(dtype)

    def for_caller(self, results: list[Value]) -> list[Value]:
        return self.as_tensor(results)

    def compute(self, node: Node, args: Sequence[Value], run_body: RunBody | None = None) -> Sequence[Value]:
        if self.can_read or self.operators[node].function not in ROLLED:
            return super().compute(node, args, run_body)
        if self._is_long(node, args):
            try:
                return self._rolled(node, args, run_body)
            except (NodeError, Unreadable, TypeError):  # such as a state that grows, which unrolling allows
                pass
        try:
            return super().compute(node, args, run_body)
        except Unreadable:  # its own condition; that of a node inside is an `Untraceable` by now
            try:
                return self._rolled(node, args, run_body)
            except TypeError as error:
                reason = str(error).partition("\n")[0]
                raise Untraceable(
                    f"{node} has a traced condition, so its shapes must not depend on it: {reason}"
                ) from None

    def _is_long(self, node: Node, args: Sequence[Value]) -> bool:
        """Whether it is a loop of many iterations. The debugger shows each of them."""
        function = self.operators[node].function
        if function is control.if_ or any(isinstance(observer, Watcher) for observer in self.observers):
            return False
        if function is control.scan:
            return args[-1].shape[(node.attrs.get("scan_input_axes") or [0])[-1]] > _MOST_UNROLLED
        return bool(args) and isinstance(args[0], np.ndarray) and _MOST_UNROLLED < args[0].item() < 2**31

    def _rolled(self, node: Node, args: Sequence[Value], run_body: RunBody | None) -> Sequence[Value]:
        return (
            self.apply(node, args, ROLLED.then_own(self.operators[node], False), lambda _: self.as_tensor, run_body)
            or ()
        )

    def inside(self, body: control.Body, args: Sequence[Value], step: Value = 0) -> tuple[list[Value], Array]:
        outer = self._key
        self._key = None if outer is None else jax.random.fold_in(self._next_key(), step)
        try:
            with checks.collecting() as failed:
                return body(*args), checks.any_of(failed)
        finally:
            self._key = outer

    def _next_key(self) -> Array:
        self._drawn += 1
        return jax.random.fold_in(self._key, self._drawn)

    def draw(self, node: Node, shape: Sequence[int], normal: bool) -> Array:
        if self._key is None:
            raise InputError(f"{node} draws random numbers: pass key=jax.random.key(seed)")
        return (jax.random.normal if normal else jax.random.uniform)(self._next_key(), tuple(shape), np.float32)

    def gradients(self, function: Callable[[Values], Value], variables: Values) -> Values:
        return jax.grad(function)(variables)

    def wants_gradient(self, x: Array) -> bool:
        return isinstance(x, jax.core.Tracer)

    def refusing_gradients(self, sources: Sequence[Array], message: str) -> Array:
        def refuse(*_: object) -> None:
            raise UnsupportedError(f"{message}: put jax.lax.stop_gradient before it")

        mark = jax.custom_vjp(lambda *sources: jnp.ones((), np.float32))
        mark.defvjp(lambda *sources: (jnp.ones((), np.float32), None), refuse)
        return mark(*sources)
