"""Compares a model on another device with onnxruntime."""

from support import assert_same, by_onnxruntime


def agree(run, model, feeds, **tolerances):
    assert_same(list(run.arrays(feeds).values()), by_onnxruntime(model, feeds), **tolerances)
