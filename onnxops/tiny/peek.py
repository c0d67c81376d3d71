"""Other names for `to_numpy` and `must_stay_lazy`."""
from .laziness import must_stay_lazy
from .tensors import to_numpy as peek

__all__ = ["must_stay_lazy", "peek"]
