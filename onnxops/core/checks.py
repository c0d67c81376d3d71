"""The checks of indices, lengths and divisors in a walk that a caller's TinyJit records, where no value can be read."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from tinygrad import Tensor

from .. import tiny
from ..tiny.recording import after_checks
from ..tiny.state import changed_state, state
from .graph import Node, Value


class Checks:
    def __init__(self) -> None:
        self._failed: list[Tensor] = []
        self._messages: list[str] = []

    @contextmanager
    def collecting(self) -> Iterator[None]:
        """Our own recordings collect theirs themselves."""
        with changed_state(checks=self._failed if state.checks is None else state.checks):
            yield

    def after(self, node: Node) -> None:
        """The checks that are new are this node's."""
        for _ in self._failed[len(self._messages) :]:
            self._messages.append(f"{node} failed: an index or a length is out of range, or an integer divisor is 0")

    def applied(self, results: list[Value], device: str) -> list[Value]:
        if not self._failed:
            return results
        return after_checks(tiny.to_tensor(results, device), self._failed, self._messages, device)
