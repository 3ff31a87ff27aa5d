"""The code that a compiler generated."""

from collections.abc import Iterable
from typing import NamedTuple


class Kernel(NamedTuple):
    """One piece of generated code, such as a fused loop or the wrapper that calls all of them.

    Attributes:
        name: Unique within its stage.
        source: Its text.
        language: The name of a Pygments lexer, such as "cpp" or "python".
        nodes: The names of the nodes that it computes, in the graph that was compiled.
    """

    name: str
    source: str
    language: str = "text"
    nodes: tuple[str, ...] = ()


def kernel_by_node(kernels: Iterable[Kernel]) -> dict[str, str]:
    """The first kernel that computes each node. A cheap one may be computed in several."""
    return {node: kernel.name for kernel in reversed(list(kernels)) for node in kernel.nodes}
