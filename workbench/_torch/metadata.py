"""A node's metadata from its real value, with no fake kernel run."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.passes.shape_prop import _extract_tensor_metadata


class Describer:
    """A maker of one graph's metadata. Tensors that share a storage get fakes that share one."""

    def __init__(self) -> None:
        self._mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        self._storages: dict[int, torch.UntypedStorage] = {}

    def meta(self, value: Tensor | list[Tensor | None]) -> dict[str, Any]:
        if not isinstance(value, Tensor):
            return {"val": [item if item is None else self._fake(item) for item in value]}
        return {"val": self._fake(value), "tensor_meta": _extract_tensor_metadata(value)}

    def _fake(self, real: Tensor) -> FakeTensor:
        own = real.untyped_storage()
        if own._cdata not in self._storages:
            self._storages[own._cdata] = torch.UntypedStorage(own.nbytes(), device="meta")
        form = real.storage_offset(), real.shape, real.stride()
        blank = torch.empty(0, dtype=real.dtype, device="meta")
        return FakeTensor(self._mode, blank.set_(self._storages[own._cdata], *form), real.device)
