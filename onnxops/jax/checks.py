"""Checks on traced values, such as that an index is in range. JAX would clamp the index and go on."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import jax
import numpy as np
from jax import Array, lax
from jax import numpy as jnp

from ..errors import NodeError
from ..parse.graph import Value

_FAILED: ContextVar[list[Array]] = ContextVar("failed")


def defer(failed: Array) -> None:
    _FAILED.get().append(failed)


@contextmanager
def collecting() -> Iterator[list[Array]]:
    """Gives the list of the checks inside. A `lax` body needs one of its own, since its values cannot leave it."""
    failed: list[Array] = []
    token = _FAILED.set(failed)
    try:
        yield failed
    finally:
        _FAILED.reset(token)


def any_of(failed: list[Array]) -> Array:
    return functools.reduce(operator.or_, failed, jnp.asarray(False))


def applied(results: Value, failed: Array) -> Value:
    """If a check failed, floats are NaN, and so are their gradients. Other types have no such value, and raise."""

    def spoiled(x: Value) -> Value:
        if not isinstance(x, Array):
            return x
        if jnp.issubdtype(x.dtype, jnp.inexact):
            return x * jnp.where(failed, np.nan, 1).astype(x.dtype)
        return jnp.where(lax.cond(failed, _raise_on_host, lambda failed: failed, failed), jnp.zeros_like(x), x)

    return jax.tree.map(spoiled, results)


def _raise_on_host(failed: Array) -> Array:
    def check(failed: np.ndarray) -> np.ndarray:
        if failed.any():  # under vmap, both sides of a cond run
            raise NodeError("a node's check failed, as for an index out of range: call without jit to see which")
        return failed

    return jax.pure_callback(check, jax.ShapeDtypeStruct((), bool), failed, vmap_method="expand_dims")
