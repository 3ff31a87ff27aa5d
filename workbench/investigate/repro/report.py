"""`README.md`: the bug report."""

import importlib.metadata
import platform
import re

import torch

from workbench.investigate.reduce.reduction import Reduction
from workbench.investigate.repro.compiler_case import CompilerCase
from workbench.paths import shared_data
from workbench.results.finding import Finding


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "unknown"


def versions(device: torch.device) -> dict[str, str]:
    return {
        "torch": str(torch.__version__),
        "aten-workbench": _version("aten-workbench"),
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


def _origin(reduction: Reduction, case: CompilerCase | None) -> str:
    if case or not reduction.failure:
        return "`repro.py` calls the compiler itself, and compares the result with eager."
    passes = [_plain(name) for name, _ in reduction.failure.passes]
    needs = "It takes these passes together" if len(passes) > 1 else "It takes one pass"
    return (
        f"The graph is cut from stage {_plain(reduction.start)}. {needs}: {', then '.join(passes)}."
    )


def _without_diagnostic(script: str) -> str:
    """The script without its opening comment, which repeats the report's reason."""
    return script[script.index("\nimport copy\n") :]


def _expected(finding: Finding, case: CompilerCase | None) -> str:
    who = "The compiled model" if case else "The graph after the pass"
    like = "eager PyTorch" if case else "the graph before it"
    if finding.kind == "check":
        return "The graph after the pass meets the check."
    if finding.kind == "pass_raised":
        return f"No exception: the graph is valid, and {'runs eagerly' if case else 'runs'}."
    return f"{who} behaves as {like} does."


def write_report(
    reduction: Reduction,
    case: CompilerCase | None,
    graphs: str,
    output: str,
    about_test: str,
    script: str,
    workaround: str,
) -> str:
    """An issue for the compiler's tracker, complete as it stands."""
    original, shown = reduction.finding, reduction.failure or reduction
    found = versions(shown.pipeline.scenario.device)
    found |= {name: _version(name) for name in (case.compiler.packages if case else ())}
    avoided = workaround or (f"leave out the pass {original.stage}" if reduction.failure else "")
    parts = [
        f"# {_plain(original.stage)}: {original.kind.replace('_', ' ')}"
        + (f" at {_plain(original.op)}" if original.op else ""),
        "## Reduced",
        _origin(reduction, case),
        _fenced(graphs, "python"),
        "## Expected",
        _expected(original, case),
        "## Got",
        _fenced(f"$ python repro.py\n{output}", "console"),
        "## Reason",
        "This is the finding in the whole model.",
        _fenced(shared_data(str(original))),
        "## Workaround",
        f"To avoid it, {_plain(avoided)}." if avoided else "No setting that avoids it is known.",
        "## To reproduce",
        "This is `repro.py`, which failed in a fresh process."
        + (" It reads `tensors.pt`, so attach that." if "tensors.pt" in script else ""),
        _fenced(_without_diagnostic(script), "python"),
        f"`test_repro.py` is a pytest test that fails now. {about_test}",
        "## Versions",
        "\n".join(f"- {name}: {_plain(version)}" for name, version in found.items()),
    ]
    return "\n\n".join(parts) + "\n"
