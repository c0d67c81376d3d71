"""The workers of the `tinygrad_step` section. Each opener returns a function that takes a step and gives its loss."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

import numpy as np

Values = dict[str, np.ndarray]
RATE = 1e-4


def in_tinygrad(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    from tinygrad import Context, Tensor, TinyJit
    from tinygrad.nn.optim import Adam

    run = bench.model
    optimiser = Adam([w for w in run.weights.values() if w.is_floating_point() and w.ndim], lr=RATE)

    @TinyJit
    def step(target: Tensor, **inputs: Tensor) -> Tensor:
        optimiser.zero_grad()
        loss = (run(inputs)["last_hidden_state"].mean(1) - target).square().mean()
        loss.backward()
        return loss.realize(*optimiser.schedule_step())

    def call(feeds: Values) -> Values:
        with Context(DEV="CPU", TRAINING=1):
            return {"loss": step(**{name: Tensor(value) for name, value in feeds.items()}).numpy()}

    return call


def in_torch(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    import torch
    from transformers import AutoModel

    torch.set_num_threads(job["threads"])
    model = AutoModel.from_pretrained(job["source"], add_pooling_layer=False).eval()
    optimiser = torch.optim.Adam(model.parameters(), lr=RATE)

    def call(feeds: Values) -> Values:
        inputs = {name: torch.tensor(value) for name, value in feeds.items()}
        target = inputs.pop("target")
        optimiser.zero_grad()
        loss = (model(**inputs).last_hidden_state.mean(1) - target).square().mean()
        loss.backward()
        optimiser.step()
        return {"loss": loss.detach().numpy()}

    return call


def time_step(bench: Any) -> float:
    began = time.perf_counter()
    bench.call(bench.feeds)
    return time.perf_counter() - began
