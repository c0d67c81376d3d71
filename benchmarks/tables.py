"""The results as Markdown: each target and whether it is met, then the figures behind them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import geometric_mean
from typing import Any

from sections import BASELINE, ENGINES, FIRST, OTHERS, OURS, SENTENCES, SMALL, TOKENS

from onnxops.cli.output import duration, size

Results = dict[str, Any]  # by section, then by model, then by contestant
PEER = ENGINES[2]
NAMES = {OURS: "onnxops", BASELINE: "onnxruntime", PEER: "OpenVINO"}
STREAMS = {
    "sentences": ("minilm", f"{SENTENCES} sentences of mixed lengths through `minilm`"),
    "decode": ("smollm2", f"{TOKENS} tokens decoded by `smollm2`"),
}


@dataclass(frozen=True)
class Target:
    what: str
    target: str
    onnxops: str
    openvino: str
    met: bool | None  # None until all of it is measured


def targets(results: Results) -> Iterator[Target]:
    def target(
        what: str,
        section: str,
        models: Sequence[str],
        key: str | Callable[[Results], float] = "ratio",
        *,
        worst: float,
        mean: float | None = None,
        label: str = OURS,
        peer: str = PEER,
        form: str = "{:.2f}",
        at_least: bool = False,
    ) -> Target:
        """`key` finds a figure in a contestant's results. Only right outputs give one."""

        def figures(label: str) -> dict[str, float | None]:
            rows = {model: results[section][model].get(label) for model in models if model in results.get(section, {})}
            return {
                model: None if row["status"] != "ok" else key(row) if callable(key) else row.get(key)
                for model, row in rows.items()
                if row
            }

        ours = figures(label)
        values = [value for value in ours.values() if value is not None]
        met = len(values) == len(ours) and all(value >= worst if at_least else value <= worst for value in values)
        if met and len(ours) == len(models) and mean:
            met = geometric_mean(values) <= mean
        bound = f"at {'least' if at_least else 'most'} {form.format(worst)}"
        return Target(
            what,
            f"mean at most {mean:.2f}, none above {worst:.2f}" if mean else bound,
            _digest(ours, models, form, bool(mean)) or "not measured",
            _digest(figures(peer), models, form, bool(mean)),
            met and (len(ours) == len(models) or None),
        )

    yield target(f"a call: {_listed(FIRST)}", "steady", FIRST, mean=0.85, worst=1)
    yield target(f"a call: {_listed(OTHERS)}", "steady", OTHERS, mean=1, worst=1.5)
    for model in SMALL:
        yield target(f"a call: `{model}`", "steady", [model], worst=2)
    for section, (model, what) in STREAMS.items():
        yield target(f"{what}, warm cache", section, [model], worst=1)
        yield target(
            "compiles for the same, empty cache",
            section,
            [model],
            "compiles",
            worst=4,
            label="cold",
            peer="",
            form="{:d}",
        )
    yield target("a new process to its first result, warm cache, the first five", "warm", FIRST, mean=1, worst=3)
    yield target("the same with empty caches", "cold", FIRST, "process_seconds", worst=15, form="{:.1f} s")
    yield target("peak memory in that warm process", "warm", FIRST, "memory_ratio", mean=1, worst=1.25)
    yield target(
        "`resnet50`: speed on two threads over one",
        "threads",
        ["resnet50"],
        lambda row: row["ratio"] and 1 / row["ratio"],
        worst=1.7,
        at_least=True,
        label=f"{OURS} two",
        peer=f"{PEER} two",
    )
    yield target(
        "`resnet50`: time on two threads, with a busy process on one core, over one thread's",
        "threads",
        ["resnet50"],
        worst=1.3,
        label=f"{OURS} busy",
        peer=f"{PEER} busy",
    )
    yield target(
        "what `run(...)` adds to `run.arrays`, for each output",
        "tensors",
        FIRST,
        lambda row: 1e3 * row["seconds"],
        worst=1,
        form="{:.2f} ms",
    )
    yield target(
        "`resnet50`: updating every weight, over the cold compile in the same process",
        "update",
        ["resnet50"],
        lambda row: row["seconds"] / row["first_call_seconds"],
        worst=0.2,
        label="cold",
    )


def _digest(figures: dict[str, float | None], models: Sequence[str], form: str, with_mean: bool) -> str:
    good = {model: value for model, value in figures.items() if value is not None}
    parts = []
    if good and with_mean:
        parts.append(f"mean {form.format(geometric_mean(good.values()))}")
    if good:
        worst = max(good, key=good.__getitem__)
        parts.append(f"worst {form.format(good[worst])} (`{worst}`)" if len(models) > 1 else form.format(good[worst]))
    if failed := [model for model in figures if model not in good]:
        parts.append(f"no right result for {_listed(failed)}")
    if figures and (absent := [model for model in models if model not in figures]):
        parts.append(f"{len(absent)} not measured")
    return ", ".join(parts)


def markdown(results: Results) -> str:
    about = results["about"]
    versions = ", ".join(f"{name} {version}" for name, version in about["versions"].items())
    verdicts = {True: "yes", False: "**no**", None: "unknown"}
    parts = [
        f"{about['cpu']} ({about['kernels']} kernels), {about['threads']} threads, onnxops on the device "
        f"{about['device']}. {versions}.",
        _table(
            "Targets",
            "A bare number is a ratio to onnxruntime in the same run, unless the row names another; "
            "below 1 is faster or smaller. Means are geometric. OpenVINO computes in float32.",
            ["what", "target", "onnxops", "OpenVINO", "met"],
            ([row.what, row.target, row.onnxops, row.openvino, verdicts[row.met]] for row in targets(results)),
        ),
        *_details(results),
        _table("Problems", "", ["section", "model", "engine", "problem"], problems(results)),
    ]
    return "\n\n".join(filter(None, parts)) + "\n"


def problems(results: Results) -> list[list[str]]:
    return [
        [section, f"`{model}`", label, row["problem"][:200]]
        for section, models in results.items()
        if section not in ("about", "targets")
        for model, rows in models.items()
        for label, row in rows.items()
        if row.get("problem")
    ]


def _details(results: Results) -> Iterator[str]:
    def rows(section: str) -> list[tuple[str, Results]]:
        return [(f"`{model}`", row) for model, row in results.get(section, {}).items()]

    def beside(row: Results, key: str, form: Callable[[float], str] = duration, ratio: str = "ratio") -> list[str]:
        return [
            *(_cell(row[engine], key, form) for engine in ENGINES),
            *(_cell(row[engine], ratio) for engine in (OURS, PEER)),
        ]

    engines = [*NAMES.values(), "onnxops / onnxruntime", "OpenVINO / onnxruntime"]
    enqueue = [] if results["about"]["device"] == "CPU" else ["enqueue"]
    yield _table(
        "One call",
        "Medians. A ratio is the median of the ratios within rounds. The spread is that of "
        "onnxops, from the 10th to the 90th percentile.",
        ["model", *engines, "spread", *enqueue],
        (
            [
                model,
                *beside(row, "median_seconds"),
                " to ".join(dict.fromkeys(_cell(row[OURS], key, duration) for key in ("p10_seconds", "p90_seconds"))),
                *(_cell(row[OURS], "enqueue_seconds", duration) for _ in enqueue),
            ]
            for model, row in rows("steady")
        ),
    )
    yield _table(
        "Changing lengths",
        "Total times, with every output or token compared with onnxruntime's.",
        ["workload", *engines, "compiles, empty cache", "compiles, warm"],
        (
            [what, *beside(row, "seconds"), *(_cell(row[label], "compiles", str) for label in ("cold", OURS))]
            for section, (_, what) in STREAMS.items()
            for _, row in rows(section)
        ),
    )
    cold, warm = dict(rows("cold")), dict(rows("warm"))
    yield _table(
        "A new process to its first result",
        "Python's start and all imports are included.",
        ["model", *engines, "onnxops, empty caches"],
        (
            [
                model,
                *(beside(warm[model], "process_seconds") if model in warm else [""] * len(engines)),
                _cell(cold[model][OURS], "process_seconds", duration) if model in cold else "",
            ]
            for model in cold | warm
        ),
    )
    yield _table(
        "Peak memory",
        "Resident, up to the first result of a warm process.",
        ["model", *engines],
        ([model, *beside(row, "peak_bytes", size, "memory_ratio")] for model, row in warm.items()),
    )
    yield _table(
        "Threads",
        "`resnet50`, on two cores.",
        ["engine", "one thread", "two", "two, one core busy"],
        (
            [
                NAMES[engine],
                *(_cell(row[f"{engine} {case}"], "median_seconds", duration) for case in ("one", "two", "busy")),
            ]
            for _, row in rows("threads")
            for engine in ENGINES
        ),
    )
    yield _table(
        "Tensors in place of arrays",
        "",
        ["model", "what `run(...)` adds to `run.arrays`, for each output"],
        ([model, _cell(row[OURS], "seconds", duration)] for model, row in rows("tensors")),
    )
    yield _table(
        "New weights",
        "`update_weights` of all of them and the next call. After a warm start, the first update also imports the ops.",
        ["model", "start", "first call", "first update", "second update"],
        (
            [
                model,
                start,
                *(_cell(row[label], key, duration) for key in ("first_call_seconds", "seconds", "seconds_again")),
            ]
            for model, row in rows("update")
            for label, start in (("cold", "cold"), (OURS, "warm"))
        ),
    )
    yield _table(
        "`precision=`",
        "Errors are those of the worst output, against the stored float32 results.",
        ["model", "precision", "median", "over float32's", "largest error", "relative L2 error"],
        (
            [
                model,
                precision,
                _cell(one, "median_seconds", duration),
                _cell(one, "ratio"),
                *(_cell(one, key, "{:.1e}".format) for key in ("max_error", "l2_error")),
            ]
            for model, row in rows("precision")
            for precision, one in row.items()
        ),
    )
    if counted := rows("limits"):
        yield _limits(counted, dict(rows("steady")))


def _limits(counted: list[tuple[str, Results]], steady: Results) -> str:
    flops, bandwidth = (max(row["machine"][key] for _, row in counted) for key in ("flops", "bandwidth"))
    lines = []
    for model, row in counted:
        least, bound = max(
            (row["work"]["flops"] / flops, "arithmetic"), (row["work"]["bytes"] / bandwidth, "bandwidth")
        )
        shares = [
            _cell(steady[model][engine], "median_seconds", lambda took, least=least: f"{least / took:.0%}")
            if model in steady
            else ""
            for engine in ENGINES
        ]
        lines.append(
            [model, f"{row['work']['flops'] / 1e9:.2f}", size(row["work"]["bytes"]), duration(least), bound, *shares]
        )
    return _table(
        "Share of the hardware's limit",
        f"These threads reached {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s in bare loops. A "
        "model's limit is the longer of its matrix products and direct convolutions at the one rate, and its "
        "weights at the other. An engine that saves arithmetic, as Winograd's method does, can pass 100%.",
        ["model", "GFLOP", "weights read", "limit", "set by", *NAMES.values()],
        lines,
    )


def _cell(row: Results, key: str, form: Callable[[Any], str] = "{:.2f}".format) -> str:
    if row["status"] == "failed":
        return "cannot run"
    return "" if row.get(key) is None else form(row[key]) + (" (wrong)" if row["status"] == "wrong" else "")


def _table(title: str, note: str, columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if it has no rows."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (columns, *rows)]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n\n".join(filter(None, [f"### {title}", note, "\n".join(lines)])) if len(lines) > 2 else ""


def _listed(models: Sequence[str]) -> str:
    return ", ".join(f"`{model}`" for model in models)
