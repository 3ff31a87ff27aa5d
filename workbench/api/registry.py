"""The compilers that the workbench knows. Each integration registers itself here, from above."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from torch.fx import Node

from workbench.api.objects.lowering import Lowering
from workbench.graph.overrides import DIALECT_RULES, Override
from workbench.investigate.repro.compiler_case import COMPILERS, CompilerCall


@dataclass(frozen=True)
class Integration:
    """All that is particular to one compiler. Every part but the name is optional."""

    name: str  # As its `Invocation` has it.
    # For a compiler that works while the program runs: makes the `CompilerWatcher` of a watch.
    watcher: Callable[..., Any] | None = None
    # For one that takes an export: from an `ExportWatcher`, what to do once a module is imported.
    export_hooks: Callable[[Any], Mapping[str, Callable[[], None]]] = lambda _: {}
    # From the arguments of `debug`, the lowering, if `passes` is a manager that must run itself.
    debug_manager: Callable[[Mapping[str, Any]], Lowering | None] = lambda _: None
    to_dialect: Any = None  # The pass that makes an ATen graph fit for this compiler's passes.
    override: Callable[[Node], Override | None] | None = None  # How its dialect's nodes run.
    repro: CompilerCall | None = None


INTEGRATIONS: dict[str, Integration] = {}


def register(integration: Integration) -> None:
    INTEGRATIONS[integration.name] = integration
    if integration.override:
        DIALECT_RULES[integration.name] = integration.override
    if integration.repro:
        COMPILERS[integration.name] = integration.repro
