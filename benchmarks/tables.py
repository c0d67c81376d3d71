"""The figures as Markdown. Each table is a function of the results, and is empty if its section has none."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from statistics import geometric_mean
from typing import Any

from catalog import (
    BASELINE,
    CONTEXTS,
    CT2,
    ENGINES,
    FLOAT,
    KINDS,
    LLAMA,
    OPENVINO,
    ORT,
    OTHERS,
    OURS,
    SMALL,
    TAIL,
    number_of,
)
from sections import SECTIONS, beams, int8, padding, scale
from sections.calls import TRIPS
from sections.chat import STREAM
from sections.devices import AGAIN, RUNNER
from sections.embedded import ARRAYS, COLD, COLD_ARRAYS
from sections.lengths import SENTENCES, TOKENS
from sections.starts import TENSORS
from targets import Results

from onnxops.tools.cli.output import duration, size

Form = Callable[[Any], str]
NAMES = {OURS: "onnxops", ORT: "onnxruntime", OPENVINO: "OpenVINO"}
PAIR = ["onnxops", "onnxruntime", "onnxops / onnxruntime"]
TRIO = [*NAMES.values(), "onnxops / onnxruntime", "OpenVINO / onnxruntime"]
SERIES = {
    "sentences": f"{SENTENCES} sentences of mixed lengths through `minilm`",
    "decode": f"{TOKENS} tokens decoded by `smollm2`",
}
HEADLINES = {
    "One call": ("steady", "ratio"),
    "Start to first result, warm cache": ("warm", "ratio"),
    "Peak memory in that start": ("warm", "memory_ratio"),
    "Start to first result, empty cache": ("cold", "ratio"),
}


def headline_ratios(results: Results) -> dict[str, list[float]]:
    """Each headline figure for each of the five float models. Nothing, unless all of them have right results."""
    ratios = {what: _ratios(results, section, FLOAT, key) for what, (section, key) in HEADLINES.items()}
    return ratios if all(ratios.values()) else {}


def headline(results: Results) -> str:
    lines = ([what, f"{geometric_mean(ratios):.2f}"] for what, ratios in headline_ratios(results).items())
    return table(["", f"onnxops / onnxruntime {results['about']['versions'].get(ORT, '')}"], lines)


def token(results: Results) -> str:
    if not (ratios := _ratios(results, "chat", CONTEXTS, label=f"{OURS} {STREAM}")):
        return ""
    with_llama = all(row.get(f"{LLAMA} plain", {}).get("status") == "ok" for _, row in _rows(results, "chat"))
    peers = f"{LLAMA} or onnxruntime, whichever is faster" if with_llama else "onnxruntime"
    return (
        f"Through a stream, a token of a 4-bit SmolLM2 takes {min(ratios):.2f} to {max(ratios):.2f} of the time of\n"
        f"{peers}, at contexts of {number_of(CONTEXTS[0])} to {number_of(CONTEXTS[-1]):,}."
    )


def steady(results: Results) -> str:
    enqueue = [] if results["about"]["device"] == "CPU" else ["enqueue"]
    lines = (
        [
            f"`{case}`",
            KINDS[case],
            *_trio(row, "median_seconds"),
            _spread(row[OURS]),
            *(_time(row[OURS], "enqueue_seconds") for _ in enqueue),
        ]
        for case, row in _rows(results, "steady")
    )
    return paragraphs(
        table(["model", "kind", *TRIO, "spread", *enqueue], lines),
        _means(results, "steady", {"the first five": FLOAT, "the next eight": OTHERS}),
    )


def device(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            *(_time(row[label]) for label in (OURS, RUNNER)),
            _cell(row[OURS], "ratio"),
            _cell(row[AGAIN], "kernels_compiled", str),
        ]
        for case, row in _rows(results, "device")
    )
    counts = (
        [SERIES["sentences"], _cell(row[OURS], "lengths", str), _cell(row[OURS], "compiles", str)]
        for _, row in _rows(results, "recordings")
    )
    return paragraphs(
        table(["model", "onnxops", "tinygrad's runner", "ratio", "kernels that a second process compiles"], lines),
        table(["series", "lengths", "recordings"], counts),
    )


def small(results: Results) -> str:
    return _calls(results, "small", {"all but the last two": SMALL})


def growing(results: Results) -> str:
    return _calls(results, "growing", {})


def tail(results: Results) -> str:
    return _calls(results, "tail", {"all but the last": TAIL})


def _calls(results: Results, section: str, groups: dict[str, Collection[str]]) -> str:
    lines = (
        [f"`{case.partition(':')[0]}`", KINDS[case], *_pair(row), _spread(row[OURS])]
        for case, row in _rows(results, section)
    )
    return paragraphs(table(["model", "kind", *PAIR, "spread"], lines), _means(results, section, groups))


def loop(results: Results) -> str:
    few, many = TRIPS
    lines = (
        [engine, _time(row[f"{engine} {few}"]), _time(row[f"{engine} {many}"]), _cell(row[f"{engine} {many}"], "ratio")]
        for _, row in _rows(results, "loop")
        for engine in (OURS, ORT)
    )
    return table(["engine", f"{few} trips", f"{many:,} trips", f"{many:,} / {few}"], lines)


def chat(results: Results) -> str:
    lines = (
        [
            f"{number_of(case):,}",
            label.replace(" ", ", ").replace("_", " "),
            _time(one),
            _cell(one, "ratio"),
            _time(one, "prompt_seconds"),
            _cell(one, "prompt_ratio"),
            _cell(one, "l2_error"),
        ]
        for case, row in _rows(results, "chat")
        for label, one in row.items()
    )
    absent = any(f"{LLAMA} plain" not in row for _, row in _rows(results, "chat"))
    return paragraphs(
        table(["context", "engine", "a token", "ratio", "the prompt", "ratio", "logits' error"], lines),
        "llama.cpp was not installed, so onnxruntime is the only peer." if absent else "",
    )


def batch(results: Results) -> str:
    return table(["sequences", *PAIR], ([str(number_of(case)), *_pair(row)] for case, row in _rows(results, "batch")))


def searches(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            name,
            *(_time(one) if one else "" for one in engines),
            _cell(engines[0], "ratio"),
            *(_cell(one, "score_error", "{:.3f}".format) for one in engines[:2]),
        ]
        for case, row in _rows(results, "beams")
        for name in beams.PRECISIONS
        for engines in [[row.get(f"{engine} {name}", {}) for engine in (OURS, ORT, CT2)]]
    )
    times = [*PAIR[:2], "CTranslate2"]
    return table(["model", "precision", *times, "over the faster peer", "our error", "onnxruntime's error"], lines)


def lengths(results: Results) -> str:
    lines = (
        [what, *_trio(row, "seconds"), *(_cell(row[label], "compiles", str) for label in ("cold", OURS))]
        for section, what in SERIES.items()
        for _, row in _rows(results, section)
    )
    return table(["workload", *TRIO, "compiles, empty cache", "compiles, warm"], lines)


def cold(results: Results) -> str:
    return _cold(results, "cold", {"the five": FLOAT}, "process_seconds", "ratio")


def tail_cold(results: Results) -> str:
    return _cold(results, "tail_cold", {"the 16": TAIL}, "result_seconds", "result_ratio")


def _cold(results: Results, section: str, groups: dict[str, Collection[str]], key: str, ratio: str) -> str:
    lines = (
        [f"`{case}`", *_pair(row, key, ratio), _cell(row[OURS], f"more_{key}", "{:.2f}".format)]
        for case, row in _rows(results, section)
    )
    return paragraphs(table(["model", *PAIR, "seconds behind"], lines), _means(results, section, groups, ratio))


def warm(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            *_trio(row, "process_seconds"),
            _time(row[TENSORS], "process_seconds"),
            _cell(row[TENSORS], "ratio"),
        ]
        for case, row in _rows(results, "warm")
    )
    return paragraphs(
        table(["model", *TRIO, "through `run(...)`", "`run(...)` / onnxruntime"], lines),
        _means(results, "warm", {"`run.arrays`": FLOAT}),
        _means(results, "warm", {"`run(...)`": FLOAT}, label=TENSORS),
    )


def memory(results: Results) -> str:
    lines = ([f"`{case}`", *_trio(row, "peak_bytes", size, "memory_ratio")] for case, row in _rows(results, "warm"))
    return paragraphs(table(["model", *TRIO], lines), _means(results, "warm", {"the five": FLOAT}, "memory_ratio"))


def embedded(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            what,
            *(_time(row[OURS], key) for key in ("seconds", "arrays_seconds")),
            _cell(row[OURS], "ratio"),
            _cell(row[OURS], "more_seconds", lambda seconds: f"{1e6 * seconds:,.1f} us"),
        ]
        for section, what in [("frozen", "`run.frozen` inside `TinyJit`"), ("torch", "an eager torch `Module`")]
        for case, row in _rows(results, section)
    )
    return table(["model", "call", "time", "`run.arrays`", "ratio", "difference"], lines)


def in_torch(results: Results) -> str:
    lines = (
        [f"`{case}`", section, f"`{one['engine']}`", _time(one, "first_call_seconds"), _time(one), _cell(one, "ratio")]
        for section in ("training", "saliency")
        for case, row in _rows(results, section)
        for one in row.values()
    )
    return table(["model", "job", "through", "first call", "a later call", "over torch's"], lines)


def tinygrad_step(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            NAMES.get(label, label),
            *(_time(one, key) for key in ("first_call_seconds", "second_call_seconds", "median_seconds")),
            _cell(one, "ratio"),
        ]
        for case, row in _rows(results, "tinygrad_step")
        for label, one in row.items()
    )
    return table(["model", "engine", "first step", "second step", "a later step", "over torch's"], lines)


def debug(results: Results) -> str:
    lines = (
        [f"`{case}`", what, _time(row[ours], key), _time(row[plain], key), _cell(row[ours], ratio)]
        for case, row in _rows(results, "debug")
        for what, ours, plain, key, ratio in [
            ("a later call", OURS, ARRAYS, "median_seconds", "ratio"),
            ("the first call, empty caches", COLD, COLD_ARRAYS, "first_call_seconds", "first_call_ratio"),
            ("a new process to that result", COLD, COLD_ARRAYS, "process_seconds", "ratio"),
        ]
    )
    return table(["model", "what", "`DEBUGONNX=4`", "without it", "ratio"], lines)


def padded(results: Results) -> str:
    others = padding.PADDED, padding.PEER
    lines = (
        [
            padding.TITLES[case],
            _cell(ours := row[f"{OURS} {name}"], "share", "{:.0%}".format),
            name,
            *(_time(row[key]) if (key := f"{label} {name}") in row else "" for label in (OURS, *others)),
            *(_cell(ours, f"{label}_ratio") for label in others),
        ]
        for case, row in _rows(results, "padding")
        for name in padding.PRECISIONS
    )
    times = ["`unpad=`", "padded", "CTranslate2"]
    return table(["texts", "real tokens", "precision", *times, "over padded", "over CTranslate2"], lines)


def large(results: Results) -> str:
    def line(title: str, ours: Results, theirs: Results) -> list[str]:
        return [
            title,
            *(_cell(one, *how) for how in [("seconds", duration), ("peak_bytes", size)] for one in (ours, theirs)),
        ]

    lines = []
    for case, row in _rows(results, "scale"):
        if case in scale.GIGABYTES:
            lines.append(line(scale.GIGABYTES[case], row[OURS], row[ORT]))
            continue
        unit, *counts = scale.GRAPHS[case]
        for count, suffix in zip(counts, ["", f" {scale.LARGER}"]):
            lines.append(line(f"`{case.partition(':')[2]}`, {count:,} {unit}", row[OURS + suffix], row[ORT + suffix]))
    return table(["model", "first result", "onnxruntime's", "peak memory", "onnxruntime's"], lines)


def validate(results: Results) -> str:
    lines = (
        [f"`{case}`", what, _time(ours, f"{key}seconds"), _time(ours, "debug_seconds"), _cell(ours, f"{key}ratio")]
        for case, row in _rows(results, "validate")
        for ours in [row[OURS]]
        for what, key in [("two compiled `Model`s", ""), ("two files, with their loading", "files_")]
    )
    return table(["against `resnet50`", "given", "`validate`", "both at `DEBUGONNX=4`", "ratio"], lines)


def threads(results: Results) -> str:
    lines = (
        [NAMES[engine], *(_time(row[f"{engine} {case}"]) for case in ("one", "two", "busy"))]
        for _, row in _rows(results, "threads")
        for engine in ENGINES
    )
    return table(["`resnet50` on", "one thread", "two", "two, one core busy"], lines)


def tensors(results: Results) -> str:
    lines = ([f"`{case}`", _time(row[OURS], "seconds")] for case, row in _rows(results, "tensors"))
    return table(["model", "what `run(...)` adds to `run.arrays`, for each output"], lines)


def update(results: Results) -> str:
    lines = (
        [f"`{case}`", start, *(_time(row[label], key) for key in ("first_call_seconds", "seconds", "seconds_again"))]
        for case, row in _rows(results, "update")
        for label, start in (("cold", "cold"), (OURS, "warm"))
    )
    return table(["model", "start", "first call", "first update", "second update"], lines)


def precision(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            label,
            _time(one),
            _cell(one, "ratio"),
            *(_cell(one, key, "{:.1e}".format) for key in ("max_error", "l2_error")),
        ]
        for case, row in _rows(results, "precision")
        for label, one in row.items()
    )
    return table(["model", "precision", "median", "over float32's", "largest error", "relative L2 error"], lines)


def eight_bits(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            *(_time(row[label]) for label in (int8.FLOAT32, OURS, ORT)),
            _cell(row[OURS], "ratio"),
            *(_cell(row[label], "l2_error", "{:.3f}".format) for label in (OURS, ORT)),
            _cell(row[OURS], "error_ratio"),
        ]
        for case, row in _rows(results, "int8")
    )
    times = ["float32", "int8", "onnxruntime, quantised", "int8 / float32"]
    return table(["model", *times, "our error", "onnxruntime's", "ours / onnxruntime's"], lines)


def limits(results: Results) -> str:
    if not (counted := _rows(results, "limits")):
        return ""
    flops, bandwidth = (max(row["machine"][key] for _, row in counted) for key in ("flops", "bandwidth"))
    lines = []
    for case, row in counted:
        work, timed = row["work"], results.get("steady", {}).get(case)
        least, bound = max((work["flops"] / flops, "arithmetic"), (work["bytes"] / bandwidth, "bandwidth"))
        shares = [
            _cell(timed[engine], "median_seconds", lambda took, least=least: f"{least / took:.0%}") if timed else ""
            for engine in ENGINES
        ]
        lines.append([f"`{case}`", f"{work['flops'] / 1e9:.2f}", size(work["bytes"]), duration(least), bound, *shares])
    return paragraphs(
        f"These threads reached {flops / 1e9:.0f} GFLOP/s and {bandwidth / 1e9:.0f} GB/s in bare loops. A "
        "model's limit is the longer of its matrix products and direct convolutions at the one rate, and its "
        "weights at the other. An engine that saves arithmetic, as Winograd's method does, can pass 100%.",
        table(["model", "GFLOP", "weights read", "limit", "set by", *NAMES.values()], lines),
    )


def baseline(results: Results) -> str:
    lines = (
        [
            f"`{case}`",
            what,
            *(_cell(row[label], key, form) for label in (OURS, BASELINE)),
            _cell(row[OURS], f"baseline_{ratio}"),
        ]
        for section, what, key, form, ratio in [
            ("steady", "a call", "median_seconds", duration, "ratio"),
            ("small", "a call", "median_seconds", duration, "ratio"),
            ("warm", "a warm start", "process_seconds", duration, "ratio"),
            ("warm", "peak memory", "peak_bytes", size, "memory_ratio"),
        ]
        for case, row in _rows(results, section)
        if BASELINE in row
    )
    return table(["model", "what", "onnxops", "baseline", "onnxops / baseline"], lines)


def table(columns: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Nothing, if it has no rows."""
    lines = ["| " + " | ".join(cell.replace("|", "\\|") for cell in row) + " |" for row in (columns, *rows)]
    lines.insert(1, "|---" * len(columns) + "|")
    return "\n".join(lines) if len(lines) > 2 else ""


def paragraphs(*parts: str) -> str:
    return "\n\n".join(filter(None, parts))


def _rows(results: Results, section: str) -> list[tuple[str, Results]]:
    measured = results.get(section, {})
    return [(case, measured[case]) for case in SECTIONS[section].cases if case in measured]


def _ratios(
    results: Results, section: str, cases: Collection[str], key: str = "ratio", label: str = OURS
) -> list[float]:
    """One for each case, or none unless each case has a right result."""
    ours = [row[label] for case, row in _rows(results, section) if case in cases]
    right = [one[key] for one in ours if one["status"] == "ok" and one.get(key)]
    return right if len(right) == len(cases) else []


def _means(
    results: Results, section: str, groups: dict[str, Collection[str]], key: str = "ratio", label: str = OURS
) -> str:
    means = [
        f"{geometric_mean(ratios):.2f} for {name}"
        for name, cases in groups.items()
        if (ratios := _ratios(results, section, cases, key, label))
    ]
    return f"The mean ratio to onnxruntime is {' and '.join(means)}." if means else ""


def _pair(row: Results, key: str = "median_seconds", ratio: str = "ratio") -> list[str]:
    return [_time(row[OURS], key), _time(row[ORT], key), _cell(row[OURS], ratio)]


def _trio(row: Results, key: str, form: Form = duration, ratio: str = "ratio") -> list[str]:
    return [
        *(_cell(row[engine], key, form) for engine in ENGINES),
        *(_cell(row[engine], ratio) for engine in (OURS, OPENVINO)),
    ]


def _spread(one: Results) -> str:
    return " to ".join(dict.fromkeys(_time(one, key) for key in ("p10_seconds", "p90_seconds")))


def _time(one: Results, key: str = "median_seconds") -> str:
    return _cell(one, key, duration)


def _cell(one: Results, key: str, form: Form = "{:.2f}".format) -> str:
    if one["status"] == "failed":
        return "cannot run"
    return "" if one.get(key) is None else form(one[key]) + (" (wrong)" if one["status"] == "wrong" else "")
