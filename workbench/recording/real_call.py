"""A call that the user makes: what came of it, and making it again on copies."""

import contextlib
import io
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from workbench.errors import Raised
from workbench.execution.hazards import OutOfMemory, Site, guarded, is_out_of_memory
from workbench.execution.randomness import RandomState, generators, seeded, state_of
from workbench.execution.scenario import current_autocast
from workbench.graph.run import Result, Run, Slot
from workbench.recording.capture.export import quiet
from workbench.recording.gradient_tap import GradientTap
from workbench.recording.reachable import NotRepeatable, Reach
from workbench.recording.saved_call import Copies, SavedCall
from workbench.tensors.values import has_grad_fn

OUTPUT = "output"


def _label(path: str) -> str:
    return "the output" if path == OUTPUT else path


def _state_slot(saved: SavedCall, path: str) -> Slot:
    return Slot("input" if saved.is_argument(path) else "attribute", path)


def _state_slots(saved: SavedCall, tensors: dict[str, Tensor]) -> dict[Slot, Tensor]:
    return {_state_slot(saved, path): tensor for path, tensor in tensors.items()}


def run_of(
    returned: Any, saved: SavedCall, state: Reach, copy: Callable[[Tensor], Tensor]
) -> tuple[Run, dict[Slot, Tensor]]:
    """All that a caller sees afterwards, and the live tensors where gradients may enter."""
    outputs, results = Reach({OUTPUT: returned}, follows_code=False), dict[Slot, Result]()
    for path, leaf in outputs.leaves.items():
        needs_grad = has_grad_fn(leaf) if isinstance(leaf, Tensor) else None
        # An object's plain attributes come and go, so they do not count towards the structure.
        kind: Any = "attribute" if needs_grad is None and "." in path else "output"
        result = Result(
            _label(path), _kept(leaf, copy), written=kind != "output", needs_grad=needs_grad
        )
        results[Slot(kind, path)] = result
    for path, leaf in state.leaves.items():
        slot = _state_slot(saved, path)
        initial = saved.before.get(path) if slot.kind == "input" else None
        results[slot] = Result(f"`{path}`", _kept(leaf, copy), None, initial, True)
    for path, form in state.forms.items():
        results[Slot("attribute", f"type({path})")] = Result(f"`{path}`", f"a {form}", written=True)
    structure = ", ".join(f"a {form}" for form in outputs.forms.values()) or "_"
    live = {Slot("output", path): tensor for path, tensor in outputs.tensors.items()}
    return Run({}, results, structure=structure), live | _state_slots(saved, state.tensors)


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
        self.tap = GradientTap(_state_slots(self.saved, self.saved.reach.tensors))
        self.result = Run({}, {})

    @property
    def differentiable(self) -> list[Slot]:
        return [slot for slot, result in self.result.outputs.items() if result.needs_grad]

    def returned(self, value: Any, after_backward: Callable[[], None] | None = None) -> None:
        state = self.saved.reach_from(self.saved.args, self.saved.kwargs)
        self.result, live = run_of(value, self.saved, state, self._copies.copier())

        def done() -> None:
            self.result = self.tap.with_gradients(self.result)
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
        self._tap = GradientTap(_state_slots(call.saved, loan.tensors))
        self._live, self.drew = dict[Slot, Tensor](), False  # Whether it drew random numbers.
        with self._unheard(), call.modes():
            start = state_of(sources)
            try:
                returned = guarded(self._site, (), lambda: function(*loan.args, **loan.kwargs))
            except Exception as error:
                self.result = Run({}, {}, error=Raised.of(innermost_error(error)))
                return
            state = call.saved.reach_from(loan.args, loan.kwargs)
            self.result, self._live = run_of(returned, call.saved, state, Tensor.detach)
            self.drew = state_of(sources) != start

    @contextlib.contextmanager
    def _unheard(self) -> Iterator[None]:
        with self.loan.in_place(), quiet(), contextlib.redirect_stdout(io.StringIO()):
            yield

    def backward(self, entering: dict[Slot, Tensor]) -> None:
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
                self.result = self._tap.with_gradients(self.result, has_all=True)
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
