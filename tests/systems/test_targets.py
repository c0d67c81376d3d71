"""The kernels on other instruction sets, and between unreadable pages: see support/harness.py."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support import DEVICE, FULL
from support.kernels import DEFINES

import onnxops
from onnxops.compiler.build import build
from onnxops.runtime import target, units

KERNEL_TESTS = sorted(map(str, Path(__file__).parents[1].glob("kernels/test_*.py")))
FOREIGN = {"avx512-vnni": "x86_64-linux-gnu", "neon-dot": "aarch64-linux-gnu"}
pytestmark = [pytest.mark.slow, pytest.mark.skipif(bool(DEVICE), reason="the kernels are the CPU's")]


TARGETS = [each.name for each in target.available() if each.name != "avx-vnni"]  # see test_processor.py
TARGETS += ["wide"] * ("avx512" not in TARGETS)


@pytest.mark.parametrize("name", TARGETS)
def test_the_kernels_stay_within_their_buffers(name):
    """Optimising is most of the time. By default only the best target has it, whose code the other tests share."""
    settings = {
        "TEST_TARGET": name,
        "TEST_GUARD": ("after", "before")[TARGETS.index(name) % 2],
        "TEST_OPT": "" if FULL or name == TARGETS[0] else "0",
        "TEST_CACHE": os.environ["ONNXOPS_CACHE"],
    }
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *KERNEL_TESTS],
        text=True,
        capture_output=True,
        env=os.environ | settings,
    )
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[:4000]


@pytest.mark.parametrize("name", FOREIGN)
def test_the_kernels_build_for_other_machines(name):
    usual = next(each for each in (*target.X86, *target.ARM) if each.name == name)
    foreign = replace(usual, flags=(*usual.flags, f"--target={FOREIGN[name]}", *["-O0"] * (not FULL)))
    dot = {"DOT": 1, "SIGNED_DOT": int(name == "neon-dot")}
    defines = DEFINES | {"integer": dot, "integer_depthwise": dot | {"TERMS": 4}}
    for path in units.KERNELS.glob("*.c"):
        for kernel in re.findall(r"^KERNEL\((\w+)", path.read_text(), re.M):
            unit = units.Unit.of(path.stem, kernel, **defines.get(kernel, defines.get(path.stem, {})))
            assert build(unit, foreign, link=False).startswith(b"\x7fELF"), kernel
    for unit in units.Unit.of("matmul", DOUBLES=1), units.Unit("requantize"):
        assert build(unit, foreign, link=False).startswith(b"\x7fELF")


def test_arguments_that_do_not_fit_a_kernels_struct_fail_the_build():
    right = ((".size", "INTEGER"), (".x", "POINTER"), (".scale", "POINTER"), (".zero", "POINTER"))
    unit = units.Unit.of("quantize", "choose_scale")
    assert build(replace(unit, layout=right), target.best())
    for wrong in (
        right[:3],
        (*right[:2], *right[:1:-1]),
        ((".size", "REAL"), *right[1:]),
        (*right[:3], (".one", "POINTER")),
    ):
        with pytest.raises(onnxops.OnnxError, match="Python passes|no member"):
            build(replace(unit, layout=wrong), target.best())
