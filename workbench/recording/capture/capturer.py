"""Choosing how to get a graph, and running the eager model once."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import Fatal, WorkbenchError, summarize
from workbench.execution.hazards import Site, guarded, using
from workbench.execution.randomness import seeded
from workbench.graph.inputs import Inputs, placeholder_values
from workbench.graph.limits import require_few_nodes
from workbench.graph.modules import named_tensors
from workbench.graph.overrides import override_of
from workbench.graph.program import Program
from workbench.graph.run import Run, plain_run, same_results
from workbench.graph.snapshot import snapshot
from workbench.recording.capture.dispatch_trace import record
from workbench.recording.capture.export import export, quiet
from workbench.recording.capture.objects import copy_arguments, open_objects, tensors_inside
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.step import Eager, Policy, Step
from workbench.results.reasons import Reason
from workbench.tensors.storage import Copier

_NO_DATA = "the eager model cannot run without data, so the graph is not held against it"
_VARIES = Reason("varies", "the model gives other results on every call, even when seeded")


class Rejected(WorkbenchError):
    """The error for inputs on which the user's own model raises."""

    @classmethod
    def by(cls, error: Exception) -> "Rejected":
        return cls(
            f"the model itself rejects these inputs: {summarize(error)}",
            "make model(*args, **kwargs) work first; every stage is judged against it",
        )


class Capturer:
    """The user's model, to trace and to run eagerly. It is left as it was."""

    def __init__(
        self, source: nn.Module | ExportedProgram, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> None:
        if isinstance(source, (ExportedProgram, GraphModule)):
            require_few_nodes(len(source.graph.nodes), "the graph")
        self._exported = source if isinstance(source, ExportedProgram) else None
        with quiet():
            self._model = _torch.unlift(source) if isinstance(source, ExportedProgram) else source
        self._state = SavedState(self._model)
        self._arguments = copy_arguments((args, kwargs), Copier(Tensor.clone))
        tensors = [*named_tensors(self._model).values(), *tensors_inside(self._arguments).values()]
        self._devices = list(dict.fromkeys(tensor.device for tensor in tensors))
        self.device = next((d for d in self._devices if d.type != "cpu"), torch.device("cpu"))
        self._opened: set[str] = set()
        self._notes: list[str] = []
        self.recorded = False  # Whether the graph holds for these inputs only.

    def capture(self, dynamic_shapes: Any, as_is: bool) -> tuple[Step, Inputs]:
        """`as_is` takes a source that is a graph already without tracing it again."""
        if self._exported is not None or (as_is and isinstance(self._model, GraphModule)):
            if dynamic_shapes is not None:
                raise WorkbenchError(
                    "`dynamic_shapes` cannot change a model that is a graph already",
                    "give it to torch.export.export, or pass the original module",
                )
            assert isinstance(self._model, GraphModule)
            program = snapshot(self._model, self._state.keep, self._exported)
        else:
            program = self._trace(dynamic_shapes)
            require_few_nodes(len(program.nodes), "the traced graph")
        try:
            if self._exported is not None:
                _torch.check_inputs(self._model, *self._arguments)
            inputs = self._inputs(program, self._arguments)
        except Exception as error:
            raise Rejected.by(error) from error
        return Step("trace", program, policy=Policy(is_builtin=True), notes=self._all_notes), inputs

    def reference(self, program: Program, run: Run) -> Eager:
        """What the traced graph, which gave `run`, is to be held against."""
        errors = [run.steps[name].error for name in run.crashes]
        # A graph that kills its process at a node would kill it again as a model, and tell less.
        if any(error and error.is_fatal for error in errors) or (self._is_graph and not errors):
            return Eager()
        try:
            eager = self.run_eager(program)
        except Rejected:
            if self.device.type != "meta":
                raise
            return Eager(notes=(_NO_DATA,))
        repeats = errors or same_results(eager, run) or same_results(eager, self.run_eager(program))
        return Eager(eager, unchecked=() if repeats else (_VARIES,))

    @property
    def _is_graph(self) -> bool:
        """Whether the graph is its own reference. A plain call of one ignores its overrides."""
        nodes = self._model.graph.nodes if isinstance(self._model, GraphModule) else ()
        return self._exported is not None or any(map(override_of, nodes))

    @property
    def _all_notes(self) -> tuple[str, ...]:
        opened = (
            f"the model's {name} is no pytree, so the graph returns a dict of its tensors instead"
            for name in sorted(self._opened)
        )
        return (*self._notes, *opened)

    def _fresh_arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        return copy_arguments(self._arguments, Copier(Tensor.clone))

    def _open_results(self) -> None:
        """Restoring the model's attributes removes this hook."""
        self._model.register_forward_hook(lambda _, __, out: open_objects(out, self._opened))

    def _export(self, dynamic_shapes: Any) -> ExportedProgram | Exception:
        if any(tensor.is_nested for tensor in tensors_inside(self._arguments).values()):
            # Older versions accept some, and give a graph that nothing can decompose.
            return NotImplementedError("it takes no nested tensors")
        with self._state.attributes_restored(), seeded(self._devices):
            self._state.replace_inference_tensors()
            self._open_results()
            try:
                call = partial(export, self._model, *self._fresh_arguments(), dynamic_shapes)
                return guarded(Site("whole", "torch.export"), (), call)
            except Fatal as error:
                raise WorkbenchError(
                    f"while it is traced, the model {error}", "make model(*args) work first"
                ) from error
            except Exception as error:
                return error

    def _trace(self, dynamic_shapes: Any) -> Program:
        exported = self._export(dynamic_shapes)
        if isinstance(exported, ExportedProgram):
            for constant in exported.constants.values():
                self._state.keep_any(constant)
            with quiet():
                return snapshot(_torch.unlift(exported), self._state.keep, exported)
        if dynamic_shapes is not None and isinstance(self._export(None), ExportedProgram):
            raise WorkbenchError(
                f"torch.export accepts the model, but not with these `dynamic_shapes`:\n{exported}",
                "correct `dynamic_shapes`, use torch.export.Dim.AUTO, or leave it out",
            ) from exported
        module = self._record(exported)
        self.recorded = True
        reason = summarize(exported, 140).removeprefix("NotImplementedError: ")
        self._notes.append(
            f"torch.export refused the model ({reason}), so the graph is a "
            "recording of one real run and holds for these inputs only"
        )
        return snapshot(module, lambda tensor: tensor)

    def _record(self, refusal: Exception) -> GraphModule:
        try:
            with self._state.everything_restored(), seeded(self._devices):
                self._open_results()
                call = partial(record, self._model, *self._fresh_arguments(), self._state.keep_any)
                with using(self._devices):
                    return guarded(Site("whole", "the recording"), (), call)
        except Exception as error:
            with self._state.everything_restored(), seeded(self._devices):
                self._call(self._fresh_arguments())
            raise WorkbenchError(
                f"the model runs, but torch.export refuses it ({summarize(refusal, 140)}) "
                f"and it cannot be recorded ({summarize(error, 140)})",
                "make the model exportable, or trace a smaller part of it",
            ) from error

    def _call(self, arguments: tuple[Any, Any], rehearses: bool = False) -> Any:
        try:
            call = partial(self._model, *arguments[0], **arguments[1])
            with using(self._devices, rehearses):
                return guarded(Site("whole", "the model"), (), call)
        except Exception as error:
            raise Rejected.by(error) from error

    def _inputs(self, program: Program, arguments: tuple[Any, Any]) -> Inputs:
        values = placeholder_values(program.module, *arguments)
        return Inputs(tuple(values), tuple(program.placeholders))

    def run_eager(
        self, program: Program, arguments: tuple[Any, Any] | None = None, calls: int = 1
    ) -> Run:
        """On the example, or on other `(args, kwargs)`. Of several calls, the last is kept."""
        initial = arguments or self._arguments
        with self._state.everything_restored(), seeded(self._devices):
            for _ in range(calls):
                fresh = copy_arguments(initial, Copier(Tensor.clone))
                given = self._inputs(program, fresh)
                with seeded(self._devices):
                    output = self._call(fresh, rehearses=arguments is not None)
            output = open_objects(output, self._opened)
            return self._keep_results(program, output, given, self._inputs(program, initial))

    def _keep_results(self, program: Program, output: Any, given: Inputs, initial: Inputs) -> Run:
        """Copy the results before the model's state is put back, keeping who aliases whom."""
        detach = Copier(Tensor.clone)
        state = named_tensors(self._model)

        def kept(tensor: Tensor) -> Tensor:
            intact = self._state.is_intact(tensor)
            return (self._state.keep(tensor) if intact else detach(tensor)).detach()

        final = {path: kept(tensor) for path, tensor in state.items()}
        # Tensors of a closure are known only under the names that tracing gave them.
        for path, traced in program.tensors.items():
            if path not in final and (live := self._state.original_of(traced)) is not None:
                final[path] = kept(live)
        output, values = _torch.pytree.tree_map_only(Tensor, kept, (output, given.values))
        return plain_run(output, initial, values, program.tensors, final)
