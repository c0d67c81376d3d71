"""Encoder-decoders as Optimum exports them.

    python benchmarks/zoo_seq2seq.py OUT [NAME...]

OUT/<name>/ holds encoder_model.onnx, decoder_model.onnx, decoder_with_past_model.onnx, decoder_model_merged.onnx and
input.npz, with the encoder's inputs and the decoder's `prompt`. Optimum needs an older transformers than the other
scripts do, so if it is not installed, this makes the environment .venv-optimum and runs there.
"""

import subprocess
import sys
import tempfile
import venv
from importlib.util import find_spec
from pathlib import Path

from catalog import SEQ2SEQ

PACKAGES = ["torch==2.13.0", "optimum==2.1.0", "optimum-onnx", "transformers==4.57.*", "onnxruntime"]
TEXT = "translate English to German: The keeper climbed the stairs every evening, and watched the boats come home."


def build(folder: Path, repository: str) -> None:
    import numpy as np
    import transformers as hf
    from optimum.exporters.onnx import main_export

    is_speech = "whisper" in repository
    task = "automatic-speech-recognition-with-past" if is_speech else "text2text-generation-with-past"
    main_export(repository, folder, task, do_validation=False)
    if is_speech:
        seconds = np.arange(5 * 16000) / 16000
        sound = np.sin(2 * np.pi * (200 + 90 * np.sin(9 * seconds)) * seconds) * np.sin(5 * seconds)
        inputs = hf.AutoFeatureExtractor.from_pretrained(repository)(sound, sampling_rate=16000, return_tensors="np")
        np.savez(folder / "input.npz", input_features=inputs["input_features"], prompt=[[50258, 50259, 50359, 50363]])
    else:
        inputs = hf.AutoTokenizer.from_pretrained(repository)(TEXT, return_tensors="np")
        np.savez(folder / "input.npz", **inputs, prompt=[[0]])


def run_in_own_environment() -> int:
    folder = Path(__file__).absolute().parents[1] / ".venv-optimum"
    python = venv.EnvBuilder().ensure_directories(folder).env_exe
    if not (folder / "installed").exists():
        venv.create(folder, with_pip=True)
        subprocess.run([python, "-m", "pip", "install", "-q", *PACKAGES], check=True)
        (folder / "installed").touch()
    return subprocess.run([python, *sys.argv]).returncode


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1].startswith("-") or set(sys.argv[2:]) - set(SEQ2SEQ):
        sys.exit(f"usage: {sys.argv[0]} OUT [NAME...]\nnames: {' '.join(SEQ2SEQ)}")
    if not find_spec("optimum") and Path(sys.prefix).name != ".venv-optimum":
        sys.exit(run_in_own_environment())
    for name in sys.argv[2:] or SEQ2SEQ:
        if not (folder := Path(sys.argv[1], name)).exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as draft:  # a folder that exists is complete
                build(Path(draft, name), SEQ2SEQ[name])
                Path(draft, name).rename(folder)
        print("ready:", folder, flush=True)


if __name__ == "__main__":
    main()
