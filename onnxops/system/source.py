"""Where a model comes from (a path, bytes, a file, a ModelProto, a URL or the Hugging Face Hub), and the cache."""

from __future__ import annotations

import io
import os
import posixpath
import re
from pathlib import Path
from typing import Any, BinaryIO

from ..errors import InputError, ModelError, OnnxError, printable, without_secrets
from . import caching
from .imports import importing
from .model_file import Source
from .platforms import HERE

CacheChoice = str | os.PathLike[str] | bool | None  # a folder, False for no cache, or else the default
_HUB_ADDRESS = r"hf://(?:(model|dataset|space)s/)?+([^/@:]+/[^/@]+)(?:@(refs/(?:pr|convert)/[^/]+|[^/]+))?/(.+)"


def cache_root(cache: CacheChoice = None) -> Path | None:
    """The folder that `load`'s `cache` stands for, or None if there is to be no cache."""
    chosen = os.environ.get("ONNXOPS_CACHE") if cache is None or cache is True else cache
    if chosen is False or chosen == "0":
        return None
    xdg = os.environ.get("XDG_CACHE_HOME", "")  # its specification says to ignore a relative path
    path = Path(os.path.expanduser(chosen or Path(xdg if os.path.isabs(xdg) else HERE.cache_folder(), "onnxops")))
    with caching.writing(path):  # the working folder may be gone
        return path.absolute()
    return None


def resolve(source: Any, cache_folder: Path | None = None) -> Source:
    """Makes any of `load`'s sources local. With no `cache_folder`, a URL is downloaded afresh."""
    if isinstance(source, Source):
        return source
    if isinstance(source, str) and source.lower().startswith(("http://", "https://")):
        with importing():
            from .remote import Remote
        return Remote(source, cache_folder).source()
    if isinstance(source, str) and source.startswith("hf://"):
        return _from_hub(source)
    if isinstance(source, str | os.PathLike):
        path = Path(os.fsdecode(model_in(source))).absolute()
        return Source(path, folder=path.parent)
    if isinstance(source, bytes | bytearray | memoryview):
        return Source(content=bytes(source), in_memory=True)
    if getattr(getattr(source, "DESCRIPTOR", None), "name", None) == "ModelProto":
        try:
            return Source(content=source.SerializeToString(), in_memory=True)
        except Exception as error:  # its class depends on protobuf's backend
            raise ModelError(
                f"cannot serialise the ModelProto ({error}): if it is over 2 GB, save it with "
                "external data and load the path"
            ) from error
    if hasattr(source, "read"):
        return _from_file(source)
    raise InputError(f"a source is a path, a URL, bytes, a binary file or a ModelProto, got {type(source).__name__}")


def model_in(source: Any) -> Any:
    """A folder's model; any other source as it is."""
    if not (isinstance(source, str | os.PathLike) and os.path.isdir(source)):
        return source
    folder = Path(os.fsdecode(source))
    models = sorted(folder.glob("model.onnx")) or sorted(folder.glob("*.onnx"))
    if len(models) != 1:
        raise ModelError(printable(f"{folder} is a folder with {len(models)} .onnx files: name the model's own file"))
    return models[0]


def _from_file(file: BinaryIO) -> Source:
    if isinstance(file, io.TextIOBase):
        raise InputError("the model's file is open as text: open it with mode 'rb'")
    try:
        content = bytes(file.read())
    except (OSError, ValueError, TypeError, EOFError) as error:
        raise ModelError(f"cannot read the model's file: {printable(error)}") from error
    name = getattr(file, "name", None)
    on_disk = isinstance(name, str | bytes | os.PathLike) and os.path.isfile(name)
    folder = Path(os.fsdecode(name or "")).absolute().parent if on_disk else None
    return Source(content=content, folder=folder, in_memory=True)


def _from_hub(address: str) -> Source:
    from urllib.parse import unquote

    if not (match := re.fullmatch(_HUB_ADDRESS, address)):
        raise InputError(
            "expected hf://[models/|datasets/|spaces/]org/repo[@revision]/path/model.onnx, got "
            + printable(without_secrets(address))
        )
    try:
        from huggingface_hub import hf_hub_download
    except ImportError as error:
        raise OnnxError("an hf:// source needs huggingface_hub, which the 'hub' extra installs") from error
    kind, repo, revision, filename = match.groups()
    revision, options = revision and unquote(revision), {"repo_type": kind} if kind else {}

    def download(name: str, revision: str | None) -> Path:
        try:
            return Path(hf_hub_download(repo_id=repo, filename=name, revision=revision, **options)).absolute()
        except Exception as error:  # the hub's client raises its HTTP library's errors too
            reason = " ".join(map(without_secrets, str(error).split()))
        # Raised out here, so that it has no chained error: theirs may quote a signed URL.
        raise ModelError(printable(f"cannot download {name.partition('?')[0]} from {repo}: {reason}"))

    path = download(filename, revision)
    # The data must come from the model's own commit, even if the branch moves meanwhile.
    snapshot = path.parents[min(len(Path(filename).parts), len(path.parents)) - 1]
    commit = snapshot.name if snapshot.parent.name == "snapshots" else revision
    return Source(
        path,
        folder=path.parent,
        fetch=lambda location: Source(download(posixpath.join(posixpath.dirname(filename), location), commit)),
    )
