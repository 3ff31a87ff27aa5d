"""Listening to the part of someone else's backward pass that belongs to one call."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from workbench import _torch
from workbench.graph.run import Run, Slot
from workbench.recording.hooks.copies import Copies
from workbench.recording.intercept import own_errors_reported

Edge = tuple[Any, int]  # An autograd node, and which of its results.


def _edge(tensor: Tensor) -> Edge:
    with torch.inference_mode(False):
        edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


def _hook(function: Callable[..., None], *own: Any) -> Callable[..., None]:
    """An autograd hook that Dynamo leaves alone, since backward may start in compiled code."""

    def hook(*args: Any) -> None:
        with own_errors_reported():
            function(*own, *args)

    return torch.compiler.disable(hook)


class GradientTap:
    """The gradients that enter a call at its results, and those that leave it at its inputs.

    It is made before the call. What an input gets from outside the call, as from a penalty on the
    weights, is not counted. Only the first backward pass is heard, and none is changed.
    """

    def __init__(
        self, inputs: Mapping[Slot, Tensor], copies: Copies, retained: Callable[[Any], None]
    ) -> None:
        """`retained` gets the nodes of the results, if another backward pass may follow."""
        self._copies, self._retained, self._keeps_graph = copies, retained, False
        self.entering: dict[Slot, Tensor] = {}
        self.leaving: dict[Slot, Tensor] = {}
        self.has_begun = False  # Whether a backward pass has reached the call.
        self.is_whole = True  # False if gradients also enter at a tensor that is not known.
        self.has_all = True  # False if the backward pass was asked for some inputs only.
        self._inputs: dict[Edge, Slot] = {}
        for slot, tensor in inputs.items():
            if tensor.requires_grad:
                self._inputs.setdefault(_edge(tensor), slot)
        self._sources = list(self._inputs.values())
        self._first = _torch.next_node_number()
        self._results: dict[Edge, Slot] = {}
        self._inner: dict[Edge, Tensor] = {}
        self._handles: list[Any] = []
        self._done: Callable[[], None] | None = None

    def listen(
        self, results: Mapping[Slot, Tensor], entered: Callable[[], None], done: Callable[[], None]
    ) -> None:
        """Hook the call's autograd nodes. `entered` runs before each, `done` after backward."""
        own = range(self._first, _torch.next_node_number())
        for slot, tensor in results.items():
            if tensor.grad_fn is not None and (edge := _edge(tensor)) not in self._inputs:
                self._results.setdefault(edge, slot)
        nodes, waiting = set(), [node for node, _ in self._results]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in nodes and _torch.node_number(node) in own:
                nodes.add(node)
                waiting += [below for below, _ in node.next_functions]
        self._done = done if nodes else None
        for node in nodes:
            targets = [(n, i, n in nodes) for n, i in node.next_functions]
            before = _hook(self._before, node, entered)
            after = _hook(self._after, targets)
            self._handles += [node.register_prehook(before), node.register_hook(after)]

    @property
    def is_listening(self) -> bool:
        return bool(self._handles)

    def with_gradients(self, run: Run) -> Run:
        """The call's record with its backward pass. A gradient that never came is zero."""
        absent = self._sources if self.has_all else []
        values = {slot: run.results[slot].value for slot in absent if slot in run.results}
        zeros = {
            s: torch.zeros_like(v)
            for s, v in values.items()
            if s not in self.leaving and isinstance(v, Tensor)
        }
        gradients = {slot: each for slot, each in self.leaving.items() if slot in run.results}
        return replace(run, cotangents=dict(self.entering), gradients=gradients | zeros)

    def _before(self, node: Any, entered: Callable[[], None], gradients: Sequence[Any]) -> None:
        entered()
        if not self.has_begun:
            self.has_begun, self.has_all = True, _torch.computes_all_gradients()
            self._keeps_graph = torch._C._autograd._get_current_graph_task_keep_graph()
            _torch.after_this_backward(_hook(self._end))
        for index, gradient in enumerate(gradients):
            inner = self._inner.pop((node, index), None)
            if gradient is None:
                continue
            if slot := self._results.get((node, index)):
                outer = gradient.detach() if inner is None else gradient.detach() - inner
                self.entering[slot] = self._copies.of(outer)
            elif inner is None:
                self.is_whole = False

    def _after(self, targets: list[tuple[Any, int, bool]], given: Any, _: Any) -> None:
        for (node, index, is_own), gradient in zip(targets, given, strict=True):
            sums: dict[Any, Tensor] = self._inner if is_own else self.leaving
            key = (node, index) if is_own else self._inputs.get((node, index))
            if gradient is not None and key is not None:
                gradient = gradient.detach()
                sums[key] = sums[key] + gradient if key in sums else self._copies.of(gradient)

    def _end(self) -> None:
        done = self._done
        if self._keeps_graph:
            self._retained({node for node, _ in self._results})
        self.close()
        if done:
            done()

    def close(self) -> None:
        """Take the hooks off, and let go of the autograd graph."""
        for handle in self._handles:
            handle.remove()
        self._handles, self._done, self._inputs, self._results, self._inner = [], None, {}, {}, {}
