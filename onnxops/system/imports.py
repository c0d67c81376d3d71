"""Imports that wait until they are needed, and that a small install may not be able to make."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..errors import MissingPackage
from . import forking

_PIP_NAMES = {"google": "protobuf", "re2": "google-re2", "PIL": "pillow"}  # where the module's name differs


@contextmanager
def importing() -> Iterator[None]:
    """For a block that imports. A fork waits for it, and a missing package is named."""
    with naming_missing_packages(), forking.postponed():
        yield


@contextmanager
def naming_missing_packages() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        module = (error.name or "onnxops").partition(".")[0]
        if module == "onnxops":
            raise
        package = _PIP_NAMES.get(module, module)
        raise MissingPackage(f"this needs the {package} package, which is missing: pip install {package}") from None
