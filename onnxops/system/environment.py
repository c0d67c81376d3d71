"""Keeps a host program's variables, such as DEBUG=true or IMAGE=app:latest, from breaking tinygrad.

tinygrad reads about a hundred variables as numbers, many with common names, and most as it is imported. Where it would
raise, it gets its default instead. The environment is not changed, as other threads and child processes read it.
"""

from __future__ import annotations

import os
import re
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec
from types import ModuleType
from typing import Any

_SWITCH = r"(?i)\d+|true|false|yes|no|on|off"  # such a DEV means development, and names no device


def _getenv(key: str, default: Any = None) -> Any:
    value = os.environ.get(key, default)
    if value is default or not sys._getframe(1).f_globals.get("__name__", "").startswith("tinygrad"):
        return value
    try:
        (int if key == "TYPED" else str if default is None else type(default))(value)
    except ValueError:
        return default
    return default if key == "DEV" and re.fullmatch(_SWITCH, value) else value


class _Os:
    """The `os` that tinygrad's helpers see, for the variables that they read later."""

    getenv = staticmethod(_getenv)

    def __getattr__(self, name: str) -> object:
        return getattr(os, name)


class _Loader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        usual, os.getenv = os.getenv, _getenv
        try:
            super().exec_module(module)
        finally:
            os.getenv = usual
        vars(module.helpers)["os"] = _Os()


class _Finder:
    """Hooks the first import of tinygrad, wherever that happens. Importing it here would slow a warm start."""

    _searching = False  # Python holds its import lock while it asks a finder

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != "tinygrad" or self._searching:
            return None
        self._searching = True
        try:
            spec = find_spec(name)
        finally:
            self._searching = False
        if spec and type(spec.loader) is SourceFileLoader:
            spec.loader = _Loader(name, spec.loader.path)
        return spec


def guard_tinygrad() -> None:
    """Does nothing if the program has imported tinygrad already: its variables are then meant for tinygrad."""
    if "tinygrad" not in sys.modules:
        sys.meta_path.insert(0, _Finder())
