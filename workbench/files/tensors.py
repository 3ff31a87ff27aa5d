"""Tensors as rows of JSON over byte blobs. Equal bytes are stored once, and sharing is kept."""

import re
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench._torch import symbols
from workbench.errors import WorkbenchError
from workbench.tensors.nested import is_jagged
from workbench.tensors.storage import Block, same_bytes, whole_storage
from workbench.tensors.values import dtype_name, is_plain

_CONSTANT_TYPES = (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)
CONSTANTS: dict[str, Any] = {
    dtype_name(v): v for v in vars(torch).values() if isinstance(v, _CONSTANT_TYPES)
}
_MOST_CANDIDATES = 8


class TensorWriter:
    """The tables of tensors and storages of a file that is being written."""

    def __init__(self, with_data: bool) -> None:
        self.tensors: list[dict[str, Any]] = []
        self.storages: list[dict[str, Any]] = []
        self.blobs: list[Tensor] = []
        self.symbols = symbols.SymbolWriter()
        self.with_data = with_data
        self._known: dict[int, tuple[Tensor, int]] = {}
        self._storage_rows: dict[int, int] = {}
        self._by_content: dict[Hashable, list[int]] = defaultdict(list)

    def tables(self) -> dict[str, Any]:
        symbols = self.symbols.table
        if not self.with_data:
            # A symbol that is no tensor's size stands for a number of the user's.
            sizes = set(re.findall(r"\w+", str([row.get("shape") for row in self.tensors])))
            symbols = {n: s if n in sizes else s | {"example": None} for n, s in symbols.items()}
        tables = {"tensors": self.tensors, "storages": self.storages, "symbols": symbols}
        return {"weights": self.with_data, **tables}

    def write(self, tensor: Tensor) -> int:
        if id(tensor) not in self._known:
            row = self._row(tensor)
            flags = {"parameter": isinstance(tensor, torch.nn.Parameter)}
            flags["requires_grad"] = tensor.requires_grad
            self.tensors.append(row | {key: True for key, is_set in flags.items() if is_set})
            self._known[id(tensor)] = tensor, len(self.tensors) - 1
        return self._known[id(tensor)][1]

    def _row(self, tensor: Tensor) -> dict[str, Any]:
        if is_plain(tensor) or is_describable(tensor):
            return self._dense(tensor)
        if not self.with_data:
            if tensor.is_nested:
                raise WorkbenchError(
                    "a nested tensor's sizes are data, which weights=False would leave out",
                    "save with the weights, or share lowering.to_html(path)",
                )
            return self._dense(torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        kind, parts, facts = _taken_apart(tensor.detach())
        return {
            "kind": kind,
            "parts": [None if p is None else self.write(p) for p in parts],
            **facts,
        }

    def _dense(self, tensor: Tensor) -> dict[str, Any]:
        size = self.symbols.write
        row = {
            "kind": "dense" if is_plain(tensor) else "fake",
            "storage": self._storage(tensor),
            "dtype": dtype_name(tensor.dtype),
            "shape": list(map(size, tensor.shape)),
            "strides": list(map(size, tensor.stride())),
            "offset": size(tensor.storage_offset()),
        }
        extras = {"conj": tensor.is_conj(), "neg": tensor.is_neg()}
        return row | {k: v for k, v in (extras | {"ragged": _torch.ragged_id(tensor)}).items() if v}

    def _storage(self, tensor: Tensor) -> int:
        key = _torch.storage_address(tensor)
        if key not in self._storage_rows:
            self._storage_rows[key] = len(self.storages)
            self._known.setdefault(-key, (tensor, -1))  # Or its address could be used again.
            size = self.symbols.write(_torch.storage_of(tensor).nbytes())
            row = {"device": str(tensor.device), "bytes": size}
            if is_plain(tensor) and self.with_data and not tensor.is_meta and size:
                row["blob"] = self._blob(Block(tensor))
            self.storages.append(row)
        return self._storage_rows[key]

    def _blob(self, block: Block) -> int:
        alike = self._by_content[block.size, block.fingerprint]
        for number in [*alike[:_MOST_CANDIDATES], *alike[_MOST_CANDIDATES:][-_MOST_CANDIDATES:]]:
            if same_bytes(self.blobs[number], block.data):
                return number
        alike.append(len(self.blobs))
        self.blobs.append(block.data)
        return alike[-1]


def is_describable(tensor: Tensor) -> bool:
    """Whether it is metadata that a shape and strides describe in full."""
    is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
    return isinstance(tensor, _torch.FakeTensor) and is_dense


def _taken_apart(tensor: Tensor) -> tuple[str, Sequence[Tensor | None], dict[str, Any]]:
    facts: dict[str, Any]
    if is_jagged(tensor):
        *parts, dim = _torch.jagged_parts(tensor)
        return "jagged", parts, {"dim": dim, "extent": _torch.jagged_extent(tensor)}
    if tensor.is_nested:
        return "nested", [whole_storage(tensor, tensor.dtype), *_torch.nested_parts(tensor)], {}
    if tensor.is_mkldnn:
        return "mkldnn", [tensor.to_dense()], {}
    if tensor.is_quantized and tensor.qscheme() == torch.per_tensor_affine:
        facts = {"scale": tensor.q_scale(), "zero_point": tensor.q_zero_point()}
        return "quantized", [tensor.int_repr()], facts
    if tensor.is_quantized:
        parts = [tensor.int_repr(), tensor.q_per_channel_scales()]
        facts = {"axis": tensor.q_per_channel_axis()}
        return "quantized", [*parts, tensor.q_per_channel_zero_points()], facts
    if tensor.layout == torch.strided:
        raise WorkbenchError(
            f"a {type(tensor).__name__} is a tensor subclass, whose code a file cannot hold",
            "pass weights=False, or unwrap it before tracing",
        )
    facts = {"layout": dtype_name(tensor.layout), "shape": list(tensor.shape)}
    return (
        "sparse",
        _torch.sparse_parts(tensor),
        facts | {"coalesced": tensor.is_sparse and tensor.is_coalesced()},
    )


def _held_bytes(tensor: Tensor) -> int:
    return int(_torch.storage_of(tensor).nbytes())


class TensorReader:
    """The tensors of a file, made when they are first asked for.

    Those of a device that this machine lacks go to the CPU, and those without data to `meta`.
    """

    def __init__(self, data: dict[str, Any], blobs: Sequence[Tensor]) -> None:
        self.symbols = symbols.SymbolReader(data["symbols"])
        self.absent_devices: set[str] = set()
        self._rows, self._storage_rows, self._blobs = data["tensors"], data["storages"], blobs
        self.with_data = data["weights"]
        self._tensors: dict[int, Tensor] = {}
        self._storages: dict[int, Tensor] = {}
        self._ragged: dict[int, Tensor] = {}

    def device(self, name: str) -> torch.device:
        device = torch.device(name)
        if not _torch.is_accelerator(device):
            return device
        present = torch.accelerator.current_accelerator(check_available=True)
        is_of_kind = present is not None and present.type == device.type
        if is_of_kind and (device.index or 0) < torch.accelerator.device_count():
            return device
        self.absent_devices.add(str(device))
        return torch.device("cpu")

    def read(self, number: int) -> Tensor:
        if number not in self._tensors:
            row = self._rows[number]
            tensor = self._dense(row) if "storage" in row else self._assembled(row)
            if row.get("parameter") and row["kind"] != "fake":
                tensor = torch.nn.Parameter(tensor, bool(row.get("requires_grad")))
            elif row.get("requires_grad"):
                tensor.requires_grad_()
            if "ragged" in row:
                _torch.share_ragged_size(tensor, self._ragged.setdefault(row["ragged"], tensor))
            self._tensors[number] = tensor
        return self._tensors[number]

    def _dense(self, row: dict[str, Any]) -> Tensor:
        size, dtype = self.symbols.read, CONSTANTS[row["dtype"]]
        offset, shape = size(row["offset"]), list(map(size, row["shape"]))
        strides, storage = list(map(size, row["strides"])), self._storage(row)
        if storage.is_meta:
            tensor = symbols.meta_view(storage, dtype, offset, shape, strides, self.symbols.mode)
        else:  # Unlike `set_`, `as_strided` refuses to reach past the storage.
            tensor = whole_storage(storage, dtype).as_strided(shape, strides, offset).detach()
        tensor = _torch.with_flags(tensor, bool(row.get("conj")), bool(row.get("neg")))
        if row["kind"] != "fake":
            return tensor
        device = self.device(self._storage_rows[row["storage"]]["device"])
        return _torch.FakeTensor(self.symbols.mode, tensor, device)

    def _storage(self, of: dict[str, Any]) -> Tensor:
        number = of["storage"]
        if number not in self._storages:
            row = self._storage_rows[number]
            size, device = self.symbols.read(row["bytes"]), self.device(row["device"])
            if "blob" in row:
                blob = self._blobs[row["blob"]]
                if blob.dtype != torch.uint8 or blob.shape != (size,):
                    raise ValueError(f"storage {number} has not the size that it should")
                data = _torch.copy_on_write(blob) if device.type == "cpu" else blob.to(device)
            elif of["kind"] != "fake" and self.with_data and device.type != "meta":
                if size:
                    raise ValueError(f"storage {number} has no data")
                data = torch.empty(0, dtype=torch.uint8, device=device)
            else:
                data = torch.empty(size, dtype=torch.uint8, device="meta")
            self._storages[number] = data
        return self._storages[number]

    def _assembled(self, row: dict[str, Any]) -> Tensor:
        parts: list[Any] = [None if part is None else self.read(part) for part in row["parts"]]
        if row["kind"] != "jagged" and any(p.nbytes > 2**20 + _held_bytes(p) for p in parts):
            raise ValueError("a tensor is far larger than its data")
        match row["kind"]:
            case "jagged":
                return _torch.jagged_from(*parts, dim=row["dim"], extent=row["extent"])
            case "nested":
                return _torch.nested_from(*parts)
            case "mkldnn":
                return parts[0].to_mkldnn()
            case "quantized" if "axis" in row:
                return _torch.per_channel_quantized(parts[0], parts[1], parts[2], row["axis"])
            case "quantized":
                return _torch.per_tensor_quantized(parts[0], row["scale"], row["zero_point"])
            case "sparse":
                layout = CONSTANTS[row["layout"]]
                return _torch.sparse_from(parts, row["shape"], layout, row["coalesced"])
        raise ValueError(f"there is no tensor of kind {row['kind']!r:.40}")
