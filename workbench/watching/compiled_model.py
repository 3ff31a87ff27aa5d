"""What a compiler made of an exported graph, and the calls of it that a watch has seen."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from workbench import _torch
from workbench._torch import pytree
from workbench.api.isolation.confinement import can_confine
from workbench.api.isolation.sandbox import CannotRun, Died, Sandbox, can_fork
from workbench.engine.backends.trial import OF_STORAGE, CompiledCode, as_tensor, is_in_own_buffer
from workbench.errors import Fatal, Raised, WorkbenchError
from workbench.execution.hazards import Site
from workbench.execution.randomness import seeded
from workbench.execution.scenario import Autocast, current_autocast
from workbench.graph.run import Run, Slot, opaque_run
from workbench.recording.hooks.copies import Copies, has_own_data
from workbench.recording.intercept import announced, shielded
from workbench.recording.step import Policy
from workbench.results.generated import Kernel
from workbench.results.reasons import Reason
from workbench.tensors.comparison import equal
from workbench.tensors.values import is_plain, map_tensors, tensors_in
from workbench.watching.sampling import CallSample

_FIRST_CALLS = 16
_CHILD_SECONDS = 600
_OTHER_WEIGHTS = "the weights or the state had changed since the graph was recorded"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclass(eq=False)
class RealCall:
    """One call of compiled code, with copies of what went in and what came out."""

    words: str  # Which call it is.
    values: tuple[Any, ...]  # One for each input of the graph.
    run: Run
    autocast: Autocast = ()
    # The calls that the same instance had before, for its state. None if some are missing.
    earlier: tuple["RealCall", ...] | None = ()
    doubt: str = ""  # Why the code may be right though it differs from the graph.
    waived: frozenset[Any] = frozenset()


Load = Callable[[], Callable[..., object]]  # Gives a new instance of some code, for our own calls.


@dataclass(frozen=True)
class Intermediate:
    """A form that code has on its way from the graph to the runtime, and that can be run.

    Where the runtime is wrong, the first form that is wrong too becomes the last stage.

    Args:
        name: That of the stage.
        loads: Independent ways to run it. It is wrong only if it is wrong in each of them.
        recompile: A backend that stops at this form.
    """

    name: str
    loads: Sequence[Load]
    recompile: Callable[..., object] | None = None


@dataclass(eq=False)
class CompiledModel:
    """The code that ends an exported graph's history. Without a name, there is none to check."""

    name: str
    policy: Policy
    load: Load | None = None
    recompile: Callable[..., object] | None = None
    error: Raised | None = None  # What compiling raised.
    remark: str = ""  # A line for the cause of a finding.
    generated: tuple[Kernel, ...] = ()
    reference: Callable[[list[str]], int] | None = None  # Picks the stage to hold it against.
    intermediates: tuple[Intermediate, ...] = ()
    may_crash: bool = False  # Our own calls are then made in a child process.
    calls: list[RealCall] = field(default_factory=list)
    # Inputs for our own calls, each with whether it counts in another layout than the example's.
    to_try: list[tuple[tuple[Any, ...], bool]] = field(default_factory=list)
    gaps: dict[Reason, None] = field(default_factory=dict)
    count: int = 0  # Of all real calls.
    checked: int = 0
    _sample: CallSample = field(default_factory=lambda: CallSample(_FIRST_CALLS))

    def wants(self, leaves: list[Any]) -> bool:
        """Count a call, and say whether to keep it."""
        self.count += 1
        return self._sample.takes(self.count, lambda: tuple(map(_form_of, leaves)))


def own_call(load: Load, values: Sequence[Any], may_crash: bool = False) -> Run | Reason:
    """A call of a new instance, on copies. `load` raises a WorkbenchError if none can be made."""
    if may_crash and can_fork() and can_confine():
        try:
            return Sandbox(None, lambda _: own_call(load, values)).result(_CHILD_SECONDS)
        except Died:
            return Run({}, {}, error=Raised.of(Fatal("kills its process")))
        except CannotRun as obstacle:
            return Reason("untried", f"the compiled code was not run: in a child, {obstacle}")
    obstacles: list[Reason] = []

    def call(*given: Any) -> Any:
        try:
            function = load()
        except WorkbenchError as error:
            return obstacles.append(Reason("opaque", error.cause))
        return function(*given)

    with seeded():
        run = CompiledCode(call).call(values)
    return obstacles[0] if obstacles else run


@dataclass(frozen=True)
class CallContext:
    """What recording a call needs of the watch and of the graph. It lasts as long as the watch."""

    model: CompiledModel
    copies: Copies
    is_on: Callable[[], bool]
    muted: Callable[[], Any]
    flatten: Callable[[Arguments], tuple[Any, ...] | None]  # None if they do not fit the graph.
    weights: Callable[[], Hashable]  # Changes with any weight that the code may share.
    first_weights: Hashable

    def keep_to_try(self, arguments: Arguments, any_layout: bool) -> None:
        kept = self.model.to_try
        given = self.flatten(arguments) if len(kept) < _FIRST_CALLS else None
        if given is not None and all(map(has_own_data, tensors_in(given))):
            kept.append((_copied(self.copies, given), any_layout))


def _unchanged(returned: Any) -> Any:
    return returned


class LoadedModel:
    """One instance of compiled code, with its own state. It keeps nothing of a watch alive."""

    def __init__(self, context: CallContext | None = None) -> None:
        self._context = weakref.ref(context) if context else lambda: None
        self._weights = context.first_weights if context else None
        self._earlier: list[weakref.ref[RealCall]] | None = []
        self._doubt = ""

    def weights_changed(self) -> None:
        """Say that it no longer holds the graph's weights. It is then never blamed."""
        self._doubt = _OTHER_WEIGHTS

    def call(
        self,
        run: Callable[[], object],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
        outputs: Callable[..., object] = _unchanged,
    ) -> object:
        """Return `run()`, which calls the code on these arguments, and have that call checked.

        `outputs` turns what it returns into the graph's outputs, as tensors or NumPy arrays.
        """
        context = self._context()
        if context is None or not context.is_on():
            return run()
        return shielded(self._recorded)(run, context, (tuple(args), dict(kwargs or {})), outputs)

    def _recorded(self, run: Any, context: CallContext, arguments: Arguments, outputs: Any) -> Any:
        model = context.model
        given = self._given(context, arguments)
        if given is None:
            self._earlier = None
            with context.muted(), announced(Site("whole", model.name, "code")):
                return run()
        if context.weights() != self._weights:
            self.weights_changed()
        before = self._earlier
        earlier = None if before is None else tuple(filter(None, (each() for each in before)))
        call = RealCall(
            f"call {model.count}",
            _copied(context.copies, given),
            Run({}, {}),
            current_autocast(),
            earlier,
            self._doubt,
        )
        self._earlier = None  # If the call raises, the state that it leaves is unknown.
        try:
            with context.muted(), announced(Site("whole", model.name, "code")):
                returned = run()
        except Exception as error:
            model.calls.append(replace(call, run=Run({}, {}, error=Raised.of(error))))
            raise
        leaves = pytree.tree_leaves(outputs(returned))
        if any(as_tensor(each) is not each or is_in_own_buffer(each) for each in leaves):
            call.waived = OF_STORAGE
        results = _copied(context.copies, (*given, *leaves))
        state = {Slot("input", index): value for index, value in enumerate(results[: len(given)])}
        call.run = opaque_run(results[len(given) :], state)
        model.calls.append(call)
        self._weights = context.weights()
        self._earlier = None if before is None else [*before, weakref.ref(call)]
        return returned

    def _given(self, context: CallContext, arguments: Arguments) -> tuple[Any, ...] | None:
        """The graph's inputs, if this call is to be kept."""
        model, leaves = context.model, pytree.tree_leaves(arguments)
        if not all(map(has_own_data, tensors_in(leaves))) or _torch.is_capturing():
            return None  # It is being traced.
        if not model.wants(leaves):
            return None
        given = context.flatten(arguments)
        if given is None:
            text = f"`{model.name}` was called with arguments that do not match the graph's inputs"
            model.gaps[Reason("untried", f"{text}; pass them as in the example")] = None
        return given


def are_same(a: Sequence[Any], b: Sequence[Any]) -> bool:
    """Whether two calls have equal inputs, in equal layouts."""
    return list(map(_form_of, a)) == list(map(_form_of, b)) and all(map(equal, a, b))


def _form_of(value: Any) -> Hashable:
    if isinstance(value, np.ndarray):
        return value.shape, value.dtype, value.strides
    if isinstance(value, Tensor) and is_plain(value):
        return value.shape, value.dtype, value.stride()
    return type(value).__name__


def _copied(copies: Copies, values: Sequence[Any]) -> tuple[Any, ...]:
    return tuple(map_tensors(copies.copier(), tuple(map(as_tensor, values))))


class CheckedCallable:
    """A callable that stands for another, and whose calls a watch checks."""

    def __init__(self, run: Callable[..., Any], loaded: LoadedModel) -> None:
        self.__wrapped__, self._loaded = run, loaded

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._loaded.call(partial(self.__wrapped__, *args, **kwargs), args, kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle is one of the callable itself."""
        return next, (iter([self.__wrapped__]),)
