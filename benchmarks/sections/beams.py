"""Beam search through an encoder-decoder, from the encoder's inputs to the last token."""

from __future__ import annotations

import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

import numpy as np
from catalog import CT2, ORT, OURS, SEQ2SEQ
from suite import Contestant, Result, Suite, started

SEARCHES = str(Path(__file__).parents[1] / "searches.py")
MERGED = "decoder_model_merged.onnx"
PRECISIONS = {"float32": None, "int8": "int8"}
# In 8 bits a search takes other turns, so its text is scored in float32, by the mean log-probability of its tokens.
MOST_ERROR = 0.15  # of the search's own score
MOST_LOSS = 0.5  # beside the score of the text that float32 finds


def beams(suite: Suite, model: str) -> Result:
    folder, result = suite.models / model, {}
    feeds = dict(np.load(folder / "input.npz"))

    def contestant(engine: str, opener: str, folder: Path, precision: str | None = None) -> Contestant:
        return suite.contestant(
            model, engine, source=str(folder / MERGED), opener=(SEARCHES, opener), precision=precision
        )

    with started([oracle := contestant(ORT, "fed_back", folder)], feeds):
        for name, precision in PRECISIONS.items():
            ours = contestant(OURS, "stream", folder, precision)
            peers = {ORT: contestant(ORT, "fed_back", _quantised(folder) if precision else folder)}
            if converted := suite.converted(model, SEQ2SEQ[model]):
                peers[CT2] = contestant(CT2, "whole", converted, name)
            contestants = {OURS: ours, **peers}
            with started(contestants.values(), feeds):
                for one in contestants.values():
                    _check(one, oracle, exactly=not precision and one.job.engine != CT2)
                suite.alternate(contestants.values())
            result |= {f"{label} {name}": one.summary() for label, one in contestants.items()}
            result[f"{OURS} {name}"]["ratio"] = max(filter(None, map(ours.ratio_to, peers.values())), default=None)
    return result


def _check(contestant: Contestant, oracle: Contestant, exactly: bool) -> None:
    if not (got := contestant.ask("prepare")) or not (want := oracle.ask("prepare")):
        return
    true_score = oracle.ask("apply", SEARCHES, "likelihood", asdict(oracle.job), got["tokens"])
    if "score" in got:
        contestant.facts["score_error"] = abs(got["score"] - true_score)
    is_close = contestant.facts.get("score_error", 0) <= MOST_ERROR and want["score"] - true_score <= MOST_LOSS
    is_right = np.array_equal(got["tokens"], want["tokens"]) if exactly else len(got["tokens"]) == len(want["tokens"])
    contestant.wrong = "" if is_right and is_close else f"its tokens score {true_score:.2f}: {got['tokens'].tolist()}"


def _quantised(folder: Path) -> Path:
    """The separate files with 8-bit products, from onnxruntime's tool. They are made at the first run."""
    from onnxruntime.quantization import quantize_dynamic

    if not (target := folder.with_name(f"{folder.name}_int8")).exists():
        with tempfile.TemporaryDirectory(dir=folder.parent) as parent:
            (draft := Path(parent, target.name)).mkdir()
            for file in "encoder_model.onnx", "decoder_model.onnx", "decoder_with_past_model.onnx":
                quantize_dynamic(folder / file, draft / file, ["MatMul"], per_channel=True, reduce_range=True)
            shutil.copy(folder / "config.json", draft)
            draft.rename(target)
    return target
