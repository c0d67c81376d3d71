"""onnxruntime's ops for hybrid language models, in which most layers keep a state of one size instead of a cache."""

from __future__ import annotations

import math
from typing import Any, Literal

from ...parse.graph import Value
from ...primitives.builder import Builder
from ...registry import op
from ...shapes.rules import same_shape
from ..cast import widen
from ..conv import causal_conv_shape
from ..lib.common import check_shape, in_float32
from ..lib.primitives import dtype_of
from ..linear_attention import Heads, linear_attention_shape
from .fused import DOMAIN


@op("CausalConvWithState", domain=DOMAIN, shape=causal_conv_shape)
def causal_conv(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value = None,
    past: Value = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    channels_last: int = 0,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
    state_length: Literal[0] = 0,
    state_channels_last: Literal[-1] = -1,
    state_update_capacity: Literal[0] = 0,
    input_channels: Literal[0] = 0,
    input_channel_offset: Literal[0] = 0,
) -> tuple[Value, ...]:
    """With `channels_last`, the channels may be several axes."""
    attrs: dict[str, Any] = dict(activation=activation, dilation=dilation, outputs=2)
    if not channels_last:
        return tuple(b.CausalConvWithState(x, w, bias, past, **attrs))
    batch, _, *channels = x.shape
    check_shape("past_state", past, [batch, None, *channels])

    def first(y: Value) -> Value:
        return b.Transpose(b.Reshape(y, [*y.shape[:2], math.prod(channels)], allowzero=1), perm=[0, 2, 1])

    results = b.CausalConvWithState(first(x), w, bias, None if past is None else first(past), **attrs)
    return tuple(
        b.Reshape(b.Transpose(y, perm=[0, 2, 1]), [batch, y.shape[2], *channels], allowzero=1) for y in results
    )


@op("LinearAttention", domain=DOMAIN, shape=linear_attention_shape)
def linear_attention(b: Builder, *inputs: Value, attrs: Heads, state_window: Literal[0] = 0) -> Value:
    return b.LinearAttention(*inputs, **vars(attrs), outputs=2)


@op("LinearAttentionGate", domain=DOMAIN)
@in_float32
def linear_attention_gate(b: Builder, x: Value, bias: Value, scale: Value, rate: Value = None) -> tuple[Value, ...]:
    check_shape("dt_bias", bias, x.shape[-1:])
    check_shape("decay_scale", scale, x.shape[-1:])
    check_shape("b", rate, x.shape)
    decay = b.Mul(b.Softplus(b.Add(x, bias)), scale)
    return (decay,) if rate is None else (decay, b.Sigmoid(rate))


@op("GatedRMSNorm", domain=DOMAIN, shape=same_shape)
@in_float32
def gated_rms_norm(
    b: Builder,
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    """Each run of as many elements as `scale` has is normalized alone."""
    check_shape("scale", scale, [None])
    check_shape("gate", gate, x.shape)
    if x.shape[-1] % scale.shape[0] != 0:
        raise ValueError(f"cannot split rows of {x.shape[-1]} elements into groups of {scale.shape[0]}")
    groups = [*x.shape[:-1], x.shape[-1] // scale.shape[0], scale.shape[0]]
    y = b.Normalize(b.Reshape(x, groups, allowzero=1), domain="onnxops", axes=[-1], epsilon=epsilon, center=0)
    gate = b.Reshape(b.Sigmoid(gate) if activation == "sigmoid" else b.Swish(gate), groups, allowzero=1)
    return b.Reshape(b.Mul(b.Mul(y, scale), gate), list(x.shape), allowzero=1)


@op(
    "GatedAdd",
    domain=DOMAIN,
    halves="exact",
    lacks={"gate_weight": lambda node: any(node.inputs[3:])},
    shape=same_shape,
)
def gated_add(b: Builder, x: Value, y: Value, gate: Value, gate_weight: Value = None) -> Value:
    """Its schema asks that the product be rounded, which a cast ensures."""
    check_shape("Y", y, x.shape)
    check_shape("gate", gate, [*x.shape[:-1], 1])
    return b.Add(x, b.cast(b.Mul(widen(y), widen(gate)), dtype_of(x)))
