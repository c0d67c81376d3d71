"""Makes the kernels of ONNX's node cases for GPUs that are not there. CUDA's are compiled by nvcc; Metal's and WGSL's
are rendered. Nothing runs, so no value is checked."""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

from tinygrad import Context, Device
from tinygrad.device import Compiler
from tinygrad.engine import realize
from tinygrad.runtime.ops_null import NullAllocator
from tinygrad.uop.ops import Ops

import onnxops
from onnxops.tensors.tiny import tensors

TARGETS = {"CUDA": "NULL:NVCC:sm_80", "METAL": "NULL:METAL:Apple9", "WGSL": "NULL:WGSL"}
BATCH = 200  # kernels in one run of nvcc, which spends most of its time on starting and on headers


class Made:
    """The programs that were launched on the GPU, and how many kernels went to the CPU instead."""

    def __init__(self):
        self.programs, self.on_cpu = [], 0

    @property
    def sources(self):
        return list(dict.fromkeys(program.src[2].arg for program in self.programs))

    def see(self, call):
        if call.src[0].op is not Ops.PROGRAM:
            return
        program, source = call.src[0], call.src[0].src[2].arg
        if program.arg.target.device == "CPU":
            self.on_cpu += 1
            return
        self.programs.append(program)
        assert program.arg.globals == tuple(range(len(call.src) - 1)), f"a graph would pass other buffers to:\n{source}"
        assert program.arg.target.renderer == "NVCC" or "double" not in source, f"there is no double for:\n{source}"


@contextlib.contextmanager
def pretending(target):
    """The device NULL stands for one of `TARGETS`, and every value on it reads as 0. Yields a `Made`."""
    made, compile_schedule = Made(), realize.compile_linear

    def compile_and_see(*args, **options):
        linear = compile_schedule(*args, **options)
        for call in linear.src:
            made.see(call)
        return linear

    def zeros(_, destination, source):
        destination[:] = bytes(len(destination))

    with (
        Context(DEV=TARGETS[target]),
        mock.patch("tinygrad.runtime.support.compiler_cuda.NVCCCompiler.compile", Compiler.compile),
        mock.patch("tinygrad.engine.realize.compile_linear", compile_and_see),
        mock.patch("tinygrad.engine.jit.compile_linear", compile_and_see),
        mock.patch.object(NullAllocator, "_copyout", zeros),
        mock.patch.object(tensors, "is_null", lambda _: False),
    ):
        device = Device["NULL"]
        with mock.patch.dict(sys.modules, {"tinygrad.runtime.ops_metal": mock.Mock(MetalCompiler=Compiler)}):
            assert device.renderer.target.renderer in TARGETS[target]  # it is made now, and kept
        yield made


def nvcc_errors(sources):
    """What nvcc says of each batch of `sources` that it cannot turn into machine code."""
    for start in range(0, len(sources), BATCH):
        bodies = [source.replace('extern "C" ', "") for source in sources[start : start + BATCH]]
        headers = {line for body in bodies for line in re.findall("^#include.*", body, re.M)}
        parts = [f"namespace kernel{number} {{\n{body}\n}}" for number, body in enumerate(bodies, start)]
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "all.cu").write_text("\n".join([*sorted(headers), *parts]))
            command = ["nvcc", "-arch=sm_80", "-cubin", "-w", "all.cu"]
            done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        if done.returncode:
            yield done.stdout + done.stderr


def chosen_cases(pattern, every):
    """Unless `every`, the first case for each op and set of types."""
    from devtools.conformance import load_suite

    found = {}
    for name, case in load_suite("node").items():
        graph = case.model.graph
        if re.search(pattern, name) and (every or "expanded" not in name):
            types = frozenset(info.type.tensor_type.elem_type for info in (*graph.input, *graph.output))
            found.setdefault(name if every else (tuple(node.op_type for node in graph.node), types), case)
    return list(found.values())


def sweep(target, cases):
    """Prints what fails or falls back, and returns the number of failures."""
    counts, sources, on_cpu = Counter(), {}, set()
    for case in cases:
        try:
            with pretending(target) as made:
                onnxops.load(case.model, device="NULL", cache=False).arrays(case.data_sets[0][0])
            counts["passed"] += 1
        except Exception as error:
            counts["failed"] += 1
            print(f"FAILED {case.name} ({target}): {type(error).__name__}: {str(error)[:300]}", flush=True)
        sources |= dict.fromkeys(made.sources)
        if made.on_cpu:
            on_cpu.add(case.name.removeprefix("test_"))
    errors = list(nvcc_errors(list(sources))) if target == "CUDA" else []
    print(*errors, sep="\n", end="")
    verdict = "rendered" if target != "CUDA" else "not all compiled" if errors else "compiled"
    print(f"{target}: {counts['passed']} of {len(cases)} cases, {len(sources)} kernels {verdict}")
    print(f"{target}: {len(on_cpu)} cases with kernels on the CPU: {' '.join(sorted(on_cpu))}", flush=True)
    return counts["failed"] + len(errors)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression that selects cases by name")
    parser.add_argument("--target", choices=TARGETS, action="append", help="default: all")
    parser.add_argument("--every", action="store_true", help="all cases, not one for each op and set of types")
    args = parser.parse_args()
    targets = args.target or list(TARGETS)
    if "CUDA" in targets and not shutil.which("nvcc"):
        parser.error("there is no nvcc on the PATH: install CUDA's compiler, or pass --target METAL --target WGSL")
    cases = chosen_cases(args.pattern, args.every)
    return 1 if not cases or sum(sweep(target, cases) for target in targets) else 0


if __name__ == "__main__":
    sys.exit(main())
