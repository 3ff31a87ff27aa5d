"""The item that stands for a backend in a list of passes."""

import inspect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.fx import GraphModule

from workbench.errors import WorkbenchError
from workbench.graph.program import Program
from workbench.lineage.lineage import lineage_between
from workbench.recording.step import CompiledStep, Compiler, Policy, Step, StepSource
from workbench.results.record import Aspect

CompileFunction = Callable[[GraphModule, list[Tensor]], Callable[..., object]]
_WAIVABLE = ("strides", "aliasing", "zero_signs", "writes", "gradients", "metadata")
_SHAPE = "a backend is a function (graph_module, example_inputs) that returns a callable"


@dataclass(frozen=True)
class Backend(StepSource):
    """A compiler at the end of a pipeline."""

    # What its real compile and call gave, and the graph to hold that against. That is an earlier
    # one than the last where it cannot take the last one or its subgraphs.
    watched: tuple[Program, Compiler] | None = field(default=None, compare=False, repr=False)

    @classmethod
    def seen(cls, name: str, program: Program, compiler: Compiler, policy: Policy) -> "Backend":
        return cls(name, compiler.function, (program, compiler), policy=policy)

    def record(self, name: str, earlier: Sequence[Step], call: Callable[[Any], Step]) -> Step:
        programs, last = [step.program for step in earlier], len(earlier) - 1
        index, compiler = last, Compiler(self.function)
        if self.watched and self.watched[0] in programs:
            given, compiler = self.watched
            index = last if given is programs[last] else programs.index(given)
        lineage = lineage_between(earlier, last, index)
        return CompiledStep(name, programs[index], lineage, self.policy, compiler=compiler)


def backend(
    compile_function: CompileFunction, name: str | None = None, *, waive: Collection[Aspect] = ()
) -> Backend:
    """Make a compiler the last stage of a pipeline.

    Args:
        compile_function: Takes a GraphModule and a list of example inputs, and returns a callable,
            like a backend of `torch.compile`. To locate a fault, it is also given subgraphs.
        name: The stage's name. By default the function's.
        waive: Aspects that its code does not promise to keep, such as "strides" and "aliasing".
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
    return Backend(name, compile_function, policy=Policy(waived=parse_waived(waive)))


def parse_waived(waive: Collection[str]) -> frozenset[Any]:
    waived = frozenset([waive] if isinstance(waive, str) else waive)
    if unknown := sorted(waived - set(_WAIVABLE), key=str):
        raise WorkbenchError(f"{unknown[0]!r:.60} cannot be waived", f"name some of {_WAIVABLE}")
    return waived
