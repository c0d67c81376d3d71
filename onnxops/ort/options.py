"""Options for sessions and runs. Those that only tune onnxruntime are kept, to be read back."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Any

from ..arguments.options import PRECISIONS
from . import errors
from .values import OrtValue

_SWITCH = {"0": False, "1": True}
# Our own configuration entries, and what each one's texts stand for. `cache` also takes a folder, and `unpad` a name.
_OWN_ENTRIES: dict[str, Mapping[str, object]] = {
    "onnxops.cache": _SWITCH | {"false": False, "true": True},
    "onnxops.compiled": _SWITCH,
    "onnxops.precision": {name or "": name for name in PRECISIONS},
    "onnxops.unpad": {},
}


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class OrtExecutionProviderDevicePolicy(IntEnum):
    DEFAULT = 0
    PREFER_CPU = 1
    PREFER_NPU = 2
    PREFER_GPU = 3
    MAX_PERFORMANCE = 4
    MAX_EFFICIENCY = 5
    MIN_OVERALL_POWER = 6


@dataclass(slots=True, eq=False)
class SessionOptions:
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    inter_op_num_threads: int = 0
    intra_op_num_threads: int = 0
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    optimized_model_filepath: str = ""
    profile_file_prefix: str = "onnxruntime_profile_"
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    _entries: dict[str, str] = field(default_factory=dict)
    _dims: dict[tuple[str, str], int] = field(default_factory=dict)  # by a field of the dim, and its text
    _initializers: dict[str, OrtValue] = field(default_factory=dict)
    _external: dict[str, OrtValue] = field(default_factory=dict)
    _files: dict[str, memoryview] = field(default_factory=dict)
    _providers: list[str] = field(default_factory=list)
    _cancelled: bool = False

    def add_session_config_entry(self, key: str, value: str) -> None:
        if key.startswith("onnxops.") and key not in _OWN_ENTRIES:
            raise errors.InvalidArgument(f"there is no entry {key!r}: onnxops has {', '.join(_OWN_ENTRIES)}")
        if key in _OWN_ENTRIES and key not in ("onnxops.cache", "onnxops.unpad") and value not in _OWN_ENTRIES[key]:
            raise errors.InvalidArgument(f"{key} must be one of {list(_OWN_ENTRIES[key])}, got {value!r}")
        self._entries[key] = value

    def _own(self, name: str) -> Any:
        """The value of the entry `onnxops.NAME`, or None."""
        text = self._entries.get(key := f"onnxops.{name}")
        return _OWN_ENTRIES[key].get(str(text).lower(), text) if text else None

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        self._dims["dim_param", name] = operator.index(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self._dims["denotation", denotation.lower()] = operator.index(size)

    def add_initializer(self, name: str, value: OrtValue) -> None:
        self._initializers[name] = value

    def add_external_initializers(self, names: Sequence[str], values: Sequence[OrtValue]) -> None:
        self._external.update(zip(names, values, strict=True))

    def add_external_initializers_from_files_in_memory(
        self, names: Sequence[str], buffers: Sequence[bytes | memoryview], lengths: Sequence[int]
    ) -> None:
        for name, buffer, length in zip(names, buffers, lengths, strict=True):
            self._files[name] = memoryview(buffer).cast("B")[:length]

    def add_provider(self, name: str, options: Mapping[str, str]) -> None:
        self._providers.append(name)

    def has_providers(self) -> bool:
        return bool(self._providers)

    def set_provider_selection_policy(self, policy: OrtExecutionProviderDevicePolicy) -> None:
        """Every policy picks the CPU, as there is nothing else."""

    def set_load_cancellation_flag(self, cancel: bool) -> None:
        self._cancelled = cancel

    def register_custom_ops_library(self, path: str) -> None:
        raise errors.NotImplemented(f"cannot load the custom ops in {path!r}: write them for onnxops.load(ops=...)")


@dataclass(slots=True, eq=False)
class RunOptions:
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    terminate: bool = False
    _entries: dict[str, str] = field(default_factory=dict)

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_active_adapter(self, adapter: object) -> None:
        raise errors.NotImplemented("LoRA adapters are not supported: pass their weights as inputs")

    def _stop_if_asked(self) -> None:
        if self.terminate:
            raise errors.Fail("the run was stopped, because the terminate flag of its RunOptions is set")


def _entry(entries: Mapping[str, str], key: str) -> str:
    if key not in entries:
        raise errors.InvalidArgument(f"no configuration entry has the key {key!r}")
    return entries[key]
