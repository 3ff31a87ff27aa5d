"""Running programs on one device with one set of inputs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from workbench.execution.calls import surroundings
from workbench.execution.execution import Execution
from workbench.execution.hazards import Site, guarded
from workbench.execution.placement import Placement
from workbench.execution.randomness import SEED
from workbench.graph.inputs import Inputs, call_arguments
from workbench.graph.lineage import Lineage
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import Program
from workbench.graph.run import BodyCall, Run, plain_run
from workbench.tensors.storage import Copier
from workbench.tensors.values import map_tensors


@dataclass(frozen=True)
class Runner:
    placement: Placement
    inputs: Inputs
    reuse: bool = True
    seed: int = SEED
    setting: BodyCall | None = None
    on_node: Callable[[], None] = lambda: None

    @property
    def device(self) -> torch.device:
        return self.placement.device

    def for_body(self, setting: BodyCall) -> "Runner":
        """Runs a body as it was called. The body must come from a placed program."""
        return Runner(
            Placement(self.device, self.device), setting.inputs, self.reuse, SEED, setting
        )

    def _placed_inputs(self) -> Inputs:
        return replace(self.inputs, values=self.placement.value(self.inputs.values))

    @contextlib.contextmanager
    def execution(
        self,
        program: Program,
        previous: Run | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> Iterator[Execution]:
        placed, previous = self.placement.program(program), previous if self.reuse else None
        with surroundings(self.device, self.seed, self.setting):
            yield Execution(placed, self._placed_inputs(), self.device, previous, state)

    def run(
        self,
        program: Program,
        previous: Run | None = None,
        lineage: Lineage | None = None,
        state: Mapping[str, Tensor] | None = None,
    ) -> Run:
        """With a lineage, a node that fails takes its counterpart's value and the run goes on."""
        with self.execution(program, previous, state) as execution:
            for name in program.nodes:
                step = execution.step(name)
                if not step.has_value and previous and lineage and name != program.output:
                    borrow(execution, name, previous, lineage)
                self.on_node()
            return execution.finish()

    def run_plainly(self, program: Program) -> Run:
        """Call the generated code, as a user would. Raises whatever it raises."""
        placed, inputs, copier = self.placement.program(program), self._placed_inputs(), Copier()
        module = copy_module(placed.module, copier)
        values = map_tensors(copier, inputs.values)
        args, kwargs = call_arguments(module, values)
        with surroundings(self.device, self.seed, self.setting):
            output = guarded(
                Site("whole", "the generated code"), (), lambda: module.forward(*args, **kwargs)
            )
        return plain_run(output, inputs, values, placed.tensors, named_tensors(module))


def borrow(execution: Execution, name: str, previous: Run, lineage: Lineage) -> None:
    for counterpart in lineage.counterparts.get(name, ()):
        if previous.steps[counterpart].has_value:
            execution.substitute(name, previous.steps[counterpart].value)
            execution.steps[name].borrowed = True
            return
