"""A progress bar on standard error, for a compile that runs long on a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

DELAY = 1.0  # seconds before it appears
_terminal = threading.Lock()  # one bar at a time
_own = threading.local()


class _Bar(threading.Thread):
    def __init__(self) -> None:
        super().__init__(daemon=True)
        self.finished = threading.Event()
        self.done, self.total = 0, 0

    def run(self) -> None:
        if self.finished.wait(DELAY):
            return
        with suppress(ImportError, OSError):
            from rich.console import Console
            from rich.progress import Progress

            with Progress(
                console=Console(stderr=True),
                transient=True,
                auto_refresh=False,
                redirect_stdout=False,
                redirect_stderr=False,
            ) as progress:
                task = progress.add_task("Compiling the model", total=None)
                while True:
                    progress.update(task, completed=self.done, total=self.total or None, refresh=True)
                    if self.finished.wait(0.1):
                        return


@contextmanager
def compiling() -> Iterator[None]:
    if not _on_terminal() or not _terminal.acquire(blocking=False):
        yield
        return
    bar = _own.bar = _Bar()
    try:
        bar.start()
        yield
    finally:
        _own.bar = None
        bar.finished.set()
        _terminal.release()
        bar.join()


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False


def show(done: int, total: int) -> None:
    """Advances this thread's bar, if it has one."""
    if bar := getattr(_own, "bar", None):
        bar.done, bar.total = done, total
