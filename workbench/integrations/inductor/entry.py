"""`debug_compile`: from a model to one `Lowering` for each graph of a real `torch.compile`."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram

from workbench.api.recording import CompiledGraphs
from workbench.errors import WorkbenchError, summarize
from workbench.execution.conditions import working_conditions
from workbench.execution.randomness import seeded
from workbench.graph.modules import named_tensors
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.interface import Adapter
from workbench.integrations.inductor.lowerings import LoweringBuilder
from workbench.integrations.inductor.session import WatchingBackend
from workbench.recording.capture.objects import copy_arguments, tensors_inside
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.tensors.comparison import Tolerance
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain


def debug_compile(
    model: Any,
    args: Any = None,
    *,
    kwargs: Mapping[str, Any] | None = None,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    gradients: bool = False,
    tolerance: float | tuple[float, float] | None = None,
    reuse: bool = True,
    progress: bool | None = None,
) -> CompiledGraphs:
    """Run `torch.compile(model)` once, and check every pass of Inductor and the compiled result.

    Args:
        model: An nn.Module or a function. It is compiled in the grad mode that you call from.
        args: A tuple of inputs or one tensor.
        kwargs: Keyword inputs.
        mode: As in `torch.compile`.
        options: As in `torch.compile`. `fallback_random` is on unless it is given here.
        dynamic: As in `torch.compile`.
        fullgraph: As in `torch.compile`.
        gradients: Also run backward, which adds lowerings for the joint and backward graphs.
        tolerance: As in `debug`.
        reuse: As in `debug`.
        progress: As in `debug`.
    """
    bound = Tolerance.parse(tolerance)
    target, holder = _resolve(model)
    arguments = resolve_arguments(holder, args, kwargs)
    api = internals.load()
    config = internals.settings(api, mode, options, dynamic)
    with working_conditions():
        saved = SavedState(holder)
        session = WatchingBackend(api, config, saved, gradients)
        caller = _Caller(saved, holder, arguments)
        with internals.dynamo_restored(api), session.hooks.installed():
            compiled = torch.compile(
                target,
                backend=session.backend,
                dynamic=dynamic,
                fullgraph=fullgraph,
                **internals.isolation(),
            )
            error = caller.attempt(compiled, session.leaves if gradients else None)
        # Dynamo may hold on to the backend, and need not hold the recordings with it.
        records = [record for record in session.compiles if "dynamo" in record.calls]
        hooks = session.hooks
        vars(session).clear()
        if hooks.failure:
            raise internals.hooks_not_found(summarize(hooks.failure)) from hooks.failure
        if error is not None and (rejection := caller.attempt(target, None)):
            raise WorkbenchError(
                f"the model itself rejects these inputs: {summarize(rejection)}",
                "make model(*args, **kwargs) work first",
            ) from rejection
        builder = LoweringBuilder(
            Adapter(api, hooks.stand_ins),
            internals.kernels_only(api, config),
            bound,
            reuse,
            progress,
        )
        graphs = CompiledGraphs(
            (f"graph {number}, {part}".removesuffix(", "), lowering)
            for number, record in enumerate(records, 1)
            for part, lowering in builder.lowerings(record)
        )
    _require_results(graphs, error)
    return graphs


def _resolve(model: Any) -> tuple[Callable[..., Any], nn.Module]:
    """What to compile, and a module that holds its state."""
    for compiled_from in ("_orig_mod", "_torchdynamo_orig_callable"):
        model = getattr(model, compiled_from, model)
    holder = resolve_model(model)
    if isinstance(holder, ExportedProgram):
        raise WorkbenchError(
            "torch.compile takes no exported program", "pass the model, or program.module()"
        )
    return model, holder


class _Caller:
    """A caller of the model, on copies of the inputs, that leaves no mark on it."""

    def __init__(self, saved: SavedState, holder: nn.Module, arguments: Any) -> None:
        self._saved, self._arguments = saved, arguments
        tensors = [*named_tensors(holder).values(), *tensors_inside(arguments).values()]
        self._devices = {tensor.device for tensor in tensors}

    def attempt(
        self, function: Callable[..., Any], leaves: Mapping[int, Tensor] | None
    ) -> Exception | None:
        """With `leaves`, also takes their gradients."""
        args, kwargs = copy_arguments(self._arguments, partial(_copied, Copier(Tensor.clone)))
        with self._saved.everything_restored(), seeded(self._devices):
            try:
                output = function(*args, **kwargs)
                if leaves is not None:
                    _run_backward(output, list(leaves.values()))
            except WorkbenchError:
                raise
            except Exception as error:
                return error
        return None


def _run_backward(output: Any, leaves: list[Tensor]) -> None:
    outputs = [tensor for tensor in tensors_inside(output).values() if tensor.requires_grad]
    if not (outputs and leaves):
        raise WorkbenchError(
            "`gradients` is set, and no output of a compiled graph has a gradient",
            "call outside torch.no_grad(), with a parameter or input that requires one",
        )
    weights = [torch.randn_like(tensor) for tensor in outputs]
    torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def _require_results(graphs: CompiledGraphs, error: Exception | None) -> None:
    """A model that stops because a graph gave it wrong values is explained by that verdict."""
    if error is not None and graphs.verdict is None:
        raise WorkbenchError(
            f"the model runs, but under torch.compile it raises {summarize(error)}",
            "no pass is at fault: make torch.compile(model, backend='eager') work first",
        ) from error
    if not graphs:
        raise WorkbenchError(
            "torch.compile captured no graph, so there is nothing to check",
            "give a model that calls torch operators, and see that Dynamo is not switched off",
        )


def _copied(copy: Copier, tensor: Tensor) -> Tensor:
    """A view stays one, since AOTAutograd compiles overlapping inputs by way of their base."""
    base = tensor._base
    if base is None or tensor.requires_grad or not is_plain(tensor) or base.dtype != tensor.dtype:
        return copy(tensor)
    return copy(base).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
