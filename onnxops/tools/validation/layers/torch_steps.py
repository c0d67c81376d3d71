"""Runs a torch module, and shows the result of each of its ops: functional and in-place ones too."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np
import torch
from torch._decomp import decomposition_table
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from ....errors import InputError, printable
from ....parse.graph import Value
from ....torch.tensors import to_torch
from ..pieces import Values
from .records import Record, Role, Show

# Exporters may spell these out, so their parts are shown as well.
_SPELLED_OUT = {
    name: getattr(torch.ops.aten, name.rstrip("_")).default
    for name in ("addmm", "native_layer_norm", "native_group_norm", "gelu", "silu", "silu_")
}


class TorchSteps:
    """Inputs go by name if `forward` has all their names, and else in order."""

    def __init__(self, module: torch.nn.Module, inputs: Values) -> None:
        self._module, self.inputs = module, inputs
        self.outputs: dict[str, str] = {}  # the name of the value that each is
        weights = [*module.parameters(), *module.buffers()]
        self._like = next((one for one in weights if one.is_floating_point()), None)
        types = {str(one.dtype).removeprefix("torch.") for one in weights}
        self.precision = min(types & {"bfloat16", "float16"}, default=None)

    def run(self, show: Show) -> dict[str, Value]:
        """Shows every value to `show`, and returns the outputs."""
        tensors = {name: self._tensor(value) for name, value in self.inputs.items()}
        watcher, parameters = _Watcher(show, self._module, tensors), {}
        with suppress(ValueError):  # a traced module has no signature
            parameters = dict(inspect.signature(self._module.forward).parameters)
        named = {name for name, one in parameters.items() if one.kind in (one.POSITIONAL_OR_KEYWORD, one.KEYWORD_ONLY)}
        takes_any = [one.kind for one in parameters.values()] == [inspect.Parameter.VAR_KEYWORD]
        try:
            with _op_by_op(self._module, watcher.path), watcher:
                by_name = takes_any or named >= tensors.keys()
                results = self._module(**tensors) if by_name else self._module(*tensors.values())
        except Exception as error:
            if watcher.showing:  # the error is ours
                raise
            raise InputError(printable(f"the reference fails on the inputs {list(tensors)}: {error}")) from error
        outputs = dict(_flatten("", results))
        self.outputs = {name: watcher.record(tensor).name for name, tensor in outputs.items()}
        return {name: _array(tensor) for name, tensor in outputs.items()}

    def _tensor(self, value: Value) -> Any:
        tensor = to_torch(np.array(value) if isinstance(value, np.ndarray) else value, None)  # it may be written to
        if not isinstance(tensor, torch.Tensor) or self._like is None:
            return tensor
        return tensor.to(self._like if tensor.is_floating_point() else self._like.device)


@contextmanager
def _op_by_op(module: torch.nn.Module, path: list[tuple[str, bool]]) -> Iterator[None]:
    """In eval mode, without fused attention, and with `path` following the submodules. It leaves all as it was."""

    def leave(*_: object) -> None:
        path.pop()

    with ExitStack() as stack, torch.no_grad(), torch.random.fork_rng([]), sdpa_kernel(SDPBackend.MATH):
        torch.default_generator.manual_seed(0)
        stack.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
        torch.backends.mha.set_fastpath_enabled(False)
        for name, one in module.named_modules():
            if hasattr(one, "training"):  # a frozen script has no mode
                stack.callback(setattr, one, "training", one.training)
                one.training = False
            if name and not isinstance(one, torch.jit.ScriptModule):
                place = name, not any(one.children())
                stack.enter_context(one.register_forward_pre_hook(lambda *_, place=place: path.append(place)))
                stack.enter_context(one.register_forward_hook(leave, always_call=True))
        yield


class _Watcher(TorchDispatchMode):
    def __init__(self, show: Show, module: torch.nn.Module, inputs: Mapping[str, Any]) -> None:
        super().__init__()
        self.path = [("", False)]  # the modules that are running, and whether each is a leaf
        self.showing, self._inside = False, False
        self._show_to, self._counts, self._records = show, Counter[str](), WeakIdKeyDictionary()
        for name, tensor in inputs.items():
            if isinstance(tensor, torch.Tensor):
                self._show(tensor, Record(name, "", (), "data"))
        for name, tensor in *module.named_parameters(), *module.named_buffers():
            self.record(tensor, name)

    def record(self, tensor: torch.Tensor, name: str = "constant") -> Record:
        if tensor not in self._records:
            self._show(tensor, Record(name, "", (), "weight" if tensor.is_floating_point() else "shape"))
        return self._records[tensor]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        op, kwargs = func.overloadpacket.__name__, kwargs or {}
        parents = [self.record(one) for one in tree_leaves((args, kwargs)) if isinstance(one, torch.Tensor)]
        names = [one.name for one in parents]
        if (whole := _SPELLED_OUT.get(op)) in decomposition_table and not self._inside and "out" not in kwargs:
            self._inside = True
            with self:
                parts = tree_leaves(decomposition_table[whole](*args, **kwargs))
            self._inside = False
            names += [self.record(part).name for part in parts]
        results = func(*args, **kwargs)
        made = [one for one in tree_leaves(results) if isinstance(one, torch.Tensor)]
        if func._schema.is_mutable and made and made[0]._base is not None:  # writing to a view changes its base
            made.append(made[0]._base)
            parents.append(self.record(made[-1]))
            names.append(parents[-1].name)
        roles, (module, is_leaf) = {one.role for one in parents}, self.path[-1]
        role: Role = "data" if "data" in roles else "weight" if roles == {"weight"} else "shape"
        is_own = is_leaf and role == "data" and not (self._inside or func.is_view or op == "_unsafe_view")
        for tensor in made:
            name = module if is_own and tensor is made[0] else f"{module}:{op}".lstrip(":")
            self._show(tensor, Record(name, op, tuple(names), role))
        return results

    def _show(self, tensor: torch.Tensor, record: Record) -> None:
        self._counts[record.name] += 1
        record.name += f"#{self._counts[record.name]}" * (self._counts[record.name] > 1)
        self._records[tensor], self.showing = record, True
        self._show_to(record, _array(tensor))
        self.showing = False


def _array(tensor: torch.Tensor) -> np.ndarray | None:
    """None for what numpy cannot hold, such as a sparse tensor."""
    with suppress(TypeError, RuntimeError):
        return (tensor.float() if tensor.dtype == torch.bfloat16 else tensor).numpy(force=True)
    return None


def _flatten(name: str, result: Any) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(result, torch.Tensor):
        yield name or "0", result
        return
    if is_dataclass(result) and not isinstance(result, Mapping):
        result = {field.name: getattr(result, field.name) for field in fields(result)}
    result = result._asdict() if hasattr(result, "_asdict") else result
    items = (
        result.items() if isinstance(result, Mapping) else enumerate(result) if isinstance(result, list | tuple) else ()
    )
    for key, item in items:
        yield from _flatten(f"{name}.{key}".lstrip("."), item)
