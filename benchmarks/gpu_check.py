"""Checks onnxops against torch on a device, and times it beside torch and tinygrad's own ONNX runner.

The models are built from `transformers` configurations, with seeded weights, so nothing is downloaded. Each runner
gets each model in a process of its own. A wrong result, an error or a timeout of onnxops fails the check; that of a
peer is only shown.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

Feeds = dict[str, np.ndarray]
Call = Callable[[Feeds], np.ndarray]

MODELS = ("minilm", "resnet50", "gpt2", "indexing")
SECONDS = 450  # for the whole check
SETS = 3  # of inputs for each model: a replay that read an earlier call's would be wrong
TOLERANCE = 1e-3  # of the largest expected value, for every element
TIMING_SECONDS, FEWEST_CALLS = 1.5, 3
TORCH_DEVICES = {"CUDA": "cuda", "NV": "cuda", "AMD": "cuda", "HIP": "cuda", "METAL": "mps", "CPU": "cpu"}


def build(name: str) -> tuple[Any, list[Feeds]]:
    """A torch module with one result, and its sets of inputs."""
    import torch
    import transformers as hf

    class FirstResult(torch.nn.Module):
        def __init__(self, net: Any, names: list[str]) -> None:
            super().__init__()
            self.net, self.names = net, names

        def forward(self, *args: Any) -> Any:
            return self.net(**dict(zip(self.names, args)))[0]

    class Indexing(torch.nn.Module):
        """What the others leave out: a slice of an input, sorting, scattering, and exact division."""

        def forward(self, x: Any, at: Any) -> Any:
            rows = x[32:][at[:, 0] % 32]
            best = x.topk(5).values
            sums = x.scatter_add(1, at, x[:, : at.shape[1]])
            whole = ((x.abs() + 1) / (x.abs().flip(1) + 1).flip(1)).floor()
            return torch.cat([rows, best, sums, whole, torch.fmod(x, 0.75)], 1)

    torch.manual_seed(0)
    rng = np.random.default_rng(0)

    def text(words: int, length: int, padding: int) -> Feeds:
        mask = np.arange(length)[None] < length - padding
        return {"input_ids": rng.integers(0, words, (1, length)), "attention_mask": mask.astype(np.int64)}

    if name == "indexing":
        sets = [
            {"x": rng.standard_normal((64, 100), np.float32), "at": rng.integers(0, 100, (64, 50))} for _ in range(SETS)
        ]
        return Indexing(), sets
    if name == "minilm":
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        config = hf.BertConfig(**sizes, initializer_range=0.05, attn_implementation="eager")
        net, sets = hf.BertModel(config, add_pooling_layer=False), [text(30522, 128, 9 * at) for at in range(SETS)]
    elif name == "gpt2":
        config = hf.GPT2Config(n_layer=4, use_cache=False, attn_implementation="eager")
        net, sets = hf.GPT2Model(config), [text(50257, 64, 0) for _ in range(SETS)]
    else:
        net = hf.ResNetForImageClassification(hf.ResNetConfig(num_labels=1000))
        sets = [{"pixel_values": rng.standard_normal((1, 3, 224, 224), np.float32)} for _ in range(SETS)]
        for layer in net.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.momentum = 1.0
        with torch.no_grad():  # with real statistics, the result depends on the image
            net.train()(torch.from_numpy(sets[0]["pixel_values"]))
    return FirstResult(net, list(sets[0])).eval(), sets


def torch_call(module: Any, device: str) -> Call:
    import torch

    torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False  # all three compute in float32
    module = module.to(device)

    def call(feeds: Feeds) -> np.ndarray:
        with torch.inference_mode():
            return module(*(torch.from_numpy(value).to(device) for value in feeds.values())).cpu().numpy()

    return call


def onnxops_call(folder: Path, device: str) -> Call:
    import onnxops

    run = onnxops.load(folder / "model.onnx", device=device, cache=folder / "cache")
    return lambda feeds: run.arrays(feeds)["y"]


def tinygrad_call(folder: Path, device: str) -> Call:
    from tinygrad import Tensor, TinyJit
    from tinygrad.nn.onnx import OnnxRunner

    from onnxops.tensors import tiny

    tiny.lend_compiler()  # for its CPU, if it has none
    runner = OnnxRunner(folder / "model.onnx").to(device)
    its_gather, kept = runner.onnx_ops["Gather"], {}

    def gather(x: Any, indices: Any, axis: int = 0) -> Any:
        """Its own fails on a constant matrix of indices, such as these models' positions, unless that is a Tensor."""
        if isinstance(indices, list) and np.ndim(indices) > 1:
            if repr(indices) not in kept:
                kept[repr(indices)] = Tensor(indices, device=device).realize()
            indices = kept[repr(indices)]
        return its_gather(x, indices, axis)

    runner.onnx_ops = runner.onnx_ops | {"Gather": gather}
    step = TinyJit(lambda **tensors: runner(tensors)["y"].realize())
    return lambda feeds: step(**{name: Tensor(value, device=device).realize() for name, value in feeds.items()}).numpy()


def measure(call: Call, sets: list[Feeds], expected: list[np.ndarray]) -> dict[str, float]:
    """Its largest error, the seconds of its first call, and the median of later ones, from arrays to an array."""
    errors, seconds = [], []
    for feeds, want in zip(sets, expected):
        began = time.perf_counter()
        got = call(feeds)
        seconds.append(time.perf_counter() - began)
        errors.append(np.abs(got - want).max() / np.abs(want).max() if got.shape == want.shape else np.inf)
    later: list[float] = []
    while len(later) < FEWEST_CALLS or sum(later) < TIMING_SECONDS:
        began = time.perf_counter()
        call(sets[len(later) % len(sets)])
        later.append(time.perf_counter() - began)
    return {"error": float(np.max(errors)), "first": seconds[0], "median": statistics.median(later)}


def export(name: str, folder: Path, device: str) -> dict[str, Any]:
    """Writes the model, its inputs, and the results of torch on the CPU. Returns torch's figures on `device`."""
    import torch

    module, sets = build(name)
    expected = list(map(torch_call(module, "cpu"), sets))
    example = tuple(map(torch.from_numpy, sets[0].values()))
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # the newer exporter would need onnxscript
        names = {"input_names": list(sets[0]), "output_names": ["y"]}
        torch.onnx.export(module, example, str(folder / "model.onnx"), opset_version=17, dynamo=False, **names)
    for at, (feeds, want) in enumerate(zip(sets, expected)):
        np.savez(folder / f"{at}.npz", y=want, **feeds)
    place = torch_device(device)
    return measure(torch_call(module, place), sets, expected) | {"device": place}


def torch_device(device: str) -> str:
    """torch's name for the same device, or "cpu" if it has none."""
    import torch

    kind, _, number = device.partition(":")
    name = TORCH_DEVICES.get(kind, "cpu")
    if name == "cuda" and torch.cuda.is_available():
        return f"cuda:{number or 0}"
    return "mps" if name == "mps" and torch.backends.mps.is_available() else "cpu"


def found_gpu() -> str | None:
    import torch

    if torch.cuda.is_available():
        return "AMD" if torch.version.hip else "CUDA"
    return "METAL" if torch.backends.mps.is_available() else None


def work(runner: str, folder: Path, device: str) -> None:
    """In a process of its own."""
    data = [dict(np.load(folder / f"{at}.npz")) for at in range(SETS)]
    expected = [feeds.pop("y") for feeds in data]
    call = {"onnxops": onnxops_call, "tinygrad": tinygrad_call}[runner](folder, device)
    print(json.dumps(measure(call, data, expected)))


def in_process(runner: str, folder: Path, device: str, seconds: float) -> dict[str, Any]:
    command = [sys.executable, __file__, "--device", device, "--work", runner, str(folder)]
    environment = {"DEV": device.partition(":")[0]} | dict(os.environ) | {"CACHEDB": str(folder / "tinygrad.db")}
    environment["PARALLEL"] = "0"  # tinygrad's compile workers would outlive a timeout, and hold its pipes
    try:
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=max(seconds, 0.01))
    except subprocess.TimeoutExpired:
        return {"problem": "out of time"}
    if done.returncode:
        if runner == "onnxops":
            print(done.stderr[-3000:], file=sys.stderr)
        return {"problem": (done.stderr.strip().splitlines() or [f"exit code {done.returncode}"])[-1][:100]}
    return json.loads(done.stdout.splitlines()[-1])


def is_right(figures: dict[str, Any]) -> bool:
    return "problem" not in figures and figures["error"] <= TOLERANCE


def show(name: str, runner: str, figures: dict[str, Any], ours: dict[str, Any]) -> None:
    if "problem" in figures:
        text = figures["problem"]
    else:
        ratio = f"{ours['median'] / figures['median']:.2f}" if is_right(ours) and is_right(figures) else ""
        text = f"{figures['error']:8.1e} {figures['first']:14.2f} {figures['median'] * 1e3:15.2f} {ratio:>15}"
        text += "" if is_right(figures) else "  WRONG"
    print(f"{name:9} {runner:15} {text}", flush=True)


def main() -> int:
    end = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"default: {' '.join(MODELS)}")
    parser.add_argument(
        "--device", type=str.upper, help="one of tinygrad's; default: DEV, else the GPU that torch sees"
    )
    parser.add_argument("--work", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.work:
        work(args.work[0], Path(args.work[1]), args.device)
        return 0
    if unknown := set(args.models) - set(MODELS):
        parser.error(f"there is no model {', '.join(sorted(unknown))}: choose from {', '.join(MODELS)}")
    os.environ["HF_HUB_OFFLINE"] = "1"
    from tinygrad.helpers import DEV

    if not (device := args.device or DEV.device or found_gpu()):
        parser.error("torch sees no GPU: name a device, as in `make gpu-check DEVICE=CL`")
    names = args.models or MODELS
    print(f"On {device}. The error is the largest difference from torch on the CPU, over the largest value.")
    print(f"{'model':9} {'runner':15} {'error':>8} {'first call, s':>14} {'later call, ms':>15} {'onnxops / this':>15}")
    with tempfile.TemporaryDirectory(prefix="onnxops-gpu-check-") as root:
        ours = {}
        for name in names:  # a slow peer must not take the time of a check, so tinygrad's turn comes last
            (folder := Path(root, name)).mkdir()
            if time.monotonic() > end:
                ours[name] = {"problem": "out of time"}
                show(name, "onnxops", ours[name], ours[name])
                continue
            by_torch = export(name, folder, device)
            ours[name] = in_process("onnxops", folder, device, end - time.monotonic())
            show(name, "onnxops", ours[name], ours[name])
            show(name, f"torch on {by_torch['device']}", by_torch, ours[name])
        for name in names:
            show(name, "tinygrad", in_process("tinygrad", Path(root, name), device, end - time.monotonic()), ours[name])
    failed = [name for name in names if not is_right(ours[name])]
    print(f"FAILED: {', '.join(failed)}" if failed else "Passed.", f"It took {time.monotonic() - end + SECONDS:.0f} s.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
