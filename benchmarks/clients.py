"""Published programs, unchanged, on onnxruntime and on onnxops.ort: first their answers, then their warm times.

    python benchmarks/clients.py [CLIENT ...] [--rounds N]

Each side has a process of its own, and the two take turns. The `clients` extra installs the programs.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import numpy as np

Job = Callable[[], list[Any]]
Jobs = tuple[Job, Job]  # the one whose answers are compared, and the one that is timed
SENTENCES = [
    "The lighthouse keeper counted the ships as they passed.",
    "Rain is expected by four o'clock.",
    "She folded the map twice, put it in her pocket, and walked down to the harbour.",
]
TURN = 0.5  # seconds


def magika() -> Jobs:
    from magika import Magika

    identifier = Magika()
    root = Path(__file__).parents[1]
    files = [(root / name).read_bytes() for name in ("Makefile", "LICENSE", "examples/demo.py", "examples/digits.npz")]

    def job() -> list[Any]:
        results = [identifier.identify_bytes(content) for content in files]
        return [[str(result.dl.label) for result in results], [result.score for result in results]]

    return job, job


def silero_vad() -> Jobs:
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, audio = load_silero_vad(onnx=True), torch.from_numpy(vowels())

    def spans() -> list[Any]:
        return [[span["start"], span["end"]] for span in get_speech_timestamps(audio, model)]

    return lambda: [spans(), model.audio_forward(audio, 16000).numpy(), model.audio_forward(audio, 8000).numpy()], spans


def vowels() -> np.ndarray:
    """Four seconds at 16 kHz of a buzz with moving formants, and pauses: near enough to speech to be detected."""
    seconds = np.arange(64000) / 16000
    pitch = 120 + 30 * np.sin(5 * seconds)
    harmonics = np.arange(1, 30)[:, None]
    formants = 550 + 250 * np.sin(19 * seconds), 1500 + 600 * np.sin(13 * seconds), 2600
    gains = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in formants) / harmonics
    voice = (gains * np.sin(2 * np.pi * harmonics * np.cumsum(pitch) / 16000)).sum(0) * (1.2 + np.sin(25 * seconds))
    return (0.3 * voice * (seconds % 2 < 1.2) + np.random.default_rng(0).normal(0, 0.003, 64000)).astype(np.float32)


def piper() -> Jobs:
    from huggingface_hub import hf_hub_download
    from piper import PiperVoice, SynthesisConfig

    name = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    voice = PiperVoice.load(*(hf_hub_download("rhasspy/piper-voices", name + suffix) for suffix in ("", ".json")))

    def speak(config: SynthesisConfig) -> list[Any]:
        return [chunk.audio_float_array for chunk in voice.synthesize(" ".join(SENTENCES), config)]

    return lambda: speak(SynthesisConfig(noise_scale=0, noise_w_scale=0)), lambda: speak(SynthesisConfig())


def rapidocr() -> Jobs:
    from PIL import Image, ImageDraw
    from rapidocr import RapidOCR

    reader, image = RapidOCR(params={"Global.log_level": "error"}), Image.new("RGB", (900, 740), "white")
    for line, sentence in enumerate(SENTENCES):
        ImageDraw.Draw(image).text((20, 60 + 80 * line), sentence, "black", font_size=22)

    def job() -> list[Any]:
        result = reader(np.array(image))
        return [result.txts, result.boxes, result.scores]

    return job, job


def fastembed() -> Jobs:
    from fastembed import TextEmbedding
    from fastembed.common.model_description import ModelSource, PoolingType
    from huggingface_hub import hf_hub_download

    name = "Xenova/all-MiniLM-L6-v2"
    files = "config.json", "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "onnx/model.onnx"
    paths = [Path(hf_hub_download(name, file)) for file in files]
    TextEmbedding.add_custom_model(name, PoolingType.MEAN, True, ModelSource(hf=name), 384, files[-1])
    model = TextEmbedding(name, specific_model_path=str(paths[0].parent))

    def job() -> list[Any]:
        return list(model.embed(SENTENCES * 4))

    return job, job


# Each with the largest absolute error allowed in its answers, all of which are of the order of 1
CLIENTS = {
    "magika": (magika, 1e-4),
    "silero-vad": (silero_vad, 1e-4),
    "piper-tts": (piper, 2e-3),
    "rapidocr": (rapidocr, 1e-3),
    "fastembed": (fastembed, 1e-5),
}


def serve(client: str, ours: bool, pipe: Connection) -> None:
    """Sends the answers, and then the times of one turn whenever it is asked."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    if ours:
        import onnxops.ort

        onnxops.ort.install()
    answer, timed = CLIENTS[client][0]()
    answers = answer()
    assert sys.modules["onnxruntime"].__name__ == ("onnxops.ort" if ours else "onnxruntime")
    pipe.send(answers)
    while pipe.recv():
        times: list[float] = []
        while sum(times) < TURN:
            start = time.perf_counter()
            timed()
            times.append(time.perf_counter() - start)
        pipe.send(times)


def check_answers(ours: list[Any], theirs: list[Any], tolerance: float) -> float:
    """The largest error."""
    largest = 0.0
    for got, want in zip(map(np.asarray, ours), map(np.asarray, theirs), strict=True):
        assert want.size, "onnxruntime's answer is empty, so the comparison proves nothing"
        if want.dtype.kind == "f":
            np.testing.assert_allclose(got, want, rtol=0, atol=tolerance, strict=True)
            largest = max(largest, float(np.abs(got - want).max()))
        else:
            np.testing.assert_array_equal(got, want, strict=True)
    return largest


def compare(client: str, rounds: int) -> tuple[float, list[float]]:
    """The largest error, and the median seconds on onnxops.ort and on onnxruntime. No rounds give no times."""
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    try:
        for ours in (True, False):
            pipe, other_end = context.Pipe()
            pipes.append(pipe)
            workers.append(context.Process(target=serve, args=(client, ours, other_end), daemon=True))
            workers[-1].start()
            other_end.close()
        error = check_answers(pipes[0].recv(), pipes[1].recv(), CLIENTS[client][1])
        times: list[list[float]] = [[], []]
        for number in range(rounds and rounds + 1):
            for pipe, kept in zip(pipes, times):
                time.sleep(0.2)  # the other side's threads stop spinning
                pipe.send(True)
                turn = pipe.recv()
                kept += turn if number else []  # the first round warms up
        return error, [statistics.median(kept) for kept in times if kept]
    finally:
        for worker in workers:
            worker.terminate()
            worker.join()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clients", nargs="*", metavar="CLIENT", help=f"of {', '.join(CLIENTS)}; default: all")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()
    if arguments.rounds < 1 or set(arguments.clients) - set(CLIENTS):
        parser.error(f"expected one round or more, and clients among {', '.join(CLIENTS)}")
    print("| client | largest error | onnxops.ort, ms | onnxruntime, ms | ratio |\n|---|---|---|---|---|")
    for client in arguments.clients or CLIENTS:
        error, (ours, theirs) = compare(client, arguments.rounds)
        print(f"| {client} | {error:.0e} | {ours * 1e3:.1f} | {theirs * 1e3:.1f} | {ours / theirs:.2f} |", flush=True)


if __name__ == "__main__":
    main()
