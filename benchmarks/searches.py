"""Beam search through an encoder and its decoder. This runs in the workers of the section `beams`.

Each opener takes that worker's `Bench` and its job, and imports only its own engine. The call that it returns goes
from the encoder's inputs to the best `TOKENS` tokens. The end of the text is never chosen, so all do the same work.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

BEAMS, TOKENS = 4, 48
Values = dict[str, np.ndarray]
Job = dict[str, Any]
Search = Callable[[Values], Values]
Step = Callable[[list[int], np.ndarray], np.ndarray]  # from the beams that go on, and their new tokens, to logits


def search(logits: np.ndarray, step: Step, end: int) -> Values:
    """`logits` follow the prompt."""
    beams, scores = [list[int]()], np.zeros(1)
    while True:
        last = logits[:, -1]
        last[:, end] = -np.inf
        best = last.argmax(1)
        peaks = last[range(len(last)), best]
        offsets = scores - peaks - np.log([np.exp(row - peak).sum() for row, peak in zip(last, peaks)])
        chosen = []
        for _ in range(BEAMS):  # a few passes over one row are quicker than a partial sort of them all
            totals = offsets + last[range(len(last)), best]
            row = int(totals.argmax())
            chosen.append((row, int(best[row]), totals[row]))
            last[row, best[row]] = -np.inf
            best[row] = last[row].argmax()
        rows, tokens, scores = map(list, zip(*chosen))
        beams = [[*beams[row], token] for row, token in zip(rows, tokens)]
        if len(beams[0]) == TOKENS:
            return {"tokens": np.array(beams[0]), "score": scores[0] / TOKENS}
        logits = step(rows, np.array(tokens)[:, None])


def stream(bench: Any, job: Job) -> Search:
    import onnxops

    folder, decoder, end = Path(job["source"]).parent, bench.model, _end(job)
    encoder = onnxops.load(folder / "encoder_model.onnx", threads=job["threads"], precision=job["precision"])

    def run(feeds: Values) -> Values:
        own = decoder.stream(initial=_encoded(lambda inputs: encoder.arrays(inputs)["last_hidden_state"], feeds))

        def step(rows: list[int], tokens: np.ndarray) -> np.ndarray:
            own.reorder(rows)
            return own({"input_ids": tokens})["logits"]

        return search(own({"input_ids": feeds["prompt"]})["logits"], step, end)

    return run


def fed_back(bench: Any, job: Job) -> Search:
    """onnxruntime on the separate files. The encoder's cache is repeated once, and only the decoder's is reordered."""
    encoder, first, later = (_session(job, name) for name in ("encoder", "decoder", "decoder_with_past"))
    pasts, end = [info.name.replace("present", "past_key_values") for info in first.get_outputs()[1:]], _end(job)
    growing, wanted = [name for name in pasts if ".decoder." in name], [info.name for info in later.get_inputs()]

    def run(feeds: Values) -> Values:
        encoded = _encoded(lambda inputs: encoder.run(None, inputs)[0], feeds)
        logits, *presents = first.run(None, encoded | {"input_ids": feeds["prompt"]})
        given = encoded | dict(zip(pasts, presents))
        state = {
            name: given[name] if name in growing else given[name].repeat(BEAMS, 0) for name in given.keys() & wanted
        }

        def step(rows: list[int], tokens: np.ndarray) -> np.ndarray:
            logits, *new = later.run(
                None, state | {name: state[name][rows] for name in growing} | {"input_ids": tokens}
            )
            state.update(zip(growing, new))
            return logits

        return search(logits, step, end)

    return run


def whole(bench: Any, job: Job) -> Search:
    """CTranslate2, which has a search of its own."""
    import ctranslate2

    folder, options = Path(job["source"]).parent, {"compute_type": job["precision"], "intra_threads": job["threads"]}
    if "input_features" in bench.feeds:
        whisper, words = ctranslate2.models.Whisper(str(folder), **options), _words(folder / "vocabulary.json")

        def transcribe(feeds: Values) -> Values:
            features = ctranslate2.StorageView.from_array(feeds["input_features"])
            limits = {"max_length": 2 * TOKENS, "suppress_blank": False, "suppress_tokens": [end]}  # it takes half
            (result,) = whisper.generate(features, feeds["prompt"].tolist(), beam_size=BEAMS, **limits)
            return {"tokens": np.array(result.sequences_ids[0])}

        end = words.index("<|endoftext|>")
        return transcribe
    translator, words = ctranslate2.Translator(str(folder), **options), _words(folder / "shared_vocabulary.json")
    numbers, limits = (
        {word: at for at, word in enumerate(words)},
        {f"{x}_decoding_length": TOKENS for x in ("min", "max")},
    )

    def translate(feeds: Values) -> Values:
        (result,) = translator.translate_batch([[words[at] for at in feeds["input_ids"][0]]], beam_size=BEAMS, **limits)
        return {"tokens": np.array([numbers[word] for word in result.hypotheses[0]])}

    return translate


def likelihood(bench: Any, job: Job, tokens: np.ndarray) -> float:
    """The mean log-probability that onnxruntime gives these tokens."""
    feeds, encoder = bench.feeds, _session(job, "encoder")
    encoded = _encoded(lambda inputs: encoder.run(None, inputs)[0], feeds)
    (logits,) = _session(job, "decoder").run(["logits"], encoded | {"input_ids": [[*feeds["prompt"][0], *tokens[:-1]]]})
    logits = logits[0, -len(tokens) :].astype(np.float64)
    logits[:, _end(job)] = -np.inf
    return float(np.mean(logits[range(len(tokens)), tokens] - np.logaddexp.reduce(logits, 1)))


def _encoded(encode: Callable[[Values], np.ndarray], feeds: Values) -> Values:
    """The decoder's inputs that stay the same."""
    inputs = {name: value for name, value in feeds.items() if name != "prompt"}
    mask = {"encoder_attention_mask": feeds["attention_mask"]} if "attention_mask" in feeds else {}
    return {"encoder_hidden_states": encode(inputs), **mask}


def _session(job: Job, name: str) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or one session's threads slow the next's
    file = Path(job["source"]).with_name(f"{name}_model.onnx")
    return onnxruntime.InferenceSession(file, options, ["CPUExecutionProvider"])


def _end(job: Job) -> int:
    return json.loads(Path(job["source"]).with_name("config.json").read_text())["eos_token_id"]


def _words(path: Path) -> list[str]:
    return json.loads(path.read_text(encoding="utf-8"))
