"""An operator's dispatch table, as people read it."""

import html
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import torch

from workbench import _torch
from workbench.errors import WorkbenchError, short_path, unknown_name
from workbench.graph.dispatch import Kernel, Route, kernels_of, route_of, serving_kernels
from workbench.tensors.values import leaves

_USUAL = {
    "CPU": "CPU",
    "CUDA": "CUDA",
    "Meta": "Meta",
    "Autograd": "AutogradCPU",
    "AutocastCPU": "AutocastCPU",
    "AutocastCUDA": "AutocastCUDA",
}


@dataclass(frozen=True)
class KernelRow:
    """A dispatch key, and the kernel that serves it."""

    key: str
    kernel: Kernel | None
    selected: bool

    @property
    def is_usual(self) -> bool:
        return self.key in _USUAL

    @property
    def text(self) -> str:
        if self.kernel is None:
            return "none"
        shared = f" (as {self.kernel.key})" if self.kernel.key != self.key else ""
        return short_path(self.kernel.place) + shared


@dataclass(frozen=True, repr=False)
class DispatchTable:
    """An operator's schema and kernels, and the route of one call through them."""

    schema: str
    rows: tuple[KernelRow, ...]
    route: Route | None

    @property
    def selected(self) -> str | None:
        """The key of the kernel that computes the result for the given inputs, if there is one."""
        return self.route.kernels[-1].key if self.route and self.route.arrives else None

    @property
    def kernels(self) -> pd.DataFrame:
        """A row for each usual dispatch key, and for every other that has a kernel."""
        rows = [
            (r.key, *((r.kernel.key, r.kernel.place) if r.kernel else (None, None)), r.selected)
            for r in self.rows
        ]
        columns = ["key", "kernel", "registered_at", "selected"]
        return pd.DataFrame(rows, columns=columns).set_index("key")

    @property
    def outcome(self) -> str:
        if self.route is None:
            return ""
        if not self.route.arrives:
            return f"these inputs need a {self.route.backend} kernel, and there is none"
        return "these inputs select " + ", then ".join(k.key for k in self.route.kernels)

    def __repr__(self) -> str:
        width = max(len(row.key) for row in self.rows)
        lines = [f"{'→' if r.selected else ' '} {r.key:{width}}  {r.text}" for r in self.rows]
        return "\n".join(filter(None, [self.schema, *lines, self.outcome]))

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(repr(self))}</pre>"


def dispatch_table(
    op: Callable[..., object] | str, *args: object, **kwargs: object
) -> DispatchTable:
    """An operator's schema and kernels. Given a call's arguments, also the kernel that it selects.

    `op` is an overload, a packet such as `torch.ops.aten.relu`, a `custom_op`, or `"lib::name"`.
    """
    operator = _resolve(op)
    route = route_of(operator, leaves([args, kwargs])) if args or kwargs else None
    serving, own = serving_kernels(operator), kernels_of(operator)
    found = {label: serving.get(key) for label, key in _USUAL.items()}
    found |= {kernel.key: kernel for kernel in own if kernel not in found.values()}
    chosen = route.kernels[-1] if route and route.arrives else None
    if route and route.backend not in found:
        found[route.backend] = chosen
    rows = (
        KernelRow(key, kernel, bool(route and chosen) and key == getattr(route, "backend", None))
        for key, kernel in found.items()
    )
    return DispatchTable(str(_torch.schema_of(operator)), tuple(rows), route)


def _resolve(op: Any) -> Any:
    if isinstance(op, str):
        namespace, _, name = op.replace("::", ".").partition(".")
        name, _, overload = name.partition(".")
        try:
            packet = getattr(getattr(torch.ops, namespace), name)
            return _resolve(getattr(packet, overload) if overload else packet)
        except (AttributeError, RuntimeError):
            error = unknown_name("operator", op, _torch.operator_names(), "torch.ops")
            remedy = f"{error.remedy}, once the package that registers it is imported"
            raise WorkbenchError(error.cause, remedy) from None
    if operator := _torch.operator_of(op):
        return operator
    if not hasattr(op, "overloads"):
        raise WorkbenchError(
            f"{op!r:.60} is not an operator of the dispatcher",
            'pass one such as torch.ops.aten.relu.default, or a name such as "aten::relu"',
        )
    names = [name for name in op.overloads() if _torch.is_dispatched(getattr(op, name))]
    if "default" in names or len(names) == 1:
        return getattr(op, "default" if "default" in names else names[0])
    raise WorkbenchError(f"{op} has several overloads", f"pick one of {', '.join(names)}")
