"""The keywords that every way in shares, and the one parser of them."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from workbench.api.keywords import JudgeKeywords
from workbench.checks.legality import Check, parse_checks
from workbench.errors import unknown_name
from workbench.execution.cache import parse_budget
from workbench.execution.placement import resolve_device
from workbench.execution.scenario import Scenario
from workbench.graph.inputs import Inputs
from workbench.investigate.scenarios.probes.admission import Request, parse_request
from workbench.tensors.comparison import Tolerance

OF_THE_JUDGE = tuple(JudgeKeywords.__annotations__)


@dataclass(frozen=True)
class Options:
    """How stages are run and judged. `debug` documents each keyword."""

    tolerance: Tolerance | None = None
    device: Any = None
    probe: Request | None = None
    gradients: bool = False
    memory_budget: int | None = None
    reuse: bool = True
    progress: bool | None = None
    checks: tuple[Check, ...] = ()

    @classmethod
    def parse(cls, given: Mapping[str, Any]) -> "Options":
        """Check and convert these keywords of an entry point. Any others are ignored."""
        if given.get("device") is not None:
            resolve_device(given["device"], torch.device("cpu"))
        return cls(
            Tolerance.parse(given.get("tolerance")),
            given.get("device"),
            parse_request(given.get("probe")),
            bool(given.get("gradients")),
            parse_budget(given.get("memory_budget")),
            given.get("reuse", True),
            given.get("progress"),
            parse_checks(given.get("checks")),
        )

    def scenario(
        self, inputs: Inputs, home: torch.device, device: torch.device, **modes: Any
    ) -> Scenario:
        modes.setdefault("gradients", self.gradients)
        return Scenario(
            (inputs,), home, device, device_is_asked_for=self.device is not None, **modes
        )


def require_known(given: Collection[str], known: Collection[str], function: str) -> None:
    if unknown := set(given) - set(known):
        listing = f"help(workbench.{function})"
        raise unknown_name(f"option of `{function}`", min(unknown), known, listing)
