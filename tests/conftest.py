"""Keeps the tests out of the user's cache folder, and applies TEST_TARGET and TEST_GUARD: see support/harness.py."""

import contextlib
import gc
import os
import tempfile

import pytest
import support
from support import harness
from tinygrad import Context

UNOPTIMISED_FOLDERS = ("ops", "kernels")


def pytest_configure(config):
    """Workers inherit the folder, so a kernel is compiled once a run. TEST_CACHE keeps one between runs."""
    harness.install(os.environ.get("TEST_TARGET"), os.environ.get("TEST_GUARD"), os.environ.get("TEST_OPT"))
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="onnxops-tests-", ignore_cleanup_errors=True)
    patch = pytest.MonkeyPatch()
    patch.setenv("ONNXOPS_CACHE", os.environ.get("TEST_CACHE") or folder.name)
    patch.delenv("PYTHONDONTWRITEBYTECODE", raising=False)  # or each new process would compile the package again
    patch.setenv("OPENBLAS_NUM_THREADS", "1")  # its idle threads spin, on cores that other workers need
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(autouse=True)
def no_inherited_device(monkeypatch):
    """tinygrad writes its choice of device to the environment, where the next test's subprocess would find it."""
    monkeypatch.delenv("DEV", raising=False)


@pytest.fixture(autouse=True)
def thoroughness(request, monkeypatch):
    """tinygrad spends half its time on unrolling and vectorising. Tests of ops and kernels, and those marked
    `unoptimised`, turn that off, unless the test is marked `thorough` or TEST_FULL is set."""
    thorough = support.FULL or bool(request.node.get_closest_marker("thorough"))
    monkeypatch.setattr(support, "THOROUGH", thorough)
    unoptimised = request.path.parent.name in UNOPTIMISED_FOLDERS or request.node.get_closest_marker("unoptimised")
    with Context(NOOPT=1, SPEC=0, TRACEMETA=0) if unoptimised and not thorough else contextlib.nullcontext():
        yield


def pytest_collection_modifyitems(items):
    """Slow tests go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: not item.get_closest_marker("slow"))


def pytest_collection_finish():
    """tinygrad makes objects by the million, and the collector would search all that is imported again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
