"""Making a program ready to run on a device. Snapshots stay on the model's own device."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.utils.weak import WeakIdKeyDictionary

from workbench import _torch
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.hazards import LOST
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.program import Program, named_arguments
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, map_tensors


def resolve_device(requested: object, home: torch.device) -> torch.device:
    if requested is None:
        return resolve_device("cuda", home) if _prefers_cuda(home) else home
    try:
        device = torch.device(requested)  # type: ignore[call-overload]
    except (RuntimeError, TypeError) as error:
        raise WorkbenchError(
            f"{requested!r} is not a device", 'pass "cpu", "cuda" or "cuda:1", or leave it out'
        ) from error
    if home.type == "meta" and device.type != "meta":
        raise WorkbenchError(
            f"the model is on the meta device and has no weights to move to {device}",
            "load its weights, or leave `device` out",
        )
    if device.type in LOST:
        raise WorkbenchError(
            f"a device-side assert has left {device} unusable in this process",
            'pass device="cpu", or restart Python',
        )
    try:
        return torch.empty(0, device=device).device
    except Exception as error:
        raise_if_ours(error)
        raise WorkbenchError(
            f"device {device} is not available on this machine ({summarize(error, 120)})",
            'pass device="cpu", or leave it out to use the best device present',
        ) from error


def _prefers_cuda(home: torch.device) -> bool:
    return home.type == "cpu" and "cuda" not in LOST and torch.cuda.is_available()


class Placement:
    """A move of all that is on the model's device. What the model keeps elsewhere stays there.

    A moved storage is shared by all stages, and freed with the storage that it came from.
    """

    def __init__(self, home: torch.device, device: torch.device) -> None:
        self.home, self.device = home, device
        self.moves = home != device
        self._moved = WeakIdKeyDictionary()
        self._programs: weakref.WeakKeyDictionary[Program, Program] = weakref.WeakKeyDictionary()

    def value(self, value: Any) -> Any:
        return map_tensors(self._mover(), value) if self.moves else value

    def _mover(self) -> Callable[[Tensor], Tensor]:
        return partial(self._tensor, Copier(self._storage))

    def _storage(self, data: Tensor) -> Tensor:
        storage = _torch.storage_of(data)
        if storage not in self._moved:
            self._moved[storage] = data.to(self.device)
        return self._moved[storage]

    def _tensor(self, move: Copier, tensor: Tensor) -> Tensor:
        if tensor.device != self.home:
            return tensor
        if tensor.is_nested and self.device.type == "meta":
            raise WorkbenchError(
                "a nested tensor's sizes are data, which the meta device does not hold",
                "leave `device` out",
            )
        return move(tensor) if is_plain(tensor) else tensor.to(self.device)

    def program(self, program: Program) -> Program:
        """The program as it runs: on the device, and with each node's override as its target."""
        if not (self.moves or any(body.overrides for _, body in program.walk())):
            return program
        if program not in self._programs:
            module = copy_module(program.module, self._mover() if self.moves else lambda t: t)
            overrides = {prefix[:-1]: body.overrides for prefix, body in program.walk()}
            for path, graph_module in graph_modules(module):
                for node in graph_module.graph.nodes:
                    if self.moves:
                        self._move_arguments(node)
                    if override := overrides.get(path, {}).get(node.name):
                        node.target = override.target
                        node.meta.pop(override.meta_key, None)
                graph_module.recompile()
            self._programs[program] = Program(module)
        return self._programs[program]

    def _is_home(self, device: torch.device) -> bool:
        return device.type == self.home.type and device.index in (None, self.home.index)

    def _move_arguments(self, node: Node) -> None:
        def move(item: Any) -> Any:
            return self.device if isinstance(item, torch.device) and self._is_home(item) else item

        node.args = torch.fx.node.map_aggregate(node.args, move)
        node.kwargs = torch.fx.node.map_aggregate(node.kwargs, move)
        given = named_arguments(node)
        if isinstance(given.get("device"), str) and self._is_home(torch.device(given["device"])):
            if "device" in node.kwargs:
                node.update_kwarg("device", self.device)
            else:
                node.update_arg(list(given).index("device"), self.device)
        elif given.get("device") is None and self.home.type == "cpu" and _is_factory(node):
            node.update_kwarg("device", self.device)
        is_autocast = isinstance(node.target, _torch.HigherOrderOperator) and node.args
        if is_autocast and node.args[0] == self.home.type and self.device.type != "meta":
            node.update_arg(0, self.device.type)


def _is_factory(node: Node) -> bool:
    """Whether an operator takes its device from no tensor, and so defaults to the CPU."""
    schema = _torch.schema_of(node.target)
    arguments = schema.arguments if schema else []
    has_device = any(a.name == "device" and a.kwarg_only for a in arguments)
    return has_device and not any("Tensor" in str(a.type) for a in arguments)
