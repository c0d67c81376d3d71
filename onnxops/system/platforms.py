"""All that differs between operating systems. `HERE` is this one; any of them can also be built for.

Loading it imports nothing else of ours, so the benchmark's worker can read it without the package.
"""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import mmap
import os
import platform
import stat
import struct
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

OBJECT, LIBRARY = "unit.o", "unit.so"  # a linker's input and output, in the folder that it runs in
_MAX_KEPT = 2000  # libraries in the temporary folder
_ACL = "system.posix_acl_access"
_MEMORY_FILE_SYSTEMS = (0x01021994, 0x858458F6, 0x958458F6)  # Linux's numbers for tmpfs, ramfs and hugetlbfs


class Unix:
    """Linux, and what the other systems have in common with it."""

    suffix, program_suffix = ".so", ""
    process_flags = 0  # `creationflags` for a compiler
    c_flags: Sequence[str] = ("-fPIC",)
    elf_flags: Sequence[str] = ()  # for tinygrad's kernels, which it loads by itself as ELF on every system
    _loads = itertools.count()

    def cache_folder(self) -> str:
        return "~/.cache"

    def link_command(self, clang: Sequence[str], folder: Path) -> list[str]:
        """`clang` is a program, or zig and its subcommand."""
        if len(clang) > 1:
            return [clang[0], "ld.lld", "-shared", OBJECT, "-o", LIBRARY]
        return [*clang, "-nostdlib", "-shared", OBJECT, "-o", LIBRARY]

    def load(self, binary: bytes) -> ctypes.CDLL:
        """In the first way that works, as a folder may be full, read-only or mounted noexec."""
        failures = []
        for way in self._ways_to_load():
            try:
                return way(binary)
            except OSError as error:
                failures.append(error)
        raise failures[0]

    def unload(self, handle: int) -> None:
        sys.modules["_ctypes"].dlclose(handle)

    def _ways_to_load(self) -> Iterator[Callable[[bytes], ctypes.CDLL]]:
        yield from (functools.partial(self._load_copy, folder) for folder in self._folders())
        if hasattr(ctypes.CDLL(None), "memfd_create"):  # conda's Pythons lack the one in `os`
            yield self._load_from_memory

    def _folders(self) -> list[str]:
        return list(filter(None, [os.environ.get("TMPDIR"), "/tmp", "/dev/shm", os.path.expanduser("~")]))

    def _load_copy(self, folder: str, binary: bytes) -> ctypes.CDLL:
        path = Path(folder, f"onnxops-{os.urandom(12).hex()}{self.suffix}")
        with open(path, "xb", opener=functools.partial(os.open, mode=0o600)) as file:
            try:
                file.write(binary)
                file.flush()
                return ctypes.CDLL(str(path))
            finally:
                path.unlink()

    def _load_from_memory(self, binary: bytes) -> ctypes.CDLL:
        """The loader would answer a path that it has seen with the earlier library, and descriptors are reused. So
        each load spells the path in its own way."""
        padding = f"{next(self._loads):b}".replace("0", "/").replace("1", "./")
        with open(self._memory_file(), "wb") as file:
            file.write(binary)
            file.flush()
            return ctypes.CDLL(f"/proc/self/fd/{padding}{file.fileno()}")

    def _memory_file(self) -> int:
        closed_on_exec = 1
        if (descriptor := ctypes.CDLL(None).memfd_create(b"onnxops", closed_on_exec)) < 0:
            raise OSError("memfd_create failed")
        return descriptor

    def private_memory(self, size: int) -> mmap.mmap:
        """Zeros that take memory only where they are written. A forked child has its own."""
        return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)

    def memory_sizes(self) -> list[int]:
        """The machine's memory and this process's limits on it, in bytes. One that is not positive is no limit."""
        import resource

        sizes = [resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA)]
        with suppress(ValueError, OSError):
            sizes.append(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"))
        return sizes

    def peak_memory(self) -> int:
        """Linux's `ru_maxrss` is a last resort: it carries over from the parent."""
        import resource

        with suppress(OSError, IndexError):
            return 1024 * int(Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()[0])
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

    def fast_cores(self) -> int:
        """The machine's physical performance cores, or 0 if no call tells."""
        return 0

    def run_code(self, code: bytes) -> int:
        """Calls a few bytes of machine code. The result is 0 where no memory may be made executable."""
        with suppress(OSError):
            with mmap.mmap(-1, len(code), mmap.MAP_PRIVATE, mmap.PROT_READ | mmap.PROT_WRITE | mmap.PROT_EXEC) as page:
                page.write(code)
                return ctypes.CFUNCTYPE(ctypes.c_uint32)(ctypes.addressof(ctypes.c_char.from_buffer(page)))()
        return 0

    def changed_ns(self, file: str | int, status: os.stat_result) -> int:
        """When a file last changed, even if its time of writing was then set back."""
        return status.st_ctime_ns

    def watch_mappings(self, descriptor: int) -> bool:
        """Makes the next write through any mapping change the file's times. Returns False if that cannot be done.

        Linux sets the times only at the first write to a clean page, so the pages are flushed. A file system in memory
        has no clean pages.
        """
        if sys.platform != "linux":
            return True
        with suppress(OSError):  # a read-only file system may refuse, and has nothing to flush
            os.fdatasync(descriptor)
        status = (ctypes.c_uint64 * 32)()  # struct statfs, which starts with the type
        return not ctypes.CDLL(None).fstatfs(descriptor, status) and status[0] not in _MEMORY_FILE_SYSTEMS

    def others_can_change(self, path: Path, is_parent: bool) -> bool:
        """Whether a user besides this one and root can. In a parent folder, they may add entries of their own."""
        status = path.lstat()
        if status.st_uid not in (0, os.geteuid()):
            return True
        if stat.S_ISLNK(status.st_mode) or is_parent and status.st_mode & stat.S_ISVTX:
            return False
        if status.st_mode & stat.S_IWOTH:
            return True
        return bool(status.st_mode & stat.S_IWGRP) and not (is_parent and _is_own_group(status.st_gid))

    def copy_access(self, path: Path, descriptor: int) -> None:
        """Gives an open file the owner, group, mode and access list of `path`. The group comes first, as the mode
        would otherwise open the file to another one."""
        status = path.stat()
        os.fchown(descriptor, -1, status.st_gid)
        if sys.platform == "linux":
            with suppress(OSError):  # one from the folder's defaults
                os.removexattr(descriptor, _ACL)
            with suppress(OSError):
                os.setxattr(descriptor, _ACL, os.getxattr(path, _ACL))
        os.fchmod(descriptor, status.st_mode & 0o777)
        os.fchown(descriptor, status.st_uid, -1)

    def open_replaceable(self, path: Path) -> BinaryIO:
        """For reading. It may be replaced or removed while it is open or mapped."""
        return open(path, "rb")

    def replace(self, draft: Path, path: Path) -> None:
        draft.replace(path)

    def is_closed_pipe(self, error: BaseException) -> bool:
        return isinstance(error, BrokenPipeError)


def _is_own_group(number: int) -> bool:
    """Many systems give each user a group of the same name, and make new folders writable by it."""
    import grp
    import pwd

    with suppress(KeyError):
        group, user = grp.getgrgid(number), pwd.getpwuid(os.geteuid()).pw_name
        return {group.gr_name, *group.gr_mem} == {user}
    return False


class _KeepsLibraries(Unix):
    """A system that scans each new library for malware, which is slow. Libraries therefore stay in the temporary
    folder, named by their content, so that a later start loads files that were scanned already."""

    def __init__(self, machine: str) -> None:
        self.machine, self._swept = machine, False  # x86_64 or aarch64

    def _kept(self, folder: Path, binary: bytes) -> Path:
        path = folder / f"{hashlib.sha256(binary).hexdigest()[:32]}{self.suffix}"
        with suppress(OSError):
            if path.read_bytes() == binary:
                return path
        self._sweep(folder)
        draft = folder / f"{os.urandom(16).hex()}.part"
        draft.write_bytes(binary)
        try:
            draft.replace(path)
        except OSError:  # it is in use, if another process has just written the same
            draft.unlink()
            if path.read_bytes() != binary:
                raise
        return path

    def _sweep(self, folder: Path) -> None:
        swept, self._swept = self._swept, True
        with suppress(OSError):
            entries = [] if swept else sorted(os.scandir(folder), key=lambda entry: -entry.stat().st_mtime)
            for entry in entries[_MAX_KEPT:]:
                with suppress(OSError):
                    os.unlink(entry)


class Mac(_KeepsLibraries):
    suffix = ".dylib"

    def __init__(self, machine: str) -> None:
        super().__init__(machine)
        self.c_flags = "-fPIC", f"--target={machine.replace('aarch64', 'arm64')}-apple-macos11"

    def cache_folder(self) -> str:
        return "~/Library/Caches"

    def fast_cores(self) -> int:
        count, size = ctypes.c_int(), ctypes.c_size_t(4)
        for name in b"hw.perflevel0.physicalcpu", b"hw.physicalcpu":
            if not ctypes.CDLL(None).sysctlbyname(name, ctypes.byref(count), ctypes.byref(size), None, None):
                return count.value
        return 0

    def link_command(self, clang: Sequence[str], folder: Path) -> list[str]:
        if len(clang) == 1:
            return [*clang, *self.c_flags, "-nostdlib", "-shared", OBJECT, "-lSystem", "-o", LIBRARY]
        caches = "--cache-dir", "zig", "--global-cache-dir", "zig"  # or it needs a writable home
        options = "-dynamic", "-lc", "-fno-compiler-rt", "-fno-ubsan-rt", "-fstrip", f"-femit-bin={LIBRARY}"
        return [clang[0], "build-lib", "-target", f"{self.machine}-macos.11.0", *caches, *options, OBJECT]

    def _ways_to_load(self) -> Iterator[Callable[[bytes], ctypes.CDLL]]:
        yield self._load_kept
        yield from super()._ways_to_load()

    def _load_kept(self, binary: bytes) -> ctypes.CDLL:
        folder = Path(self._folders()[0], f"onnxops-code-{os.getuid()}")
        folder.mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
        if status.st_uid != os.getuid() or status.st_mode & 0o077 or folder.is_symlink():
            raise PermissionError(f"{folder} is not this user's alone")
        return ctypes.CDLL(str(self._kept(folder, binary)))


class Windows(_KeepsLibraries):
    suffix, program_suffix = ".dll", ".exe"
    process_flags = 8  # DETACHED_PROCESS, or a program with no console shows one for each compile
    elf_flags = "-Xclang", "-fstack-clash-protection"  # the stack grows only a page at a time

    def __init__(self, machine: str) -> None:
        super().__init__(machine)
        # This flavour lays out structs and enums as Unix does, and calls nothing that the system's C library lacks.
        self.c_flags = (f"--target={machine}-unknown-windows-itanium",)

    def cache_folder(self) -> str:
        return os.environ.get("LOCALAPPDATA") or "~/AppData/Local"

    def link_command(self, clang: Sequence[str], folder: Path) -> list[str]:
        from .coff import import_library

        (folder / "imports.lib").write_bytes(import_library((folder / OBJECT).read_bytes()))
        inputs = OBJECT, "-wholearchive:imports.lib"  # whole, as it has no index
        linker = [clang[0], "lld-link"] if len(clang) > 1 else [str(Path(clang[0]).with_name("lld-link"))]
        return [*linker, "-dll", "-noentry", "-nodefaultlib", "-brepro", f"-out:{LIBRARY}", *inputs]

    def unload(self, handle: int) -> None:
        sys.modules["_ctypes"].FreeLibrary(handle)

    def _ways_to_load(self) -> Iterator[Callable[[bytes], ctypes.CDLL]]:
        for folder in filter(None, [*map(os.environ.get, ("TMPDIR", "TMP", "TEMP")), self.cache_folder()]):
            yield functools.partial(self._load_kept, Path(os.path.expanduser(folder), "onnxops-code").absolute())

    def _load_kept(self, folder: Path, binary: bytes) -> ctypes.CDLL:
        folder.mkdir(exist_ok=True)
        with _open_sharing(path := self._kept(folder, binary), _SHARE_READ) as file:  # now nobody can change it
            if file.read() != binary:
                raise PermissionError(f"{path} was changed by another program")
            return ctypes.CDLL(str(path))

    def private_memory(self, size: int) -> mmap.mmap:
        return mmap.mmap(-1, size)

    def memory_sizes(self) -> list[int]:
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX, which starts with its size
        _call("GlobalMemoryStatusEx", status)
        return [status[1]]

    def peak_memory(self) -> int:
        counters = (ctypes.c_uint64 * 9)()  # PROCESS_MEMORY_COUNTERS
        _call("K32GetProcessMemoryInfo", ctypes.c_void_p(-1), counters, ctypes.sizeof(counters))
        return counters[1]

    def fast_cores(self) -> int:
        ask, size = _kernel32().GetLogicalProcessorInformationEx, ctypes.c_uint32()
        ask(0, None, ctypes.byref(size))
        records = ctypes.create_string_buffer(size.value)
        return _count_fastest(records.raw) if ask(0, records, ctypes.byref(size)) else 0

    def run_code(self, code: bytes) -> int:
        allocate = _kernel32()["VirtualAlloc"]
        allocate.restype = ctypes.c_void_p
        address = allocate(None, ctypes.c_size_t(len(code)), 0x3000, 0x40)  # committed, and executable
        return ctypes.CFUNCTYPE(ctypes.c_uint32)(ctypes.memmove(address, code, len(code)))() if address else 0

    def changed_ns(self, file: str | int, status: os.stat_result) -> int:
        """`st_ctime` is the time of creation here."""
        if isinstance(file, str):
            with self.open_replaceable(Path(file)) as opened:
                return self.changed_ns(opened.fileno(), status)
        times = (ctypes.c_int64 * 5)()  # FILE_BASIC_INFO, in 100 ns since 1601
        handle = ctypes.c_void_p(_module("msvcrt").get_osfhandle(file))
        _call("GetFileInformationByHandleEx", handle, 0, times, ctypes.sizeof(times))
        return max(times[3] * 100 - 11_644_473_600 * 10**9, 0)  # FAT does not keep it

    def others_can_change(self, path: Path, is_parent: bool) -> bool:
        """Access lists are not read. A user's own folders are private by default."""
        return False

    def copy_access(self, path: Path, descriptor: int) -> None:
        """A new file takes its access list from its folder."""

    def open_replaceable(self, path: Path) -> BinaryIO:
        return _open_sharing(path, _SHARE_ALL)

    def replace(self, draft: Path, path: Path) -> None:
        """An open file cannot be replaced. One from `open_replaceable` can be renamed; a scanner soon lets go."""
        moved = []
        for pause in 0, 0.001, 0.01, 0.05, 0.1, 0.3, None:
            try:
                draft.replace(path)
                break
            except PermissionError:
                if pause is None or path.is_dir():
                    raise
                time.sleep(pause)
                with suppress(OSError):
                    if os.access(path, os.W_OK):
                        moved.append(path.rename(path.with_name(f"{os.urandom(16).hex()}.part")))
        for old in moved:
            with suppress(OSError):  # the cache's sweep takes it later
                old.unlink()

    def is_closed_pipe(self, error: BaseException) -> bool:
        invalid = isinstance(error, OSError) and error.errno == 22 and not error.filename  # EINVAL
        return invalid or super().is_closed_pipe(error)


_SHARE_READ, _SHARE_ALL = 1, 7


def _module(name: str) -> Any:
    """One that only Windows has, and whose types are unknown where they are checked."""
    return __import__(name)


@functools.cache
def _kernel32() -> ctypes.CDLL:
    return _module("ctypes").WinDLL("kernel32", use_last_error=True)


def _call(name: str, *arguments: object) -> int:
    result = _kernel32()[name](*arguments)  # an int will do, as a handle has 32 bits that count
    if result in (0, -1):
        raise _module("ctypes").WinError(_module("ctypes").get_last_error())
    return result


def _open_sharing(path: Path, sharing: int) -> BinaryIO:
    read, existing = ctypes.c_uint32(1 << 31), 3
    handle = _call("CreateFileW", str(path), read, sharing, None, existing, 0, None)
    return open(_module("msvcrt").open_osfhandle(handle, os.O_RDONLY), "rb")


def _count_fastest(records: bytes) -> int:
    """Each core has a SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX, with a class that is higher the faster it is."""
    classes = []
    while records:
        _relation, size, _flags, efficiency_class = struct.unpack_from("<IIBB", records)
        classes.append(efficiency_class)
        records = records[size:]
    return classes.count(max(classes, default=0))


def _here() -> Unix:
    if sys.platform == "win32":  # the machine's own name would be wrong for an x86 Python on an Arm laptop
        return Windows("aarch64" if "ARM64" in sys.version else "x86_64")
    if sys.platform == "darwin":
        return Mac(platform.machine().replace("arm64", "aarch64"))
    return Unix()


HERE = _here()
