"""The lookup tables of GGUF's IQ formats, which tinygrad ships."""

from __future__ import annotations

import functools

import numpy as np


@functools.cache
def codebook(name: str, width: int) -> np.ndarray:
    """A table such as `iq2xs`, as rows of `width` small integers."""
    from tinygrad.runtime.autogen import ggml_common  # large, and rarely needed

    return np.array(list(getattr(ggml_common, f"{name}_grid")), f"<u{width}").view(np.int8).reshape(-1, width)
