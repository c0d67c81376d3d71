"""Makes `import onnxruntime` find this package."""

from __future__ import annotations

import os
import sys
import warnings

# Holds a module `onnxruntime` and its package metadata. multiprocessing hands `sys.path` on to its children.
SITE = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_OURS = "onnxops.ort"


def install(*, subprocesses: bool = False) -> None:
    """Stands in for onnxruntime in this process and its `multiprocessing` children.

    With `subprocesses`, also in any Python that this process starts, by way of PYTHONPATH.
    """
    if sys.modules.get("onnxruntime") not in (None, sys.modules[_OURS]):
        warnings.warn(
            "the real onnxruntime is imported already, and the modules that imported it keep it: call "
            "onnxops.ort.install() before importing them",
            RuntimeWarning,
            stacklevel=2,
        )
    sys.path[:] = [SITE, *(path for path in sys.path if path != SITE)]
    if subprocesses:
        paths = os.environ["PYTHONPATH"].split(os.pathsep) if os.environ.get("PYTHONPATH") else []
        os.environ["PYTHONPATH"] = os.pathsep.join([SITE, *(path for path in paths if path != SITE)])
    alias()


def alias() -> None:
    """Gives our modules a second name, so that a class is the same under both."""
    for name, module in list(sys.modules.items()):
        if name.startswith("onnxruntime.") and not getattr(module, "__name__", "").startswith(_OURS):
            del sys.modules[name]
    for name, module in list(sys.modules.items()):
        if name == _OURS or name.startswith(f"{_OURS}.capi"):
            sys.modules["onnxruntime" + name.removeprefix(_OURS)] = module
