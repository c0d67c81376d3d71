"""What onnxops aims for, and whether the results meet it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from catalog import (
    BATCHES,
    BY_CHANNEL,
    CONTEXTS,
    EMBEDDED,
    FLOAT,
    GROWING,
    OTHERS,
    OURS,
    SEQ2SEQ,
    SMALL,
    TAIL,
    TINY,
    TRAINABLE,
    number_of,
)
from sections import beams, int8, padding, scale
from sections.calls import TRIPS
from sections.chat import FED_BACK, ONE_BUFFER, STAND_IN, STREAM
from sections.devices import AGAIN
from sections.embedded import COLD

Results = dict[str, Any]  # by section, then by case, then by contestant


@dataclass(frozen=True)
class Verdict:
    what: str
    target: str
    onnxops: str
    met: bool | None  # None until all of it is measured


@dataclass(frozen=True)
class Target:
    what: str
    section: str
    cases: Collection[str]
    worst: float | None = None  # for any one case
    mean: float | None = None
    key: str | Callable[[Results], float] = "ratio"  # finds the figure in a contestant's results
    label: str = OURS
    form: str = "{:.2f}"

    def judge(self, results: Results) -> Verdict:
        rows = {case: row[self.label] for case, row in results.get(self.section, {}).items() if case in self.cases}
        figures = {case: figure for case, row in rows.items() if (figure := self._figure(row)) is not None}
        complete = len(rows) == len(self.cases)
        met = len(figures) == len(rows) and (self.worst is None or all(one <= self.worst for one in figures.values()))
        if met and complete and self.mean:
            met = geometric_mean(figures.values()) <= self.mean
        bounds = [
            f"{words} {self.form.format(bound)}"
            for words, bound in [("mean at most", self.mean), ("none above" if self.mean else "at most", self.worst)]
            if bound is not None
        ]
        return Verdict(self.what, ", ".join(bounds), self._digest(rows, figures), met and (complete or None))

    def _figure(self, row: Results) -> float | None:
        """Only right outputs give one."""
        return None if row["status"] != "ok" else self.key(row) if callable(self.key) else row.get(self.key)

    def _digest(self, rows: Results, figures: dict[str, float]) -> str:
        parts = []
        if figures and self.mean:
            parts.append(f"mean {self.form.format(geometric_mean(figures.values()))}")
        if figures:
            worst = max(figures, key=figures.__getitem__)
            shown = self.form.format(figures[worst])
            parts.append(f"worst {shown} (`{worst}`)" if len(self.cases) > 1 else shown)
        if failed := [f"`{case}`" for case in rows if case not in figures]:
            parts.append(f"no right result for {', '.join(failed)}")
        if len(rows) < len(self.cases):
            parts.append(f"{len(self.cases) - len(rows)} not measured" if rows else "not measured")
        return ", ".join(parts)


def verdicts(results: Results) -> list[Verdict]:
    targets = *_calls(results["about"]["kernels"]), *_starts(), *_language_models(), *_embedded(), *_options()
    targets += *_padding(), *_int8(results["about"]["kernels"])
    targets += tuple(_scale())
    targets += () if results["about"]["device"] == "CPU" else tuple(_devices())
    return [target.judge(results) for target in targets]


def _calls(kernels: str) -> Iterator[Target]:
    yield Target("a call: the five float models", "steady", FLOAT, 1, mean=0.68 if "avx512" in kernels else 0.75)
    yield Target("a call: the next eight", "steady", OTHERS, 1.5, mean=1)
    yield Target("a call: `mlp`, `forest`", "steady", TINY, 2)
    yield Target("a call: `resnet50_qdq`", "steady", ["resnet50_qdq"], 0.85)
    yield Target("a call: the small models but `columns_row` and `words`", "small", SMALL, 1, mean=0.7)
    for model, worst in ("columns_row", 1.5), ("words", 4), ("mobilenet_same", 0.85):
        yield Target(f"a call: `{model}`", "small", [model], worst)
    yield Target("a call: the 16 less usual architectures", "tail", TAIL, 0.95, mean=0.62)
    yield Target("a call: `mobilenetv1_qdq`", "tail", BY_CHANNEL, 1)
    yield Target("a call: loops whose sizes depend on data", "growing", GROWING, 1)
    few, many = TRIPS
    yield Target(f"a Loop that appends: {many:,} trips over {few}", "loop", ["script_loop"], 12, label=f"{OURS} {many}")
    for section, model in ("sentences", "minilm"), ("decode", "smollm2"):
        yield Target(f"changing lengths: `{model}`, warm cache", section, [model], 1)
        yield Target("compiles for the same, empty cache", section, [model], 4, key="compiles", label="cold", form="{}")


def _starts() -> Iterator[Target]:
    yield Target("a new process to its first result, empty caches", "cold", FLOAT, mean=2)
    yield Target("seconds behind, for the same", "cold", FLOAT, 1.5, key="more_process_seconds", form="{:.2f} s")
    what = "the 16 less usual architectures, from the import to the first result, empty caches"
    yield Target(what, "tail_cold", TAIL, mean=4, key="result_ratio")
    yield Target("seconds behind, for those", "tail_cold", TAIL, 1.2, key="more_result_seconds", form="{:.2f} s")
    yield Target("a new process to its first result, warm cache", "warm", FLOAT, 3, mean=1)
    yield Target("peak memory in that warm process", "warm", FLOAT, 1.25, mean=1, key="memory_ratio")


def _language_models() -> Iterator[Target]:
    for what, worst, key in ("a token", 0.8, "ratio"), ("the prompt", 0.7, "prompt_ratio"):
        for case in CONTEXTS:
            title = f"`run.stream`: {what} at context {number_of(case):,}, over the fastest peer"
            yield Target(title, "chat", [case], worst, key=key, label=f"{OURS} {STREAM}")
    for way in ONE_BUFFER, FED_BACK:
        yield Target(f"`{STAND_IN}`: a token, {way.replace('_', ' ')}", "chat", CONTEXTS, 1, label=f"{STAND_IN} {way}")
    yield Target("a step of `smollm2` for 2 to 6 sequences", "batch", BATCHES, 0.85)
    for name in beams.PRECISIONS:
        yield Target(f"beam search in {name}, over the faster peer", "beams", SEQ2SEQ, 0.65, label=f"{OURS} {name}")


def _padding() -> Iterator[Target]:
    def over_share(row: Results) -> float:
        return row["padded_ratio"] and row["padded_ratio"] / row["share"]

    for name in padding.PRECISIONS:
        for what, case, worst, key in [
            ("mixed lengths, over CTranslate2", padding.MIXED, 0.8, "ctranslate2_ratio"),
            ("the same, over our padded call times the share of real tokens", padding.MIXED, 1.3, over_share),
            ("no padding, over a call without it", padding.FULL, 1.05, "padded_ratio"),
            ("many short texts, over our padded call", padding.SHORT, 1, "padded_ratio"),
        ]:
            yield Target(f"`unpad=` in {name}: {what}", "padding", [case], worst, key=key, label=f"{OURS} {name}")


def _int8(kernels: str) -> Iterator[Target]:
    yield Target('`precision="int8"`: time over our float32', "int8", int8.CASES, 0.55 if "vnni" in kernels else 0.75)
    yield Target("its error, over that of `quantize_dynamic`", "int8", int8.CASES, 0.6, key="error_ratio")


def _scale() -> Iterator[Target]:
    for what, key in ("time to the first result", "seconds_growth"), ("peak memory", "peak_bytes_growth"):
        title = f"large graphs: the growth of our {what}, over that of the graph"
        yield Target(title, "scale", scale.GRAPHS, 1.2, key=key, label=f"{OURS} {scale.LARGER}")
    yield Target("2,000 mixed element-wise nodes: time to the first result", "scale", ["scale:mixed"], 25)
    for case, title in scale.GIGABYTES.items():
        yield Target(f"peak memory of a first call: {title}", "scale", [case], 1.3, key="memory_ratio")


def _embedded() -> Iterator[Target]:
    yield Target("`run.frozen` inside `TinyJit`, over `run.arrays`", "frozen", EMBEDDED, 1.3)
    yield Target("a training step through `torch.convert`, over the original model's", "training", TRAINABLE, 1.2)
    yield Target("the same, over the best converter's", "training", TRAINABLE, 1, key="converter_ratio")
    yield Target("ResNet-18's saliency through `Module`, over torch's", "saliency", TRAINABLE[1:], 2)
    yield Target("its first call, empty caches, over torch's call", "saliency", TRAINABLE[1:], 40, key="first_ratio")
    yield Target("a training step of `minilm` under `TinyJit`, over torch's", "tinygrad_step", ["minilm"], 4)
    yield Target(
        "`validate` of two ResNet-50s, over `DEBUGONNX=4` of both", "validate", ["resnet50", "resnet50_qdq"], 5
    )
    yield Target("`DEBUGONNX=4`, over `run.arrays`", "debug", EMBEDDED, 20)
    yield Target(
        "its first call, over that of `run.arrays`, both cold", "debug", EMBEDDED, 3, key="first_call_ratio", label=COLD
    )
    yield Target(
        "what an eager torch `Module` adds to `run.arrays`",
        "torch",
        ["mlp"],
        20,
        key=lambda row: 1e6 * row["more_seconds"],
        form="{:.1f} us",
    )


def _devices() -> Iterator[Target]:
    models = ["minilm", "resnet50"]
    yield Target("one call on the device, over tinygrad's own runner", "device", models, 0.8)
    yield Target("kernels that a second process compiles", "device", models, 0, None, "kernels_compiled", AGAIN, "{}")
    yield Target("recordings for sentences of mixed lengths", "recordings", ["minilm"], 8, key="compiles", form="{}")


def _options() -> Iterator[Target]:
    yield Target("`resnet50`: two threads over one", "threads", ["resnet50"], 1 / 1.7, label=f"{OURS} two")
    yield Target("the same, with a busy process on one core", "threads", ["resnet50"], 1.3, label=f"{OURS} busy")
    yield Target(
        "what `run(...)` adds to `run.arrays`, for each output",
        "tensors",
        FLOAT,
        1,
        key=lambda row: 1e3 * row["seconds"],
        form="{:.2f} ms",
    )
    yield Target(
        "`resnet50`: updating every weight, over the cold compile in the same process",
        "update",
        ["resnet50"],
        0.2,
        key=lambda row: row["seconds"] / row["first_call_seconds"],
        label="cold",
    )
