"""`run.weights`: the Tensors that calls on Tensors use, and that a caller may change at any time."""

from __future__ import annotations

import weakref
from collections.abc import Collection, Mapping

import numpy as np
from tinygrad import Tensor

from ..arguments.weights import Weights, same_bits
from ..errors import UnsupportedError
from ..parse import dtypes
from ..parse.graph import Value
from ..system import forking
from ..tensors import tiny
from ..tensors.tiny import recording
from ..tensors.tiny.changes import Changes
from ..tensors.tiny.gradients import Precomputed
from ..tensors.tiny.patches import refuse_lost_gradients
from ..tensors.tiny.tensors import storage_of


class LiveWeights(Weights):
    """Each name always gives the same Tensor. `arrays` has the values as last read, and `refresh` reads them again.

    A session of tinygrad guards its state. `lock` is the model's, and is never taken inside a session.
    """

    def __init__(self, arrays: Mapping[str, np.ndarray], device: str, lock: forking.Lock) -> None:
        super().__init__(arrays, device)
        self.lock = lock
        self.lent = Changes()  # tracks the Tensors that a caller has taken
        this = weakref.ref(self)  # a result must not keep the weights alive
        self.precomputed = Precomputed(lambda: getattr(this(), "tensors", {}).values())
        self._own: dict[str, object] = {}  # the storage that we made for each Tensor

    def __getitem__(self, name: str) -> Value:
        """For a caller, who may then change it."""
        if self.arrays[name].dtype not in dtypes.NATIVE:
            return self.arrays[name]
        if name not in self.lent:
            refuse_lost_gradients()
            with tiny.session():
                self.lent.track(name, self._made(name).is_param_(True))
        return self.tensors[name]

    def _made(self, name: str) -> Tensor:
        if name not in self.tensors:
            self._own[name] = storage_of(super().tensor(name).is_param_(False))  # until a caller takes it
        return self.tensors[name]

    def tensor(self, name: str) -> Value:
        tensor = self._made(name)
        for recorded in recording.assumptions(self, lambda: _Recorded(self)):
            recorded.storages[name] = tensor, storage_of(tensor)
        return tensor.cast(tiny.tiny_dtype(self.arrays[name].dtype))  # `replace` may have changed the type

    def array(self, name: str) -> np.ndarray:
        if name in self.lent and recording.is_assigned_in_recording(self.tensors[name]):
            raise UnsupportedError(f"weight {name!r} is needed in Python, so a TinyJit cannot assign to it and use it")
        array = self.refresh([name])[name]
        for recorded in recording.assumptions(self, lambda: _Recorded(self)):
            recorded.arrays[name] = array
        return array

    def refresh(self, names: Collection[str] | None = None) -> Mapping[str, np.ndarray]:
        """The arrays, with the present values of `names`, or of all. They are the same objects if nothing changed."""
        if self.lent.any():
            with recording.unrecorded(), self.lent.reading(names) as tensors:
                with tiny.keeping_gradients():  # an assignment that is pending stays so
                    changed = self.changes({name: tiny.to_numpy(tensor) for name, tensor in tensors.items()})
                self.arrays = {**self.arrays, **changed} if changed else self.arrays
        return self.arrays

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Gives the Tensors these values; in place, where a TinyJit's recording sees them."""
        with recording.unrecorded():
            for name, tensor in self.tensors.items():
                if arrays[name] is self.arrays[name]:
                    continue
                if storage_of(tensor) is self._own[name]:
                    tiny.realize([tensor])
                    tiny.overwrite(tensor, arrays[name])
                    self.lent.overwritten(name, tensor)
                else:  # it was replaced, so its memory may be another Tensor's
                    self._own[name] = storage_of(tensor.replace(tiny.to_tensor(arrays[name], self.device)))
            self.arrays = arrays

    def release(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Takes equal arrays in other memory, and frees the Tensors that nothing else holds."""
        with tiny.session():
            held = weakref.WeakValueDictionary(self.tensors)
            lent = [name for name in self.tensors if name in self.lent]
            self.lent.clear()
            self.tensors.clear()
            self.tensors.update(held)
            self._own = {name: self._own[name] for name in self.tensors}
            for name in self.tensors.keys() & lent:
                self.lent.track(name, self.tensors[name])
            self.arrays = arrays


class _Recorded(recording.Assumptions):
    """The weights as a TinyJit used them: as buffers that its kernels read, or as values in Python."""

    def __init__(self, weights: LiveWeights) -> None:
        self._weights, self.lock = weights, weights.lock
        self.storages: dict[str, tuple[Tensor, object]] = {}
        self.arrays: dict[str, np.ndarray] = {}

    def hold(self) -> bool:
        lent = self._weights.lent
        if assigned := lent.with_pending_assignments():  # a replay would miss them, and a recording repeat them
            with recording.unrecorded():
                tiny.realize(assigned)
        if any(storage_of(tensor) is not storage for tensor, storage in self.storages.values()):
            return False
        now = self._weights.refresh(self.arrays) if self.arrays else {}
        return all(same_bits(now[name], array) for name, array in self.arrays.items())
