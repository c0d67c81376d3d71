"""A progress bar on standard error, if that is a terminal."""

from __future__ import annotations

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

DELAY = 1.0  # seconds that a compile runs before its bar appears
_REFRESH = 0.25  # seconds
_terminal = threading.Lock()  # one bar at a time
_own = threading.local()


class Bar:
    def __init__(self, message: str, total: int) -> None:
        self.message, self.done, self.total = message, 0, total

    def advance(self) -> None:
        self.done += 1

    def draw_until(self, finished: threading.Event) -> None:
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
                task = progress.add_task(self.message, total=None)
                while True:
                    progress.update(task, completed=self.done, total=self.total or None, refresh=True)
                    if finished.wait(_REFRESH):
                        return


@contextmanager
def working(message: str, total: int = 0, delay: float = 0) -> Iterator[Bar]:
    """Shows a bar from `delay` seconds on, until the block ends."""
    bar = Bar(message, total)
    if not _on_terminal() or not _terminal.acquire(blocking=False):
        yield bar
        return
    finished = threading.Event()
    drawer = threading.Timer(delay, bar.draw_until, [finished])
    drawer.daemon = True
    try:
        drawer.start()
        yield bar
    finally:
        drawer.cancel()
        finished.set()
        _terminal.release()
        drawer.join()


@contextmanager
def compiling() -> Iterator[None]:
    """The bar of a compile, which `show` moves."""
    outer = getattr(_own, "bar", None)
    try:
        with working("Compiling the model", delay=DELAY) as bar:
            _own.bar = outer or bar
            yield
    finally:
        _own.bar = outer


def show(done: int, total: int) -> None:
    """Moves the bar of this thread's compile, if there is one."""
    if bar := getattr(_own, "bar", None):
        bar.done, bar.total = done, total


def _on_terminal() -> bool:
    try:
        return sys.stderr.isatty()
    except (AttributeError, ValueError):  # there is none, or it is closed
        return False
