"""A conversation with a language model: the prompt, and each token after it."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path
from statistics import median

import numpy as np
from catalog import LLAMA, ORT, OURS, model_of, number_of
from suite import Contestants, Result, Suite, started

from onnxops.tools.cli.bench_rounds import Contestant, turns
from onnxops.tools.validation.comparison import Tolerance

DECODERS = str(Path(__file__).parents[1] / "decoders.py")
STAND_IN = "onnxops.ort"
STREAM, ONE_BUFFER, FED_BACK = "stream", "one_buffer", "fed_back"  # functions of decoders.py, as are llama.cpp's ways
WAYS = {OURS: [STREAM], STAND_IN: [ONE_BUFFER, FED_BACK], ORT: [ONE_BUFFER, FED_BACK], LLAMA: ["plain", "flash"]}
REFERENCE = f"{ORT} {ONE_BUFFER}"
STEPS = 5  # in a turn
PROMPT_TOKENS = 3000  # a prompt is read as often as fits in so many tokens, and at least once
TOLERANCE = Tolerance(atol=1e30, l2=0.1)  # activations are rounded to 8 bits, so engines differ by a few per cent


def chat(suite: Suite, case: str) -> Result:
    model, context = model_of(case), number_of(case)
    contestants = {
        f"{engine} {way}": suite.contestant(model, engine, opener=(DECODERS, way))
        for engine, ways in WAYS.items()
        for way in ways
        if engine != LLAMA or find_spec("llama_cpp")
    }
    data, prompts = suite.data(model, 1), {contestant: [] for contestant in contestants.values()}
    conversations = max(1, min(suite.rounds, PROMPT_TOKENS // context))
    with started(contestants.values(), {name: data.inputs[name] for name in ("input_ids", "attention_mask")}):
        for contestant in contestants.values():
            contestant.check({"logits": data.outputs["logits"][0, -1]}, TOLERANCE)
            contestant.ask("apply", DECODERS, "talk", 0, [8, *[1] * STEPS])  # whatever a step needs is compiled
        for _ in range(conversations):
            _converse(contestants, context, suite.rounds // conversations, prompts)
    return _summaries(contestants, prompts)


def _converse(contestants: Contestants, context: int, rounds: int, prompts: dict[Contestant, list[float]]) -> None:
    """Each reads the prompt, and then they take turns at some tokens. All of the logits are checked."""
    logits: dict[Contestant, list[np.ndarray]] = {contestant: [] for contestant in contestants.values()}
    for index, contestant in turns(list(logits), 1 + rounds):
        known, lengths = (context + (index - 1) * STEPS, [1] * STEPS) if index else (0, [context])
        if answer := contestant.ask("apply", DECODERS, "talk", known, lengths):
            times, rows = answer
            logits[contestant] += rows
            if index:
                contestant.rounds.append(times)
            else:
                prompts[contestant] += times
    reference = contestants[REFERENCE]
    for contestant, rows in logits.items():
        if reference.error:
            contestant.wrong = contestant.wrong or None
        elif not contestant.error:
            contestant.compare({"logits": np.array(rows)}, {"logits": np.array(logits[reference])}, TOLERANCE)


def _summaries(contestants: Contestants, prompts: dict[Contestant, list[float]]) -> Result:
    """The stream is set against the fastest peer, and the stand-in against onnxruntime used in the same way."""
    result = {label: contestant.summary() for label, contestant in contestants.items()}
    for label, contestant in contestants.items():
        if contestant.error:
            continue
        result[label]["prompt_seconds"] = median(prompts[contestant])
        if contestant.job.engine == STAND_IN:
            rivals = [contestants[label.replace(STAND_IN, ORT)]]
        elif contestant.job.engine == OURS:
            rivals = [other for other in contestants.values() if other.job.engine in (ORT, LLAMA)]
        else:
            continue
        if rivals := [rival for rival in rivals if not rival.error]:
            result[label]["ratio"] = max(map(contestant.ratio_to, rivals))
            result[label]["prompt_ratio"] = max(median(np.divide(prompts[contestant], prompts[one])) for one in rivals)
    return result
