"""What the sections share: an engine holding a model in a process of its own, the model's data, and taking turns."""

from __future__ import annotations

import functools
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from catalog import BASELINE, CT2, OURS

from onnxops.parse.model import parse
from onnxops.tools.cli.bench_rounds import Contestant, Job, turns
from onnxops.tools.validation import datasets
from onnxops.tools.validation.comparison import Tolerance, tolerance_for

WORKLOADS = str(Path(__file__).with_name("workloads.py"))

Result = dict[str, Any]  # what JSON can hold, by contestant
Contestants = dict[str, Contestant]


@dataclass
class Suite:
    models: Path
    logs: Path
    caches: Path  # empty at first
    package: Path  # the folder that onnxops is imported from
    baseline: Path | None
    device: str
    cores: int
    rounds: int

    def contestant(
        self, model: str, engine: str = OURS, cache: Path | None = None, debug: int = 0, **changes: Any
    ) -> Contestant:
        job = Job(OURS if engine == BASELINE else engine, str(self.models / model / "model.onnx"), self.cores)
        cache = cache or self.cache(model, engine)
        environment = {
            "PYTHONPATH": self.baseline if engine == BASELINE else self.package,
            "ONNXOPS_CACHE": cache / "onnxops",
            "XDG_CACHE_HOME": cache,  # for zig and device drivers
            "CACHEDB": cache / "tinygrad/cache.db",
            **({"DEBUGONNX": debug} if debug else {}),
        }
        return Contestant(
            replace(job, device=self.device, **changes),
            self.logs / f"{model}.{engine}{'.debug' if debug else ''}.log",
            {variable: str(value) for variable, value in environment.items()},
        )

    def cache(self, model: str, engine: str = OURS) -> Path:
        """A model's variants share its compiled kernels."""
        return self.caches / (BASELINE if engine == BASELINE else OURS) / model.partition("_")[0]

    def converted(self, model: str, repository: str) -> Path | None:
        """CTranslate2's own copy of the model, which is made at the first run. None if that is not installed."""
        folder = self.models / f"{model}_{CT2}"
        if find_spec(CT2) and not folder.exists():
            converter = [sys.executable, "-W", "ignore", "-m", "ctranslate2.converters.transformers"]
            subprocess.run([*converter, "--model", repository, "--output_dir", folder], stdout=sys.stderr)
        return folder if find_spec(CT2) and folder.exists() else None

    def with_baseline(self, engines: list[str]) -> list[str]:
        return [*engines, BASELINE] if self.baseline else engines

    def data(self, model: str, index: int = 0) -> datasets.DataSet:
        return _read_data(self.models / model, index)

    def tolerance(self, model: str) -> Tolerance:
        return tolerance_for(self.models / model)

    @contextmanager
    def ready(
        self, model: str, contestants: Iterable[Contestant], index: int = 0, tolerance: Tolerance | None = None
    ) -> Iterator[None]:
        """Starts them on a data set, and checks their outputs."""
        data, contestants = self.data(model, index), list(contestants)
        with started(contestants, data.inputs):
            for contestant in contestants:
                contestant.check(data.outputs, tolerance or self.tolerance(model))
            yield

    def alternate(self, contestants: Iterable[Contestant]) -> None:
        """A model whose call takes long has half as many rounds."""
        contestants = list(contestants)
        for index, contestant in turns(contestants, self.rounds):
            if 2 * index < self.rounds or not any(one.rounds and one.rounds[0][0] > 0.5 for one in contestants):
                contestant.time_round()


@functools.cache
def _read_data(folder: Path, index: int) -> datasets.DataSet:
    definition = parse(folder / "model.onnx", lambda *key: key[2] > 0, read_weights=False)
    return datasets.read_data_set(folder / f"test_data_set_{index}", definition)


@contextmanager
def started(contestants: Iterable[Contestant], feeds: Mapping[str, Any]) -> Iterator[None]:
    """Starts them all at once, so their start-up times mean nothing."""
    with ThreadPoolExecutor() as pool, ExitStack() as stack:
        list(pool.map(lambda contestant: contestant.start(feeds), [*map(stack.enter_context, contestants)]))
        yield


def summaries(contestants: Contestants, reference: str) -> Result:
    """Each with its time over the reference's. Ours also has its time over the baseline's."""
    result = {
        label: one.summary() | {"ratio": one.ratio_to(contestants[reference])} for label, one in contestants.items()
    }
    if BASELINE in contestants:
        result[OURS]["baseline_ratio"] = contestants[OURS].ratio_to(contestants[BASELINE])
    return result
