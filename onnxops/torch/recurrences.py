"""RNN, GRU and LSTM as torch's own, where they have its activations and no other feature."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from ..ops import recurrent
from ..ops.recurrent import Recurrence
from ..parse.graph import Value
from ..primitives.protocol import Function
from .forms import FORMS, are_floats


def _is_transformed(x: Tensor) -> bool:
    """torch's recurrences fail under `torch.vmap`, `torch.func.jvp` and `torch.compile`."""
    return torch._C._are_functorch_transforms_active() or is_fake(x) and not torch.compiler.is_exporting()


def _run(function: Function, order: Sequence[int], usual: list[str], given: list[Value], attrs: Recurrence) -> Value:
    """`order` lists ONNX's gates as torch wants them. `usual` are torch's activations."""
    x, w, r, bias, lengths, *initial = attrs.time_first(len(order), given)
    is_usual = [name.lower() for name in attrs.activations or ()] in ([], usual * attrs.ways)
    if not is_usual or attrs.clip is not None or lengths is not None or attrs.direction == "reverse":
        return NotImplemented
    if not are_floats(x, w, r, bias, *initial) or _is_transformed(x):
        return NotImplemented

    def reordered(gates: Tensor) -> Tensor:
        parts = gates.chunk(len(order))
        return torch.cat([parts[gate] for gate in order])

    ways, batch, hidden = attrs.ways, x.shape[1], r.shape[-1]
    matrices = (w, r) if bias is None else (w, r, *bias.chunk(2, dim=1))
    weights = [reordered(matrix[way]) for way in range(ways) for matrix in matrices]
    states = [x.new_zeros(ways, batch, hidden) if state is None else state.contiguous() for state in initial]
    training = torch.is_grad_enabled()  # cuDNN has no gradients otherwise
    state = states if len(states) > 1 else states[0]
    y, *last = function(x, state, weights, bias is not None, 1, 0.0, training, ways == 2, False)
    y = y.reshape(x.shape[0], batch, ways, hidden)
    if attrs.layout:
        return y.transpose(0, 1), *(state.transpose(0, 1) for state in last)
    return y.transpose(1, 2), *last


@FORMS.of(recurrent.rnn)
def rnn(*inputs: Value, attrs: Recurrence) -> Value:
    return _run(torch.rnn_tanh, [0], ["tanh"], list(inputs), attrs)


@FORMS.of(recurrent.gru)
def gru(*inputs: Value, attrs: Recurrence, linear_before_reset: int) -> Value:
    if not linear_before_reset:
        return NotImplemented
    return _run(torch.gru, [1, 0, 2], ["sigmoid", "tanh"], list(inputs), attrs)


@FORMS.of(recurrent.lstm)
def lstm(*inputs: Value, attrs: Recurrence, input_forget: int) -> Value:
    *others, peepholes = inputs
    if input_forget or peepholes is not None:
        return NotImplemented
    return _run(torch.lstm, [0, 2, 3, 1], ["sigmoid", "tanh", "tanh"], others, attrs)
