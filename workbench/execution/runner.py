"""Running programs in one scenario."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from workbench.execution.execution import Execution
from workbench.execution.hazards import Site, guarded
from workbench.execution.known_results import results_known_from
from workbench.execution.lockstep import run_nodes, run_whole, without_peers
from workbench.execution.placement import Placement
from workbench.execution.scenario import Scenario, StatefulInputs
from workbench.graph.inputs import Inputs, call_arguments
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program, State
from workbench.graph.run import Run, plain_run
from workbench.lineage.lineage import Lineage
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors


class Runner:
    """The way to run any program in one scenario. It enters the working conditions itself."""

    def __init__(
        self, scenario: Scenario, reuse: bool = True, placement: Placement | None = None
    ) -> None:
        self.scenario, self.reuse = scenario, reuse
        self.placement = placement or Placement(scenario.home, scenario.device)
        self.device, self.inputs = scenario.device, scenario.inputs
        # How the last call begins for a program, where the calls before it have been run already.
        self.starts = WeakKeyDictionary[Program, StatefulInputs]()

    def but(self, **changes: Any) -> "Runner":
        """A runner for this scenario with some fields changed."""
        fresh: dict[str, Any] = {"received": WeakKeyDictionary()} if "calls" in changes else {}
        scenario = replace(self.scenario, **changes, **fresh)
        stays = (scenario.home, scenario.device) == (self.scenario.home, self.device)
        runner = Runner(scenario, self.reuse, self.placement if stays else None)
        if "calls" not in changes:
            runner.starts = self.starts
        return runner

    def earlier(self) -> list["Runner"]:
        """A runner for each call before the last."""
        calls = self.scenario.calls
        return [self.but(calls=calls[:count]) for count in range(1, len(calls))]

    def on(self, device: torch.device) -> "Runner":
        """A runner on another device. The user did not ask for it, so it rehearses."""
        return self if device == self.device else self.but(device=device, rehearses=True)

    def run(
        self,
        program: Program,
        previous: Run | None = None,
        lineage: Lineage | None = None,
        hook: Callable[[Execution, str], None] | None = None,
        state: State | None = None,
        also: Run | None = None,
    ) -> Run:
        """Run node by node, reusing values of `previous` and `also`, and call `hook` after each.

        With a lineage, a node that fails takes its counterpart's value and the run goes on.
        """

        def after_node(execution: Execution, name: str) -> None:
            if previous and lineage:
                execution.borrow(name, previous, lineage)
            if hook:
                with without_peers():
                    hook(execution, name)

        def work() -> Run:
            with self.scenario.entered():
                return self._execution(program, start, [previous, also]).run(after_node).finish()

        start = self.start_of(program)
        start = replace(start, state={**start.state, **(state or {})})
        purpose = getattr(hook, "__qualname__", "")
        return run_nodes(program, purpose, work, self.scenario.received)

    def run_plainly(self, program: Program, hooks: bool = False, known: Run | None = None) -> Run:
        """Call the generated code, or with `hooks` the module. Raises whatever it raises.

        `known` is the program's run, whose slow kernels need not run again on the same bytes.
        """
        start, copier = self.start_of(program), Copier()
        with self.scenario.entered():
            placed, inputs = self.placement.program(program), self.placed(start)
            carried = dict(inputs.state)
            state = {id(placed.tensors[path]): value for path, value in carried.items()}
            module = copy_module(placed.module, lambda t: copier(state.get(id(t), t)))
            values = map_tensors(copier, inputs.values)
            args, kwargs = call_arguments(module, values)
            site = Site("whole", "the generated code")
            # Each GraphModule has a class of its own, whose `__call__` only rewords errors.
            call = super(type(module), module).__call__ if hooks else module.forward
            work = partial(run_whole, "plain", program, partial(call, *args, **kwargs))
            with results_known_from(known if self.reuse else None, placed):
                output = guarded(site, (), work)
        return plain_run(output, inputs, values, placed.tensors | carried, named_tensors(module))

    def placed(self, inputs: StatefulInputs) -> StatefulInputs:
        values, state = self.placement.value((inputs.values, dict(inputs.state)))
        return replace(inputs, values=values, state=state)

    def _execution(
        self, program: Program, inputs: StatefulInputs, runs: list[Run | None]
    ) -> Execution:
        placed, inputs = self.placement.program(program), self.placed(inputs)
        earlier = [run for run in runs if run and self.reuse]
        return Execution(placed, inputs, self.scenario, earlier, inputs.state)

    def start_of(self, program: Program) -> StatefulInputs:
        """The last call's inputs, with what the calls before it leave in the attributes."""
        if program in self.starts:
            return self.starts[program]
        state: dict[str, Tensor] = {}
        for inputs in self.scenario.calls[:-1]:
            results = self.but(calls=(_with_state(inputs, program, state),)).run(program).results
            for slot, result in results.items():
                if slot.kind == "attribute" and result.written:
                    state[str(slot.key)] = result.value
        return _with_state(self.inputs, program, state)


def _with_state(inputs: Inputs, program: Program, carried: State) -> StatefulInputs:
    known = inputs.state if isinstance(inputs, StatefulInputs) else {}
    state = {path: tensor for path, tensor in known.items() if path in program.tensors}
    return StatefulInputs(inputs.values, inputs.names, {**carried, **state})
