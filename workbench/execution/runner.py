"""Running programs in one scenario."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from workbench.execution.execution import Execution
from workbench.execution.hazards import Site, guarded
from workbench.execution.placement import Placement
from workbench.execution.scenario import Scenario
from workbench.graph.inputs import Inputs, call_arguments
from workbench.graph.lineage import Lineage
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program
from workbench.graph.run import Run, plain_run
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors

State = Mapping[str, Tensor]  # Attributes by path, in place of a program's own.


class Runner:
    """The way to run any program in one scenario. It enters the working conditions itself."""

    def __init__(
        self, scenario: Scenario, reuse: bool = True, placement: Placement | None = None
    ) -> None:
        self.scenario, self.reuse = scenario, reuse
        self.placement = placement or Placement(scenario.home, scenario.device)
        self.device, self.inputs = scenario.device, scenario.inputs

    def but(self, **changes: Any) -> "Runner":
        """A runner for this scenario with some fields changed."""
        scenario = replace(self.scenario, **changes)
        stays = (scenario.home, scenario.device) == (self.scenario.home, self.device)
        return Runner(scenario, self.reuse, self.placement if stays else None)

    def on(self, device: torch.device) -> "Runner":
        """A run that nobody asked for, on another device."""
        return self if device == self.device else self.but(device=device, rehearses=True)

    def run(
        self,
        program: Program,
        previous: Run | None = None,
        lineage: Lineage | None = None,
        hook: Callable[[Execution, str], None] | None = None,
        state: State | None = None,
    ) -> Run:
        """Run node by node, reusing values of `previous`, and call `hook` after each.

        With a lineage, a node that fails takes its counterpart's value and the run goes on.
        """

        def after_node(execution: Execution, name: str) -> None:
            if previous and lineage:
                execution.borrow(name, previous, lineage)
            if hook:
                hook(execution, name)

        state = {**self._carried_state(program), **(state or {})}
        with self.scenario.entered():
            execution = self._execution(program, self.inputs, previous, state)
            return execution.run(after_node).finish()

    def run_plainly(self, program: Program) -> Run:
        """Call the module, as a user would. Raises whatever it raises."""
        carried, copier = self._carried_state(program), Copier()
        with self.scenario.entered():
            placed, inputs = self.placement.program(program), self._placed(self.inputs)
            state = {id(placed.tensors[path]): value for path, value in carried.items()}
            module = copy_module(placed.module, lambda t: copier(state.get(id(t), t)))
            values = map_tensors(copier, inputs.values)
            args, kwargs = call_arguments(module, values)
            site = Site("whole", "the generated code")
            output = guarded(site, (), lambda: module.forward(*args, **kwargs))
        return plain_run(output, inputs, values, placed.tensors | carried, named_tensors(module))

    def _placed(self, inputs: Inputs) -> Inputs:
        return replace(inputs, values=self.placement.value(inputs.values))

    def _execution(
        self, program: Program, inputs: Inputs, previous: Run | None, state: State
    ) -> Execution:
        placed, previous = self.placement.program(program), previous if self.reuse else None
        return Execution(placed, self._placed(inputs), self.scenario, previous, state)

    def _carried_state(self, program: Program) -> dict[str, Tensor]:
        """What the calls before the last leave in the program's attributes."""
        state: dict[str, Tensor] = {}
        for inputs in self.scenario.calls[:-1]:
            with self.scenario.entered():
                results = self._execution(program, inputs, None, state).run().finish().results
            for slot, result in results.items():
                if slot.kind == "attribute" and result.written:
                    state[str(slot.key)] = result.value
        return state
