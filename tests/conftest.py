"""Keeps the tests out of the user's cache folder, and applies TEST_TARGET and TEST_GUARD: see harness.py."""

import os
import tempfile

import harness
import pytest


def pytest_configure(config):
    """Workers inherit the folder, so a kernel is compiled once a run. TEST_CACHE keeps one between runs."""
    harness.install(os.environ.get("TEST_TARGET"), os.environ.get("TEST_GUARD"))
    if hasattr(config, "workerinput"):
        return
    folder = tempfile.TemporaryDirectory(prefix="onnxops-tests-", ignore_cleanup_errors=True)
    patch = pytest.MonkeyPatch()
    patch.setenv("ONNXOPS_CACHE", os.environ.get("TEST_CACHE") or folder.name)
    config.add_cleanup(folder.cleanup)
    config.add_cleanup(patch.undo)


@pytest.fixture(autouse=True)
def no_inherited_device(monkeypatch):
    """tinygrad writes its choice of device to the environment, where the next test's subprocess would find it."""
    monkeypatch.delenv("DEV", raising=False)
