"""The measurements. A section is a function of a `Suite` and a case, which returns each contestant's results."""

from collections.abc import Callable
from typing import NamedTuple

from catalog import (
    BATCHES,
    BY_CHANNEL,
    CONTEXTS,
    EMBEDDED,
    FLOAT,
    GROWING,
    OTHERS,
    SEQ2SEQ,
    SMALL,
    STRINGS,
    TAIL,
    TINY,
    TRAINABLE,
)
from suite import Result, Suite

from . import (
    beams,
    calls,
    chat,
    devices,
    embedded,
    int8,
    lengths,
    options,
    padding,
    scale,
    starts,
    tinygrad_step,
    training,
)


class Section(NamedTuple):
    measure: Callable[[Suite, str], Result]
    cases: list[str]
    cpu_only: bool = False
    starts_cold: bool = False  # so it needs the kernels that a wheel brings
    off_cpu: bool = False  # so it needs --device
    uses_zoo: bool = True


# In the order in which they run: an earlier one fills the caches that later ones want warm.
SECTIONS = {
    "cold": Section(starts.cold, [*FLOAT], starts_cold=True),
    "tail_cold": Section(starts.cold, [*TAIL], starts_cold=True),
    "scale": Section(scale.scale, [*scale.GRAPHS, *scale.GIGABYTES], cpu_only=True, starts_cold=True, uses_zoo=False),
    "warm": Section(starts.warm, [*FLOAT]),
    "steady": Section(calls.steady, [*FLOAT, *OTHERS, *TINY]),
    "small": Section(calls.small, [*SMALL, *STRINGS]),
    "tail": Section(calls.small, [*TAIL, *BY_CHANNEL]),
    "growing": Section(calls.small, [*GROWING]),
    "loop": Section(calls.loop, ["script_loop"]),
    "chat": Section(chat.chat, CONTEXTS, cpu_only=True),
    "beams": Section(beams.beams, [*SEQ2SEQ], cpu_only=True),
    "batch": Section(calls.batch, BATCHES),
    "frozen": Section(embedded.frozen, EMBEDDED, cpu_only=True),
    "debug": Section(embedded.debug, EMBEDDED, cpu_only=True, starts_cold=True),
    "validate": Section(embedded.validate, ["resnet50", "resnet50_qdq"], cpu_only=True),
    "torch": Section(embedded.torch, ["mlp"], cpu_only=True),
    "training": Section(training.training, TRAINABLE, cpu_only=True),
    "saliency": Section(training.saliency, ["trainable_resnet18"], cpu_only=True, starts_cold=True),
    "tinygrad_step": Section(tinygrad_step.tinygrad_step, ["minilm"], cpu_only=True, starts_cold=True),
    "sentences": Section(lengths.sentences, ["minilm"]),
    "decode": Section(lengths.decode, ["smollm2"]),
    "padding": Section(padding.padding, padding.CASES, cpu_only=True),
    "threads": Section(options.threads, ["resnet50"], cpu_only=True),
    "tensors": Section(options.tensors, [*FLOAT]),
    "update": Section(options.update, ["resnet50"]),
    "precision": Section(options.precision, [*FLOAT]),
    "int8": Section(int8.int8, int8.CASES, cpu_only=True),
    "device": Section(devices.device, ["minilm", "resnet50"], off_cpu=True),
    "recordings": Section(devices.recordings, ["minilm"], off_cpu=True),
    "limits": Section(calls.work, [*FLOAT, "minilm_fp16", "minilm_fused", "lstm", "piper", "kokoro_front"], True),
}
