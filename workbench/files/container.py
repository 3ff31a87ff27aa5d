"""The zip around a saved lowering: its header, its limits, and writing it atomically."""

import contextlib
import hashlib
import json
import os
import secrets
import stat
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from workbench.errors import WorkbenchError, summarize
from workbench.execution.cache import free_bytes

FORMAT, VERSION = "aten-workbench", 1
MOST_JSON_BYTES = 2**28
_MOST_HEADER_BYTES = 2**16
_SHARD_BYTES = 2**26  # A shard is held in memory twice while it is written or read.
_HEADER, _CONTENT = "header.json", "content.json"
_ASK_AGAIN = "copy it again in binary mode, or have it saved again"
# What the zip, JSON, safetensors and torch readers raise on data that makes no sense.
_OF_BAD_DATA = (
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, safetensors.SafetensorError),
    *(ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError),
    ValueError,
)


class Contents(NamedTuple):
    """What a file holds: its JSON, and the flat byte tensors that this refers to by position."""

    data: dict[str, Any]
    blobs: Sequence[Tensor]


def as_path(path: object) -> Path:
    if not isinstance(path, (str, os.PathLike)) or "\0" in str(path):
        raise WorkbenchError(f"{path!r:.60} is not a path", 'name a file, such as "bug.wb"')
    return Path(path).expanduser()


def require_writable(path: object) -> Path:
    target = as_path(path)
    if os.path.exists(target) and not os.path.isfile(target):
        raise WorkbenchError(f"{target} is not a regular file", 'name one, such as "bug.wb"')
    if not os.path.isdir(target.parent):
        raise WorkbenchError(f"there is no folder {target.parent}", "make it first")
    return target


def write(target: Path, contents: Contents) -> None:
    """A reader finds the old file or the whole new one, whatever happens meanwhile."""
    text = json.dumps(contents.data, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MOST_JSON_BYTES:
        raise WorkbenchError(
            f"the graphs take {len(text):,} bytes of JSON, and the limit is {MOST_JSON_BYTES:,}",
            "save fewer stages, or the folder of lowering.reduce()",
        )
    header = {"format": FORMAT, "version": VERSION, "sha256": hashlib.sha256(text).hexdigest()}
    real = Path(os.path.realpath(target))
    partial = real.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if real.exists():  # A private file stays private.
                partial.chmod(stat.S_IMODE(real.stat().st_mode))
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(_HEADER, json.dumps(header))
                archive.writestr(_CONTENT, text, zipfile.ZIP_DEFLATED, 3)
                for number, shard in enumerate(_shards(contents.blobs)):
                    archive.writestr(f"tensors/{number}.safetensors", safetensors.torch.save(shard))
            file.flush()
            os.fsync(file.fileno())
        partial.replace(real)
    except OSError as error:
        raise WorkbenchError(
            f"cannot write {target}: {error.strerror}", "name a file in a folder you can write to"
        ) from error
    finally:
        partial.unlink(missing_ok=True)


def _shards(blobs: Sequence[Tensor]) -> Iterator[dict[str, Tensor]]:
    shard, size = dict[str, Tensor](), 0
    for number, blob in enumerate(blobs):
        # safetensors asks for the address, which would end the sharing of a copy-on-write weight.
        shard[str(number)] = blob.to("cpu", copy=True)
        size += blob.numel()
        if size >= _SHARD_BYTES or number == len(blobs) - 1:
            yield shard
            shard, size = {}, 0


@contextlib.contextmanager
def reading(path: Path) -> Iterator[Contents]:
    """Data that makes no sense, here or to the block inside, is reported as damage."""
    if not os.path.isfile(path):
        what = "is not a regular file" if os.path.exists(path) else "does not exist"
        raise WorkbenchError(f"{path} {what}", "name a file that lowering.save(path) wrote")
    try:
        file = path.open("rb")
    except OSError as error:
        raise WorkbenchError(f"cannot read {path}: {error.strerror}", "check its owner") from error
    try:
        with file:
            is_zip = file.read(2) == b"PK"
            if not is_zip:
                raise _foreign(path)
            with zipfile.ZipFile(file) as archive:
                contents = _read(archive, path)
        yield contents
    except _OF_BAD_DATA as error:
        raise WorkbenchError(
            f"{path} is cut short or damaged ({summarize(error, 160)})", _ASK_AGAIN
        ) from error


def _foreign(path: Path) -> WorkbenchError:
    return WorkbenchError(
        f"{path} is not a workbench file",
        "name one that lowering.save(path) wrote; a .pt2 file goes to wb.debug or wb.compare",
    )


def _read(archive: zipfile.ZipFile, path: Path) -> Contents:
    if _HEADER not in archive.namelist():
        raise _foreign(path)
    header = json.loads(_member(archive, _HEADER, _MOST_HEADER_BYTES))
    if not isinstance(header, dict) or header.get("format") != FORMAT:
        raise _foreign(path)
    if header["version"] > VERSION:
        raise WorkbenchError(
            f"{path} has format version {header['version']}, newer than this release's {VERSION}",
            "pip install --upgrade aten-workbench",
        )
    if header["version"] != VERSION:
        raise ValueError(f"there is no version {header['version']}")
    shards = [info for info in archive.infolist() if info.filename.endswith(".safetensors")]
    size, room = sum(info.file_size for info in shards), free_bytes(torch.device("cpu"))
    if size > room:
        raise WorkbenchError(
            f"{path} is too large: its tensors take {size:,} bytes, and {room:,} are free",
            "open it on a larger machine, or have it saved with weights=False",
        )
    text = _member(archive, _CONTENT, MOST_JSON_BYTES)
    if hashlib.sha256(text).hexdigest() != header["sha256"]:
        raise ValueError(f"{_CONTENT} has changed since it was saved")
    blobs: dict[int, Tensor] = {}
    for info in shards:
        shard = safetensors.torch.load(_member(archive, info.filename, room))
        # Only memory from torch's own allocator can be shared copy-on-write.
        blobs |= {int(name): blob.clone() for name, blob in shard.items()}
    return Contents(json.loads(text), [blobs[number] for number in range(len(blobs))])


def _member(archive: zipfile.ZipFile, name: str, limit: int) -> bytes:
    info = archive.getinfo(name)
    if info.file_size > limit:
        raise WorkbenchError(
            f"the file is too large: its {name} has {info.file_size:,} bytes, and the limit is "
            f"{limit:,}",
            "lowering.save writes no such file: have it saved again",
        )
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError(f"{name} is packed by an unknown method")
    with archive.open(info) as member:  # With a size, zipfile inflates no more than was declared.
        return member.read(info.file_size + 1)
