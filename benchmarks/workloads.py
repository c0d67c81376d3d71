"""What a worker of `onnxops bench` does besides repeating one call. Each function takes that worker's `Bench`."""

from __future__ import annotations

import os
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import onnxops

ROUND_SECONDS = 0.1
Values = dict[str, np.ndarray]
Rounds = list[tuple[float, float]]  # the seconds of some call, and of `run.arrays`


def timed(function: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    began = time.perf_counter()
    result = function(argument)
    return time.perf_counter() - began, result


def encode(bench: Any, sentences: list[Values]) -> tuple[float, list[Values]]:
    """Runs each sentence once. Returns the time and the outputs."""
    seconds, results = 0.0, []
    for feeds in sentences:
        took, outputs = timed(bench.call, feeds)
        seconds += took
        results.append({name: value.copy() for name, value in outputs.items()})  # an engine may reuse what is let go
    return seconds, results


def decode(bench: Any, count: int) -> tuple[float, list[Values]]:
    """Decodes `count` more tokens greedily, starting from the worker's inputs. Returns the time and the tokens."""
    began, tokens = time.perf_counter(), []
    for _ in range(count):
        outputs = bench.call(bench.feeds)
        token = outputs["logits"][:, -1:].argmax(-1)
        length = bench.feeds["attention_mask"].shape[1]
        pasts = {name: outputs[name.replace("past_key_values", "present")] for name in bench.feeds if "past" in name}
        bench.feeds = {
            "input_ids": token,
            "attention_mask": np.ones((1, length + 1), np.int64),
            "position_ids": np.array([[length]], np.int64),
            **pasts,
        }
        tokens.append({"token": token})
    return time.perf_counter() - began, tokens


def tensor_cost(bench: Any, calls: int) -> float:
    """What `run(...)` spends outside the `run.arrays` that it calls, for each output.

    The difference between two calls would be lost in the noise of a large model.
    """
    bench.model(bench.feeds)  # imports tinygrad
    arrays, inside, costs = bench.model.arrays, [0.0], []

    def timed_arrays(inputs: Values, **options: Any) -> Values:
        inside[0], outputs = timed(lambda inputs: arrays(inputs, **options), inputs)
        return outputs

    bench.model.arrays = timed_arrays
    for _ in range(calls):
        seconds, outputs = timed(bench.model, bench.feeds)
        costs.append((seconds - inside[0]) / len(outputs))
    return float(np.median(costs))


def update_weights(bench: Any) -> list[tuple[float, Values]]:
    """Changes every weight, then changes it back. Each time includes the next call, whose outputs come with it."""

    def update(weights: Values) -> Values:
        bench.model.update_weights(weights)
        return bench.call(bench.feeds)

    old = dict(bench.model.weights.arrays)
    new = {name: array * np.float32(0.99) if array.dtype == np.float32 else array for name, array in old.items()}
    return [timed(update, new), timed(update, old)]


def through_tensors(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """An opener: `run(...)` in place of `run.arrays`, with its results read."""
    return lambda feeds: {name: tensor.numpy() for name, tensor in bench.model(feeds).items()}


def unpadded(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """An opener: the model with `unpad=`."""
    options = {name: job[name] for name in ("threads", "precision")}
    bench.model = onnxops.load(job["source"], unpad="attention_mask", **options)
    return bench.model.arrays


def ctranslate2_encoder(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """An opener: CTranslate2 on the worker's texts. It takes lists without padding, which are made before timing."""
    import ctranslate2

    folder = f"{os.path.dirname(job['source'])}_ctranslate2"
    encoder = ctranslate2.Encoder(folder, compute_type=job["precision"], intra_threads=job["threads"])
    texts = [ids[mask == 1].tolist() for ids, mask in zip(bench.feeds["input_ids"], bench.feeds["attention_mask"])]
    return lambda _: {"last_hidden_state": np.asarray(encoder.forward_batch(texts).last_hidden_state)}


def from_arrays(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """An opener: `run.arrays` is what is timed, even on a device where the worker would record a call on Tensors."""
    bench.device = "CPU"
    return bench.model.arrays


def tinygrad_runner(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """An opener: tinygrad's own runner under a `TinyJit`, from arrays to arrays. onnxops only lends it a compiler."""
    os.environ["DEV"] = job["device"]
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    from onnxops.tensors import tiny

    def call(feeds: Values) -> Values:
        results = step(**{name: Tensor(value).realize() for name, value in feeds.items()})
        return {name: tensor.numpy() for name, tensor in results.items()}

    tiny.lend_compiler()
    runner = OnnxRunner(job["source"])
    step = TinyJit(lambda **tensors: {name: y.contiguous() for name, y in runner(tensors).items()})
    call(bench.feeds)  # it records the second call
    return call


def kernels_compiled(bench: Any) -> int:
    from onnxops.tensors import tiny

    return tiny.kernels_compiled()


def time_frozen(bench: Any, rounds: int) -> tuple[Rounds, Values]:
    """`run.frozen` as a `TinyJit` replays it. The outputs are those of a replay on other Tensors than it recorded."""
    from tinygrad import Device, Tensor, TinyJit

    onnxops.devices()  # a warm load came before this import, and lent tinygrad no compiler

    def tensors(feeds: Values) -> dict[str, Tensor]:
        return {name: Tensor(value, device="CPU").realize() for name, value in feeds.items()}

    def replay(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
        results = step(**inputs)
        Device["CPU"].synchronize()
        return results

    step = TinyJit(lambda **inputs: bench.model.frozen(inputs))
    for _ in range(3):  # it records the second call
        replay(tensors({name: np.zeros_like(value) for name, value in bench.feeds.items()}))
    inputs = tensors(bench.feeds)
    return _beside_arrays(bench, replay, inputs, rounds), {name: y.numpy() for name, y in replay(inputs).items()}


def time_module(bench: Any, rounds: int) -> tuple[Rounds, Values]:
    """An eager call of a `Module` that has one input and one output."""
    import torch

    from onnxops.torch import Module

    module, [array], [output] = Module(bench.model), bench.feeds.values(), bench.model.outputs
    x = torch.tensor(array)
    return _beside_arrays(bench, module, x, rounds), {output: module(x).numpy()}


def time_validate(
    bench: Any, file: str, reference_file: str, threads: int, rounds: int
) -> tuple[list[tuple[float, ...]], list[str]]:
    """Each round has the seconds of both models at `debug=4`, of `validate` on them, and of `validate` on their files.
    The reasons are empty if it passed."""

    def debug(feeds: Values) -> None:
        for one in bench.model, reference:
            one.arrays(feeds, debug=4)

    def loaded(feeds: Values) -> None:
        reasons.append(onnxops.validate(bench.model, feeds, against=reference).reason)

    def from_files(feeds: Values) -> None:
        reasons.append(onnxops.validate(file, feeds, against=reference_file, threads=threads).reason)

    reference, reasons = onnxops.load(reference_file, threads=threads), list[str]()
    times = [tuple(timed(one, bench.feeds)[0] for one in (debug, loaded, from_files)) for _ in range(1 + rounds)]
    return times[1:], reasons  # the first round compiles


def _beside_arrays(bench: Any, function: Callable[[Any], Any], argument: Any, rounds: int) -> Rounds:
    def median_call(function: Callable[[Any], Any], argument: Any) -> float:
        times, end = [], time.perf_counter() + ROUND_SECONDS
        while len(times) < 3 or time.perf_counter() < end:
            times.append(timed(function, argument)[0])
        return float(np.median(times))

    return [(median_call(function, argument), median_call(bench.call, bench.feeds)) for _ in range(rounds)]
