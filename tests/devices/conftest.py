"""The second device that these tests run on."""

import pytest
from support import DEVICE

import onnxops


@pytest.fixture(scope="module")
def device():
    if DEVICE not in (None, "CPU"):
        return DEVICE
    if "CL" not in onnxops.devices():
        pytest.skip("there is no OpenCL device, and TEST_DEVICE names no other")
    return "CL"
