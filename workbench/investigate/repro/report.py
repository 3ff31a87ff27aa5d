"""`README.md`: the bug report."""

import importlib.metadata
import platform
import re

import torch

from workbench.investigate.reduce.reduction import Reduction
from workbench.results.finding import Finding


def versions(device: torch.device) -> dict[str, str]:
    try:
        own = importlib.metadata.version("aten-workbench")
    except importlib.metadata.PackageNotFoundError:
        own = "unknown"
    return {
        "torch": str(torch.__version__),
        "aten-workbench": own,
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
    }


def _fenced(text: str, language: str = "text") -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}{language}\n{text.strip()}\n{fence}"


def _plain(text: str) -> str:
    """Text in which Markdown finds no markup."""
    return re.sub(r"([^\w .,-]|(?<![^\W_])_|_(?![^\W_]))", r"\\\1", " ".join(text.split()))


def write_report(
    reduction: Reduction, original: Finding, graphs: str, output: str, about_test: str
) -> str:
    failure = reduction.failure
    passes = ", then ".join(_plain(name) for name, _ in failure.passes)
    needs = "It takes these passes together" if len(failure.passes) > 1 else "It takes one pass"
    found = versions(failure.pipeline.judge.runner.device)
    parts = [
        f"# {_plain(original.stage)}: {original.kind.replace('_', ' ')}"
        + (f" at {_plain(original.op)}" if original.op else ""),
        "## In the whole model",
        _fenced(str(original)),
        "## Reduced",
        f"The graph is cut from stage {_plain(reduction.start)}. {needs}: {passes}.",
        _fenced(graphs, "python"),
        "## To reproduce",
        "`repro.py` reads its inputs from `tensors.pt`. In a fresh process it exited with 1:",
        _fenced(f"$ python repro.py\n{output}", "console"),
        f"`test_repro.py` is a pytest test that fails now. {about_test}",
        "## Versions",
        "\n".join(f"- {name}: {_plain(version)}" for name, version in found.items()),
    ]
    return "\n\n".join(parts) + "\n"
