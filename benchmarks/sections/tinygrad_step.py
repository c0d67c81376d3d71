"""A training step of a text encoder under `TinyJit`, beside the original model in torch. Both use Adam."""

from __future__ import annotations

from contextlib import ExitStack
from pathlib import Path

import numpy as np
from catalog import OURS
from suite import WORKLOADS, Result, Suite, summaries

from onnxops.tools.validation.comparison import Tolerance

from .padding import REPOSITORY

TORCH, TOKENS = "torch", (8, 64)
SAME_LOSS = Tolerance(rtol=1e-4, atol=0)  # a step lowers it by 2%
STEPS = str(Path(WORKLOADS).with_name("steps.py"))


def tinygrad_step(suite: Suite, model: str) -> Result:
    from huggingface_hub import snapshot_download

    original = snapshot_download(REPOSITORY, allow_patterns=["config.json", "model.safetensors"])
    rng = np.random.default_rng(0)
    ids = rng.integers(1000, 20000, TOKENS)
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    feeds["target"] = rng.standard_normal((len(ids), 384), np.float32)
    # Each of ours starts with empty caches.
    ours = {
        name: suite.contestant(model, name, suite.caches / f"step {name}", opener=(STEPS, "in_tinygrad"))
        for name in suite.with_baseline([OURS])
    }
    contestants = ours | {TORCH: suite.contestant(model, TORCH, source=original, opener=(STEPS, "in_torch"))}
    with ExitStack() as stack:
        losses = {}
        for name, contestant in contestants.items():  # one at a time, since the first steps are timed
            stack.enter_context(contestant).start(feeds)
            contestant.facts["second_call_seconds"] = contestant.ask("apply", STEPS, "time_step")  # it is recorded
            losses[name] = contestant.ask("prepare")
        for name, contestant in contestants.items():
            if losses[name] and losses[TORCH]:
                contestant.compare(losses[name], losses[TORCH], SAME_LOSS)
        suite.alternate(contestants.values())
    return summaries(contestants, TORCH)
