"""The zip around a saved lowering: its header, and the limits on what it may unpack to."""

import contextlib
import hashlib
import json
import os
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from workbench import paths
from workbench.errors import WorkbenchError, summarize
from workbench.execution.cache import free_bytes
from workbench.files.migration import from_version_1

FORMAT, VERSION = "aten-workbench", 2
MOST_JSON_BYTES = 2**28
_MOST_HEADER_BYTES = 2**16
# Opening takes time and memory in proportion to a file's size. Graphs pack by 5 to 40 times.
_FREE_BYTES, _MOST_RATIO = 2**23, 100
_SHARD_BYTES = 2**26  # A shard is held in memory twice while it is written or read.
_HEADER, _CONTENT = "header.json", "content.json"
_WHAT = "a .wb file"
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


def is_workbench_file(path: Path) -> bool:
    """Whether it begins as one does, so that a file that was cut short counts too."""
    with path.open("rb") as file:
        start = file.read(30 + len(_HEADER))  # The name of a zip's first member follows 30 bytes.
    return start.startswith(b"PK") and start.endswith(_HEADER.encode())


def require_writable(path: object) -> Path:
    return paths.require_writable(path, is_workbench_file, _WHAT)


def write(target: Path, contents: Contents) -> None:
    """Write the zip. A reader finds the old file or the whole new one, whatever happens."""
    text = json.dumps(contents.data, separators=(",", ":"), allow_nan=False).encode()
    if len(text) > MOST_JSON_BYTES:
        raise WorkbenchError(
            f"the graphs take {len(text):,} bytes of JSON, and the limit is {MOST_JSON_BYTES:,}",
            "save fewer stages, or the folder of lowering.reduce()",
        )
    header = {"format": FORMAT, "version": VERSION, "sha256": hashlib.sha256(text).hexdigest()}
    packing = zipfile.ZIP_DEFLATED
    if len(text) > _FREE_BYTES and len(text) > _most_bytes(len(zlib.compress(text, 3))):
        packing = zipfile.ZIP_STORED  # `reading` refuses a file that unpacks to so much.
    with (
        paths.atomic_write(target, is_workbench_file, _WHAT) as file,
        zipfile.ZipFile(file, "w") as archive,
    ):
        # A ZipInfo has no date, so the same lowering gives the same bytes.
        archive.writestr(zipfile.ZipInfo(_HEADER), json.dumps(header))
        archive.writestr(zipfile.ZipInfo(_CONTENT), text, packing, 3)
        for number, shard in enumerate(_shards(contents.blobs)):
            name = f"tensors/{number}.safetensors"
            archive.writestr(zipfile.ZipInfo(name), safetensors.torch.save(shard))


def _most_bytes(packed: int) -> int:
    return _FREE_BYTES + _MOST_RATIO * packed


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
            if file.read(2) != b"PK":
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
    if header["version"] not in (1, VERSION):
        raise ValueError(f"there is no version {header['version']}")
    packed, unpacked = path.stat().st_size, sum(info.file_size for info in archive.infolist())
    if unpacked > _most_bytes(packed):
        raise WorkbenchError(
            f"{path} is too large: its {packed:,} bytes unpack to {unpacked:,}, and the limit is "
            f"{_most_bytes(packed):,}",
            "if you trust it, unzip it and zip it again without compression",
        )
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
    data = json.loads(text)
    data = from_version_1(data) if header["version"] == 1 else data
    return Contents(data, [blobs[number] for number in range(len(blobs))])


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
