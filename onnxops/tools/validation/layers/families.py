"""What ops have in common, whichever exporter or library has named them."""

from __future__ import annotations

import functools
import re

# Names that ONNX and torch give to ops whose results are alike. A Gemm ends by adding its bias.
_FAMILIES = {
    "conv": "conv(olution|transpose|integer)?",
    "matmul": "matmul(nbits|integer)?|b?mm",
    "add": "add(mm)?|q?gemm|baddbmm",
    "batchnorm": ".*batchnorm.*",
    "layernorm": ".*layernorm.*",
    "softmax": "(safe)?softmax",
    "maxpool": ".*maxpool.*",
    "mean": ".*(average|avg)pool.*|(reduce)?mean",
    "sum": "(reduce)?sum",
    "clip": "relu|clip|clamp(min)?|hardtanh",
    "gelu": ".*gelu",
    "gather": "gather|embedding|index(select)?",
    "concat": "concat|cat",
    "resize": "resize|upsample.*",
    "pad": ".*pad(nd|[123]d)?",
    "transpose": "transpose|permute|t",
    "reshape": "reshape|flatten|(un)?squeeze|(unsafe)?view",
    "copy": "identity|cast|to(copy)?|clone|dropout|alias|detach|(de|dynamic)?quantizelinear",
}
MOVES = ("transpose", "reshape", "copy")
SELECTIONS = ("split", "slice", "gather")  # exporters and optimisers swap these for each other
# The families that exporters spell a larger op out with.
_PARTS = {
    "q?gemm|addmm|baddbmm": "matmul add",
    "(qlinear|fused|nhwc)conv": "conv add clip",
    "(conv|matmul)integer": "mul add",  # the scales and the bias
    ".*gelu": "div mul erf add tanh pow",
    ".*(layer|group|instance|rms)norm.*": "mean sub pow mul add sqrt rsqrt reciprocal div gather layernorm",
    "(log)?softmax": "reducemax sub exp sum div log softmax",
    ".*attention": "matmul add mul div softmax where concat split slice",
    "silu|swish|hardswish": "sigmoid hardsigmoid mul",
    "rsqrt": "sqrt div reciprocal",
}


@functools.cache
def family(op: str) -> str:
    plain = re.sub("^(qlinear|fused|nhwc)|_", "", op.lower())
    return next((name for name, pattern in _FAMILIES.items() if re.fullmatch(pattern, plain)), plain)


def parts_of(op: str) -> list[str]:
    plain = op.lower().replace("_", "")
    return next((parts.split() for pattern, parts in _PARTS.items() if re.fullmatch(pattern, plain)), [])


@functools.cache
def is_product(op: str) -> bool:
    return bool(re.search("conv|mm$|matmul|einsum|attention|lstm|gru|rnn|loop|scan|^if$", op.lower()))


def is_recurrent(op: str) -> bool:
    return op in ("LSTM", "GRU", "RNN")


def is_quantising(op: str) -> bool:
    """Whether it makes or reads quantised values."""
    return bool(re.search("[Qq]uantize|^Q[A-Z]|Integer|NBits|Bnb4", op))
