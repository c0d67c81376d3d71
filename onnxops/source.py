"""Where a model comes from (a path, bytes, a file, a ModelProto, a URL or the Hugging Face Hub), and the cache."""
from __future__ import annotations

import hashlib
import io
import os
import posixpath
import re
import stat
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, BinaryIO

from . import limits
from .errors import InputError, ModelError, OnnxError, printable

TIMEOUT = 30  # seconds that a server may stay silent
_CHUNK = 1 << 20


@dataclass(frozen=True)
class Source:
    """A file on this machine, or its content."""
    path: Path | None = None
    content: bytes = field(default=b"", repr=False)  # where there is no path
    folder: Path | None = None  # where a local model's external data lies
    fetch: Callable[[str], Source] | None = None  # gets a remote model's external data, by its relative path
    downloaded: bool = False  # `path` is our copy of a URL

    def open(self) -> BinaryIO:
        if not self.path:
            return io.BytesIO(self.content)
        try:
            if not stat.S_ISREG(self.path.stat().st_mode):  # a pipe or a device could block, or never end
                raise ValueError("it is a folder" if self.path.is_dir() else "it is not a regular file")
            return self.path.open("rb")
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            raise ModelError(printable(f"cannot read {self.path}: {reason}")) from error

    def read(self) -> bytes:
        with self.open() as file:
            return file.read()

    def discard(self) -> None:
        """Drops a download that proved bad, so that the next load asks the server again."""
        if self.downloaded and self.path:
            with suppress(OSError):
                self.path.unlink()


def cache_root(cache: Any = None) -> Path | None:
    """The folder that `load`'s `cache` stands for, or None if there is to be no cache."""
    chosen = os.environ.get("ONNXOPS_CACHE") if cache is None or cache is True else cache
    if chosen is False or chosen == "0":
        return None
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    path = Path(os.path.expanduser(chosen or Path(os.environ.get("XDG_CACHE_HOME") or usual, "onnxops")))
    with suppress(OSError):  # the working folder may be gone
        return path.absolute()
    return None


def resolve(source: Any, cache_folder: Path | None = None) -> Source:
    """Makes any of `load`'s sources local. With no `cache_folder`, a URL is downloaded afresh."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        return _from_url(source, cache_folder)
    if isinstance(source, str) and source.startswith("hf://"):
        return _from_hub(source)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(source)).absolute()
        return Source(path, folder=path.parent)
    if isinstance(source, bytes | bytearray | memoryview):
        return Source(content=bytes(source))
    if getattr(getattr(source, "DESCRIPTOR", None), "name", None) == "ModelProto":
        try:
            return Source(content=source.SerializeToString())
        except Exception as error:  # its class depends on protobuf's backend
            raise ModelError(f"cannot serialise the ModelProto ({error}): if it is over 2 GB, save it with "
                             "external data and load the path") from error
    if hasattr(source, "read"):
        return _from_file(source)
    raise InputError(f"a source is a path, a URL, bytes, a binary file or a ModelProto, got {type(source).__name__}")


def _from_file(file: Any) -> Source:
    if isinstance(file, io.TextIOBase):
        raise InputError("the model's file is open as text: open it with mode 'rb'")
    try:
        content = bytes(file.read())
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise ModelError(f"cannot read the model's file: {printable(error)}") from error
    name = getattr(file, "name", None)
    on_disk = isinstance(name, str | bytes | os.PathLike) and os.path.isfile(name)
    return Source(content=content, folder=Path(os.fsdecode(name or "")).absolute().parent if on_disk else None)


def _from_url(url: str, cache_folder: Path | None) -> Source:
    def fetch(location: str) -> Source:
        from urllib.parse import quote, urljoin
        return _cached_download(urljoin(url, quote(location)), cache_folder)

    return replace(_cached_download(url, cache_folder), fetch=fetch)


def _cached_download(url: str, cache_folder: Path | None) -> Source:
    """A copy is named by its checksum, so that a damaged one is downloaded again."""
    if not cache_folder:
        return Source(content=_download(url))
    folder = Path(cache_folder, "downloads", hashlib.sha256(url.encode(errors="replace")).hexdigest()[:32]).absolute()
    with suppress(OSError):
        for path in folder.glob("*.bin"):
            if path.stem == _checksum(Source(path)):
                return Source(path, downloaded=True)
    fresh = Source(content=_download(url))
    path, partial = folder / f"{_checksum(fresh)}.bin", folder / f"{os.urandom(8).hex()}.part"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        partial.write_bytes(fresh.content)
        partial.replace(path)
    except OSError:  # a full or read-only cache costs only time
        with suppress(OSError):
            partial.unlink()
        return fresh
    return Source(path, downloaded=True)


def _checksum(source: Source) -> str:
    crc = 0
    with suppress(ModelError), source.open() as file:
        while chunk := file.read(_CHUNK):
            crc = zlib.crc32(chunk, crc)
        return f"{file.tell()}-{crc:08x}"
    return ""


def _download(url: str) -> bytes:
    from http.client import HTTPException
    from urllib.request import Request, urlopen
    content = io.BytesIO()
    try:
        with urlopen(Request(url, headers={"User-Agent": "onnxops"}), timeout=TIMEOUT) as response:
            promised = int(response.headers.get("Content-Length", 0))
            while chunk := response.read(_CHUNK):
                limits.check_allocation(max(promised, content.tell() + len(chunk)))
                content.write(chunk)
        if content.tell() < promised:
            raise ValueError(f"it was cut short at {content.tell():,} of {promised:,} bytes")
    except (OSError, HTTPException, ValueError, MemoryError) as error:
        shown = re.sub(r"(?<=//)[^/]*@|\?.*", "", url)  # passwords and signed queries stay out of logs
        raise ModelError(printable(f"cannot download {shown}: {error}")) from error
    return content.getvalue()


def _from_hub(address: str) -> Source:
    match = re.fullmatch(r"hf://([^/@]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/(.+)", address)
    if not match:
        raise InputError(f"expected hf://org/repo[@revision]/path/model.onnx, got {printable(address)}")
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise OnnxError("an hf:// source needs huggingface_hub, which the 'hub' extra installs") from error
    repo, revision, filename = match.groups()

    def download(name: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(repo_id=repo, filename=name, revision=revision)).absolute()
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = " ".join(str(error).split())
            raise ModelError(printable(f"cannot download {name} from {repo}: {reason}")) from error

    path = download(filename, revision and revision.replace("%2F", "/"))
    # The data must come from the model's own commit, even if the branch moves meanwhile.
    commit = next((p.name for p in path.parents if p.parent.name == "snapshots"), revision)
    return Source(path, folder=path.parent, fetch=lambda location: Source(
        download(posixpath.join(posixpath.dirname(filename), location), commit)))
