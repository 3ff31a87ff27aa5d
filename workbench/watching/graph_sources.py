"""The hooks on where graphs come from, which learn each one's real inputs."""

import time
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench import _torch
from workbench.graph.modules import graph_modules
from workbench.recording.hooks.copies import Copies
from workbench.recording.stops import Stop
from workbench.watching.activity import Activity
from workbench.watching.compiled_model import are_same
from workbench.watching.eager_export import EagerExport
from workbench.watching.export_history import Example
from workbench.watching.histories import Histories


class GraphSources:
    """The hooks on exporting, tracing, copying and calling a graph."""

    def __init__(self, copies: Copies, activity: Activity, histories: Histories) -> None:
        self._copies, self._activity, self._histories = copies, activity, histories
        self.failed: dict[int, tuple[Stop, EagerExport]] = {}  # Exports that raised, by model.
        activity.intercept(torch.export.export, self._export)
        activity.intercept(ExportedProgram.module, self._module)
        activity.intercept(Graph.__deepcopy__, self._deepcopy)
        activity.intercept(_torch.make_fx_trace(), self._make_fx)
        activity.intercept(GraphModule.recompile, self._recompile)
        activity.intercept(_torch.graph_module_call(), self._called)

    def _export(self, run: Any, mod: Any, args: Any = (), kwargs: Any = None, **more: Any) -> Any:
        activity, histories = self._activity, self._histories
        if activity.makes_helpers or not isinstance(args, tuple):
            with activity.muted():
                program = run(mod, args, kwargs, **more)
            histories.examples[program.graph] = Example(None, is_helper=True)
            return program
        with activity.muted():
            example = histories.example_of((args, kwargs or {}))
            eager = (
                EagerExport(mod, args, dict(kwargs or {}), more, self._copies)
                if example.values is not None
                else None
            )
            started = time.perf_counter()
            try:
                program = run(mod, args, kwargs, **more)
            except Exception as error:
                if eager:
                    self.failed.setdefault(id(mod), (Stop.of(error), eager))
                raise
            finally:
                if eager:
                    eager.wait(time.perf_counter() - started)
        self.failed.pop(id(mod), None)  # The ONNX exporter tries one way after another.
        for _, module in graph_modules(mod) if isinstance(mod, nn.Module) else ():
            if earlier := histories.history_at(module):  # The new export is held against it.
                earlier.is_taken_over = True
        histories.examples[program.graph] = replace(example, eager=eager)
        histories.history_of(program)
        return program

    def _make_fx(self, run: Any, tracer: Any, function: Any, *args: Any) -> Any:
        if self._activity.is_busy:
            return run(tracer, function, *args)
        example = self._histories.example_of(args)
        with self._activity.muted():
            module = run(tracer, function, *args)
        self._histories.examples[module.graph] = example
        return module

    def _module(self, run: Any, program: ExportedProgram, *args: Any, **kwargs: Any) -> Any:
        histories = self._histories
        with self._activity.muted():
            module = run(program, *args, **kwargs)
        if place := histories.place_of(program):
            histories.put(module.graph, place, program=None, name="module")
        elif not self._activity.is_busy and program.example_inputs:
            known = histories.examples.get(program.graph)
            histories.examples[module.graph] = known or histories.example_of(program.example_inputs)
        return module

    def _deepcopy(self, run: Any, graph: Graph, *args: Any, **kwargs: Any) -> Graph:
        made = run(graph, *args, **kwargs)
        places, examples = self._histories.places, self._histories.examples
        if graph in places:
            places[made] = replace(places[graph], is_scratch=self._activity.is_busy)
        if graph in examples:
            examples[made] = examples[graph]
        return made

    def _recompile(self, run: Any, module: GraphModule, *args: Any, **kwargs: Any) -> Any:
        if not self._activity.is_busy:
            self._histories.look_at(module.graph)
        return run(module, *args, **kwargs)

    def _called(self, run: Any, wrapper: Any, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give a call's inputs to a graph that awaits some. If it had others, both are judged."""
        histories = self._histories
        place = None if self._activity.is_busy else histories.places.get(module.graph)
        if place and place.program is None and (history := place.history).awaits_call:
            given, history.awaits_call = histories.example_of((args, kwargs)), False
            if history.example.values is None:
                history.example = given
            elif given.values and not are_same(given.values, history.example.values):
                fork = histories.branch(history)
                fork.example, history.is_taken_over = given, True
                histories.places[module.graph] = replace(place, history=fork)
        return run(wrapper, module, *args, **kwargs)
