"""The ways to keep a language model's cache between calls. This runs in the workers of the section `chat`.

Each opener takes that worker's `Bench` and its job, and imports only its own engine.
"""

from __future__ import annotations

import importlib
import time
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np

CAPACITY, HEAD_SIZE = 8192, 64
Values = dict[str, np.ndarray]
Job = dict[str, Any]
Step = Callable[[Values], np.ndarray]  # from the new tokens to their logits, with the cache kept inside


class Decoder:
    def __init__(self, begin: Callable[[], Step]) -> None:
        self.begin = begin
        self.step: Step  # of the conversation that `talk` is in

    def __call__(self, feeds: Values) -> Values:
        """The last logits of a prompt."""
        return {"logits": self.begin()(feeds)[0, -1].copy()}


def talk(bench: Any, known: int, lengths: list[int]) -> tuple[list[float], list[np.ndarray]]:
    """Makes a call for each length, after `known` tokens. Returns their times and their last logits.

    The tokens are fixed, so that all engines have the same conversation.
    """
    decoder, times, rows = bench.call, [], []
    if not known:
        decoder.step = decoder.begin()
    for length in lengths:
        tokens = np.arange(known, known := known + length)[None] * 37 % 211 + 300
        feeds = {"input_ids": tokens, "attention_mask": np.ones((1, known), np.int64)}
        began = time.perf_counter()
        logits = decoder.step(feeds)
        times.append(time.perf_counter() - began)
        rows.append(logits[0, -1].copy())
        del logits  # a prompt's are large, and freeing them is no part of the next call
    return times, rows


def stream(bench: Any, job: Job) -> Decoder:
    def begin() -> Step:
        own = bench.model.stream()
        return lambda feeds: own(feeds)["logits"]

    return Decoder(begin)


def fed_back(bench: Any, job: Job) -> Decoder:
    """As Optimum does: each result is the next call's input."""
    _, session = _open_session(job)

    def begin() -> Step:
        state = _caches(session, 0)
        outputs = ["logits", *map(_present, state)]

        def step(feeds: Values) -> np.ndarray:
            logits, *new = session.run(outputs, feeds | state)
            state.update(zip(list(state), new))
            return logits

        return step

    return Decoder(begin)


def one_buffer(bench: Any, job: Job) -> Decoder:
    """As onnxruntime-genai does: past and present are one buffer of the greatest length."""
    ort, session = _open_session(job)
    binding = session.io_binding()
    binding.bind_output("logits")
    bench.buffers = {name: ort.OrtValue.ortvalue_from_numpy(rows) for name, rows in _caches(session, CAPACITY).items()}
    for name, buffer in bench.buffers.items():
        binding.bind_ortvalue_input(name, buffer)
        binding.bind_ortvalue_output(_present(name), buffer)

    def step(feeds: Values) -> np.ndarray:
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)
        binding.bind_output("logits")
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy()

    return Decoder(lambda: step)  # the mask says how much of the buffer is in use


def plain(bench: Any, job: Job) -> Decoder:
    return _llama(job, flash_attention=False)


def flash(bench: Any, job: Job) -> Decoder:
    return _llama(job, flash_attention=True)


def _llama(job: Job, flash_attention: bool) -> Decoder:
    import llama_cpp

    file, threads = str(Path(job["source"]).with_suffix(".gguf")), job["threads"]
    model = llama_cpp.Llama(
        file, n_ctx=CAPACITY, n_threads=threads, n_threads_batch=threads, flash_attn=flash_attention, verbose=False
    )

    def step(feeds: Values) -> np.ndarray:
        model.eval(feeds["input_ids"][0].tolist())
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(model.ctx, -1), (1, 1, model.n_vocab()))

    def begin() -> Step:
        model.reset()
        return step

    return Decoder(begin)


def _open_session(job: Job) -> tuple[ModuleType, Any]:
    ort = importlib.import_module(job["engine"])
    options = ort.SessionOptions()
    options.intra_op_num_threads = job["threads"]
    return ort, ort.InferenceSession(job["source"], options, ["CPUExecutionProvider"])


def _caches(session: Any, rows: int) -> Values:
    pasts = [info for info in session.get_inputs() if "past" in info.name]
    return {info.name: np.zeros((1, info.shape[1], rows, HEAD_SIZE), np.float32) for info in pasts}


def _present(name: str) -> str:
    return name.replace("past_key_values", "present")
