"""A call that the user makes: what came of it, and making it again on copies."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.errors import Raised
from workbench.execution.hazards import OutOfMemory, Site, guarded, is_out_of_memory
from workbench.execution.randomness import RandomState, generators, seeded, state_of
from workbench.execution.scenario import current_autocast
from workbench.recording.capture.export import quiet
from workbench.recording.gradient_tap import GradientTap
from workbench.recording.reachable import NotRepeatable, Reach
from workbench.recording.saved_call import Copies, SavedCall

OUTPUT = "output"


@dataclass
class CallResult:
    """All that the caller of a function sees afterwards, each under its path."""

    outputs: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # Arguments, attributes and globals.
    forms: dict[str, str] = field(default_factory=dict)  # Of the containers in either.
    differentiable: frozenset[str] = frozenset()  # Outputs that require a gradient.
    gradients: dict[str, Tensor] | None = None  # None unless a backward pass ran to its end.
    error: Raised | None = None
    backward_error: Raised | None = None
    drew: bool = False  # Whether it drew from torch's generators.

    @classmethod
    def of(
        cls, returned: Any, state: Reach, copy: Callable[[Tensor], Tensor]
    ) -> tuple["CallResult", dict[str, Tensor]]:
        """With the live tensors at which a gradient may enter."""
        outputs = Reach({OUTPUT: returned}, follows_code=False)

        def kept(leaves: dict[str, Any]) -> dict[str, Any]:
            return {path: _kept(leaf, copy) for path, leaf in leaves.items()}

        live = outputs.tensors
        differentiable = frozenset(path for path, tensor in live.items() if tensor.requires_grad)
        forms = state.forms | outputs.forms
        result = cls(kept(outputs.leaves), kept(state.leaves), forms, differentiable)
        return result, live | {p: t for p, t in state.tensors.items() if p not in live}


def _kept(leaf: Any, copy: Callable[[Tensor], Tensor]) -> Any:
    if isinstance(leaf, (np.ndarray, np.generic)):
        is_numeric = leaf.dtype.kind in "biufc" and math.prod(leaf.shape) < 2**24
        return torch.from_numpy(np.array(leaf)) if is_numeric else None
    return copy(leaf) if isinstance(leaf, Tensor) else leaf


class RealCall:
    """A call that is about to be made, with the state and the modes that it starts from."""

    def __init__(
        self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], copies: Copies
    ) -> None:
        self.saved, self._copies = SavedCall(function, args, kwargs, copies), copies
        self.random_state = RandomState.current(self.saved.devices)
        self.grad, self.autocast = torch.is_grad_enabled(), current_autocast()
        self._inference, self._dtype = torch.is_inference_mode_enabled(), torch.get_default_dtype()
        self.tap = GradientTap(self.saved.reach.tensors)
        self.result = CallResult()

    def returned(self, value: Any, after_backward: Callable[[], None] | None = None) -> None:
        state = self.saved.reach_from(self.saved.args, self.saved.kwargs)
        self.result, live = CallResult.of(value, state, self._copies.copier())

        def done() -> None:
            self.result.gradients = self.tap.leaving
            if after_backward:
                after_backward()

        self.tap.listen(live, done)

    @contextlib.contextmanager
    def modes(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self._inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            stack.enter_context(seeded(self.saved.devices, self.random_state))
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(self._dtype)
            on = dict(self.autocast)
            for kind in dict(current_autocast()) | on:
                stack.enter_context(torch.autocast(kind, on.get(kind), kind in on))
            yield


class RepeatedCall:
    """A real call, made again on copies by the same function or by one that stands in for it."""

    def __init__(self, call: RealCall, function: Callable[..., Any], what: str) -> None:
        """`what` names the function, for the case that it kills its process."""
        self._call, self._site, self.loan = call, Site("whole", what), call.saved.loan()
        loan, sources = self.loan, generators(call.saved.devices)
        self._tap, self._live = GradientTap(loan.tensors), dict[str, Tensor]()
        with self._unheard(), call.modes():
            start = state_of(sources)
            try:
                returned = guarded(self._site, (), lambda: function(*loan.args, **loan.kwargs))
            except Exception as error:
                self.result = CallResult(error=Raised.of(innermost_error(error)))
                return
            state = call.saved.reach_from(loan.args, loan.kwargs)
            self.result, self._live = CallResult.of(returned, state, Tensor.detach)
            self.result.drew = state_of(sources) != start

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        with self.loan.in_place(), quiet(), contextlib.redirect_stdout(io.StringIO()):
            yield

    def backward(self, entering: dict[str, Tensor]) -> None:
        """Send in the gradients that the real call's results got."""
        live, self._live = self._live, {}
        pairs = [
            (live[path], gradient)
            for path, gradient in entering.items()
            if path in live and live[path].requires_grad and live[path].shape == gradient.shape
        ]
        if not pairs:
            return
        leaves = self.loan.leaves
        self._tap.listen(live)
        outputs, gradients = [t for t, _ in pairs], [g.to(t.dtype).clone() for t, g in pairs]
        with self._unheard(), seeded(self._call.saved.devices):
            try:
                run = partial(torch.autograd.grad, outputs, leaves, gradients, allow_unused=True)
                guarded(self._site, (), run)
                self.result.gradients = self._tap.leaving
            except Exception as error:
                self.result.backward_error = Raised.of(innermost_error(error))
            finally:
                self._tap.close()


def eager_rerun(call: RealCall, function: Callable[..., Any]) -> RepeatedCall:
    with eagerly():
        return RepeatedCall(call, function, "the eager function")


def eagerly() -> Any:
    """A context in which compiled functions run as they are written."""
    return torch.compiler.set_stance("force_eager")


def with_eager_run(
    model: Any, function: Callable[..., Any], args: Any, kwargs: Any, copies: Copies
) -> tuple[RealCall, RepeatedCall]:
    """Save a call that is about to be made, and make it eagerly first. `function` calls `model`."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():  # noqa: SIM102
        if torch.distributed.get_world_size() > 1:
            raise NotRepeatable("may wait for other ranks")
    try:
        call = RealCall(model, args, kwargs, copies)
        rerun = eager_rerun(call, function)
    except (OutOfMemory, MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        raise NotRepeatable("does not fit in memory twice") from None
    rerun.loan.undo_stray_writes()
    return call, rerun


def innermost_error(error: BaseException) -> BaseException:
    """Dynamo wraps the exceptions of its backends."""
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error
