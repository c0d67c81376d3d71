"""Where random ops get their numbers."""

from __future__ import annotations

import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np

from ..parse.graph import Node


class Draws:
    """A series of generators for each node. With a seed, its n-th draw is the same on every path."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self._counts: dict[tuple[str, ...], Iterator[int]] = defaultdict(itertools.count)

    def generator(self, node: Node) -> np.random.Generator:
        own: Any = node.attrs.get("seed")
        if self.seed is None and own is None:
            return np.random.default_rng(int.from_bytes(os.urandom(16)))  # forked workers differ too
        count = next(self._counts[node.outputs])
        if self.seed is None and not count:  # ONNX's examples of a node's own seed come from this generator
            return np.random.Generator(np.random.RandomState(int(own) % 2**32)._bit_generator)
        identity = zlib.crc32(repr((node.outputs, own)).encode())
        return np.random.default_rng([(self.seed or 0) % 2**64, identity, count])
