"""Prints docs/ops.md from the registry: python -m devtools.ops_table > docs/ops.md"""

import textwrap
from collections import defaultdict

from onnx import defs
from onnxruntime.capi._pybind_state import get_all_opkernel_def

from onnxops import ops  # noqa: F401
from onnxops.compiler import lower  # noqa: F401
from onnxops.compiler.trace.tracer import LOWERINGS
from onnxops.registry import OPS, Operators

NEWEST = 1 << 30
HEAD = """# Ops

`python -m devtools.ops_table > docs/ops.md` writes this page from the registry, and a test checks it.

Every op of ONNX's own domains runs in every version. "From" lists the opsets at which our function changes.

| how | meaning |
|---|---|
| Tensor | On the walk it is lazy tinygrad algebra, on any device. |
| kernel | Compiled to our C kernels, with sizes given at run time. Rare types and attributes are `generated`. |
| view | Compiled to strides, with no kernel. |
| generated | Compiled by tinygrad from the op's function, for one shape. numpy takes over after three shapes. |
| host | Runs in numpy or Python, between two compiled stages. |
| walk | Runs on tinygrad between two compiled stages. |
| body | Replaced at load by its ONNX function body. |

Loops, branches and sequences are compiled [where types and ranks stay the same](architecture.md#loops-and-branches).
Any op on a type that tinygrad lacks (float8, 6-bit, 4-bit, 2-bit, complex) runs on the host. So does one
on strings, unless it only moves them, compares them with constants, looks them up or picks labels: those are compiled,
on [integers that stand for the strings](architecture.md#strings-and-maps).
When gradients may be wanted, the walk keeps Compress, DFT, MaxRoiPool and Unique in tinygrad.
Any op whose inputs are all constant is computed once, and arithmetic on shapes launches no kernel.
`run.report().placement` says where the nodes of a call ran.

MoE and QMoE compute only the chosen experts, and have a kernel where their weights are initializers. Their schemas
leave the routing open, so it is onnxruntime's on a CPU: of equal scores the last wins, QMoE's softmax is over the
chosen experts whatever `normalize_routing_weights` says, and a negative share in `router_weights` counts as 0.
"""
MISSING = """\
`com.microsoft.nchwc` is missing as a whole. onnxruntime writes it when it optimises a file for one CPU, so load the
original model instead. BeamSearch, GreedySearch, Sampling and WhisperBeamSearch generate text inside the model: export
the decoder alone, and drive it with `run.stream`.

Some values of these attributes and inputs are missing too.

| op | attributes and inputs |
|---|---|"""


def how(domain, name):
    found = Operators().find(domain, name, NEWEST)
    if not found:
        return "body", "body"
    walk = "host" if found.prefers_host else "Tensor"
    if found.view or name == "Constant":
        return walk, "view"
    if found.function in LOWERINGS or found.symbolic and (not found.random or name == "Dropout"):
        return walk, "kernel up to 512 points, but host for a few long rows" if name == "DFT" else "kernel"
    if found.reruns:
        return walk, "walk"
    return walk, "host" if found.prefers_host or found.structural or found.random else "generated"


def missing():
    """What onnxruntime runs on a CPU and we do not."""
    theirs = {
        kernel.op_name
        for kernel in get_all_opkernel_def()
        if (kernel.domain, kernel.provider) == ("com.microsoft", "CPUExecutionProvider")
    }
    lacking = sorted(name for name in theirs if not Operators().find("com.microsoft", name, NEWEST))
    gaps = {name: one.gaps for (_, name), versions in OPS.items() for one in versions.values() if one.gaps}
    summary = (
        f"`load` names what a model needs of these in its `UnsupportedError`. Of the {len(theirs)} "
        f"`com.microsoft` ops that onnxruntime runs on a CPU, {len(lacking)} are missing: {', '.join(lacking)}."
    )
    return [
        "",
        "## Missing",
        "",
        *textwrap.wrap(summary, 120),
        "",
        MISSING,
        *(f"| {name} | {', '.join(features)} |" for name, features in sorted(gaps.items())),
    ]


def table():
    versions = defaultdict(set)
    for key, forms in OPS.items():
        versions[key].update(forms)
    for schema in defs.get_all_schemas():
        versions.setdefault((schema.domain, schema.name), set())
    lines = [HEAD.rstrip()]
    for domain in sorted({domain for domain, _ in versions} - {"onnxops"}):
        lines += ["", f"## {domain or 'ai.onnx'}", "", "| op | from | walk | compiled |", "|---|---|---|---|"]
        rows = [
            (name, ", ".join(map(str, sorted(versions[domain, name]))), *how(domain, name))
            for own, name in sorted(versions)
            if own == domain
        ]
        lines += [f"| {' | '.join(row)} |" for row in rows]
    return "\n".join([*lines, *missing()]) + "\n"


if __name__ == "__main__":
    print(table(), end="")
