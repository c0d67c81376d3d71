"""Runs tests as another system would, on x86 Linux: `python -m devtools.foreign SYSTEM [--slice | pytest arguments]`.

It takes that system's Python from conda-forge and its wheels from pip, into `.venv-SYSTEM`, and starts it in an
emulator. That shows what is right there, and nothing about speed.
"""

import argparse
import configparser
import os
import shutil
import struct
import subprocess
import sys
import tempfile
from pathlib import Path

from support.cases import save_models

from onnxops.system import compiler

ROOT = Path(__file__).resolve().parents[1]
PYTHON = "3.11"
WHOLE = [
    "tests/systems/test_elsewhere.py",
    "tests/systems/test_processor.py",
    "tests/models/test_cases.py",
    "tests/kernels",
    "tests/api/test_concurrency.py",
    "tests/store/test_cache.py",
    "tests/store/test_saved.py",
]
SLICE = [
    "tests/systems/test_elsewhere.py",
    "tests/models/test_cases.py::test_case[loop_state-compiled]",
    "tests/models/test_cases.py::test_case[int_div_mod-walk]",
    "tests/api/test_concurrency.py::test_the_bits_do_not_depend_on_the_threads",
    "tests/store/test_cache.py::test_writers_may_race",
]
INTEGER_PRODUCTS = "tests/kernels/test_kernels_quantized.py::test_integer_products_are_exact[host]"
FORKS = "qemu 7.2 aborts when the child of a process with threads starts a thread"


class System:
    """A subclass says how to fetch one system's Python, and how to start it."""

    programs: dict[str, str]  # that it needs here, each with Debian's packages for it
    conda_platform: str
    conda_packages: tuple[str, ...] = ()
    wheel_platforms: tuple[str, ...]
    wheels: tuple[str, ...] = ("pytest", "onnxruntime")  # beside the package's own requirements
    site_packages: str
    whole, slice = WHOLE, SLICE
    beyond: dict[str, str] = {}  # the tests that the emulator itself fails, with the reasons

    def __init__(self, folder):
        self.folder = folder

    def python(self):
        """The command that starts it."""
        raise NotImplementedError

    def environment(self):
        return {}

    def run(self, *arguments, **environment):
        """Its output comes through a pipe, as an emulator may not take our terminal or file."""
        with subprocess.Popen(
            [*self.python(), *arguments],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"} | self.environment() | environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ) as process:
            while output := process.stdout.read1():
                sys.stdout.buffer.write(output)
                sys.stdout.flush()
        return process.returncode

    def requirements(self):
        setup = configparser.ConfigParser()
        setup.read(ROOT / "setup.cfg")
        return [*filter(None, setup["options"]["install_requires"].splitlines()), *self.wheels]

    def set_up(self):
        for program, packages in self.programs.items():
            if not shutil.which(program):
                sys.exit(f"{program} is not installed. On Debian: apt-get install {packages}")
        conda = [f"python={PYTHON}", *self.conda_packages]
        marker, wanted = self.folder / "installed", repr([conda, self.requirements()])
        if marker.exists() and marker.read_text() == wanted:
            return
        if not shutil.which("micromamba"):
            sys.exit("micromamba is not installed. It fetches the other system's Python from conda-forge.")
        shutil.rmtree(self.folder, ignore_errors=True)
        create = ["micromamba", "create", "-qy", "--override-channels", "-c", "conda-forge", "-p", self.folder]
        subprocess.run([*create, "--platform", self.conda_platform, *conda], check=True)
        install = [sys.executable, "-m", "pip", "install", "-q", "--no-compile", "--only-binary=:all:"]
        install += [f"--python-version={PYTHON}", *(f"--platform={name}" for name in self.wheel_platforms)]
        subprocess.run([*install, "--target", self.folder / self.site_packages, *self.requirements()], check=True)
        marker.write_text(wanted)


def align_sections(program):
    """Moves each section of a Windows program to a page of the file. Wine then maps it, where it would read all of
    the compiler's 190 MB at each start."""
    old = program.read_bytes()
    [header] = struct.unpack_from("<I", old, 0x3C)
    count, optional_size = struct.unpack_from("<H12xH", old, header + 6)
    table = header + 24 + optional_size
    new = bytearray(old[: table + 40 * count])
    for entry in range(table, len(new), 40):
        address, size, offset = struct.unpack_from("<III", old, entry + 12)
        struct.pack_into("<I", new, entry + 20, address)
        new += bytes(address - len(new))
        new += old[offset : offset + size]
    program.write_bytes(new)


def without_address_randomisation():
    """A prefix for a command and its children. Wine needs the page at 0x7ffe0000, and Debian's has no preloader to
    reserve it. About one start in 7,000 finds Linux's randomly placed heap there, and fails with WinError 1359."""
    prefix = ["setarch", "--addr-no-randomize"]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:  # Docker refuses it by default
        print("Addresses stay random here, so Wine may now and then fail to start a process.", file=sys.stderr)
        return []
    return prefix


class Windows(System):
    programs = {"wine": "wine wine64", "setarch": "util-linux"}
    conda_platform = "win-64"
    wheel_platforms = ("win_amd64",)
    wheels = (*System.wheels, "colorama")  # pip reads pytest's conditions as for the system that it runs on
    site_packages = "Lib/site-packages"
    whole = [*WHOLE, "tests/systems/test_platforms.py", "tests/tools/test_cli.py"]
    slice = [*SLICE, "tests/systems/test_platforms.py"]

    def python(self):
        return [*without_address_randomisation(), "wine", self.folder / "python.exe"]

    def environment(self):
        return {
            "WINEPREFIX": str(self.folder / "wine"),
            "WINEDEBUG": "-all",
            "PYTHONPATH": f"Z:{ROOT}",  # with no drive, it would depend on a test's folder
            "PYTHONDONTWRITEBYTECODE": "",
            # No offer to download .NET or a browser, no menu entries, and Microsoft's C library in place of Wine's.
            "WINEDLLOVERRIDES": "mscoree,mshtml,winemenubuilder.exe=;ucrtbase=n,b",
        }

    def set_up(self):
        super().set_up()
        if not (self.folder / "wine").exists():
            align_sections(self.folder / self.site_packages / "ziglang/zig.exe")


class Arm(System):
    """A CPU with dot products, whose kernels are `neon-dot`."""

    cpu = "neoverse-n1"
    programs = {"qemu-aarch64": "qemu-user"}
    conda_platform = "linux-aarch64"
    conda_packages = ("sysroot_linux-aarch64=2.28", "libstdcxx")
    wheel_platforms = tuple(f"manylinux{tag}_aarch64" for tag in ("_2_28", "_2_27", "_2_26", "2014"))
    site_packages = f"lib/python{PYTHON}/site-packages"
    slice = [*SLICE[:-1], "tests/store/test_cache.py::test_no_cache_writes_nothing", INTEGER_PRODUCTS]
    beyond = {
        "tests/api/test_concurrency.py::test_a_model_works_in_forks_made_while_another_thread": FORKS,
        "tests/api/test_concurrency.py::test_an_idle_model_uses_no_cpu": FORKS,
        "tests/api/test_concurrency.py::test_memory_stays_flat[loads-200]": "it would measure the memory of qemu",
    }

    def python(self):
        return [self.folder / "bin/emulated"]

    def environment(self):
        return {"QEMU_CPU": self.cpu, "PYTHONDONTWRITEBYTECODE": ""}

    def requirements(self):
        return [each for each in super().requirements() if not each.startswith("ziglang")]

    def set_up(self):
        super().set_up()
        root, (python,) = self.folder / "aarch64-conda-linux-gnu/sysroot", self.python()
        lib, real, zig = self.folder / "lib", self.folder / f"bin/python{PYTHON}", compiler.clang()[0]
        if not python.exists():  # bytecode takes far longer to make under emulation
            subprocess.run([sys.executable, "-m", "compileall", "-qq", "-j0", "-x", "/tests?/|/autogen/|/pip/", lib])
        files = {
            # `-0` makes this script `sys.executable`, so that child processes are emulated too.
            python: f'#!/bin/sh\nexec qemu-aarch64 -0 "$0" -L "{root}" -E LD_LIBRARY_PATH="{lib}" "{real}" "$@"\n',
            # The compiler is not emulated: this machine's builds for Arm, in the place of Arm's own.
            self.folder / self.site_packages / "ziglang/__init__.py": "",
            self.folder / self.site_packages / "ziglang/zig": f"""#!/bin/bash
                [ "$1" = clang ] && set -- clang --target=aarch64-linux-gnu "${{@:2}}"
                exec "{zig}" "${{@/#-mcpu=native/-mcpu=$QEMU_CPU}}"
                """,
            # qemu looks for a file under `root` first. onnxruntime crashes on an x86's description.
            root / "proc/cpuinfo": "".join(
                f"processor\t: {cpu}\nCPU implementer\t: 0x41\nCPU architecture: 8\nCPU variant\t: 0x0\n"
                "CPU part\t: 0xd08\nCPU revision\t: 3\n\n"
                for cpu in range(os.cpu_count())
            ),
        }
        for path, text in files.items():
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            path.chmod(0o755)


class FirstArm(Arm):
    """ARMv8.0, as in a Raspberry Pi 4, whose kernels are `neon`. It traps on any later instruction."""

    cpu = "cortex-a72"
    whole = [name for name in WHOLE if not name.endswith(("cache.py", "saved.py"))]
    slice = ["tests/api/test_concurrency.py::test_the_bits_do_not_depend_on_the_threads", INTEGER_PRODUCTS]


SYSTEMS = {"windows": Windows, "arm": Arm, "arm-v8.0": FirstArm}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("system", choices=SYSTEMS)
    parser.add_argument("--slice", action="store_true", help="run a few tests of each kind")
    args, rest = parser.parse_known_args()
    system = SYSTEMS[args.system](ROOT / f".venv-{args.system.partition('-')[0]}")
    system.set_up()
    named = any(argument.startswith("tests") for argument in rest)
    tests = [] if named else system.slice if args.slice else system.whole
    with tempfile.TemporaryDirectory() as saved:
        save_models(Path(saved))
        report = Path(saved, "report.xml")
        options = "-p", "no:cacheprovider", f"--junitxml={report}", *(f"--deselect={name}" for name in system.beyond)
        for name, reason in system.beyond.items() if tests is system.whole else ():
            print(f"Left out, as {reason}: {name}")
        status = system.run("-m", "pytest", *options, *tests, *rest, TEST_SAVED=saved)
        return status if report.exists() else "pytest did not finish."  # Wine exits with 0 after a crash


if __name__ == "__main__":
    sys.exit(main())
