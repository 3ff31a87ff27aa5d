"""`trace` and `debug`: from a model to a `Lowering`."""

from collections.abc import Iterator, Mapping
from functools import partial
from itertools import islice
from typing import Any, Literal, Unpack

from torch.export import ExportedProgram
from torch.fx import GraphModule

from workbench.api.annotations import (
    Args,
    Calls,
    Checks,
    Decompositions,
    Device,
    DynamicShapes,
    Kwargs,
    Model,
    Probes,
)
from workbench.api.isolation import proxy
from workbench.api.keywords import DebugKeywords, keywords_of
from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options, require_known
from workbench.api.registry import integrations
from workbench.api.repros import debug_repro
from workbench.api.tracing import Tracing
from workbench.checks.malformed import malformed_findings
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.execution.interpreter import reporting_nodes
from workbench.graph.limits import MOST_PASSES
from workbench.graph.program import Program
from workbench.investigate.repro.repro import Repro
from workbench.recording.capture.sequence import parse_calls
from workbench.recording.capture.source import resolve_arguments, resolve_model
from workbench.recording.passes.conventions import Passes, expand
from workbench.recording.passes.decompose import wants_decomposition
from workbench.views.progress import Progress

_unfinished: list[Lowering] = []


def debug(
    model: Model | Repro,
    args: Args | None = None,
    passes: Passes = (),
    *,
    kwargs: Kwargs | None = None,
    calls: Calls | None = None,
    dynamic_shapes: DynamicShapes | None = None,
    strict: bool = False,
    device: Device | None = None,
    decompose: bool | Decompositions | None = None,
    tolerance: float | tuple[float, float] | None = None,
    probe: Probes = False,
    gradients: bool = False,
    checks: Checks | None = None,
    settings: object = None,
    memory_budget: int | str | None = None,
    isolate: bool | Literal["spawn"] = False,
    timeout: float | None = None,
    reuse: bool = True,
    progress: bool | None = None,
) -> Lowering:
    """Trace a model, apply every pass, and check each stage against the one before.

    The model, its inputs and the random state are left as they were. A pass or graph that fails
    is a finding of the result. Only misuse raises, with a `WorkbenchError`.

    Args:
        model: An nn.Module, a function, an ExportedProgram, a GraphModule or a .pt2 path. Or a
            `Repro`, with its own inputs, and its own passes unless others are given.
        args: A tuple of inputs or one tensor. A program with example inputs needs none.
        passes: A pass, a list of them, or a manager with `.passes`.
        kwargs: Keyword inputs, as in `torch.export.export`.
        calls: Calls to run in order, with state carried: a list of tuples or `Call`s, or a
            function that is given the model and calls it. `args` may then be left out.
        dynamic_shapes: As in `torch.export.export`.
        strict: As in `torch.export.export`.
        device: Where stages run. By default CUDA when present, else the model's own device.
        decompose: Whether to add a stage that lowers to core ATen, or the table for it. By default
            on, except for a model that is a graph already.
        tolerance: A bound, or `(rtol, atol)`, in place of the default judgement of rounding.
        probe: Also try other legal inputs: True, the most to try, or a list of your own `args`.
        gradients: Also compare the gradients of inputs and weights between stages.
        checks: Functions that take a GraphModule and yield `(node, message)`. What they yield for
            the last graph is a finding, at the stage that brought the node in.
        settings: The second argument of every `(gm, settings)` pass, also of those applied later.
        memory_budget: Bytes of activations to keep, or text such as "2GB". By default, half of
            what is free. What does not fit is computed again when it is needed.
        isolate: Work in a child process, so that a death or a hang becomes a finding.
        timeout: With `isolate`, the seconds after which one pass or node counts as hanging.
        reuse: False computes every node of every stage afresh. The findings are the same.
        progress: Whether to show a progress bar. By default, on long work that someone watches.
    """
    options = dict(locals())
    _unfinished.clear()
    if isinstance(model, Repro):
        return debug_repro(options, debug)
    if isolate or timeout is not None:
        return _isolated(options)
    for integration in integrations().values():
        if (managed := integration.debug_manager(options)) is not None:
            return managed
    items = expand(passes, settings)
    judging = Options.parse(options)
    source = resolve_model(model)
    sequence = parse_calls(calls)
    has_example = sequence is None or args is not None or kwargs is not None
    arguments = resolve_arguments(source, args, kwargs) if has_example else None
    decomposes = wants_decomposition(decompose, isinstance(source, (ExportedProgram, GraphModule)))
    table = decompose if isinstance(decompose, Mapping) else None
    _require_well_formed(source)
    bar = Progress(progress, 2)
    tracing = Tracing(source, dynamic_shapes, strict, decomposes, table, judging, bar)
    lowering = None
    try:
        with working_conditions(new_lowering=True), bar, reporting_nodes(bar.tick):
            checked = tracing.start(arguments, sequence)
            if decomposes:
                pending = [tracing.decomposition(checked), *items]
                lowering = Lowering(checked, pending, progress, settings)
                checked = tracing.decompose(checked)
        lowering = Lowering(checked, items, progress, settings)
        return lowering.resume()
    except (KeyboardInterrupt, WorkbenchError) as error:
        if lowering is not None:
            _unfinished.append(lowering)
            error.add_note("workbench.unfinished() returns the stages that were finished.")
        raise


@keywords_of(debug)
def trace(
    model: Model | Repro, args: Args | None = None, **keywords: Unpack[DebugKeywords]
) -> Lowering:
    """Trace a model, to apply passes one at a time with `Lowering.apply`.

    Args:
        model: A module, a function, an ExportedProgram, a GraphModule, a .pt2 path or a `Repro`.
        args: A tuple of inputs or one tensor. A program with example inputs needs none.
    """
    require_known(keywords, DebugKeywords.__optional_keys__, "trace")
    return debug(model, args, (), **keywords)


def _isolated(options: dict[str, Any]) -> Lowering:
    isolate, timeout = options.pop("isolate"), options.pop("timeout")
    proxy.require_isolation_options(isolate, timeout)
    progress = prepare_for_children(options)
    spawn = isolate == "spawn" or proxy.must_spawn(options["device"], options["gradients"])
    return proxy.in_child(partial(debug, **options), spawn, timeout, progress)


def prepare_for_children(options: dict[str, Any]) -> bool | None:
    """Make the arguments of `debug` fit for several child processes, and take `progress` out.

    Each child goes through the passes and calls again, so generators become lists. The parent
    shows the progress bar.
    """
    if isinstance(options["passes"], Iterator):
        options["passes"] = list(islice(options["passes"], MOST_PASSES + 1))
    progress = options.get("progress")
    options.update(calls=parse_calls(options.get("calls")), progress=False)
    return progress


def unfinished() -> Lowering:
    """The lowering that the last call of `debug` or `trace` was building when it was cut short."""
    if not _unfinished:
        raise WorkbenchError(
            "the last call of `debug` or `trace` left nothing unfinished",
            "use the Lowering that it returned",
        )
    return _unfinished[0]


def _require_well_formed(source: object) -> None:
    if isinstance(source, GraphModule):
        for finding in malformed_findings(Program(source), None):
            raise WorkbenchError(f"the given graph is malformed: {finding.cause}", finding.help)
