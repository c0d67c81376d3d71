"""The workers of the `training` and `saliency` sections. A job's engine says how the module is made."""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

sys.path.append(str(Path(__file__).parent))
import zoo_trainable

Values = dict[str, np.ndarray]
RATE, STEPS = 1e-3, 5


def _open(bench: Any, job: dict[str, Any]) -> None:
    torch.set_num_threads(job["threads"])
    bench.source, engine = Path(job["source"]), job["engine"]
    bench.module, bench.inputs = zoo_trainable.original(bench.source.parent.name)
    if engine.startswith("onnxops"):
        import onnxops.torch

        if engine == "onnxops.torch.convert":
            bench.module = onnxops.torch.convert(bench.source)
        else:
            bench.module = onnxops.torch.Module(bench.source, threads=job["threads"])
    elif engine != "torch":
        converter = __import__(engine)
        convert = converter.ConvertModel if engine == "onnx2pytorch" else converter.convert
        bench.module = convert(onnx.load(bench.source)).eval()
        bench.module = converter.make_trainable(bench.module) if engine == "onnx2fx" else bench.module


def training(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """Each call is a step of SGD. It gives the losses of the first steps."""
    _open(bench, job)
    optimiser, losses = torch.optim.SGD(bench.module.parameters(), lr=RATE), []

    def step(_: Values) -> Values:
        optimiser.zero_grad()
        loss = (bench.module(*bench.inputs.values()) - 1).square().mean()
        loss.backward()
        optimiser.step()
        losses.append(loss.item())
        return {"losses": np.array(losses[:STEPS])}

    return step


def first_losses(bench: Any) -> Values:
    while len((result := bench.call({}))["losses"]) < STEPS:
        pass
    return result


def written_back(bench: Any) -> tuple[Values, Values]:
    """The trained module's output, and onnxruntime's for the file that `to_onnx` writes."""
    import onnxruntime

    import onnxops

    run = onnxops.load(bench.source)
    run.update_weights(bench.module.weights)
    session = onnxruntime.InferenceSession(run.to_onnx().SerializeToString())
    (theirs,) = session.run(None, {name: x.numpy() for name, x in bench.inputs.items()})
    return {"y": bench.module(**bench.inputs).detach().numpy()}, {"y": theirs}


def saliency(bench: Any, job: dict[str, Any]) -> Callable[[Values], Values]:
    """Each call gives the gradient of one image's best score."""
    _open(bench, job)
    bench.module.requires_grad_(False)
    image = bench.inputs["images"][:1].requires_grad_()
    return lambda _: {"saliency": torch.autograd.grad(bench.module(image).max(), image)[0].numpy()}
