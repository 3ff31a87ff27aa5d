"""Choosing the probes. One counts only if the eager model and the traced graph agree on it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from workbench.checks import plain
from workbench.engine.pipeline import Pipeline
from workbench.engine.ranks import from_all_ranks, together
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.lockstep import works_together
from workbench.execution.runner import Runner
from workbench.graph.run import Run
from workbench.investigate.scenarios.probes.candidates import Candidates
from workbench.investigate.scenarios.probes.probe_run import bodies_run, runner_for
from workbench.recording.capture.capturer import Capturer, Rejected
from workbench.recording.capture.objects import copy_arguments
from workbench.recording.capture.sequence import Call, as_call
from workbench.results.probe import Probe
from workbench.tensors.comparison import computable, has_data, is_numeric, numbers_of
from workbench.tensors.storage import Copier
from workbench.tensors.values import leaves

DEFAULT_BUDGET = 48
Request = int | Sequence[Call]  # A budget, or the user's own inputs.


def parse_request(probe: object) -> Request | None:
    if probe is None or isinstance(probe, bool):
        return DEFAULT_BUDGET if probe else None
    if isinstance(probe, int) and probe >= 0:
        return probe or None
    if (
        isinstance(probe, list)
        and probe
        and all(isinstance(a, (tuple, Tensor, Call)) for a in probe)
    ):
        return [as_call(item, "probe") for item in probe]
    raise WorkbenchError(
        f"`probe` is {probe!r:.60}",
        "pass True, the most inputs to try, or a list of your own, each a tuple like `args` "
        "or a wb.Call",
    )


@dataclass
class Admitted:
    """The probes that count, with the eager model's results, and those that do not."""

    eager: dict[Probe, Run] = field(default_factory=dict)
    refused: dict[Probe, str] = field(default_factory=dict)
    untried: int = 0  # Beyond the budget.
    unreached: list[str] = field(default_factory=list)  # Bodies that no input enters.


class Admission:
    """The trial of probes on the user's model, which must be over before `debug` returns."""

    def __init__(self, capturer: Capturer, pipeline: Pipeline) -> None:
        self._capturer, self._judge, self._first = capturer, pipeline.judge, pipeline.stages[0]
        scenario, runner = pipeline.scenario, pipeline.judge.runner
        self._runner = runner.on(scenario.home) if scenario.is_away else runner
        self._admitted = Admitted()
        self._reached = bodies_run(self._first.run)

    def choose(self, request: Request, dynamic_shapes: Any, tick: Callable[[], None]) -> Admitted:
        first, admitted = self._first, self._admitted
        if first.run is None or any(from_all_ranks(first.program, bool(first.run.crashes))):
            return admitted
        arguments = partial(self._capturer.arguments, first.program)
        candidates = Candidates(
            first.program, first.run, self._runner.inputs, dynamic_shapes, arguments
        )
        if isinstance(request, int):
            remaining = self._on_every_rank(candidates)
            for probe in islice(remaining, request):
                self._consider(probe)
                tick()
            admitted.untried = sum(1 for _ in remaining)
            self._seek_branches(candidates, request)
        else:
            for number, call in enumerate(request):
                self._consider(self._given(number, call))
        admitted.unreached = self._unreached()
        return admitted

    def _on_every_rank(self, candidates: Candidates) -> Iterator[Probe]:
        program = self._first.program
        if not works_together(program):
            return iter(candidates)
        first, *others = from_all_ranks(program, [probe.description for probe in candidates])
        shared = set(first).intersection(*others)
        own = {probe.description: probe for probe in candidates if probe.description in shared}
        return (own[description] for description in first if description in shared)

    def _given(self, number: int, call: Call) -> Probe:
        program = self._first.program
        example = self._capturer.arguments(program, self._runner.inputs.values)
        kwargs = example[1] | call.kwargs
        arguments = copy_arguments((call.args, kwargs), Copier(Tensor.clone))
        try:
            values = self._capturer.inputs(program, arguments).values
            if len(call.args) > len(example[0]):
                raise TypeError("too many arguments")
            if unknown := kwargs.keys() - example[1].keys():
                raise TypeError(f"the example has no keyword `{min(unknown)}`")
        except (TypeError, ValueError, LookupError, RuntimeError) as error:
            raise_if_ours(error)
            raise WorkbenchError(
                f"`probe[{number}]` is not structured like `args` ({summarize(error, 120)})",
                "give each probe as a tuple like `args`, or as a wb.Call with the same keywords",
            ) from error
        args, kwargs = copy_arguments(arguments, Copier())
        return Probe(f"the inputs are `probe[{number}]`", "given", args, kwargs, values)

    def _unreached(self) -> list[str]:
        paths = [prefix.rstrip(".") for prefix, _ in self._first.program.walk() if prefix]
        return [path for path in paths if path not in self._reached]

    def _seek_branches(self, candidates: Candidates, budget: int) -> None:
        """Only the traced graph runs, until an input enters a body that none has yet."""
        seeks = self._unreached() and not works_together(self._first.program)
        for probe in islice(candidates.far_values(), budget) if seeks else ():
            run = runner_for(probe, self._runner).run(self._first.program)
            if bodies_run(run) - self._reached:
                self._consider(probe)
            if not self._unreached():
                break

    def _consider(self, probe: Probe) -> None:
        program, runner = self._first.program, runner_for(probe, self._runner)
        call = partial(self._capturer.run_eager, program, (probe.args, probe.kwargs), probe.calls)

        def refusal() -> str | None:
            try:
                eager = self._admitted.eager[probe] = call()
            except Rejected as error:
                return f"the model raises {summarize(error.__cause__ or error)}"
            run = runner.run(program)
            entered.update(bodies_run(run))
            return self._objection(probe, eager, run, runner)

        entered = set[str]()
        refusals = from_all_ranks(program, together(runner, program, refusal, call))
        if reason := next(filter(None, refusals), None):
            self._admitted.refused[probe] = reason
            self._admitted.eager.pop(probe, None)
        else:
            self._reached |= entered

    def _objection(self, probe: Probe, eager: Run, run: Run, runner: Runner) -> str | None:
        if run.crashes:
            return f"the traced graph raises at `{next(iter(run.crashes))}`"
        if probe.family != "given" and _non_finite(eager) - _non_finite(self._judge.baseline):
            return "the model itself gives NaN or infinity"
        found = plain.against_eager(
            eager, self._first.program, run, runner, self._judge.tolerance
        ).findings
        found = [finding for finding in found if finding.severity == "error"]
        return f"the traced graph differs from the model ({found[0].kind})" if found else None


def _non_finite(run: Run) -> set[str]:
    values = leaves([result.value for result in run.outputs.values()])
    numbers = [computable(numbers_of(v)) for v in values if is_numeric(v) and has_data(v)]
    tests = {"nan": torch.isnan, "inf": torch.isinf}
    return {name for name, test in tests.items() if any(test(x).any() for x in numbers)}
