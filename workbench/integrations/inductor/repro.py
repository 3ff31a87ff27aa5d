"""How a repro calls `torch.compile`."""

from typing import Any

import torch

from workbench.integrations.inductor import internals
from workbench.integrations.inductor.compiled import unwrapped
from workbench.investigate.repro.compiler_case import CompilerCall


def with_torch_compile(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    return torch.compile(model, **options)


def _options(options: dict[str, Any], draws: bool) -> list[dict[str, Any]]:
    options["backend"] = unwrapped(options.get("backend"))
    if isinstance(options.get("backend"), internals.load().inductor):
        options["options"] = dict(options.pop("backend").config)
    if (
        draws and options.get("backend") is None
    ):  # Inductor's own random numbers differ from eager's.
        options["options"] = {**options.get("options", {}), "fallback_random": True}
    return [{key: value for key, value in options.items() if value is not None and value != {}}]


# Dynamo counts the compiles of all GraphModules as one function's, and soon gives up.
CALL = CompilerCall("torch.compile", with_torch_compile, (), _options, lambda graph: graph.forward)
