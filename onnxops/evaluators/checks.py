"""The checks of indices, lengths and divisors in a walk that a caller's TinyJit records, where no value can be read."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tinygrad import Tensor

from ..parse.graph import Node, Value
from ..tensors import tiny
from ..tensors.tiny.recording import after_checks, guard_running_jits
from ..tensors.tiny.state import changed_state, state
from ..walk import Observer


class Checks(Observer):
    def __init__(self) -> None:
        self._failed: list[Tensor] = []
        self._messages: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        if state.checks is not None:  # one of our own recordings, which collects them itself
            yield
            return
        guard_running_jits()
        with changed_state(checks=self._failed):
            yield

    def after(self, node: Node, args: Sequence[Value], results: Sequence[Value]) -> Sequence[Value]:
        """The checks that are new are this node's."""
        for _ in self._failed[len(self._messages) :]:
            self._messages.append(f"{node} failed: an index or a length is out of range, or an integer divisor is 0")
        return results

    def applied(self, results: list[Value], device: str) -> list[Value]:
        if not self._failed:
            return results
        return after_checks(tiny.to_tensor(results, device), self._failed, self._messages, device)
