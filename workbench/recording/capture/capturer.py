"""Choosing how to get a graph, and running the eager model."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench import _torch
from workbench.errors import Fatal, WorkbenchError, listed, raise_if_ours, summarize
from workbench.execution.hazards import Site, guarded, using
from workbench.execution.lockstep import run_whole
from workbench.execution.randomness import seeded
from workbench.graph import codegen
from workbench.graph.effects import Effects, effects_of
from workbench.graph.inputs import Inputs, call_arguments, placeholder_values
from workbench.graph.limits import require_few_nodes
from workbench.graph.modules import named_tensors
from workbench.graph.overrides import override_of
from workbench.graph.program import CALLS, Program
from workbench.graph.run import Run, plain_run, same_results
from workbench.graph.snapshot import snapshot
from workbench.recording.capture.dispatch_trace import record
from workbench.recording.capture.dynamic_shapes import NotDynamic
from workbench.recording.capture.export import export, quiet
from workbench.recording.capture.interface import Arguments, Interface, UnsupportedResult
from workbench.recording.capture.objects import (
    closed,
    copy_arguments,
    has_dtensors,
    is_object,
    local_state,
    opened,
    tensors_inside,
)
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.capture.sequence import CallStart, settings_of
from workbench.recording.capture.source import is_taken_as_it_is
from workbench.recording.capture.training import TrainingStep, training_refused
from workbench.recording.step import Eager, Invocation, Policy, Step, TraceStep
from workbench.recording.unlift import unlifted
from workbench.results.reasons import Reason
from workbench.tensors.storage import Copier
from workbench.tensors.values import aspect, is_inexact, is_plain, map_tensors, tensors_in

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


def _fresh(arguments: Arguments) -> Arguments:
    return copy_arguments(arguments, Copier(Tensor.clone))


class Capturer:
    """The user's model, to trace once and to run eagerly. It is left as it was.

    `model` is the source as a module, and `state` its present state, if that is saved already.
    """

    def __init__(
        self,
        source: nn.Module | ExportedProgram,
        model: nn.Module,
        arguments: Arguments,
        state: SavedState | None = None,
    ) -> None:
        self._source, self._model = source, model
        self._exported = source if isinstance(source, ExportedProgram) else None
        tensors = [*local_state(model).values(), *tensors_inside(arguments).values()]
        if any(map(_torch.is_wrapper, tensors)):
            raise WorkbenchError(
                "an input or a weight is wrapped by vmap, grad or functionalization",
                "call the workbench outside the transform, with the transformed function as model",
            )
        self._is_sharded = has_dtensors([named_tensors(model), arguments])
        self._state = state or SavedState(self._model)
        self._arguments = _fresh(arguments)
        self._devices = list(dict.fromkeys(tensor.device for tensor in tensors))
        self.device = next((d for d in self._devices if d.type != "cpu"), torch.device("cpu"))
        self._interface: Interface | None = None  # None for a graph that is taken as it is.
        self._notes: list[str] = []
        self._traced: ExportedProgram | None = None
        self._changed_settings: dict[str, Any] = {}  # What the last eager call made of them.
        self.recorded = False  # Whether the graph holds for these inputs only.

    def capture(
        self, dynamic_shapes: Any, as_is: bool, strict: bool = False
    ) -> tuple[Step, Inputs]:
        """`as_is` takes a source that is a graph already without tracing it again."""
        if is_taken_as_it_is(self._source, as_is):
            if dynamic_shapes is not None or strict:
                option = "strict" if strict else "dynamic_shapes"
                raise WorkbenchError(
                    f"`{option}` cannot change a model that is a graph already",
                    "give it to torch.export.export, or pass the original module",
                )
            if self._is_sharded:
                raise WorkbenchError(
                    "the graph has DTensors, whose operators hide their collectives",
                    "pass the module itself, or for a GraphModule decompose=True",
                )
            assert isinstance(self._model, GraphModule)
            program = snapshot(self._model, self._state.keep, self._exported)
        else:
            self._interface = Interface(self._model)
            program = self._trace(self._interface, dynamic_shapes, strict)
            require_few_nodes(len(program.nodes), "the traced graph")
            self._notes += self._interface.notes
        try:
            if self._exported is not None:
                _torch.check_inputs(self._model, *self._arguments)
            inputs = self.inputs(program, self._arguments)
        except Exception as error:
            raise_if_ours(error)
            raise Rejected.by(error) from error
        options = {"dynamic_shapes": dynamic_shapes, "strict": strict}
        invocation = Invocation("torch.export", options, self._model, (self._arguments,))
        step = TraceStep("trace", program, policy=Policy(is_builtin=True), notes=tuple(self._notes))
        return replace(step, invocation=invocation) if self._traced else step, inputs

    @property
    def is_traced(self) -> bool:
        return self._interface is not None

    def accepts(self, program: Program, arguments: Arguments) -> bool:
        """Whether the graph holds for these sizes, given arguments of the traced structure."""
        if self._checked_module is None:
            given = (self.inputs(program, each).values for each in (arguments, self._arguments))
            sizes = [aspect(values, "shape") for values in given]
            return not self.recorded or sizes[0] == sizes[1]
        return _torch.accepts(self._checked_module, *self._opened(arguments))

    @cached_property
    def _checked_module(self) -> nn.Module | None:
        exported = self._exported or self._traced
        with quiet():
            return _torch.unlift(exported, check_guards=True) if exported else None

    def inputs(self, program: Program, arguments: Arguments) -> Inputs:
        values = placeholder_values(program.module, *self._opened(arguments))
        return Inputs(tuple(values), tuple(program.placeholders))

    def arguments(self, program: Program, values: tuple[Any, ...]) -> Arguments:
        """The inverse of `inputs`."""
        arguments = call_arguments(program.module, values)
        return closed(arguments, self._arguments) if self._interface else arguments

    def _opened(self, arguments: Arguments) -> Arguments:
        return opened(arguments) if self._interface else arguments

    # Tracing

    def _trace(self, interface: Interface, dynamic_shapes: Any, strict: bool) -> Program:
        exported = self._export(interface, dynamic_shapes, strict)
        if isinstance(exported, ExportedProgram):
            self._traced = exported
            for constant in exported.constants.values():
                self._state.keep_any(constant)
            with quiet():
                return snapshot(unlifted(exported), self._state.keep, exported)
        reason = summarize(exported, 140).removeprefix("NotImplementedError: ")
        if dynamic_shapes is not None:
            if isinstance(self._export(interface, None, strict), ExportedProgram):
                raise NotDynamic(
                    "torch.export accepts the model, but not with these `dynamic_shapes`:\n"
                    f"{exported}",
                    "correct `dynamic_shapes`, use torch.export.Dim.AUTO, or leave it out",
                ) from exported
            self._try_model()
            raise NotDynamic(
                f"`dynamic_shapes` needs torch.export, which refuses the model ({reason})",
                "make the model exportable, or leave it out to record a run at the example's sizes",
            ) from exported
        if strict:
            self._try_model()
            raise WorkbenchError(
                f"strict torch.export refuses the model ({reason})", "leave `strict` out"
            ) from exported
        module, self.recorded = self._record(interface, reason), True
        why = f"torch.export refused the model ({reason})"
        self._notes.append(
            f"{exported if isinstance(exported, TrainingStep) else why}, so the graph is a "
            "recording of one real run and holds for these inputs only"
        )
        return snapshot(module, lambda tensor: tensor)

    def _export(
        self, interface: Interface, dynamic_shapes: Any, strict: bool
    ) -> ExportedProgram | Exception:
        if any(tensor.is_nested for tensor in tensors_inside(self._arguments).values()):
            # Older versions accept some, and give a graph that nothing can decompose.
            return NotImplementedError("it takes no nested tensors")
        if self._is_sharded:
            return NotImplementedError("it keeps DTensors whole, and hides their collectives")
        has_objects = any(map(is_object, _torch.pytree.tree_leaves(self._arguments)))
        with self._state.attributes_restored(), seeded(self._devices):
            self._state.replace_inference_tensors()
            if has_objects or not strict:  # Dynamo would have to trace the hooks.
                interface.install(self._arguments)
            args, kwargs = opened(_fresh(self._arguments))
            call = partial(export, self._model, args, kwargs, dynamic_shapes, strict)
            try:
                with _torch.transforms_unwound(), training_refused(strict):
                    return guarded(Site("whole", "torch.export"), (), call)
            except Fatal as error:
                raise WorkbenchError(
                    f"while it is traced, the model {error}", "make model(*args) work first"
                ) from error
            except Exception as error:
                raise_if_ours(error)
                return error

    def _record(self, interface: Interface, refusal: str) -> GraphModule:
        try:
            with self._running(), using(self._devices):
                interface.install(self._arguments)
                args, kwargs = opened(_fresh(self._arguments))
                call = partial(record, self._model, args, kwargs, self._state.keep_any)
                return guarded(Site("whole", "the recording"), (), call)
        except UnsupportedResult:
            raise
        except Exception as error:
            raise_if_ours(error)
            self._try_model()
            raise WorkbenchError(
                f"the model runs, but torch.export refuses it ({refusal}) "
                f"and it cannot be recorded ({summarize(error, 140)})",
                "make the model exportable, or trace a smaller part of it",
            ) from error

    # Running eagerly

    def reference(self, program: Program, run: Run, start: CallStart | None = None) -> Eager:
        """What the traced graph, which gave `run` on the example or on a call, is held against."""
        again = (
            partial(self.run_call, program, start) if start else partial(self.run_eager, program)
        )
        errors = [run.steps[name].error for name in run.crashes]
        # A graph that kills its process at a node would kill it again as a model, and tell less.
        if any(error and error.is_fatal for error in errors):
            return Eager()
        if not errors and (self._is_graph or (not start and self._only_repeats(program, run))):
            return Eager()
        try:
            eager = again()
        except Rejected:
            if self.device.type != "meta":
                raise
            return Eager(notes=(_NO_DATA,))
        if not (errors or same_results(eager, run) or same_results(eager, again())):
            return Eager(eager, unchecked=(_VARIES,))
        return Eager(eager, unchecked=() if start else self._untraced_state(program, eager))

    def lost_derivatives(self) -> tuple[Reason, ...]:
        """A gap for each `autograd.Function`, of which tracing keeps only the forward."""

        def tracked(tensor: Tensor) -> Tensor:
            is_source = is_inexact(tensor) and is_plain(tensor)
            return tensor.detach().requires_grad_().clone() if is_source else tensor

        names: list[str] = []
        with self._running(), torch.enable_grad(), contextlib.suppress(Rejected):
            output = self._call(map_tensors(tracked, _fresh(self._arguments)))
            names = _torch.own_backwards(tensors_inside(output).values())
        text = "the graph lacks the `backward` of {}, so its gradients may not be the model's"
        return (Reason("gradients", text.format(listed(names))),) if names else ()

    def _untraced_state(self, program: Program, eager: Run) -> tuple[Reason, ...]:
        """A gap for a Python attribute that each call changes, and tracing took for a constant."""
        changed = self._changed_settings
        if not changed:
            return ()
        with self._state.attributes_restored(), contextlib.suppress(Rejected):
            for path, value in changed.items():
                owner, _, name = path.rpartition(".")
                vars(self._model.get_submodule(owner))[name] = value
            if same_results(eager, self.run_eager(program)):
                return ()
        text = f"a call changes `{next(iter(changed))}`, which the next call notices"
        return (Reason("calls", f"{text} and the graph does not; keep such state in a buffer"),)

    @property
    def _is_graph(self) -> bool:
        """Whether the graph is its own reference. A plain call of one ignores its overrides."""
        nodes = self._model.graph.nodes if isinstance(self._model, GraphModule) else ()
        return self._exported is not None or any(map(override_of, nodes))

    def _only_repeats(self, program: Program, run: Run) -> bool:
        """Whether calling the model would make the very calls of `run`, and give the same bits.

        That holds for a GraphModule of pure ATen operators on the CPU, with no hook or stale code.
        """
        model = self._model
        if self.is_traced or not isinstance(model, GraphModule) or program.wrappers:
            return False
        calls = (node for node in program.nodes.values() if node.op in CALLS)
        tensors = tensors_in([step.value for step in run.steps.values()])
        return (
            all(effects_of(node) == Effects() for node in calls)
            and all(is_plain(tensor) and tensor.is_cpu for tensor in tensors)
            and codegen.surely_generates(program.module)
            and _torch.passes_input_checks(model, *self._arguments)
            and _torch.calls_only_its_graph(model)
        )

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        with self._state.everything_restored(), seeded(self._devices), _torch.transforms_unwound():
            yield

    def _try_model(self) -> None:
        with self._running():
            self._call(_fresh(self._arguments))

    def _call(self, arguments: Arguments, rehearses: bool = False) -> Any:
        try:
            call = partial(self._model, *arguments[0], **arguments[1])
            with using(self._devices, rehearses):
                return guarded(
                    Site("whole", "the model"), (), partial(run_whole, "eager", None, call)
                )
        except Exception as error:
            raise_if_ours(error)
            raise Rejected.by(error) from error

    def run_eager(
        self, program: Program, arguments: Arguments | None = None, calls: int = 1
    ) -> Run:
        """On the example, or on other `(args, kwargs)`. Of several calls, the last is kept."""
        initial, interface = arguments or self._arguments, self._interface
        with self._running():
            state = program.tensors | (self.changed_tensors(program) if arguments else {})
            settings = settings_of(self._model)
            for _ in range(calls):
                fresh = _fresh(initial)
                given, begun = self.inputs(program, fresh), interface and interface.begin(fresh)
                with seeded(self._devices):
                    output = self._call(fresh, rehearses=arguments is not None)
            now = settings_of(self._model)
            self._changed_settings = {p: v for p, v in now.items() if settings.get(p, v) != v}
            if interface and begun:
                output = interface.result(begun, output)
            kept = self._kept((output, given.values, self._live_tensors(program)))
            return plain_run(kept[0], self.inputs(program, initial), kept[1], state, kept[2])

    def run_call(self, program: Program, start: CallStart) -> Run:
        with start.entered():
            return self.run_eager(program, start.arguments)

    def _live_tensors(self, program: Program) -> dict[str, Tensor]:
        """The model's tensors. Those of a closure are known only by the names that tracing gave."""
        traced = {path: self._state.original_of(kept) for path, kept in program.tensors.items()}
        return {path: t for path, t in traced.items() if t is not None} | local_state(self._model)

    def changed_tensors(self, program: Program) -> dict[str, Tensor]:
        """Copies of those of the graph's attributes that the model now holds other values for."""
        live = self._live_tensors(program)
        changed = {
            path: live[path]
            for path, kept in program.tensors.items()
            if path in live and is_plain(kept)
            if live[path] is not self._state.original_of(kept)
            or not self._state.is_intact(live[path])
        }
        return self._kept(changed)

    def _kept(self, values: Any) -> Any:
        """Copies that outlast the restoring of the model's state, and alias as the values do."""
        copy, made = Copier(Tensor.clone), dict[int, Tensor]()

        def kept(tensor: Tensor) -> Tensor:
            if id(tensor) not in made:
                intact = self._state.is_intact(tensor)
                made[id(tensor)] = (self._state.keep(tensor) if intact else copy(tensor)).detach()
            return made[id(tensor)]

        return _torch.pytree.tree_map_only(Tensor, kept, values)
