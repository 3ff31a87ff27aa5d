"""The test that every integration must pass."""

import contextlib
import importlib
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any

import torch
from torch.fx import GraphModule

from workbench._torch import pytree
from workbench.api.objects.recording import Recording
from workbench.api.registry import Integration, integrations
from workbench.engine.backends.trial import as_tensor
from workbench.execution.randomness import seeded
from workbench.graph.program import op_name
from workbench.recording.hooks.recorder import FrameRecorder
from workbench.recording.intercept import intercepted
from workbench.tensors.comparison import equal
from workbench.watching.compiled_model import LoadedModel
from workbench.watching.watch import watch

Lower = Callable[[torch.nn.Module, tuple[Any, ...]], Any]


class Conformance:
    """Runs of one compiler on a small model: plain, watched, and with planted faults."""

    def __init__(self, integration: Integration, lower: Lower) -> None:
        self._integration, self._lower = integration, lower
        self._is_graph = False  # Whether the compiler's product is a graph, and not code.

    def problems(self, objection: Callable[[Recording], str]) -> Iterator[str]:
        """Yield what is wrong. `objection` says why a recording does not pass, if it does not."""
        own = self._integration
        with contextlib.nullcontext() if own in integrations().values() else own:
            plain, before = self._results(), self._definitions()
            with watch(progress=False) as recording:
                watched = self._results()
            if len(plain) != len(watched) or not all(map(equal, plain, watched)):
                yield "the compiled model gives other results inside a watch than outside"
            after = self._definitions()
            for name in (name for name in before if before[name] is not after.get(name)):
                yield f"`{name}` is still changed after the block; use hooks.intercept"
            if text := objection(recording):
                yield f"a correct compile does not pass: {text}\n{recording!r}"
            elif not (recording.calls[0] or recording.gaps or self._is_graph):
                yield "the call of the compiled model was not checked; see graph.compiled"
            else:
                yield from self._planted(FrameRecorder.mark, _in_a_pass)
                yield from self._planted(LoadedModel.call, _in_the_code)

    def _results(self) -> list[Any]:
        torch.compiler.reset()  # Or Dynamo would use the last run's code again.
        with seeded(), torch.no_grad():
            layers = torch.nn.Linear(8, 8), torch.nn.Tanh(), torch.nn.Linear(8, 4)
            model, x = torch.nn.Sequential(*layers).eval(), 3 * torch.randn(4, 8)
            run = self._lower(model, (x,))
            self._is_graph = isinstance(run, GraphModule)
            return [as_tensor(each).clone() for each in pytree.tree_leaves(run(x))]

    def _definitions(self) -> dict[str, Any]:
        """The functions and methods of the hooked modules, each as its code."""
        found = {}
        for module in self._integration.hooks:
            members = dict(vars(importlib.import_module(module)))
            for owner, kind in list(members.items()):
                if isinstance(kind, type):
                    members |= {f"{owner}.{name}": each for name, each in vars(kind).items()}
            for name, each in members.items():
                if type(each) is FunctionType:
                    found[f"{module}.{name}"] = each.__code__
        return found

    def _planted(self, function: Any, plant: Callable[..., Any]) -> Iterator[str]:
        """Plant a fault through a hook, with the caches off, and see that it is placed."""
        places: list[str] = []
        with (
            torch.compiler.config.patch(force_disable_caches=True),  # type: ignore[attr-defined]
            intercepted(function, lambda *args, **kwargs: plant(places, *args, **kwargs)),
            watch(progress=False) as recording,
        ):
            self._results()
        verdict = recording.verdict
        if places:
            place = places[0]
            stage = place or next((e[-1].name for e in recording if e.verdict == verdict), "")
            if verdict is None or verdict.stage.partition("#")[0] != stage.partition("#")[0]:
                where = f"`{place}`" if place else "the compiled code"
                yield f"a fault that was planted in {where} is not placed there:\n{recording!r}"


def _in_a_pass(
    places: list[str], run: Any, recorder: FrameRecorder, name: str, even_if_idle: bool = False
) -> None:
    """Make the first pass that edits its graph in place drop the `tanh`."""
    nodes = [node for node in recorder.root.graph.nodes if "tanh" in op_name(node)]
    if even_if_idle and nodes and not places:
        places.append(name)
        nodes[0].replace_all_uses_with(nodes[0].all_input_nodes[0])
        recorder.root.graph.erase_node(nodes[0])
        recorder.root.recompile()
    run(recorder, name, even_if_idle)


def _in_the_code(
    places: list[str],
    run: Any,
    loaded: LoadedModel,
    call: Any,
    args: Any = (),
    kwargs: Any = None,
    outputs: Any = lambda returned: returned,
) -> Any:
    """Make each real call seem to give other values."""
    places.append("")
    return run(
        loaded, call, args, kwargs, lambda r: [v + 1 for v in pytree.tree_leaves(outputs(r))]
    )
