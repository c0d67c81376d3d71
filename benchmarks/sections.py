"""The measurements. A section is a method of `Suite` that takes a model's name, and returns what JSON can hold."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import limits
import numpy as np

from onnxops.cli.bench_rounds import Contestant, Job, turns
from onnxops.core.parse import parse
from onnxops.validation import datasets
from onnxops.validation.comparison import Tolerance, tolerance_for

FIRST = ["minilm", "resnet50", "dinov2", "distilgpt2", "smollm2"]
OTHERS = ["minilm_int8", "resnet50_qdq", "smollm2_q4", "minilm_fp16", "minilm_fused", "lstm", "piper", "kokoro"]
SMALL = ["mlp", "forest"]
# In the order in which they run: an earlier one fills the caches that later ones want warm.
SECTIONS = {
    "cold": FIRST,
    "warm": FIRST,
    "steady": FIRST + OTHERS + SMALL,
    "sentences": ["minilm"],
    "decode": ["smollm2"],
    "threads": ["resnet50"],
    "tensors": FIRST,
    "update": ["resnet50"],
    "limits": [*FIRST, "minilm_fp16", "minilm_fused", "lstm", "piper", "kokoro"],
    "precision": FIRST,
}
CPU_ONLY = ["threads", "limits"]
OURS, BASELINE = "onnxops", "onnxruntime"
ENGINES = [OURS, BASELINE, "openvino"]
SENTENCES, TOKENS, STARTS, SLICES = 200, 128, 3, 16
WORKLOADS = str(Path(__file__).with_name("workloads.py"))
SPIN = "import time\nprint(flush=True)\nend = time.monotonic() + 10\nwhile time.monotonic() < end: pass"

Result = dict[str, Any]


@dataclass
class Suite:
    models: Path
    logs: Path
    caches: Path  # empty at first
    device: str
    cores: int
    rounds: int

    def warm_up(self) -> None:
        """Has each engine's modules read from the disk and turned into bytecode, before any start is timed."""
        with self._ready(SMALL[0], [self._contestant(SMALL[0], engine) for engine in ENGINES]):
            pass

    def cold(self, name: str) -> Result:
        """A new process to its first result, with empty caches."""
        shutil.rmtree(self._cache(name), ignore_errors=True)
        with self._contestant(name) as ours:
            self._start_and_check(name, ours)
        return {OURS: ours.summary()}

    def warm(self, name: str) -> Result:
        """A new process to its first result, and its peak memory, with warm caches."""
        self._fill_cache(name)
        starts: dict[str, list[Result]] = {engine: [] for engine in ENGINES}
        for _ in range(STARTS):
            for engine, done in starts.items():
                if engine in (OURS, BASELINE) or not done:  # the third has no target, and is the slowest to start
                    with self._contestant(name, engine) as contestant:
                        self._start_and_check(name, contestant)
                    if contestant.facts.get("compiles") and self.device == "CPU":
                        print(f"{name} compiled again, although its cache was warm", file=sys.stderr)
                    done.append(contestant.summary())
        return {engine: _median_start(done, starts[BASELINE]) for engine, done in starts.items()}

    def steady(self, name: str) -> Result:
        contestants = {engine: self._contestant(name, engine) for engine in ENGINES}
        with self._ready(name, list(contestants.values())):
            self._alternate(list(contestants.values()))
        return _summaries(contestants, contestants[BASELINE])

    def sentences(self, name: str) -> Result:
        rng = np.random.default_rng(0)
        lengths = rng.lognormal(np.log(24), 0.7, SENTENCES).clip(4, 128).astype(int)
        sentences = [
            {
                "input_ids": rng.integers(1000, 30000, (1, n)),
                "attention_mask": np.ones((1, n), np.int64),
                "token_type_ids": np.zeros((1, n), np.int64),
            }
            for n in lengths
        ]
        return self._stream(name, "encode", sentences[0], [sentences[i::SLICES] for i in range(SLICES)])

    def decode(self, name: str) -> Result:
        return self._stream(name, "decode", self._data(name, 1).inputs, [TOKENS // SLICES] * SLICES)

    def threads(self, name: str) -> Result:
        """One thread, two, and two while another process wants one of their two cores."""
        cores = sorted(os.sched_getaffinity(0))[:2]
        cases = {
            (engine, case): self._contestant(name, engine, threads=1 if case == "one" else 2)
            for engine in ENGINES
            for case in ("one", "two", "busy")
        }
        busy = [contestant for (_, case), contestant in cases.items() if case == "busy"]
        self._fill_cache(name)
        with _pinned(cores), self._ready(name, list(cases.values())):
            for _, contestant in turns(list(cases.values()), self.rounds):
                with _busy(cores[-1]) if contestant in busy else ExitStack():
                    contestant.time_round(3)
        return {
            f"{engine} {case}": contestant.summary() | {"ratio": contestant.ratio_to(cases[engine, "one"])}
            for (engine, case), contestant in cases.items()
        }

    def tensors(self, name: str) -> Result:
        with self._ready(name, [ours := self._contestant(name)]):
            ours.facts["seconds"] = ours.ask("apply", WORKLOADS, "tensor_cost", self.rounds)
        return {OURS: ours.summary()}

    def update(self, name: str) -> Result:
        """In a process that has just compiled the model, and then in one that starts from that cache."""
        cache = self.caches / "update"
        return {label: self._update(name, cache) for label in ("cold", OURS)}

    def _update(self, name: str, cache: Path) -> Result:
        with self._ready(name, [ours := self._contestant(name, cache=cache)]):
            if answer := ours.ask("apply", WORKLOADS, "update_weights"):
                (ours.facts["seconds"], changed), (ours.facts["seconds_again"], restored) = answer
                ours.compare(restored, self._data(name).outputs, tolerance_for(self.models / name))
                if all(np.array_equal(changed[key], restored[key]) for key in restored):
                    ours.wrong = "new weights left the outputs as they were"
                if ours.ask("describe")["compiles"] > ours.facts["compiles"]:
                    ours.wrong = "new weights cost a compile"
        return ours.summary()

    def limits(self, name: str) -> Result:
        return {
            "work": limits.count_work(self.models / name / "model.onnx", self._data(name).inputs),
            "machine": self._machine,
        }

    def precision(self, name: str) -> Result:
        contestants = {
            precision or "float32": self._contestant(name, precision=precision)
            for precision in (None, "float16", "bfloat16")
        }
        # Errors are reported here, not judged: only a wrong shape, or a NaN, is wrong.
        with self._ready(name, list(contestants.values()), Tolerance(atol=1e30)):
            self._alternate(list(contestants.values()))
        return _summaries(contestants, contestants["float32"])

    @functools.cached_property
    def _machine(self) -> dict[str, float]:
        return limits.measure_machine(self.cores)

    def _stream(self, name: str, function: str, first: Result, slices: Sequence[Any]) -> Result:
        """Runs a workload with empty caches, then in a new process, taking turns with the peers slice by slice.

        No shape comes twice, so the times are summed: what an engine spends on a new shape counts.
        """
        cache, tolerance = self.caches / function, tolerance_for(self.models / name)
        with self._contestant(name, cache=cache) as cold:
            cold.start(first)
            answers = {cold: [cold.ask("apply", WORKLOADS, function, part) for part in slices]}
            cold.facts |= cold.ask("describe") or {}
        warm = {engine: self._contestant(name, engine, cache) for engine in ENGINES}
        with _started(list(warm.values()), first):
            for index, contestant in turns(list(warm.values()), len(slices)):
                answers.setdefault(contestant, []).append(contestant.ask("apply", WORKLOADS, function, slices[index]))
            warm[OURS].facts |= warm[OURS].ask("describe") or {}
        finished = {
            contestant: (sum(seconds for seconds, _ in parts), [one for _, part in parts for one in part])
            for contestant, parts in answers.items()
            if not contestant.error
        }
        baseline_seconds, expected = finished.get(warm[BASELINE], (None, []))
        for contestant, (seconds, results) in finished.items():
            contestant.facts |= {"seconds": seconds, "ratio": baseline_seconds and seconds / baseline_seconds}
            for got, wanted in zip(results, expected):
                contestant.compare(got, wanted, tolerance)
        return {label: contestant.summary() for label, contestant in (warm | {"cold": cold}).items()}

    def _contestant(self, name: str, engine: str = OURS, cache: Path | None = None, **changes: Any) -> Contestant:
        job = Job(engine, str(self.models / name / "model.onnx"), self.cores, device=self.device)
        cache = cache or self._cache(name)  # tinygrad, zig and device drivers keep theirs under XDG_CACHE_HOME
        places = {"ONNXOPS_CACHE": cache / "onnxops", "XDG_CACHE_HOME": cache, "CACHEDB": cache / "tinygrad/cache.db"}
        return Contestant(
            replace(job, **changes),
            self.logs / f"{name}.{engine}.log",
            {variable: str(path) for variable, path in places.items()},
        )

    def _cache(self, name: str) -> Path:
        return self.caches / name.partition("_")[0]  # a model's variants share its compiled kernels

    def _fill_cache(self, name: str) -> None:
        if not self._cache(name).exists():
            self.cold(name)

    def _data(self, name: str, index: int = 0) -> datasets.DataSet:
        return _read_data(self.models / name, index)

    def _start_and_check(self, name: str, contestant: Contestant) -> None:
        data = self._data(name)
        contestant.start(data.inputs)
        contestant.check(data.outputs, tolerance_for(self.models / name))

    @contextmanager
    def _ready(self, name: str, contestants: list[Contestant], tolerance: Tolerance | None = None) -> Iterator[None]:
        data = self._data(name)
        with _started(contestants, data.inputs):
            for contestant in contestants:
                contestant.check(data.outputs, tolerance or tolerance_for(self.models / name))
            yield

    def _alternate(self, contestants: list[Contestant]) -> None:
        """A model whose call takes long has half as many rounds."""
        for index, contestant in turns(contestants, self.rounds):
            if 2 * index < self.rounds or not any(one.rounds and one.rounds[0][0] > 0.5 for one in contestants):
                contestant.time_round()


@functools.cache
def _read_data(folder: Path, index: int) -> datasets.DataSet:
    definition = parse(folder / "model.onnx", lambda *key: key[2] > 0, read_weights=False)
    return datasets.read_data_set(folder / f"test_data_set_{index}", definition)


@contextmanager
def _started(contestants: list[Contestant], feeds: Result) -> Iterator[None]:
    """Starts them all at once, so their start-up times mean nothing."""
    with ThreadPoolExecutor(len(contestants)) as pool, ExitStack() as stack:
        list(pool.map(lambda contestant: contestant.start(feeds), [*map(stack.enter_context, contestants)]))
        yield


def _summaries(contestants: dict[str, Contestant], baseline: Contestant) -> Result:
    return {label: one.summary() | {"ratio": one.ratio_to(baseline)} for label, one in contestants.items()}


def _median_start(starts: list[Result], baselines: list[Result]) -> Result:
    """The medians of some starts, unless one went wrong."""
    result = next((start for start in starts if start["status"] != "ok"), starts[0]).copy()
    for key, ratio in ("process_seconds", "ratio"), ("peak_bytes", "memory_ratio"):
        if all(key in start for start in starts):
            result[key] = median(start[key] for start in starts)
            if all(key in start for start in baselines):
                result[ratio] = median(ours[key] / theirs[key] for ours, theirs in zip(starts, baselines))
    return result


@contextmanager
def _pinned(cores: list[int]) -> Iterator[None]:
    """Processes that start meanwhile stay on these cores."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cores)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)


@contextmanager
def _busy(core: int) -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-S", "-c", SPIN], stdout=subprocess.PIPE) as process:
        try:
            os.sched_setaffinity(process.pid, [core])
            process.stdout.readline()
            yield
        finally:
            process.kill()
