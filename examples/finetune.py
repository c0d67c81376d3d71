"""Fine-tunes an ONNX model with a tinygrad optimiser, then serves the new weights on the compiled path."""

import numpy as np
import onnx.parser
from onnx import numpy_helper
from tinygrad import Context, Tensor, TinyJit
from tinygrad.nn.optim import Adam

import onnxops

rng = np.random.default_rng(0)
model = onnx.parser.parse_model("""
    <ir_version: 10, opset_import: ["": 21]>
    net (float[rows, 2] points) => (float[rows, 1] height) {
        sums = Gemm(points, w1, b1)
        hidden = Relu(sums)
        height = Gemm(hidden, w2, b2)
    }""")
for name, shape in {"w1": (2, 16), "b1": (16,), "w2": (16, 1), "b2": (1,)}.items():
    model.graph.initializer.append(numpy_helper.from_array(rng.normal(0, 0.5, shape).astype(np.float32), name))
points = rng.uniform(-1, 1, (64, 2)).astype(np.float32)
heights = points[:, :1] * points[:, 1:]  # a saddle

run = onnxops.load(model, device="CPU")


def compiled_loss() -> float:
    return float(np.mean((run.arrays({"points": points})["height"] - heights) ** 2))


@TinyJit
def step(x: Tensor, target: Tensor) -> Tensor:
    optimiser.zero_grad()
    loss = (run({"points": x})["height"] - target).square().mean()  # given Tensors, the model stays lazy
    loss.backward()
    return loss.realize(*optimiser.schedule_step())


print(f"compiled path, before: loss {compiled_loss():.5f}")
with Context(DEV="CPU", TRAINING=1):
    optimiser = Adam(list(run.weights.values()), lr=0.02)
    x, target = Tensor(points), Tensor(heights)
    for number in range(201):
        loss = step(x, target).item()
        if number % 50 == 0:
            print(f"step {number}: loss {loss:.5f}")
print(f"compiled path, after: loss {compiled_loss():.5f}")
