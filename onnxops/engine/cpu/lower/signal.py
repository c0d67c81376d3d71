"""STFT of short real frames, as a product with the Fourier matrix."""
from __future__ import annotations

from dataclasses import replace

import numpy as np

from ....core.consts import Const
from ....core.dtypes import FLOAT32
from ....core.graph import Value
from ....ops import signal as ops
from ....ops.lib.common import in_float32
from ...trace.tracer import Tracer, lowers
from ...trace.views import View

_LONGEST_FRAME = 1024  # up to here that is about as quick as an FFT


@lowers(ops.stft)
@in_float32
def stft(t: Tracer, signal: View, frame_step: Const[int], window: View | None, frame_length: Const[int | None], *,
         onesided: int) -> Value:
    length = int(window.size if window else frame_length or 0)
    if not 0 < length <= _LONGEST_FRAME or frame_length not in (None, length) or window and window.ndim != 1:
        return NotImplemented
    is_real = signal.dtype == FLOAT32 and signal.ndim >= 2 and signal.shape[2:] in ((), (1,))
    if not is_real or signal.shape[1] < length or frame_step < 1:
        return NotImplemented
    (batch, size), (across, along) = signal.shape[:2], signal.strides[:2]
    frames = replace(signal, shape=(batch, (size - length) // frame_step + 1, length),
                     strides=(across, along * frame_step, along))
    turns = np.outer(np.arange(length), np.arange(length // 2 + 1 if onesided else length)) % length / length
    basis = np.stack([np.cos(2 * np.pi * turns), -np.sin(2 * np.pi * turns)], -1).round(15) + 0.0
    spectra = t.MatMul(frames * window if window else frames, basis.reshape(length, -1).astype(FLOAT32))
    return spectra.reshape((*frames.shape[:2], *basis.shape[1:]))
