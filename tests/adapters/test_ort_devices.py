"""`onnxops.ort` on a device other than the CPU."""

from support import assert_same, by_onnxruntime, make_model, node, normal
from tinygrad import Context

from onnxops import ort


def test_the_cuda_provider_is_the_device_that_dev_names(monkeypatch):
    cuda, cpu, feeds = "CUDAExecutionProvider", "CPUExecutionProvider", {"x": normal(3)}
    model = make_model([node("Neg", "x")], feeds)
    monkeypatch.setenv("DEV", "PYTHON")
    with Context(DEV="PYTHON"):
        assert ort.get_available_providers() == [cuda, cpu] and ort.get_device() == "GPU"
        assert ort.InferenceSession(model.SerializeToString(), providers=[cpu, cuda]).get_providers() == [cpu]
        session = ort.InferenceSession(model.SerializeToString(), providers=[(cuda, {"device_id": 1}), cpu])
        assert session.get_providers() == [cuda, cpu] and "PYTHON:1" in repr(session._runner)
        assert_same(session.run(None, feeds), by_onnxruntime(model, feeds))
        session.set_providers([cpu])
        assert session.get_providers() == [cpu] and "on CPU" in repr(session._runner)
