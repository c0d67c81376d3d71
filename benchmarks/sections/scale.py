"""Large graphs and large weights: the time to the first result with empty caches, and the peak memory."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from statistics import median

import large_models
from catalog import ORT, OURS
from suite import Result, Suite

from onnxops.tools.validation.comparison import Tolerance

AFTER_IMPORT = str(Path(__file__).parents[1] / "after_import.py")
# Each is a function of large_models.py: what it counts, at a usual size and at a large one.
GRAPHS = {
    "scale:chain": ("nodes", 2000, 20_000),
    "scale:mixed": ("nodes", 2000, 20_000),
    "scale:folded": ("constants", 2000, 8000),
    "scale:inputs": ("inputs", 500, 5000),
    "scale:outputs": ("outputs", 500, 5000),
    "scale:forest": ("trees", 1000, 10_000),
    "scale:vocabulary": ("words", 100_000, 1_000_000),
    "scale:growing_trips": ("iterations", 2000, 20_000),
}
WEIGHTS, ARGMAX = "scale:weights", "scale:argmax"
GIGABYTES = {WEIGHTS: "2.7 GB of weights", ARGMAX: "ArgMax over 2 GB of bytes"}
LARGER = "larger"
STARTS = 3  # at the usual size
TOLERANCE = Tolerance(1e-3, 1e-3)


def scale(suite: Suite, case: str) -> Result:
    build = getattr(large_models, case.partition(":")[2])
    if case in GIGABYTES:
        return _first_results(suite, build, 1)
    _, usual, large = GRAPHS[case]
    result = _first_results(suite, lambda _: build(usual), min(STARTS, suite.rounds))
    larger = _first_results(suite, lambda _: build(large), 1)
    for key in "seconds", "peak_bytes":
        if key in result[OURS] and key in larger[OURS]:
            larger[OURS][f"{key}_growth"] = larger[OURS][key] / result[OURS][key] / (large / usual)
    return result | {f"{engine} {LARGER}": row for engine, row in larger.items()}


def _first_results(suite: Suite, build: Callable[[Path], large_models.Built], starts: int) -> Result:
    """The medians of some starts of each engine."""
    done: dict[str, list[Result]] = {ORT: [], OURS: []}
    with tempfile.TemporaryDirectory(dir=suite.caches) as name:
        folder, suite = Path(name, "scale"), replace(suite, models=Path(name))
        folder.mkdir()
        model, feeds = build(folder)
        (folder / "model.onnx").write_bytes(model.SerializeToString())
        for _ in range(starts):
            expected = None
            for engine, rows in done.items():
                shutil.rmtree(cache := Path(name, "cache"), ignore_errors=True)
                # Under its plain name, the worker would load the model itself.
                with suite.contestant("scale", f"{engine} alone", cache, opener=(AFTER_IMPORT, "open_model")) as one:
                    one.start(feeds)
                    if outputs := one.ask("prepare"):
                        opening = one.ask("apply", AFTER_IMPORT, "open_seconds")
                        one.facts["seconds"] = opening + one.facts["first_call_seconds"]
                        if expected := outputs if engine == ORT else expected:
                            one.compare(outputs, expected, TOLERANCE)
                rows.append(one.summary())
    result = {engine: next((row for row in rows if row["status"] != "ok"), rows[0]) for engine, rows in done.items()}
    for key, ratio in ("seconds", "ratio"), ("peak_bytes", "memory_ratio"):
        if all(key in row for rows in done.values() for row in rows):
            for engine, rows in done.items():
                result[engine][key] = median(row[key] for row in rows)
            result[OURS][ratio] = result[OURS][key] / result[ORT][key]
    return result
