"""y = sin(x); return x  ->  return x"""

from torch.fx import GraphModule

from workbench.passes.support.editing import erase_unused, finish
from workbench.passes.support.operators import graphs


def eliminate_dead_code(gm: GraphModule) -> GraphModule:
    """Remove what nothing reads, except writes, assertions, custom operators and random draws.

    An unread draw moves the generator on, so later draws would change without it.
    """
    for graph in graphs(gm):
        erase_unused(*graph.nodes)
    return finish(gm)
