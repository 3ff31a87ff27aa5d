"""The eager model's results on the example of an export, from a child process."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from workbench._torch import pytree
from workbench.api.isolation.sandbox import Again, CannotRun, Sandbox, time_limit
from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.engine.whole_call import compare_calls
from workbench.errors import Raised, listed, raise_if_ours
from workbench.execution.randomness import RandomState
from workbench.graph.inputs import Inputs
from workbench.graph.modules import named_tensors
from workbench.graph.program import Program
from workbench.graph.run import Run, Slot, plain_run
from workbench.recording.hooks.copies import Copies
from workbench.recording.hooks.plain_call import digest, portable
from workbench.recording.step import Eager, Invocation
from workbench.recording.stops import Stop
from workbench.results.reasons import Reason
from workbench.tensors.values import storage_id, tensors_in
from workbench.watching.judging import stopped

_NOT_REPEATED = Reason(
    "varies",
    "the model differs from its export here, and not when both are made in a child process",
)


@dataclass(frozen=True)
class _Call:
    """The arguments of an export."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    options: dict[str, Any]

    def run(self, exported: bool = False) -> Run:
        """A run with flat outputs, and with only the weights that it writes or returns."""
        model, values = self.model, pytree.tree_leaves((self.args, self.kwargs))
        try:
            if exported:
                model = torch.export.export(model, self.args, self.kwargs, **self.options).module()
            before = {path: digest(tensor) for path, tensor in named_tensors(model).items()}
            outputs = pytree.tree_leaves(model(*self.args, **self.kwargs))
        except (Exception, SystemExit) as error:
            raise_if_ours(error)
            return Run({}, {}, error=Raised.of(error))
        returned = set(map(storage_id, tensors_in(outputs)))
        state = {
            path: portable(tensor)
            for path, tensor in named_tensors(model).items()
            if before.get(path) != digest(tensor) or storage_id(tensor) in returned
        }
        outputs, values = (
            [portable(v) if isinstance(v, Tensor) else v for v in each]
            for each in (outputs, values)
        )
        return plain_run(
            tuple(outputs), Inputs((None,) * len(values), ("",) * len(values)), values, {}, state
        )


def _eager(again: Again) -> Run:
    return again(_Call.run)


def _disagrees(again: Again) -> bool:
    """Whether the model repeats itself, and differs from its export."""
    first, second = again(_Call.run), again(_Call.run)
    exported = again(partial(_Call.run, exported=True))

    def differs(other: Run) -> bool:
        return bool(compare_calls(first, other, None, lambda paths: paths).errors)

    has_other_slots = first.results.keys() != exported.results.keys()
    return has_other_slots or (differs(exported) and not differs(second))


class EagerExport:
    """The eager call. It starts before the export, which may leave marks on the model."""

    def __init__(
        self,
        model: Any,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        options: dict[str, Any],
        copies: Copies,
    ) -> None:
        self.random_state, self._seconds = RandomState.current([], only_torch=True), time_limit(0)
        self._paths = set(named_tensors(model)) if isinstance(model, torch.nn.Module) else set()
        own_args, own_kwargs = copies.of((args, kwargs))
        self._call = _Call(model, own_args, own_kwargs, options)
        self._answer: Sandbox[Run] | Run | CannotRun
        try:
            self._answer = Sandbox(_Call(model, args, kwargs, {}), _eager, (model, args, kwargs))
        except CannotRun as obstacle:
            self._answer = obstacle.with_traceback(None)

    def wait(self, export_seconds: float) -> None:
        """Wait for a forked child. A new process is started only once the block has ended."""
        self._seconds = time_limit(export_seconds)
        if isinstance(self._answer, Sandbox) and self._answer.is_forked:
            self._result()

    def _result(self) -> Run | CannotRun:
        if isinstance(self._answer, Sandbox):
            try:
                self._answer = self._answer.result(self._seconds)
            except CannotRun as obstacle:
                self._answer = obstacle.with_traceback(None)
        return self._answer

    def failure(self, stop: Stop, options: Options) -> tuple[str, Lowering] | Reason:
        """The result of an export that raised: a finding if the model runs eagerly, else a gap."""
        run, call = self._result(), self._call
        if isinstance(run, CannotRun) or run.error or not stop.stack_trace:
            return Reason("raised", f"an export raised {stop.raised}")
        invocation = Invocation(
            "torch.export", call.options, call.model, ((call.args, call.kwargs),)
        )
        return "export", Lowering(stopped(options, stop, invocation).completed(), [], False)

    def reference(self, program: Program, values: Sequence[Any]) -> Eager:
        """What the exported graph is held against."""
        run = self._result()
        if isinstance(run, CannotRun) or run.error:
            why = run if isinstance(run, CannotRun) else f"the model raises {run.error}"
            text = f"the graph was not held against the eager model: in a child process, {why}"
            return Eager(unchecked=(Reason("untried", text),))
        outputs, inputs, after = (
            {slot.key: result.value for slot, result in run.results.items() if slot.kind == kind}
            for kind in ("output", "input", "attribute")
        )
        state: Any = {path: after[path] for path in program.tensors if path in after}
        given = Inputs(tuple(values), tuple(program.placeholders))
        finals = list(inputs.values()) if len(inputs) == len(values) else values
        return Eager(
            plain_run(
                tuple(outputs.values()), given, finals, program.tensors, program.tensors | state
            )
        )

    def unless_reproduced(self, eager: Eager, slots: Collection[Slot]) -> Eager | None:
        """The reference with a gap, or None if a child shows the difference in `slots` too."""
        if all(slot.kind == "attribute" and slot.key not in self._paths for slot in slots):
            names = listed(sorted(str(slot.key) for slot in slots))
            text = (
                f"the write to {names}, which the model does not hold, was not held against eager"
            )
            return replace(eager, unchecked=(Reason("untried", text),))
        try:
            is_reproduced = Sandbox(self._call, _disagrees, self._call.model).result(self._seconds)
        except CannotRun:
            is_reproduced = False
        return None if is_reproduced else replace(eager, unchecked=(_NOT_REPEATED,))
