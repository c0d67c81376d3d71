"""Transcribes a WAV file with Whisper, greedily or with beams.

    pip install transformers
    python examples/transcribe.py FOLDER speech.wav --beams 4

FOLDER is what `optimum-cli export onnx --model openai/whisper-tiny FOLDER` writes. Whisper hears 30 seconds at a time,
so a longer sound is cut into pieces of that length.
"""

import argparse
import json
import sys
import wave
from pathlib import Path

import numpy as np
from transformers import AutoFeatureExtractor, AutoTokenizer

import onnxops

RATE, SECONDS, MAX_TOKENS = 16000, 30, 224


def read_sound(path: str) -> np.ndarray:
    """One channel at Whisper's rate."""
    with wave.open(path) as file:
        if file.getsampwidth() != 2:
            raise wave.Error("its samples must have 16 bits")
        samples = np.frombuffer(file.readframes(file.getnframes()), "<i2").reshape(-1, file.getnchannels())
        sound, count = samples.mean(1) / 32768, len(samples) * RATE // file.getframerate()
    return np.fft.irfft(np.fft.rfft(sound), count) * count / len(sound) if 0 < count != len(sound) else sound


def search(stream, prompt: list[int], beams: int, end: int, banned: list[int]) -> list[int]:
    """The likeliest text that it finds, for its length. With one beam it is greedy."""
    texts, scores, finished = [list[int]()], np.zeros(1), list[tuple[float, list[int]]]()
    tokens = [prompt]  # the first call has one row, so the encoder's keys and values are computed once
    for length in range(1, MAX_TOKENS + 1):
        logits = stream({"input_ids": tokens})["logits"][:, -1]
        logits[:, banned] = -np.inf
        logits -= logits.max(1, keepdims=True)
        totals = logits + (scores - np.log(np.exp(logits).sum(1))).astype(np.float32)[:, None]
        best = np.argpartition(totals, -2 * beams, None)[-2 * beams :]  # enough go on even if every beam ends
        chosen = []
        for row, token in zip(*np.unravel_index(best[np.argsort(-totals.flat[best])], totals.shape)):
            if len(chosen) < beams and token == end:
                finished.append((totals[row, token] / length, texts[row]))
            elif len(chosen) < beams:
                chosen.append((row, int(token)))
        if len(finished) >= beams:
            break
        texts, scores = [[*texts[row], token] for row, token in chosen], np.array([totals[pair] for pair in chosen])
        tokens = [[token] for _, token in chosen]
        stream.reorder([row for row, _ in chosen])
    return max(finished)[1] if finished else texts[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a folder with Optimum's export")
    parser.add_argument("sound", help="a WAV file")
    parser.add_argument("--beams", type=int, choices=range(1, 17), default=1, metavar="N", help="1 is greedy")
    parser.add_argument("--language", default="en", help="the code of the language that is spoken")
    parser.add_argument("--precision", choices=["float16", "int8"])
    args = parser.parse_args()

    sound = read_sound(args.sound)
    encoder = onnxops.load(args.model / "encoder_model.onnx", precision=args.precision)
    decoder = onnxops.load(args.model / "decoder_model_merged.onnx", precision=args.precision)
    features, tokenizer = AutoFeatureExtractor.from_pretrained(args.model), AutoTokenizer.from_pretrained(args.model)
    config = json.loads((args.model / "generation_config.json").read_text())
    prompt, end = [config["decoder_start_token_id"], config["no_timestamps_token_id"]], config["eos_token_id"]
    if languages := config.get("lang_to_id"):  # an English-only model is told neither language nor task
        if f"<|{args.language}|>" not in languages:
            parser.error(f"the model knows no language {args.language!r}")
        prompt[1:1] = languages[f"<|{args.language}|>"], config["task_to_id"]["transcribe"]
    for start in range(0, len(sound), SECONDS * RATE):
        mel = features(sound[start : start + SECONDS * RATE], sampling_rate=RATE, return_tensors="np")
        encoded = encoder.arrays({"input_features": mel["input_features"]})["last_hidden_state"]
        stream = decoder.stream(initial={"encoder_hidden_states": encoded})
        tokens = search(stream, prompt, args.beams, end, config["suppress_tokens"])
        print(
            tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False).strip(), flush=True
        )


if __name__ == "__main__":
    try:
        main()
    except (onnxops.OnnxError, OSError, EOFError, wave.Error) as error:
        sys.exit(f"{type(error).__name__}: {error}")
