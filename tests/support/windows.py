"""Pools, convolutions and sampling in numpy. Each output reads its own inputs alone, so a NaN shows what was read."""

import itertools
from dataclasses import dataclass

import numpy as np


@dataclass
class Window:
    """For each spatial axis. The padding is such that an image of any size has an output."""

    kernel: list
    dilations: list
    before: list
    after: list
    strides: list
    ceil_mode: int = 0

    def attrs(self):
        return dict(
            kernel_shape=self.kernel, dilations=self.dilations, pads=self.before + self.after, strides=self.strides
        )

    def taps(self, x, fill, overhang=None):
        """[N, C, *outputs, taps]. What `ceil_mode` adds beyond the padding holds `overhang`."""
        rank, sizes = len(self.kernel), x.shape
        for axis, (before, after) in enumerate(zip(self.before, self.after), 2):
            x = _padded(x, axis, before, after, fill)
        for axis, (kernel, dilation, before, after, stride) in enumerate(
            zip(self.kernel, self.dilations, self.before, self.after, self.strides), 2
        ):
            size, span = sizes[axis], (kernel - 1) * dilation + 1
            count = (size + before + after - span + (stride - 1) * self.ceil_mode) // stride + 1
            count -= self.ceil_mode and (count - 1) * stride >= size + before
            x = _padded(x, axis, 0, stride, fill if overhang is None else overhang)
            places = np.arange(count)[:, None] * stride + np.arange(kernel) * dilation
            x = np.moveaxis(x.take(places, axis), axis + 1, -1)
        return x.reshape(*x.shape[: 2 + rank], -1)


def _padded(x, axis, before, after, fill):
    ends = [np.full((*x.shape[:axis], size, *x.shape[axis + 1 :]), fill, x.dtype) for size in (before, after)]
    return np.concatenate([ends[0], x, ends[1]], axis)


def max_pool(window, x):
    return window.taps(x, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min).max(-1)


def max_pool_indices(window, x):
    """The first of the largest, where NaN beats any number."""
    places, seen = window.taps(np.arange(x.size).reshape(x.shape), -1), window.taps(x, 0)
    found = (places >= 0) & ((seen == max_pool(window, x)[..., None]) | (seen != seen))
    return np.take_along_axis(places, found.argmax(-1)[..., None], -1)[..., 0]


def average_pool(window, count_include_pad, x):
    return window.taps(x, 0).sum(-1) / window.taps(np.ones_like(x), count_include_pad, 0).sum(-1)


def conv(window, group, x, w):
    seen = window.taps(x, 0)
    grouped = seen.reshape(len(x), group, w.shape[1], -1, seen.shape[-1])
    y = np.einsum("ngcpt,gfct->ngfp", grouped, w.reshape(group, -1, w.shape[1], seen.shape[-1]))
    return y.reshape(len(x), len(w), *seen.shape[2:-1])


def conv_transpose(window, group, x, w):
    """With no padding."""
    spans = [(size - 1) * stride + 1 for size, stride in zip(x.shape[2:], window.strides)]
    sizes = [span + (kernel - 1) * step for span, kernel, step in zip(spans, window.kernel, window.dilations)]
    y = np.zeros((len(x), group * w.shape[1], *sizes))
    for tap in np.ndindex(*window.kernel):
        filters = w[(..., *tap)].reshape(group, -1, w.shape[1])
        part = np.einsum("ngcp,gcf->ngfp", x.reshape(len(x), group, filters.shape[1], -1), filters)
        starts = np.multiply(tap, window.dilations)
        y[(..., *map(slice, starts, starts + spans, window.strides))] += part.reshape(len(x), -1, *x.shape[2:])
    return y


def grid_sample(mode, padding, align_corners, x, grid):
    """Linear or nearest, on images."""
    along = []
    for size, place in zip(x.shape[2:], (grid[..., 1], grid[..., 0])):
        place = (place + 1) / 2 * (size - 1) if align_corners else ((place + 1) * size - 1) / 2
        first = np.floor(place)
        taps = [(np.rint(place), 1)] if mode == "nearest" else [(first, 1 - place + first), (first + 1, place - first)]
        how = {"zeros": "constant", "border": "edge", "reflection": "reflect" if align_corners else "symmetric"}
        sources = np.pad(np.arange(1, size + 1), 2 * size + 2, how[padding])  # 0 stands for a pixel of zeros
        along.append([(sources[index.astype(int) + 2 * size + 2], weight) for index, weight in taps])
    pixels, images = np.pad(np.moveaxis(x, 1, -1), [(0, 0), (1, 0), (1, 0), (0, 0)]), np.arange(len(x))[:, None, None]
    terms = [
        pixels[images, row, column] * np.asarray(down * across)[..., None]
        for (row, down), (column, across) in itertools.product(*along)
    ]
    return np.moveaxis(sum(terms), -1, 1)


def frames(signal, window, step):
    """[N, count, length] from [N, size], to which a frame of zeros is added."""
    signal = _padded(signal, 1, 0, len(window), 0)
    starts = np.arange((signal.shape[1] - len(window)) // step + 1) * step
    return signal[:, starts[:, None] + np.arange(len(window))] * window
