"""`debug_compile`: one watched `torch.compile`, made privately and on copies."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any, Literal

import torch
from torch import Tensor
from torch.export import ExportedProgram

from workbench import _torch
from workbench.api.annotations import Args, Calls, Kwargs
from workbench.api.isolation import proxy
from workbench.api.objects.recording import Recording
from workbench.api.options import Options
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.conditions import working_conditions
from workbench.execution.randomness import seeded
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.compiled import (
    Compiled,
    compiled_function_of,
    inductor_with,
    with_options,
)
from workbench.integrations.inductor.settings import (
    dynamo_restored,
    graph_caches_off,
    without_shape_history,
)
from workbench.integrations.inductor.watcher import CompileWatcher
from workbench.recording.capture.objects import copy_arguments, tensors_inside
from workbench.recording.capture.saved_state import SavedState
from workbench.recording.capture.sequence import parse_calls
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.recording.hooks.reachable import ReachableState
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain
from workbench.watching.watch import Watch


def debug_compile(
    model: Callable[..., object],
    args: Args | None = None,
    *,
    kwargs: Kwargs | None = None,
    calls: Calls | None = None,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    gradients: bool = False,
    tolerance: float | tuple[float, float] | None = None,
    isolate: bool | Literal["spawn"] = False,
    timeout: float | None = None,
    reuse: bool = True,
    progress: bool | None = None,
) -> Recording:
    """Call `torch.compile(model)` as `watch` would see it, and leave no mark on anything.

    Args:
        model: An nn.Module or a function. It is compiled in the grad mode that you call from. One
            that is compiled already keeps its backend and options, below those given here.
        args: A tuple of inputs or one tensor.
        kwargs: Keyword inputs.
        calls: As in `debug`.
        mode: As in `torch.compile`.
        options: As in `torch.compile`. `fallback_random` is on unless it is given here.
        dynamic: As in `torch.compile`.
        fullgraph: As in `torch.compile`.
        gradients: Also run backward, which adds lowerings for the joint and backward graphs.
        tolerance: As in `debug`.
        isolate: As in `debug`.
        timeout: As in `debug`.
        reuse: As in `debug`.
        progress: As in `debug`.
    """
    given = dict(locals())
    if isolate or timeout is not None:
        proxy.require_isolation_options(isolate, timeout)
        spawn = isolate == "spawn" or proxy.must_spawn(None, gradients)
        given |= {"isolate": False, "timeout": None, "progress": False}
        make: Any = partial(_parts, given)
        parts: Any = proxy.in_child(make, spawn, timeout, progress)
        return Recording(*parts)
    watch = Watch(Options.parse(given | {"gradients": False}), True)
    api = internals.load()
    compiled = _compiled(api, model, mode, options, dynamic, fullgraph)
    holder = resolve_model(compiled.target)
    arguments = _calls(holder, args, kwargs, calls)
    with working_conditions(), _privately(api, compiled.target, arguments) as own, watch.hooked():
        error = _call(compiled.privately(api), own, gradients)
    recording = watch.judged()
    _require_results(watch, recording, error)
    return recording


def _parts(given: dict[str, Any]) -> tuple[Any, ...]:
    """In a child, the parts of a recording. The parent builds it, and its lowerings stay here."""
    found = debug_compile(**given)
    titled = list(zip(found.titles, found, strict=True))
    return titled, found.notes, found.unchecked, found.calls, found._frames


def _calls(holder: Any, args: Any, kwargs: Any, calls: Any) -> Any:
    """A function that makes the calls, or the args and kwargs of each."""
    if (parsed := parse_calls(calls)) is None:
        return [resolve_arguments(holder, args, kwargs)]
    if callable(parsed):
        return parsed
    first = [resolve_arguments(holder, args, kwargs)] if args is not None or kwargs else []
    return [*first, *((call.args, call.kwargs) for call in parsed)]


def _compiled(
    api: SimpleNamespace, model: Any, mode: Any, options: Any, dynamic: Any, fullgraph: bool
) -> Compiled:
    wrapper = compiled_function_of(model)
    own = wrapper and Compiled.behind(api, wrapper)
    if not own and (isinstance(holder := resolve_model(model), ExportedProgram) or model is None):
        raise WorkbenchError(
            f"torch.compile takes no {type(holder).__name__}", "pass the model, or program.module()"
        )
    backend = inductor_with(api, mode, options, dynamic)
    config = {
        "fallback_random": True,  # Inductor's own generator draws other numbers than eager.
        **getattr(own and own.backend, "config", {}),
        **backend.config,
        "freezing_discard_parameters": False,  # It would empty the user's model.
    }
    found = own or Compiled(model, backend)
    return replace(
        found,
        backend=with_options(found.backend, config),
        fullgraph=fullgraph or found.fullgraph,
        dynamic=found.dynamic if dynamic is None else dynamic,
    )


@contextlib.contextmanager
def _privately(api: SimpleNamespace, model: Any, calls: Any) -> Iterator[Any]:
    """Yield copies of the calls, and put the model and Dynamo's state back afterwards."""
    state = SavedState(model if isinstance(model, torch.nn.Module) else torch.nn.Module())
    reachable = ReachableState({"self": model, "calls": calls if callable(calls) else None})
    state.watch([*reachable.tensors.values(), *reachable.objects.values()])
    with (
        dynamo_restored(api),
        without_shape_history(api),
        graph_caches_off(api),
        state.everything_restored(),
        seeded({tensor.device for tensor in tensors_inside(calls).values()}),
    ):
        yield calls if callable(calls) else copy_arguments(calls, _ViewCopier())


class _ViewCopier(Copier):
    """A copier that keeps views, since AOTAutograd compiles overlapping inputs by their base."""

    def __init__(self) -> None:
        super().__init__(Tensor.clone)

    def _copy(self, tensor: Tensor) -> Tensor:
        base = _torch.view_base(tensor)
        if base is None or not (is_plain(tensor) and is_plain(base)) or base.dtype != tensor.dtype:
            made = super()._copy(tensor)
            return made if tensor.is_leaf else made.clone()  # It may be written to.
        if tensor.is_conj() or base.requires_grad != tensor.requires_grad:
            return super()._copy(tensor)
        return self(base).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())


def _call(function: Callable[..., Any], calls: Any, gradients: bool) -> Exception | None:
    for args, kwargs in [((function,), {})] if callable(calls) else calls:
        try:
            output = (calls if callable(calls) else function)(*args, **kwargs)
        except Exception as error:
            raise_if_ours(error)
            return error
        if gradients and not callable(calls):
            _run_backward(output)
    return None


def _run_backward(output: Any) -> None:
    outputs = [tensor for tensor in tensors_inside(output).values() if tensor.requires_grad]
    if not outputs:
        raise WorkbenchError(
            "`gradients` is set, and no output of a compiled graph has a gradient",
            "call outside torch.no_grad(), with a parameter or input that requires one",
        )
    nodes, waiting = set(), [tensor.grad_fn for tensor in outputs]
    while waiting:
        if (node := waiting.pop()) is not None and node not in nodes:
            nodes.add(node)
            waiting += [below for below, _ in node.next_functions]
    leaves = [node.variable for node in nodes if hasattr(node, "variable")]
    weights = [torch.randn_like(tensor) for tensor in outputs]
    with contextlib.suppress(RuntimeError):  # The watch has seen it, and says whose it is.
        torch.autograd.grad(outputs, leaves, weights, allow_unused=True)


def _require_results(watch: Watch, recording: Recording, error: Exception | None) -> None:
    """Raise if nothing was checked, or if the model raised and no verdict explains that."""
    compiles = watch.compilers["torch.compile"]
    assert isinstance(compiles, CompileWatcher)
    calls = compiles.calls.calls
    if not all(each.graph.is_seen for call in calls for each in call.kept):
        raise internals.hooks_not_found("it compiled without calling its post-grad phase")
    if error is not None and recording.verdict is None:
        if rejection := compiles.calls.eager_error:
            raise WorkbenchError(
                f"the model itself rejects these inputs: {rejection}",
                "make model(*args, **kwargs) work first",
            ) from error
        raise WorkbenchError(
            f"the model runs, but under torch.compile it raises {summarize(error)}",
            "no pass is at fault: make torch.compile(model, backend='eager') work first",
        ) from error
    if not recording:
        raise WorkbenchError(
            "torch.compile captured no graph, so there is nothing to check",
            "give a model that calls torch operators, and see that Dynamo is not switched off",
        )
