"""Sizes far above real use, beyond which something has run away."""

from workbench.errors import WorkbenchError

MOST_NODES = 500_000
MOST_PASSES = 5_000


def require_few_nodes(count: int, whose: str) -> None:
    if count > MOST_NODES:
        raise WorkbenchError(
            f"{whose} has {count:,} nodes, and the limit is {MOST_NODES:,}",
            "trace a part of the model, or fewer rounds of its loop",
        )


def require_few_passes(count: int) -> None:
    if count > MOST_PASSES:
        raise WorkbenchError(
            f"the pipeline has more than {MOST_PASSES:,} passes",
            "check the list for an endless generator, or debug it in parts",
        )
