"""Chrome's trace format, which Perfetto and chrome://tracing read."""

from __future__ import annotations

import os
import threading


def trace_event(category: str, name: str, start_ns: int, duration_ns: int, **args: object) -> dict[str, object]:
    """A span of time on the calling thread. The format counts in microseconds."""
    span = {"ph": "X", "ts": start_ns / 1e3, "dur": duration_ns / 1e3}
    return {"cat": category, "name": name, **span, "pid": os.getpid(), "tid": threading.get_native_id(), "args": args}
