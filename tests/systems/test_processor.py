"""What onnxops makes of the CPU: its cores, AVX-VNNI, and a Python that is too narrow for it."""

import platform
import re
import struct
import sys
from pathlib import Path

import numpy as np
import pytest
from support import DEVICE, assert_same, by_onnxruntime, make_model, node, normal
from support.serving import python

import onnxops
from onnxops.compiler.build import build
from onnxops.runtime import native, target
from onnxops.runtime.units import Unit
from onnxops.system import limits, platforms, processor

linux = pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's files")
x86_linux = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="for x86 Linux")

# The siblings of each CPU, its capacity, and the list of Intel's performance cores.
SERVER = ["0,4", "1,5", "2,6", "3,7"] * 2, [], None
LAPTOP = ["0-1", "0-1", "2-3", "2-3", "4", "5", "6", "7"], [], "0-3"
BOARD = list("01234567"), [400] * 4 + [870] * 3 + [1024], None


@linux
@pytest.mark.parametrize(
    ("machine", "allowed", "quota", "want"),
    [
        (SERVER, range(8), 8, 4),
        (SERVER, [0, 1, 4], 8, 2),
        (SERVER, range(8), 3, 3),
        (LAPTOP, range(8), 8, 2),
        (LAPTOP, [5, 6, 7], 8, 3),
        (BOARD, range(8), 8, 4),
        (BOARD, [0, 1], 8, 2),
        (([], [], None), range(6), 8, 6),
    ],
)
def test_threads_default_to_physical_performance_cores(machine, allowed, quota, want, tmp_path, monkeypatch):
    siblings, capacities, performance = machine
    files = {f"system/cpu/cpu{cpu}/topology/thread_siblings_list": text for cpu, text in enumerate(siblings)}
    files |= {f"system/cpu/cpu{cpu}/cpu_capacity": capacity for cpu, capacity in enumerate(capacities)}
    for name, text in (files | ({"cpu_core/cpus": performance} if performance else {})).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(processor, "_DEVICES", tmp_path)
    monkeypatch.setattr(platform, "machine", lambda: "aarch64" if capacities else "x86_64")
    monkeypatch.setattr("os.sched_getaffinity", lambda _: set(allowed))
    monkeypatch.setattr(limits, "cpu_count", lambda: min(quota, len(allowed)))
    assert processor.default_threads() == want


def test_windows_counts_its_fastest_class_of_cores():
    records = b"".join(struct.pack("<IIBB38x", 0, 48, 1, kind) for kind in (1, 1, 0, 0, 0))
    assert (platforms._count_fastest(records), platforms._count_fastest(b"")) == (2, 0)


def test_this_machine_has_a_core():
    assert 1 <= processor.default_threads() <= limits.cpu_count()


@pytest.mark.skipif(target.family() != target.X86, reason="for x86")
def test_cpuid_runs():
    assert processor.cpuid(0x80000000, 0) > 0x80000000  # the highest extended leaf


@x86_linux
def test_cpuid_agrees_with_linux():
    described = dict(re.findall(r"^(.+?)\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.M))
    version = processor.cpuid(1, 0)
    assert (version >> 8 & 15) + (version >> 20 & 255) == int(described["cpu family"])
    if "avx_vnni" in described["flags"].split():  # an old Linux does not know the name
        assert "avx-vnni" in [each.name for each in target.available()]


@x86_linux
@pytest.mark.skipif(bool(DEVICE) or "avx2" not in [each.name for each in target.available()], reason="it needs AVX2")
def test_avx_vnni_kernels_are_right(monkeypatch):
    """They run as they were built. Where the CPU lacks the one instruction, avx_vnni.c emulates it."""
    rng, chosen = np.random.default_rng(0), next(each for each in target.X86 if each.name == "avx-vnni")
    w = rng.choice(np.int8([-128, 127, 3]), (70, 37))  # AVX2's 16-bit sums would saturate on these
    blocks = {"codes": rng.integers(0, 256, (37, 2, 16), np.uint8), "scales": normal(74)}
    nodes = [
        node("MatMulInteger", "q w", "exact"),
        node("MatMulNBits", "x codes scales", domain="com.microsoft", K=64, N=37, block_size=32, accuracy_level=4),
    ]
    feeds = [{"q": rng.choice(np.uint8([255, 254, 7]), (rows, 70)), "x": normal(rows, 64)} for rows in (1, 3, 40)]
    model = make_model(nodes, feeds[0], ["exact", "y"], {"w": w} | blocks, dynamic=True)
    emulator = native.Library(build(Unit(code=Path(__file__).with_name("avx_vnni.c").read_text()), chosen))
    monkeypatch.setattr(target, "best", lambda: chosen)
    run = onnxops.load(model)
    for one in feeds:
        emulator.handle.start()
        try:
            got = run.arrays(one)
        finally:
            emulated = emulator.handle.stop()
        assert emulated or chosen in target.available()
        assert_same(got["exact"], one["q"].astype(np.int32) @ w)
        assert_same(got["y"], by_onnxruntime(model, one)[1], atol=1e-3)


def test_a_32_bit_python_is_told_so():
    code = """if True:
        import sys
        sys.maxsize = 2**31 - 1
        try:
            import onnxops
        except ImportError as error:
            print(error)"""
    assert "needs a 64-bit Python" in python(code)
