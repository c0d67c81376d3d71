"""If, Loop and Scan as `lax` control flow, for conditions that are traced and for loops too long to unroll."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ..frameworks.walk import FrameworkWalk, Unreadable
from ..ops import control
from ..ops.control import Body, Scanning
from ..ops.lib.common import axis_of
from ..parse.graph import Value
from ..registry import Forms
from . import checks
from .primitives import is_traced

ROLLED = Forms()
# A `scan` has gradients and a `while_loop` has none. But a `scan` takes every iteration, even after the loop has ended.
_MOST_SCANNED = 4096


class Walk(FrameworkWalk):
    """What these forms need of the evaluator."""

    def inside(self, body: Body, args: Sequence[Value], step: Value = 0) -> tuple[list[Value], Array]:
        """Runs a subgraph within a `lax` function. Gives its results, and whether a check in it failed."""
        raise NotImplementedError


@ROLLED.of(control.if_, structural=True)
def if_(b: Walk, condition: Value, *, then_branch: Body, else_branch: Body) -> tuple[Value, ...]:
    def branch(body: Body) -> tuple[list[Value], Array]:
        results, failed = b.inside(body, [])
        return b.as_tensor(results), failed

    results, failed = lax.cond(condition.reshape(()), lambda: branch(then_branch), lambda: branch(else_branch))
    checks.defer(failed)
    return tuple(results)


@ROLLED.of(control.loop, structural=True)
def loop(b: Walk, trips: Value, condition: Value, *state: Value, body: Body) -> tuple[Value, ...]:
    step_shape, going_shape = [(1,) * len(info.shape or ()) for info in body.graph.inputs[:2]]
    count = None if trips is None or is_traced(trips) else int(b.read_once(trips).item())
    has_scans, always = len(body.graph.outputs) > 1 + len(state), [not is_traced(condition) and _holds(b, condition)]

    def advance(carry: tuple[Value, ...]) -> tuple[tuple[Value, ...], list[Value]]:
        step, _, failed, old = carry
        (going, *results), now_failed = b.inside(
            body, [step.reshape(step_shape), np.full(going_shape, True), *old], step
        )
        always.append(not is_traced(going) and _holds(b, going))
        going, *results = b.as_tensor([going, *results])
        return (step + 1, going.reshape(()), failed | now_failed, results[: len(old)]), results[len(old) :]

    def unless_stopped(carry: tuple[Value, ...], _: None) -> tuple[tuple[Value, ...], list[Value]]:
        return advance(carry) if has_scans else (lax.cond(carry[1], lambda: advance(carry)[0], lambda: carry), [])

    def goes_on(carry: tuple[Value, ...]) -> Array:
        unlimited = trips is None or count is not None and count >= 2**31
        return carry[1] if unlimited else carry[1] & (carry[0] < b.as_tensor(trips).reshape(()))

    first = np.array(True) if condition is None else condition.reshape(())
    start = tuple(b.as_tensor([np.array(0, np.int64), first, np.array(False), list(state)]))
    if count is not None and count < 2**31 and (has_scans or count <= _MOST_SCANNED):
        (_, _, failed, last), scanned = lax.scan(unless_stopped, start, length=max(count, 0))
    else:
        always.append(False)
        (_, _, failed, last), scanned = lax.while_loop(goes_on, lambda carry: advance(carry)[0], start), []
    if has_scans and not all(always):
        raise Unreadable("since its number of iterations decides the length of its outputs: run it without jit or vmap")
    checks.defer(failed)
    return *last, *scanned


def _holds(b: Walk, condition: Value) -> bool:
    return condition is None or bool(b.read_once(condition).item())


@ROLLED.of(control.scan, structural=True)
def scan(b: Walk, *values: Value, body: Body, attrs: Scanning) -> tuple[Value, ...]:
    def in_order(x: Array, backward: int) -> Array:
        return x[::-1] if backward else x

    def advance(old: list[Value], items: list[Value]) -> tuple[list[Value], tuple[list[Value], Array]]:
        results, failed = b.inside(body, [*old, *items[1:]], items[0])
        return b.as_tensor(results[:carried]), (b.as_tensor(results[carried:]), failed)

    carried, tensors = attrs.carried(len(values)), b.as_tensor(list(values))
    xs = [
        in_order(jnp.moveaxis(x, axis_of(axis, x.ndim), 0), backward)
        for x, axis, backward in attrs.each("input", tensors[carried:])
    ]
    state, (scanned, failed) = lax.scan(advance, tensors[:carried], [jnp.arange(len(xs[0])), *xs])
    checks.defer(failed.any())
    outputs = attrs.each("output", scanned)
    return *state, *(jnp.moveaxis(in_order(y, backward), 0, axis_of(axis, y.ndim)) for y, axis, backward in outputs)
