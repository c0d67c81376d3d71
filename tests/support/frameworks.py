"""Runs a model through `convert`, from a list of arrays to a list of arrays."""

import numpy as np

import onnxops
from onnxops.ops.lib.primitives import to_host


def in_torch(model, wrap=lambda module: module):
    import torch

    from onnxops.torch.tensors import copied

    torch.manual_seed(0)
    module = onnxops.torch.convert(model)
    run = wrap(module)

    def call(inputs):
        results = run(*copied(list(inputs), None))
        return to_host(list(results) if isinstance(results, tuple) else [results])

    return call


def in_jax(model, wrap=lambda apply: apply, x64=True):
    import jax

    def to_jax(value):
        if isinstance(value, list):
            return list(map(to_jax, value))
        return jax.numpy.asarray(value) if isinstance(value, np.ndarray) and value.dtype.kind in "biuf" else value

    with jax.enable_x64(x64):
        apply, params = onnxops.jax.convert(model)
    run = wrap(lambda params, inputs: list(apply(params, inputs, key=jax.random.key(0)).values()))

    def call(inputs):
        with jax.enable_x64(x64):
            return to_host(run(params, to_jax(list(inputs))))

    return call


CONVERTERS = {"torch": in_torch, "jax": in_jax}
