"""The record of one call of the user's own function. It is made in a child process."""

import inspect
import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from workbench import _torch
from workbench.errors import Raised, innermost_error, raise_if_ours
from workbench.execution.backward import cotangent
from workbench.execution.hazards import is_beyond_the_program
from workbench.graph.run import Result, Run, Slot
from workbench.recording.hooks.reachable import ReachableState
from workbench.tensors.comparison import numbers_of
from workbench.tensors.storage import whole_storage
from workbench.tensors.values import has_grad_fn, is_inexact, is_plain, storage_id

_OUTPUT = "output"
_MOST_ARRAY_ELEMENTS = 2**24


def _parameter_names(function: Any, count: int) -> list[str]:
    is_module = isinstance(function, nn.Module)
    code = getattr(inspect.unwrap(function.forward if is_module else function), "__code__", None)
    names = code.co_varnames[: code.co_argcount] if code else ()
    names = names[1:] if (is_module or inspect.ismethod(function)) and "self" in names else names
    return [*names[:count], *(f"args[{i}]" for i in range(len(names), count))]


class PlainCall:
    """A call that is about to be made. `model` is the user's own module or function."""

    def __init__(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._model, self._args, self._kwargs = model, args, kwargs
        self._arguments = dict(zip(_parameter_names(model, len(args)), args, strict=True)) | kwargs

    def state(self) -> ReachableState:
        model = self._model
        return ReachableState(
            {**self._arguments, "self": self._arguments.get("self", model), "": model}
        )

    def slot(self, path: str) -> Slot:
        return Slot("input" if path in self._arguments else "attribute", path)

    def run(self, function: Callable[..., Any], backward: Callable[[], Any] | None) -> Run:
        """All that the caller sees afterwards, by path. An untouched weight has no value in it.

        `backward` gives the context in which its gradients are computed, if they are.
        """
        before = self.state().tensors
        digests = {path: digest(tensor) for path, tensor in before.items()}
        try:
            returned = function(*self._args, **self._kwargs)
        except (Exception, SystemExit) as error:
            raise_if_ours(error)
            if is_beyond_the_program(error):
                raise
            return Run({}, {}, error=Raised.of(innermost_error(error)))
        outputs, state = ReachableState({_OUTPUT: returned}, follows_code=False), self.state()
        results = {}
        for path, leaf in outputs.leaves.items():
            label = "the output" if path == _OUTPUT else path
            if isinstance(leaf, Tensor):
                results[Slot("output", path)] = Result(
                    label, portable(leaf), needs_grad=has_grad_fn(leaf)
                )
            else:  # An object's plain attributes come and go, so they are no part of the structure.
                slot = Slot("attribute" if "." in path else "output", path)
                results[slot] = Result(label, portable(leaf), written="." in path)
        returned_storages = set(map(storage_id, outputs.tensors.values()))
        for path, leaf in state.leaves.items():
            slot, is_tensor = self.slot(path), isinstance(leaf, Tensor)
            written = not is_tensor or digests.get(path) != digest(leaf)
            # Only arguments count as aliases: a cache may hold an output, or a copy of it.
            is_alias = is_tensor and slot.kind == "input" and storage_id(leaf) in returned_storages
            value = portable(leaf) if written or is_alias else None
            value = value.clone() if isinstance(value, Tensor) and not is_alias else value
            results[slot] = Result(f"`{path}`", value, written=written)
        for path, form in state.forms.items():
            results[Slot("attribute", f"type({path})")] = Result(
                f"`{path}`", f"a {form}", written=True
            )
        structure = ", ".join(f"a {form}" for form in outputs.forms.values()) or "_"
        run = Run({}, results, structure=structure)
        return self._with_gradients(run, outputs, before, backward) if backward else run

    def _with_gradients(
        self,
        run: Run,
        outputs: ReachableState,
        before: dict[str, Tensor],
        backward: Callable[[], Any],
    ) -> Run:
        ends = [
            t for t in outputs.tensors.values() if has_grad_fn(t) and is_plain(t) and is_inexact(t)
        ]
        distinct = {
            id(t): (self.slot(p), t) for p, t in reversed(before.items()) if t.requires_grad
        }
        sources = {slot: tensor for slot, tensor in distinct.values() if slot in run.results}
        if not (ends and sources):
            return run
        weights = [cotangent(position, end) for position, end in enumerate(ends)]
        try:
            with backward():
                found = torch.autograd.grad(
                    ends, list(sources.values()), weights, materialize_grads=True
                )
        except Exception as error:
            raise_if_ours(error)
            if is_beyond_the_program(error):
                raise
            return replace(run, backward_error=Raised.of(error))
        return replace(run, gradients=dict(zip(sources, map(portable, found), strict=True)))


def portable(leaf: Any) -> Any:
    """A plain tensor for whatever holds numbers, so that it can be sent and compared."""
    if isinstance(leaf, (np.ndarray, np.generic)):
        is_numeric = leaf.dtype.kind in "biufc" and math.prod(leaf.shape) < _MOST_ARRAY_ELEMENTS
        return torch.from_numpy(np.array(leaf)) if is_numeric else None
    if not isinstance(leaf, Tensor):
        return leaf
    if nn.parameter.is_lazy(leaf) or not _torch.has_memory(leaf):
        return None
    with torch._C.DisableTorchFunctionSubclass():  # A class that is sent by value arrives as two.
        tensor = _torch.local_tensor(leaf).detach()
    return tensor if is_plain(tensor) else numbers_of(tensor)


def digest(tensor: Tensor) -> Any:
    plain = portable(tensor)
    if plain is None or plain.is_meta or not is_plain(plain):
        return plain is None
    own = plain if plain.is_contiguous() else plain.contiguous()
    start = own.storage_offset() * own.itemsize
    data = whole_storage(own)[start : start + own.nbytes]
    return plain.shape, plain.dtype, zlib.crc32(data.cpu().numpy().data)
