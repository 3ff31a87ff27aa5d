"""Taking out a copy, where no write and no alias can tell."""

from torch.fx import Node

from workbench.passes.support.editing import replace, set_values
from workbench.passes.support.effects import Memory
from workbench.passes.support.operators import first_input
from workbench.passes.support.relayout import Relayout


def separates_memory(copy: Node, memory: Memory) -> bool:
    """Whether it matters that a copy has storage of its own."""
    source = first_input(copy)
    if memory.is_written(copy) or memory.is_written(source, after=copy):
        return True
    is_visible = memory.is_outside(source) or memory.outputs_sharing(source) > 0
    return is_visible and memory.is_returned(copy)


def bypass(copy: Node, relayout: Relayout) -> None:
    set_values(relayout.values, but=[copy])
    replace(copy, first_input(copy))
