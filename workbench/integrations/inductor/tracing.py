"""Checking Dynamo: the eager function against the compiled one, with its graphs run as traced.

Both run in a child process, from the same state, and should give the same bits.
"""

import contextlib
import operator
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.fx import GraphModule, Interpreter, Node

from workbench import _torch
from workbench._torch.batching import whole_batch
from workbench.api.isolation.sandbox import Again
from workbench.checks.compare.comparison import Comparison
from workbench.checks.compare.symptoms import difference_between
from workbench.engine.whole_call import WholeCall, compare_calls
from workbench.errors import Raised
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import CALLS, op_name
from workbench.graph.run import Run
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.interface import without_checkpoints
from workbench.recording.hooks.copies import has_own_data
from workbench.recording.hooks.plain_call import PlainCall, portable
from workbench.recording.intercept import intercepted
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance, equal
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, leaves, tensors_in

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
# Of every tensor that a run has seen, by shape and dtype. By an operator's name, its numbers.
Samples = dict[Any, list[Any]]
# The graphs that the real call ran, with None for those that it compiled itself. A new process has
# none of Dynamo's guards, so it traces afresh and runs these in place of what it gets.
Reused = Sequence[GraphModule | None]


class _Stray(NamedTuple):
    """The first node whose value eager never has."""

    position: int | None = None  # Of its graph among those of the call.
    node: str | None = None
    line: str = ""


class GraphUnknown(BaseException):
    """A graph was compiled before the watch. It is no Exception, so the user's code lets it by."""


class AsTraced:
    """A backend that runs each graph node by node. In a child it stands in for every other."""

    current: "AsTraced | None" = None

    def __init__(self, eager: Samples | None, keeps_graphs: bool, reused: Reused) -> None:
        self.graphs: list[GraphModule] = []  # If they are kept, in the order of their calls.
        self.stray: _Stray | None = None
        self._eager, self._keeps_graphs, self._calls = eager, keeps_graphs, 0
        self._reused = reused

    @property
    def has_unused_graphs(self) -> bool:
        return self._calls < len(self._reused)

    def __call__(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        return partial(self.run, copy_module(module, lambda tensor: tensor))

    def run(self, module: GraphModule | None, *inputs: Any) -> Any:
        if module is None or (self._reused and not self.has_unused_graphs):
            raise GraphUnknown
        if self._reused and (old := self._reused[self._calls]):
            module, inputs = _in_place_of(module, inputs, old)
        self._calls += 1
        if self._keeps_graphs:
            self.graphs.append(copy_module(module, Copier()))  # With its attributes as of now.
        own = copy_module(module, lambda tensor: tensor)
        without_checkpoints(own)
        interpreter: Any = Interpreter(own)
        interpreter.extra_traceback = False
        if self._eager is not None:
            interpreter.run_node = partial(self._checked, interpreter.run_node)
        return interpreter.run(*inputs, enable_io_processing=False)

    def _checked(self, run_node: Callable[[Node], Any], node: Node) -> Any:
        value = run_node(node)
        is_open = node.op in CALLS and self.stray is None
        for tensor in _readable(_with_tangents(value)) if is_open else ():
            alike = (self._eager or {}).get((tensor.shape, tensor.dtype), ())
            is_unset = "empty" in str(node.target)
            with temporarily_clear_interpreter_stack():
                own = _sample(tensor)
                is_known = is_unset or any(not difference_between(own, each) for each in alike)
            if not is_known:
                self.stray = _Stray(self._calls - 1, node.name, self._baked_into(node))
        return value

    def _baked_into(self, node: Node) -> str:
        """A line on a number among its arguments, if eager gives that operator only others."""
        word = op_name(node).removeprefix("aten.").partition(".")[0].strip("_")
        named = (own for key, own in (self._eager or {}).items() if word.endswith(str(key)))
        eager = list(dict.fromkeys(number for own in named for number in own))
        baked = [each for each in _numbers(node.args, node.kwargs) if each not in eager]
        if not (eager and baked):
            return ""
        was, now = (" and ".join(map(repr, each[:3])) for each in (baked, eager))
        return f"`{node.name}` has {was} baked in, where eager has {now}"


def _in_place_of(
    new: GraphModule, inputs: Sequence[Any], old: GraphModule
) -> tuple[GraphModule, tuple[Any, ...]]:
    """An older trace of the same frame, with the inputs and attributes that the new one gets."""

    def names(module: GraphModule) -> list[str]:
        return [node.name for node in module.graph.find_nodes(op="placeholder")]

    given = dict(zip(names(new), inputs, strict=True))
    counts = {len(leaves(module.graph.output_node().args)) for module in (new, old)}
    if len(counts) > 1 or not given.keys() >= set(names(old)):
        raise GraphUnknown
    live = named_tensors(new)
    twins = {id(t): live[p] for p, t in named_tensors(old).items() if equal(live.get(p), t)}
    own = copy_module(old, lambda tensor: twins.get(id(tensor), tensor))
    return own, tuple(given[name] for name in names(old))


class _Sampler(_torch.TorchDispatchMode):
    """A mode that keeps a sample of each tensor that an operator takes or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: Samples = defaultdict(list)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note([args, kwargs])
        self.samples[op.__name__.partition(".")[0].strip("_")] += _numbers(args, kwargs or {})
        result = op(*args, **kwargs or {})
        self._note(result)
        return result

    def _note(self, value: Any) -> None:
        for tensor in _readable(value):
            self.samples[tensor.shape, tensor.dtype].append(_sample(tensor))


def _readable(value: Any) -> list[Tensor]:
    """Inside `vmap` or `jvp`, those that the wrappers hold."""
    with temporarily_clear_interpreter_stack():  # A tangent of zeros has no storage.
        inner = [whole_batch(tensor) for tensor in tensors_in(value)]
        inner = [torch.zeros(t.shape, dtype=t.dtype) if t._is_zerotensor() else t for t in inner]
    return [t for t in inner if is_plain(t) and has_own_data(t) and not t.is_meta]


def _with_tangents(value: Any) -> list[Tensor]:
    tensors = tensors_in(value)
    return [
        *tensors,
        *tensors_in([forward_ad.unpack_dual(each, level=0).tangent for each in tensors]),
    ]


def _numbers(args: Any, kwargs: Any) -> list[Any]:
    return [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: (len(flat) // 256) | 1].clone()


@dataclass(frozen=True)
class Call:
    """A call of a compiled function, as a child gets it."""

    compiled: internals.Compiled
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    wrapper: Callable[..., Any] | None  # The user's own, with its guards. Only a fork has it.
    wants_gradients: bool = True  # Even where they cost a trace of the backward pass.

    @property
    def traces_backward(self) -> bool:
        return self.wants_gradients and _torch.engine_refuses()

    def _backward(self) -> contextlib.AbstractContextManager[None]:
        return _torch.without_the_engine() if self.traces_backward else contextlib.nullcontext()

    @property
    def plain(self) -> PlainCall:
        return PlainCall(self.compiled.target, self.args, self.kwargs)

    def eagerly(self, around: Callable[[], Any] = contextlib.nullcontext) -> Run:
        def function(*args: Any, **kwargs: Any) -> Any:
            with around():
                return self.compiled.function(*args, **kwargs)

        with torch.compiler.set_stance("force_eager"):
            return self.plain.run(function, self._backward)

    def samples(self) -> Samples:
        sampler = _Sampler()
        self.eagerly(lambda: sampler)
        return dict(sampler.samples)

    def traced(
        self, afresh: bool = False, eager: Samples | None = None, reused: Reused = ()
    ) -> "_Traced | None":
        """None if it needs a graph that only a new compile can give, or `reused` does not fit."""
        api = internals.load()
        backend = AsTraced(eager, afresh and not eager, () if afresh else reused)
        is_new = afresh or self.wrapper is None
        with internals.in_a_child(api), contextlib.suppress(GraphUnknown):
            AsTraced.current = backend
            function = (
                replace(self.compiled, backend=backend).privately(api) if is_new else self.wrapper
            )
            assert function is not None
            run = self.plain.run(function, self._backward)
            if not backend.has_unused_graphs:
                return _Traced(run, backend.stray, backend.graphs)
        return None


@dataclass(frozen=True)
class _Traced:
    """What the compiled function gave with its graphs run as traced."""

    run: Run
    stray: _Stray | None
    graphs: list[GraphModule]


@dataclass(frozen=True)
class TracingReport:
    """What a child found of one call."""

    whole: WholeCall
    position: int | None = None  # Among the call's graphs, of that which has `whole.node`.
    eager_error: Raised | None = None
    traced_error: Raised | None = None
    graphs: list[GraphModule] = field(default_factory=list)  # If some were not known.
    has_gradients: bool = False


def check_tracing(
    words: str, tolerance: Tolerance | None, again: Again, afresh: bool = False, reused: Reused = ()
) -> TracingReport:
    """A disagreement counts only once both sides have given it twice.

    `afresh` asks for the graphs of a new trace. A fork finds out by itself that they are needed.
    """

    def compared(old: Run, new: Run) -> Comparison:
        return compare_calls(old, new, tolerance, lambda slots: again(partial(_initial, slots)))

    trace = partial(Call.traced, reused=reused)
    eager, traced = again(Call.eagerly), None if afresh else again(trace)
    afresh, gap = traced is None, _OTHER_GRAPHS if reused and traced is None else None
    traced = traced or again(partial(trace, afresh=True))
    assert traced is not None
    failure = eager.backward_error or traced.run.backward_error
    if failure and again(operator.attrgetter("traces_backward")):  # It may be that trace's own.
        text = f"Dynamo's gradients were not held against eager's: a child process gets {failure}"
        gap = Reason("gradients", text)
        eager = replace(eager, backward_error=failure, gradients={})
    both = compared(eager, traced.run)
    report = partial(
        TracingReport,
        eager_error=eager.error,
        traced_error=traced.run.error,
        graphs=traced.graphs,
        has_gradients=bool(eager.gradients or gap),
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
        # It only keeps other books, or it computes something else.
        is_in_python = not any(
            tensors_in(s.old.value) or s.slot.kind == "output" for s in both.errors
        )
        return report(
            WholeCall.of(posing, words) if is_in_python else WholeCall.of(both, words, gap=_ASKS)
        )
    new = traced if afresh else again(_traced_afresh)
    line, remedy, detail = _OF_TRACING if compared(eager, new.run).errors else _OF_REUSE
    position, node, baked = repeated.stray if repeated.stray and not eager.error else _Stray()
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
