"""Where in the model tracing stopped with an exception, before there was a graph."""

import re
import traceback
from typing import NamedTuple

from torch.fx import Graph, GraphModule

from workbench.errors import Raised, error_chain
from workbench.graph.places import is_layer_file, is_user_file
from workbench.graph.program import Program
from workbench.recording.tracebacks import compiler_error

_DISPATCH = ("__torch_function__", "__torch_dispatch__")


class Stop(NamedTuple):
    """The exception, the call that was being traced if one was, and the model's frames."""

    raised: Raised
    op: str
    stack_trace: str

    @classmethod
    def of(cls, error: BaseException) -> "Stop":
        """Dynamo only simulates the model, and notes its frames. Export runs them."""
        raised, chain = compiler_error(error), error_chain(error)
        frames = [(f, line) for e in chain for f, line in traceback.walk_tb(e.__traceback__)]
        files = [frame.f_code.co_filename for frame, _ in frames]
        own = [i for i, path in enumerate(files) if is_user_file(path) or is_layer_file(path)]
        below = (frame for frame, _ in frames[own[-1] if own else 0 :])
        called = (f.f_locals.get("func") for f in below if f.f_code.co_name in _DISPATCH)
        names = [
            *(each.op for each in raised.suspects),
            *(getattr(f, "__name__", "") for f in called),
        ]
        noted = next(filter(None, (vars(each).get("real_stack") for each in chain)), None)
        stack = noted or traceback.StackSummary.extract(frames[i] for i in own)
        return cls(raised, next(iter(names), ""), "".join(traceback.format_list(stack)))

    def program(self) -> Program:
        """A graph of one node that computes nothing, and stands for that call."""

        def stand_in() -> None: ...

        stand_in.__name__ = stand_in.__qualname__ = re.sub(r"\W", "_", self.op).strip("_") or "line"
        graph = Graph()
        graph.call_function(stand_in).meta["stack_trace"] = self.stack_trace
        graph.output(())
        return Program(GraphModule({}, graph))
