"""What differs between operating systems: linking, loading code, and replacing files that are in use."""

import ctypes
import functools
import mmap
import os
import re
import struct
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from support import FULL, assert_same, make_model, node
from support.kernels import DEFINES

import onnxops
from onnxops.compiler.build import build
from onnxops.runtime import native, target, units
from onnxops.system import files, limits, platforms
from onnxops.system.platforms import HERE, Mac, Windows

TARGETS = {"x86_64": "avx2", "aarch64": "neon-dot"}
MACH_CPUS, PE_CPUS = {"x86_64": 0x01000007, "aarch64": 0x0100000C}, {"x86_64": 0x8664, "aarch64": 0xAA64}
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="one system is enough, or it needs Linux's calls")


def target_for(machine):
    usual = next(each for each in (*target.X86, *target.ARM) if each.name == TARGETS[machine])
    return replace(usual, flags=(*usual.flags, *["-O0"] * (not FULL)))


@functools.cache
def returning(number):
    code = f'#include "kernel.h"\nEXPORT int number(void) {{ return {number}; }}'
    return build(units.Unit(code=code), target.best())


@linux_only
@pytest.mark.parametrize("machine", TARGETS)
def test_every_kernel_links_for_a_mac(machine):
    defines = DEFINES | {"integer": {"DOT": int(machine == "aarch64"), "SIGNED_DOT": int(machine == "aarch64")}}
    for path in units.KERNELS.glob("*.c"):
        for kernel in re.findall(r"^KERNEL\((\w+)", path.read_text(), re.M):
            unit = units.Unit.of(path.stem, kernel, **defines.get(kernel, defines.get(path.stem, {})))
            library = build(unit, target_for(machine), system=Mac(machine))
            magic, cpu, _, kind = struct.unpack_from("<4I", library)
            assert (magic, cpu, kind) == (0xFEEDFACF, MACH_CPUS[machine], 6) and b"_entry\0" in library, kernel


@linux_only
def test_linking_for_a_mac_needs_no_home_and_refuses_a_function_that_it_lacks(monkeypatch):
    for name in "HOME", "XDG_CACHE_HOME":
        monkeypatch.setenv(name, os.devnull)
    code = '#include "kernel.h"\nint NAME(void);\nEXPORT int entry(void) { return NAME(); }'
    for_mac = functools.partial(build, target=target_for("aarch64"), system=Mac("aarch64"))
    assert b"libSystem" in for_mac(units.Unit(code=code.replace("NAME", "sched_yield")))
    with pytest.raises(onnxops.OnnxError, match="sched_getcpu"):
        for_mac(units.Unit(code=code.replace("NAME", "sched_getcpu")))


@linux_only
@pytest.mark.parametrize("machine", TARGETS)
def test_the_runtime_links_for_windows(machine):
    library = build(units.RUNTIME, target_for(machine), system=Windows(machine))
    assert struct.unpack_from("<4sH", library, library[0x3C]) == (b"PE\0\0", PE_CPUS[machine])
    assert all(name in library for name in (b"run_plan", b"CreateThread", b"kernel32.dll", b"ucrtbase.dll"))


@linux_only
def test_code_loads_from_memory_where_no_folder_takes_it(monkeypatch, tmp_path):
    monkeypatch.setattr(HERE, "_folders", lambda: [str(tmp_path / "missing")])
    descriptors = os.listdir("/proc/self/fd")
    libraries = [native.Library(returning(number % 2)) for number in range(9)]
    assert [library.handle.number() for library in libraries] == [number % 2 for number in range(9)]
    assert "memfd:onnxops" in Path("/proc/self/maps").read_text() and os.listdir("/proc/self/fd") == descriptors
    monkeypatch.setattr(HERE, "_memory_file", lambda: open(tmp_path / "refused"))
    with pytest.raises(onnxops.OnnxError, match="missing.*set TMPDIR"):
        native.Library(returning(0))


@pytest.fixture
def scanning(monkeypatch, tmp_path):
    """Makes a system that keeps its libraries, as at a new start. A Mac's way works on Linux too."""
    returning(0), returning(1)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return lambda: (Windows if sys.platform == "win32" else Mac)("x86_64")


def number_from(system, binary):
    library = system.load(binary)
    number = library.number()
    system.unload(library._handle)
    return number


def test_a_later_start_writes_no_library_unless_one_is_damaged(scanning, tmp_path):
    assert number_from(scanning(), returning(1)) == 1
    [path] = tmp_path.glob("onnxops-code*/*")
    os.utime(path, (1e9, 1e9))
    assert number_from(scanning(), returning(1)) == 1 and path.stat().st_mtime == 1e9
    path.write_bytes(returning(0))
    assert number_from(scanning(), returning(1)) == 1 and list(path.parent.iterdir()) == [path]


def test_kept_libraries_are_bounded(scanning, tmp_path, monkeypatch):
    monkeypatch.setattr(platforms, "_MAX_KEPT", 0)
    assert [number_from(scanning(), returning(number)) for number in (0, 1)] == [0, 1]
    assert [path.read_bytes() for path in tmp_path.glob("onnxops-code*/*")] == [returning(1)]


@pytest.mark.skipif(sys.platform == "win32", reason="there a library is locked while it is checked and loaded")
def test_no_library_is_kept_where_others_may_write(scanning, tmp_path):
    (folder := tmp_path / f"onnxops-code-{os.getuid()}").mkdir()
    folder.chmod(0o777)
    assert number_from(scanning(), returning(1)) == 1 and list(tmp_path.rglob("*")) == [folder]


def test_a_mapped_file_can_be_replaced(tmp_path):
    (path := tmp_path / "file").write_bytes(b"old")
    with HERE.open_replaceable(path) as file:
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    with mapped:
        with files.replacing(path) as file:
            file.write(b"new")
        assert (mapped[:], path.read_bytes()) == (b"old", b"new")


def test_the_memory_is_known():
    assert 1 << 20 < HERE.peak_memory() < limits.memory() < 1 << 48


def test_a_kernel_may_have_a_large_frame_and_call_the_c_library():
    code = """#include "scalar.h"
    EXPORT double f(double x) {
      volatile double far[20000];
      far[0] = sin_d(x) + cos_d(x) + log_d(x) + erf_d(x) + softplus_d(x) + gelu_d(x) + modulo(x, 2) + sin_f(x);
      return far[0];
    }"""
    library = native.Library(build(units.Unit(code=code), target.PORTABLE))
    function = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)(library.address("f"))
    assert function(9) == pytest.approx(2 * np.sin(9) + np.cos(9) + np.log(9) + 1 + np.log1p(np.exp(9)) + 9 + 1)


def test_generated_kernels_keep_all_64_bits():
    x = np.array([1, -3, 2**40 + 5], np.int64)
    run = onnxops.load(
        make_model([node("Wide", "x", domain="test")], {"x": x}), ops={"Wide": lambda x: (x * 2**20 + 1) // 3}
    )
    assert_same(run.arrays([x])["y"], (x * 2**20 + 1) // 3)
    assert run.report().kernels[0].name.startswith("tinygrad")
