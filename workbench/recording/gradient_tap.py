"""Listening to the part of someone else's backward pass that belongs to one call."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from workbench import _torch
from workbench.graph.run import Run, Slot

Edge = tuple[Any, int]  # An autograd node, and which of its results.


def _edge(tensor: Tensor) -> Edge:
    with torch.inference_mode(False):
        edge = get_gradient_edge(tensor)
    return edge.node, edge.output_nr


class GradientTap:
    """The gradients that enter a call at its results, and those that leave it at its inputs.

    It is made before the call. What an input gets from outside the call, as from a penalty on the
    weights, is not counted. Only the first backward pass is heard, and none is changed.
    """

    def __init__(self, inputs: Mapping[Slot, Tensor]) -> None:
        self.entering: dict[Slot, Tensor] = {}
        self.leaving: dict[Slot, Tensor] = {}
        self.is_whole = True  # False if gradients also enter at a tensor that is not known.
        self.has_all = True  # False if the backward pass was asked for some inputs only.
        self._inputs: dict[Edge, Slot] = {}
        for slot, tensor in inputs.items():
            if tensor.requires_grad:
                self._inputs.setdefault(_edge(tensor), slot)
        self._sources = list(self._inputs.values())
        self._first, self._has_begun = _torch.next_node_number(), False
        self._results: dict[Edge, Slot] = {}
        self._inner: dict[Edge, Tensor] = {}
        self._handles: list[Any] = []
        self._done: Callable[[], None] | None = None

    def listen(
        self, results: Mapping[Slot, Tensor], done: Callable[[], None] | None = None
    ) -> None:
        """After the call. `done` is called when the backward pass has ended."""
        self._done, own = done, range(self._first, _torch.next_node_number())
        for slot, tensor in results.items():
            if tensor.grad_fn is not None and (edge := _edge(tensor)) not in self._inputs:
                self._results.setdefault(edge, slot)
        nodes, waiting = set(), [node for node, _ in self._results]
        while waiting:
            node = waiting.pop()
            if node is not None and node not in nodes and _torch.node_number(node) in own:
                nodes.add(node)
                waiting += [below for below, _ in node.next_functions]
        for node in nodes:
            targets = [(n, i, n in nodes) for n, i in node.next_functions]
            # A backward pass may start inside compiled code, and Dynamo must not trace these.
            before = torch.compiler.disable(functools.partial(self._before, node))
            after = torch.compiler.disable(functools.partial(self._after, targets))
            self._handles += [node.register_prehook(before), node.register_hook(after)]

    @property
    def was_heard(self) -> bool:
        return self._has_begun

    def with_gradients(self, run: Run, has_all: bool = False) -> Run:
        """The call's record with its backward pass. A gradient that never came is zero."""
        absent = self._sources if has_all or self.has_all else []
        values = {slot: run.results[slot].value for slot in absent if slot in run.results}
        zeros = {
            s: torch.zeros_like(v)
            for s, v in values.items()
            if s not in self.leaving and isinstance(v, Tensor)
        }
        gradients = {slot: each for slot, each in self.leaving.items() if slot in run.results}
        return replace(run, cotangents=dict(self.entering), gradients=gradients | zeros)

    def _before(self, node: Any, gradients: Sequence[Tensor | None]) -> None:
        if not self._has_begun:
            self._has_begun, self.has_all = True, _torch.computes_all_gradients()
            _torch.after_this_backward(torch.compiler.disable(self._end))
        for index, gradient in enumerate(gradients):
            inner = self._inner.pop((node, index), None)
            if gradient is None:
                continue
            if slot := self._results.get((node, index)):
                outer = gradient.detach() if inner is None else gradient.detach() - inner
                self.entering[slot] = outer.clone()
            elif inner is None:
                self.is_whole = False

    def _after(self, targets: list[tuple[Any, int, bool]], given: Any, _: Any) -> None:
        for (node, index, is_own), gradient in zip(targets, given, strict=True):
            sums: dict[Any, Tensor] = self._inner if is_own else self.leaving
            key = (node, index) if is_own else self._inputs.get((node, index))
            if gradient is not None and key is not None:
                gradient = gradient.detach()
                sums[key] = sums[key] + gradient if key in sums else gradient.clone()

    def _end(self) -> None:
        done = self._done
        self.close()
        if done:
            done()

    def close(self) -> None:
        """Take the hooks off, and let go of the autograd graph."""
        for handle in self._handles:
            handle.remove()
        self._handles, self._done, self._inputs, self._results, self._inner = [], None, {}, {}, {}
