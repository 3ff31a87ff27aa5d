"""Which kernels an operator has, and which of them a call selects."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from workbench import _torch
from workbench.tensors.values import tensors_in

_ENTRY = re.compile(r"^(\w+)(?:\[alias\])?: (fallthrough )?(?:registered at )?(.*?) (?:::|\[)")
# How the computed table says that a key is served by a kernel that was registered for many.
_ALIASES = {
    "[math kernel]": "CompositeImplicitAutograd",
    "[nested kernel]": "CompositeImplicitAutogradNestedTensor",
    "[default backend kernel]": "CompositeExplicitAutograd",
    "[autograd kernel]": "Autograd",
}
_COMPUTES = re.compile(
    r"Composite|(Sparse|SparseCsr|Quantized|NestedTensor|Mkldnn)?[A-Z]{3,4}$|Priv"
)


@dataclass(frozen=True)
class Kernel:
    """One registration of an operator."""

    key: str  # The dispatch key that it was registered for.
    place: str

    @property
    def computes(self) -> bool:
        """Whether it works on real data, unlike a fake, autograd or autocast kernel."""
        return bool(_COMPUTES.match(self.key))


def kernels_of(operator: Any) -> list[Kernel]:
    written_at = _torch.python_kernel_places(operator)
    entries = map(_ENTRY.match, _torch.dispatch_dump(operator).splitlines())
    return [
        Kernel(entry[1], written_at.get(entry[1], entry[3]))
        for entry in entries
        if entry and not entry[2] and entry[1] not in ("name", "schema", "debug")
    ]


def serving_kernels(operator: Any) -> dict[str, Kernel]:
    """By runtime key. Keys that fall through, or only to a shared fallback, are left out."""
    own = {kernel.key: kernel for kernel in kernels_of(operator)}
    found = {}
    for line in _torch.dispatch_dump(operator, computed=True).splitlines():
        key = line.partition(":")[0]
        alias = next((name for mark, name in _ALIASES.items() if line.endswith(mark)), key)
        kernel = own.get(alias) or own.get(f"{alias}NonFunctional")
        if kernel and not line.endswith("[backend fallback]"):
            found[key] = kernel
    return found


@dataclass(frozen=True)
class Route:
    """The kernels that one call passes through, outermost first."""

    backend: str  # The key under which its inputs need a kernel.
    kernels: tuple[Kernel, ...]

    @property
    def arrives(self) -> bool:
        return any(kernel.computes or kernel.key == "Meta" for kernel in self.kernels[-1:])


def route_of(operator: Any, arguments: Sequence[Any]) -> Route:
    tensors = tensors_in(list(arguments))
    device = next((item for item in arguments if isinstance(item, torch.device)), None)
    wrappers, backend = _torch.dispatch_keys(tensors or [torch.empty(0, device=device)])
    serving, kernels = serving_kernels(operator), []
    for key in (*wrappers, backend):
        if key in serving:
            kernels.append(serving[key])
            if serving[key].computes:
                break
    return Route(backend, tuple(kernels))
