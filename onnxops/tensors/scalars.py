"""numpy 1 chooses a result's type by the values of operands that have no axes: it halves a float32 into a float64."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..parse.graph import Value

_BY_VALUE = np.__version__.startswith("1.")


def keeping_its_type(value: Value) -> Value:
    """`value`, ready for arithmetic. `plain` undoes it."""
    scalar = (
        _BY_VALUE and isinstance(value, np.ndarray | np.generic) and not value.ndim and value.dtype.kind not in "OU"
    )
    return np.asarray(value).view(_Scalar) if scalar else value


def plain(value: Value) -> Value:
    """A numpy scalar as an array. Any other value stays."""
    if _BY_VALUE and isinstance(value, list):
        return list(map(plain, value))
    return np.asarray(value) if isinstance(value, np.generic | _Scalar) else value


class _Scalar(np.ndarray):
    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *operands: Value, **options: Any) -> Value:
        if method == "__call__":
            return _with_an_axis(ufunc, operands, options)
        return keeping_its_type(getattr(ufunc, method)(*map(plain, operands), **options))

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Value:
        if function is np.where:
            return _with_an_axis(function, args, options)
        return super().__array_function__(function, types, args, options)


def _with_an_axis(function: Callable[..., Value], operands: Sequence[Value], options: dict[str, Any]) -> Value:
    result = function(*(np.atleast_1d(plain(x)) if hasattr(x, "dtype") else x for x in operands), **options)
    return result if any(map(np.ndim, operands)) else keeping_its_type(result.reshape(()))
