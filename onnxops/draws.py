"""Where random ops get their numbers."""
from __future__ import annotations

import itertools
import os
import zlib
from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from .graph import Node


class Draws:
    """A series of generators for each node. With a seed, its n-th draw is the same on every path."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        self._counts: dict[tuple[str, ...], Iterator[int]] = defaultdict(itertools.count)

    def generator(self, node: Node) -> np.random.Generator:
        own = node.attrs.get("seed")
        if self.seed is None and own is None:
            return np.random.default_rng(int.from_bytes(os.urandom(16)))  # forked workers differ too
        identity = zlib.crc32(repr((node.outputs, own)).encode())
        return np.random.default_rng([(self.seed or 0) % 2**64, identity, next(self._counts[node.outputs])])
