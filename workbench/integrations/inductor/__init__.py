"""Watching a real `torch.compile`. Inductor is slow to import, so it loads on first use."""

from workbench.api.registry import Integration
from workbench.integrations.inductor.dialect import override_of
from workbench.integrations.inductor.repro import CALL
from workbench.integrations.inductor.results import WatchedCompiles

INTEGRATION = Integration(
    "torch.compile", watcher=WatchedCompiles, override=override_of, repro=CALL
)
