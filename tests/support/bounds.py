"""Interval arithmetic in numpy: what each element of a result may be, whatever the order of a kernel's sums.

Most bounds close on one number once they are rounded to the result's type, and the comparison is then exact.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

SAFE_SUM = 1e37  # if the sizes of a sum's terms add up to more, some order of them may overflow


def is_float(dtype):
    return "float" in np.dtype(dtype).name


def step_of(dtype):
    """The relative error of one operation. Halves are computed in float32."""
    return 2.0**-52 if dtype == np.float64 else 2.0**-23


@dataclass
class Bounds:
    """Floats are held in float64. An element that can only be NaN has NaN for both bounds."""

    low: np.ndarray
    high: np.ndarray
    may_be_nan: np.ndarray

    @classmethod
    def exactly(cls, array):
        array = np.asarray(array, np.float64 if is_float(array.dtype) else None)
        return cls(array, array, array != array)

    @classmethod
    def around(cls, *arrays):
        low, high = (np.asarray(functools.reduce(pick, arrays)) for pick in (np.fmin, np.fmax))
        return cls(low, high, np.any([array != array for array in arrays], 0))

    def extremes(self):
        """Arrays that, between them, take a function that is monotonic on each side of zero to its extremes."""
        if np.array_equal(self.low, self.high, equal_nan=True):
            found = [self.low]
        else:
            found = [self.low, self.high, np.clip(np.zeros_like(self.low), self.low, self.high)]
        if (self.may_be_nan & (self.low == self.low)).any():
            found.append(np.where(self.may_be_nan, np.nan, self.low))
        return found

    def middle(self):
        return np.where(self.low == self.high, self.low, self.low / 2 + self.high / 2)

    def radius(self):
        """0 for a certain NaN or infinity, and infinite where one is only possible."""
        radius = np.where(self.low == self.high, 0, np.where(self.may_be_nan, np.inf, (self.high - self.low) / 2))
        return np.where(np.isnan(self.low), 0, np.where(self.may_be_nan, np.inf, radius))

    def widened(self, by):
        by = np.where(np.isfinite(by), by, 0)
        return Bounds(self.low - by, self.high + by, self.may_be_nan)

    def unknown_where(self, mask):
        return Bounds(np.where(mask, -np.inf, self.low), np.where(mask, np.inf, self.high), self.may_be_nan | mask)

    def rounded(self, *dtypes):
        """With several types, the bounds hold the value in each."""
        if not is_float(dtype := dtypes[0]):
            return Bounds(self.low.astype(dtype), self.high.astype(dtype), self.may_be_nan)
        wide = [bound.astype(dtype if dtype == np.float64 else np.float32) for bound in (self.low, self.high)]
        found = Bounds.around(*(bound.astype(dtype).astype(np.float64) for bound in wide for dtype in dtypes))
        return Bounds(found.low, found.high, self.may_be_nan)

    def holds(self, array):
        array = Bounds.exactly(array).low
        return np.where(array != array, self.may_be_nan, (self.low <= array) & (array <= self.high))

    def is_tight(self, dtype):
        """Where a result that is 3% wrong, or 6% in bfloat16, would be caught."""
        if not is_float(dtype):
            return self.low == self.high
        share = 0.03 if dtype.name == "bfloat16" else 0.015
        return self.radius() <= share * np.nan_to_num(abs(self.middle()), nan=0, posinf=0) + 1e-5


def monotonic(function, relative=0, absolute=0):
    """The rule for a `function` that is monotonic in each input on each side of zero, or whose inputs are certain."""

    def rule(dtype, *inputs):
        corners = itertools.product(*(bounds.extremes() for bounds in inputs))
        found = Bounds.around(*(np.asarray(function(*corner)) for corner in corners))
        if not relative:
            return found
        low, high = (
            found.widened(step_of(dtype) * (relative * abs(end) + absolute)) for end in (found.low, found.high)
        )
        return Bounds(low.low, high.high, found.may_be_nan)

    return rule


def summing(function, magnitude=None, finite_only=False):
    """The rule for sums of products of the inputs. `magnitude` is `function` with each of its own factors positive."""
    magnitude = magnitude or function

    def rule(dtype, *inputs):
        if not is_float(dtype):  # the inputs are certain, and numpy wraps
            return Bounds.exactly(np.asarray(function(*(bounds.low for bounds in inputs))))
        middles = [bounds.middle() for bounds in inputs]
        sizes = [np.where(np.isfinite(middle), abs(middle), 0) for middle in middles]
        least, most = magnitude(*sizes), magnitude(*(size + bounds.radius() for size, bounds in zip(sizes, inputs)))
        value = np.asarray(function(*middles))
        doubtful = ~np.isfinite(value) & finite_only
        for side in ("low", "high"):  # an infinity's sign may hang on a factor that is near zero
            other = function(*(getattr(bounds, side) for bounds in inputs))
            doubtful |= ~np.isfinite(value) & (other != value) & ~(np.isnan(other) & np.isnan(value))
        error = most - least + 16 * step_of(dtype) * most + 1e-37 * (most > 0)
        return Bounds.exactly(value).widened(error).unknown_where(doubtful | ~(most < SAFE_SUM))

    return rule


def softmax(axis, log):
    def rule(dtype, x):
        shifted = x.middle() - x.middle().max(axis, keepdims=True)
        logs = shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))
        moved = 2 * x.radius().max(axis, keepdims=True)
        found = Bounds.exactly(logs).widened(moved + step_of(dtype) * (16 + 4 * abs(logs)))
        if not log:
            found = Bounds(np.exp(found.low), np.exp(found.high), found.may_be_nan).widened(1e-37)
        return found.unknown_where(np.broadcast_to(~(moved < SAFE_SUM), logs.shape))

    return rule


def normalized(centred, epsilon):
    """The rule for a norm over the last axis of a certain input. Its statistics may be in float32 for any type."""

    def rule(dtype, x):
        deviation = x.low - x.low.mean(-1, keepdims=True) if centred else x.low
        spread, most = np.sqrt((deviation**2).mean(-1, keepdims=True) + epsilon), abs(x.low).max(-1, keepdims=True)
        found = Bounds.exactly(deviation / spread).widened(16 * step_of(np.float32) * most / spread)
        return found.unknown_where(np.broadcast_to(~(most**2 < SAFE_SUM / 100), deviation.shape))

    return rule
