"""Checking Dynamo: the eager function against the compiled one, with its graphs run as traced.

Both run in a child process, from the same state, and should give the same bits.
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from workbench import _torch
from workbench.api.isolation.sandbox import Again
from workbench.checks.compare.comparison import Comparison
from workbench.engine.whole_call import WholeCall, compare_calls
from workbench.errors import Raised
from workbench.graph.run import Run
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.as_traced import (
    AsTraced,
    FirstDifference,
    GraphUnknown,
    Reused,
    Sampler,
    Samples,
)
from workbench.integrations.inductor.compiled import Compiled
from workbench.integrations.inductor.settings import in_a_child
from workbench.recording.hooks.plain_call import PlainCall, portable
from workbench.recording.intercept import intercepted
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance
from workbench.tensors.values import tensors_in

_VARIES = Reason("varies", "the function gives other results each time, even when seeded")
_ASKS = Reason(
    "opaque",
    "the function asks whether it is being compiled, and does other work if it is, so it is not "
    "held against eager",
)
_OTHER_GRAPHS = Reason(
    "untried",
    "a call reused graphs after its Python state had changed, and a new trace gives graphs of "
    "another form; hide the GPU with CUDA_VISIBLE_DEVICES= to check that call on the CPU",
)
_OF_TRACING = (
    'torch.compile(backend="eager") shows this too, so it comes from Dynamo\'s tracing',
    "keep this code out of the graph with torch.compiler.disable",
    "",
)
_OF_REUSE = (
    "it ran a graph that was compiled for an earlier call, and a new compile is right",
    "Dynamo has no guard on something that changed: pass it in as a tensor or argument",
    "reused",
)


@dataclass(frozen=True)
class Call:
    """A call of a compiled function, as a child gets it."""

    compiled: Compiled
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wrapper: Callable[..., Any] | None  # The user's own, with its guards. Only a fork has it.
    wants_gradients: bool = True  # Even where they cost a trace of the backward pass.

    def _run(self, function: Callable[..., Any]) -> Run:
        if not _torch.engine_refuses():
            return self.plain.run(function, contextlib.nullcontext)
        return self.plain.run(function, _torch.without_the_engine if self.wants_gradients else None)

    @property
    def plain(self) -> PlainCall:
        return PlainCall(self.compiled.target, self.args, self.kwargs)

    def eagerly(self, around: Callable[[], Any] = contextlib.nullcontext) -> Run:
        def function(*args: Any, **kwargs: Any) -> Any:
            with around():
                return self.compiled.function(*args, **kwargs)

        with torch.compiler.set_stance("force_eager"):
            return self._run(function)

    def samples(self) -> Samples:
        sampler = Sampler()
        self.eagerly(lambda: sampler)
        return dict(sampler.samples)

    def traced(
        self, afresh: bool = False, eager: Samples | None = None, reused: Reused = ()
    ) -> "_Traced | None":
        """Call the compiled function with its graphs run as traced.

        None if that needs a graph which only a new compile can give, or if `reused` does not fit.
        """
        api = internals.load()
        backend = AsTraced(eager, afresh and not eager, () if afresh else reused)
        is_new = afresh or self.wrapper is None
        with in_a_child(api), contextlib.suppress(GraphUnknown):
            AsTraced.current = backend
            function = (
                replace(self.compiled, backend=backend).privately(api) if is_new else self.wrapper
            )
            assert function is not None
            run = self._run(function)
            if not backend.has_unused_graphs:
                return _Traced(run, backend.difference, backend.graphs)
        return None


@dataclass(frozen=True)
class _Traced:
    """What the compiled function gave with its graphs run as traced."""

    run: Run
    difference: FirstDifference | None
    graphs: list[GraphModule]


@dataclass(frozen=True)
class TracingReport:
    """What a child found of one call."""

    whole: WholeCall
    position: int | None = None  # Among the call's graphs, of that which has `whole.node`.
    eager_error: Raised | None = None
    traced_error: Raised | None = None
    graphs: list[GraphModule] = field(default_factory=list)  # If some were not known.
    has_gradients: bool = False  # They were compared too.
    backward_error: Raised | None = None  # Why they could not be.


def check_tracing(
    words: str, tolerance: Tolerance | None, again: Again, afresh: bool = False, reused: Reused = ()
) -> TracingReport:
    """Compare the eager function with the traced one. A difference must show twice to count.

    `afresh` asks for the graphs of a new trace. A fork finds out by itself that they are needed.
    """

    def compared(old: Run, new: Run) -> Comparison:
        return compare_calls(old, new, tolerance, lambda slots: again(partial(_initial, slots)))

    trace = partial(Call.traced, reused=reused)
    eager, traced = again(Call.eagerly), None if afresh else again(trace)
    afresh, gap = traced is None, _OTHER_GRAPHS if reused and traced is None else None
    traced = traced or again(partial(trace, afresh=True))
    assert traced is not None
    failure = eager.backward_error
    if traced.run.backward_error and again(lambda _: _torch.engine_refuses()):
        failure = failure or traced.run.backward_error  # It may be compiled autograd's own.
        eager = replace(eager, backward_error=failure, gradients={})
    both = compared(eager, traced.run)
    report = partial(
        TracingReport,
        eager_error=eager.error,
        traced_error=traced.run.error,
        graphs=traced.graphs,
        has_gradients=bool(eager.gradients),
        backward_error=failure,
    )
    if not both.errors:
        return report(WholeCall.of(both, words, gap=gap))
    samples = again(Call.samples)
    repeated = again(partial(trace, afresh=afresh, eager=samples))
    assert repeated is not None
    if compared(eager, again(Call.eagerly)).errors or compared(traced.run, repeated.run).errors:
        return report(WholeCall.of(both, words, gap=_VARIES))
    posing = compared(again(partial(Call.eagerly, around=_posing_as_compiled)), traced.run)
    if not {symptom.slot for symptom in both.errors} & {symptom.slot for symptom in posing.errors}:
        # The function asks `is_compiling`. That is harmless if only Python bookkeeping differs.
        is_in_python = not any(
            tensors_in(s.old.value) or s.slot.kind == "output" for s in both.errors
        )
        return report(
            WholeCall.of(posing, words) if is_in_python else WholeCall.of(both, words, gap=_ASKS)
        )
    new = traced if afresh else again(_traced_afresh)
    line, remedy, detail = _OF_TRACING if compared(eager, new.run).errors else _OF_REUSE
    position, node, baked = (None if eager.error else repeated.difference) or FirstDifference()
    line = f"{line}\n{baked}".rstrip()
    return report(WholeCall.of(both, words, node, line, remedy, detail), position)


def _traced_afresh(call: Call) -> _Traced:
    traced = call.traced(afresh=True)
    assert traced is not None
    return replace(traced, graphs=[])


def _initial(paths: list[Any], call: Call) -> list[Any]:
    leaves = call.plain.state().leaves
    return [portable(leaves.get(path)) for path in paths]


@contextlib.contextmanager
def _posing_as_compiled() -> Iterator[None]:
    with (
        intercepted(torch.compiler.is_compiling, lambda _: True),
        intercepted(torch.compiler.is_dynamo_compiling, lambda _: True),
    ):
        yield
