"""The calls of a `Model` that need tinygrad: the walk, other devices, Tensors in and out, and `run.frozen`."""

from .frozen import Frozen
from .live import LiveWeights
from .paths import lazily, on_device, replay, walk

__all__ = ["Frozen", "LiveWeights", "lazily", "on_device", "replay", "walk"]
