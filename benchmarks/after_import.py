"""For a worker of `onnxops bench`: opens a model so that the time of importing the engine can be left out."""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Values = dict[str, np.ndarray]


def open_model(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """An opener. Each .npy file beside the model is one more input."""
    large = {path.stem: np.load(path) for path in Path(job["source"]).parent.glob("*.npy")}
    engine = importlib.import_module(job["engine"].split()[0])
    began = time.perf_counter()
    if engine.__name__ == "onnxops":
        call = engine.load(job["source"], threads=job["threads"]).arrays
    else:
        options = engine.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = job["threads"], 4
        session = engine.InferenceSession(job["source"], options, ["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]

        def call(feeds: Values) -> Values:
            return dict(zip(names, session.run(names, feeds)))

    bench.open_seconds = time.perf_counter() - began
    return lambda feeds: call(feeds | large)


def open_seconds(bench: Any) -> float:
    return bench.open_seconds
