"""Keeps the tests out of the user's cache folder, and applies TEST_TARGET and TEST_GUARD: see harness.py."""

import contextlib
import gc
import os
import tempfile

import harness
import pytest
import support
from tinygrad import Context

LONGEST = ("test_targets.py", "test_fuzz.py")
OP_TESTS = tuple(
    f"test_{name}" for name in "ops_ microsoft attention fuse kernels conformance changing random padding".split()
)


def pytest_configure(config):
    """Workers inherit the folder, so a kernel is compiled once a run. TEST_CACHE keeps one between runs."""
    config.addinivalue_line("markers", "thorough: also compiles with fixed dims, and uses tinygrad's optimiser")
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
    """tinygrad spends half its time on unrolling and vectorising. A test of what an op means spares it that, unless the
    test is marked `thorough` or TEST_FULL is set."""
    thorough = support.FULL or bool(request.node.get_closest_marker("thorough"))
    monkeypatch.setattr(support, "THOROUGH", thorough)
    plain = request.path.name.startswith(OP_TESTS) and not thorough
    with Context(NOOPT=1, SPEC=0, TRACEMETA=0) if plain else contextlib.nullcontext():
        yield


def pytest_collection_modifyitems(items):
    """The longest go first, so that no worker is left with one at the end."""
    items.sort(key=lambda item: item.path.name not in LONGEST)


def pytest_collection_finish():
    """tinygrad makes objects by the million, and the collector would search all that is imported again and again."""
    gc.freeze()
    gc.set_threshold(20_000)
