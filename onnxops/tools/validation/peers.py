"""Other runtimes, as oracles for `validate` and as rivals for `bench`. Nothing else runs a model through them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

from ...errors import InputError, OnnxError, printable
from ...system import processor
from ...system.source import resolve
from .runtimes import Peer, open_runtime

PACKAGES = {"onnxruntime": "onnxruntime", "openvino": "openvino", "torch": "onnx2torch"}


class PeerError(OnnxError):
    """The other runtime is missing, or cannot run this model."""


def installed(name: str) -> bool:
    if name not in PACKAGES:
        raise InputError(f"the runtimes to compare with are {', '.join(PACKAGES)}, got {name!r}")
    return find_spec(PACKAGES[name]) is not None


def open_peer(name: str, source: object, threads: int | None = None, as_written: bool = False) -> Peer:
    """The model on the CPU of another runtime. `as_written` keeps onnxruntime from rewriting the graph."""
    if not installed(name):
        raise PeerError(f"comparing with {name} needs `pip install {PACKAGES[name]}`")
    spec = find_spec(PACKAGES[name])
    if spec and spec.origin and Path(spec.origin).resolve().is_relative_to(Path(__file__).resolve().parents[2]):
        raise PeerError(f"onnxops stands in for {name} in this process, and cannot be its own oracle")
    local, threads = resolve(source), threads or processor.default_threads()
    with _reporting(name, "load"):
        call = open_runtime(name, local.path or local.content, local.folder, threads, as_written)
    return _reporting(name, "run")(call)


@contextmanager
def _reporting(name: str, action: str) -> Iterator[None]:
    """Turns any of the runtime's own errors into a PeerError."""
    try:
        yield
    except Exception as error:
        raise PeerError(printable(f"{name} cannot {action} the model: {' '.join(str(error).split())[:500]}")) from error
