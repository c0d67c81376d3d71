"""RNN, GRU and LSTM, against onnxruntime."""

import numpy as np
import pytest
from support import by_onnxruntime, check, check_op, make_model, node, normal
from tinygrad import Tensor

import onnxops

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op, ways):
    size = GATES[op] * 4
    return [normal(ways, size, 3) / 2, normal(ways, size, 4) / 2, normal(ways, 2 * size) / 2]


@pytest.mark.parametrize("seed", range(3))
def test_against_onnxruntime(seed):
    rng, op = np.random.default_rng(seed), list(GATES)[seed % 3]
    direction = ("bidirectional", "reverse", "forward")[(seed + seed // 3) % 3]
    ways, each = 1 + (direction == "bidirectional"), 1 + seed % 3
    names = rng.choice(
        [
            "Relu",
            "Tanh",
            "Sigmoid",
            "Affine",
            "LeakyRelu",
            "ThresholdedRelu",
            "ScaledTanh",
            "HardSigmoid",
            "Elu",
            "Softsign",
            "Softplus",
        ],
        ways * each,
    )
    attrs = {
        "activations": names.tolist(),
        "activation_alpha": rng.uniform(0.2, 0.9, 6).tolist(),
        "activation_beta": rng.uniform(0.2, 0.9, 6).tolist(),
        "clip": 1.5,
    }
    inputs = [normal(3, 3, 3), *weights(op, ways), np.int32([2, 3, 0]), normal(ways, 3, 4)]
    if op == "LSTM":
        inputs += [normal(ways, 3, 4, seed=1), normal(ways, 12, seed=1)]
    if op != "RNN":
        attrs["input_forget" if op == "LSTM" else "linear_before_reset"] = int(rng.integers(2))
    check_op(
        op,
        *inputs,
        outputs=2 + (op == "LSTM"),
        hidden_size=4,
        direction=direction,
        opset=int(rng.choice([7, 14, 22])),
        place="host",
        **attrs,
    )


@pytest.mark.thorough
def test_batch_first_layout_over_many_steps():
    def transposed(model, feeds):  # onnxruntime lacks this layout
        feeds = feeds | {name: feeds[name].swapaxes(0, 1) for name in ("x0", "x5")}
        plain = node("RNN", model.graph.node[0].input, "y h", hidden_size=4, direction="reverse")
        y, h = by_onnxruntime(make_model([plain], feeds, ["y", "h"]), feeds)
        return y.transpose(2, 0, 1, 3), h.swapaxes(0, 1)

    check_op(
        "RNN",
        normal(2, 19, 3),
        *weights("RNN", 1),
        None,
        normal(2, 1, 4),
        outputs=2,
        hidden_size=4,
        layout=1,
        direction="reverse",
        oracle=transposed,
        place="host",
    )


def test_no_steps_leave_the_state_as_it_was():
    h = normal(1, 2, 4)
    check_op(
        "GRU", normal(0, 2, 3), *weights("GRU", 1), None, h, outputs=2, oracle=[normal(0, 1, 2, 4), h], place="host"
    )


def test_gradients_flow_through_every_step():
    x = Tensor(np.ones((3, 1, 1), np.float32), device="CPU")
    model = make_model(
        [node("RNN", "x w r", ["", "y"], activations=["Relu"])],
        {"x": x.numpy()},
        weights={"w": np.float32([[[1]]]), "r": np.float32([[[2]]])},
    )
    (gradient,) = onnxops.load(model)({"x": x})["y"].sum().gradient(x)
    assert gradient.numpy().ravel().tolist() == [4, 2, 1]


@pytest.mark.parametrize(
    "lengths, attrs, cause",
    [([3, 1], {}, "sequence length"), ([1, 1], {"hidden_size": 5}, "W"), ([1, 1], {"activations": ["Nope"]}, "Nope")],
)
def test_bad_values_are_named(lengths, attrs, cause):
    with pytest.raises(onnxops.NodeError, match=cause):
        check_op("RNN", normal(2, 2, 3), *weights("RNN", 1), np.int32(lengths), oracle=[], **attrs)


@pytest.mark.parametrize(
    ("direction", "activations"), [("forward", ["Tanh"]), ("reverse", ["Relu"]), ("bidirectional", ["Tanh", "Tanh"])]
)
def test_a_plain_rnn_compiles_once_for_all_lengths(direction, activations):
    ways = len(activations)
    weights = {"w": normal(ways, 19, 3), "r": normal(ways, 19, 19) / 8, "b": normal(ways, 38)}
    feeds = [
        {
            "x": normal(steps, batch, 3),
            "lengths": np.arange(batch, dtype=np.int32) % steps + 1,
            "h": normal(ways, batch, 19),
        }
        for steps, batch in [(4, 2), (1, 1), (9, 30)]
    ]
    rnn = node("RNN", "x w r b lengths h", "y last", hidden_size=19, direction=direction, activations=activations)
    run = check(make_model([rnn], feeds[0], ["y", "last"], weights, dynamic=True), *feeds, paths=["compiled"])
    assert run.report().compiles == 1
