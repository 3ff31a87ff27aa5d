"""The item that stands for a backend in a list of passes."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from torch.fx import GraphModule

from workbench.errors import WorkbenchError
from workbench.graph.lineage import lineage_between
from workbench.graph.program import Program
from workbench.recording.step import CompiledCall, Compiler, Step, StepSource

CompileFunction = Callable[[GraphModule, list[Any]], Callable[..., Any]]
_SHAPE = "a backend is a function (graph_module, example_inputs) that returns a callable"


@dataclass(frozen=True)
class Backend(StepSource):
    """A compiler at the end of a pipeline."""

    # What came of graphs that were compiled and called before this stage is judged.
    seen: Mapping[Program, CompiledCall] = field(default_factory=dict, compare=False, repr=False)
    # An earlier graph to hold it against, where it cannot take the last one or its subgraphs.
    given: Program | None = field(default=None, compare=False, repr=False)

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        programs = [step.program for step in earlier]
        last = len(earlier) - 1
        index = programs.index(self.given) if self.given in programs else last
        compiler = Compiler(self.function, self.seen.get(programs[index]))
        lineage = lineage_between(earlier, last, index)
        return Step(name, programs[index], lineage, self.policy, compiler=compiler)


def backend(compile_function: CompileFunction, name: str | None = None) -> Backend:
    """Make a compiler the last stage of a pipeline.

    Args:
        compile_function: Takes a GraphModule and a list of example inputs, and returns a callable,
            like a backend of `torch.compile`. To locate a fault, it is also given subgraphs.
        name: The stage's name. By default the function's.
    """
    if not callable(compile_function) or isinstance(compile_function, nn.Module):
        raise WorkbenchError(f"a {type(compile_function).__name__} is not a backend", _SHAPE)
    if name is not None and not (isinstance(name, str) and name):
        raise WorkbenchError(f"{name!r:.60} is not a name", "pass a string, or leave `name` out")
    named = getattr(compile_function, "func", compile_function)  # Sees through a partial.
    name = name or str(getattr(named, "__name__", type(named).__name__))
    try:
        inspect.signature(compile_function).bind(None, None)
    except TypeError as error:
        cause = f"`{name}` cannot be called with a graph and example inputs: {error}"
        raise WorkbenchError(cause, _SHAPE) from None
    except ValueError:  # A built-in, which has no signature.
        pass
    return Backend(name, compile_function)
