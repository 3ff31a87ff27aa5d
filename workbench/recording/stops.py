"""Where in the model tracing stopped with an exception, before there was a graph."""

import re
import traceback
from itertools import takewhile
from typing import NamedTuple

from torch.fx import Graph, GraphModule

from workbench.errors import Raised, error_chain
from workbench.graph.places import is_layer_file, is_user_file
from workbench.graph.program import Program
from workbench.recording.tracebacks import compiler_error

_DISPATCH = ("__torch_function__", "__torch_dispatch__")


def _is_of_the_model(path: str) -> bool:
    return is_user_file(path) or is_layer_file(path)


class Stop(NamedTuple):
    """The exception, the call that was being traced if one was, and the model's frames."""

    raised: Raised
    op: str
    stack_trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Stop":
        """Read an exception. Dynamo notes the model's frames; export has them in the traceback."""
        raised, chain = compiler_error(error), error_chain(error)
        frames = [(f, line) for e in chain for f, line in traceback.walk_tb(e.__traceback__)]
        # Below the first operator, any frame of the user's is a kernel's and not the model's.
        above = list(takewhile(lambda each: each[0].f_code.co_name not in _DISPATCH, frames))
        called = (frame.f_locals.get("func") for frame, _ in frames[len(above) :][:1])
        names = [*(s.op for s in raised.suspects), *(getattr(f, "__name__", "") for f in called)]
        own = [(f, line) for f, line in above if _is_of_the_model(f.f_code.co_filename)]
        noted = next(filter(None, (vars(each).get("real_stack") for each in chain)), None)
        stack = noted or traceback.StackSummary.extract(own)
        return cls(raised, next(iter(names), ""), "".join(traceback.format_list(stack)))

    def program(self) -> Program:
        """A graph of one node that computes nothing, and stands for that call."""

        def stand_in() -> None: ...

        stand_in.__name__ = stand_in.__qualname__ = re.sub(r"\W", "_", self.op).strip("_") or "line"
        graph = Graph()
        graph.call_function(stand_in).meta["stack_trace"] = self.stack_trace
        graph.output(())
        return Program(GraphModule({}, graph))
