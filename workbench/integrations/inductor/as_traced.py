"""A backend that runs Dynamo's graphs node by node, and finds the first that leaves eager."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import forward_ad
from torch.fx import GraphModule, Interpreter, Node

from workbench import _torch
from workbench._torch.batching import whole_batch
from workbench.checks.compare.symptoms import difference_between
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import CALLS, op_name
from workbench.integrations.inductor.interface import without_checkpoints
from workbench.recording.hooks.copies import has_own_data
from workbench.tensors.comparison import equal
from workbench.tensors.storage import Copier
from workbench.tensors.values import is_plain, leaves, tensors_in

# By shape and dtype, a sample of each tensor of a run. By operator name, its scalar arguments.
Samples = dict[Any, list[Any]]
# The graphs that the real call ran, with None for those that it compiled itself. A new process has
# none of Dynamo's guards, so it traces afresh and runs these in place of what it gets.
Reused = Sequence[GraphModule | None]


class FirstDifference(NamedTuple):
    """The first node whose value eager never has."""

    position: int | None = None  # Of its graph among those of the call.
    node: str | None = None
    line: str = ""


class GraphUnknown(BaseException):
    """A graph cannot be run as traced. This is no Exception, so the user's code lets it pass."""


class AsTraced:
    """A backend that runs each graph node by node. In a child it stands in for every other."""

    current: "AsTraced | None" = None

    def __init__(self, eager: Samples | None, keeps_graphs: bool, reused: Reused) -> None:
        self.graphs: list[GraphModule] = []  # If they are kept, in the order of their calls.
        self.difference: FirstDifference | None = None
        self._eager, self._keeps_graphs, self._calls = eager, keeps_graphs, 0
        self._reused = reused

    @property
    def has_unused_graphs(self) -> bool:
        return self._calls < len(self._reused)

    def __call__(self, module: GraphModule, _: Any) -> Callable[..., Any]:
        return partial(self.run, copy_module(module, lambda tensor: tensor))

    def run(self, module: GraphModule | None, *inputs: Any) -> Any:
        if module is None or (self._reused and not self.has_unused_graphs):
            raise GraphUnknown
        if self._reused and (old := self._reused[self._calls]):
            module, inputs = _in_place_of(module, inputs, old)
        self._calls += 1
        if self._keeps_graphs:
            self.graphs.append(copy_module(module, Copier()))  # With its attributes as of now.
        own = copy_module(module, lambda tensor: tensor)
        without_checkpoints(own)
        interpreter: Any = Interpreter(own)
        interpreter.extra_traceback = False
        if self._eager is not None:
            interpreter.run_node = partial(self._checked, interpreter.run_node)
        return interpreter.run(*inputs, enable_io_processing=False)

    def _checked(self, run_node: Callable[[Node], Any], node: Node) -> Any:
        value = run_node(node)
        if node.op not in CALLS or self.difference or "empty" in str(node.target):
            return value
        for tensor in _readable(_with_tangents(value)):
            alike = (self._eager or {}).get((tensor.shape, tensor.dtype), ())
            with temporarily_clear_interpreter_stack():
                own = _sample(tensor)
                is_known = any(not difference_between(own, each) for each in alike)
            if not is_known:
                self.difference = FirstDifference(
                    self._calls - 1, node.name, self._baked_into(node)
                )
        return value

    def _baked_into(self, node: Node) -> str:
        """A line about a node's scalar arguments, if eager gives that operator other ones."""
        word = op_name(node).removeprefix("aten.").partition(".")[0].strip("_")
        named = (own for key, own in (self._eager or {}).items() if word.endswith(str(key)))
        eager = list(dict.fromkeys(number for own in named for number in own))
        baked = [each for each in _numbers(node.args, node.kwargs) if each not in eager]
        if not (eager and baked):
            return ""
        was, now = (" and ".join(map(repr, each[:3])) for each in (baked, eager))
        return f"`{node.name}` has {was} baked in, where eager has {now}"


def _in_place_of(
    new: GraphModule, inputs: Sequence[Any], old: GraphModule
) -> tuple[GraphModule, tuple[Any, ...]]:
    """An older trace of the same frame, with the inputs and attributes that the new one gets."""

    def names(module: GraphModule) -> list[str]:
        return [node.name for node in module.graph.find_nodes(op="placeholder")]

    given = dict(zip(names(new), inputs, strict=True))
    counts = {len(leaves(module.graph.output_node().args)) for module in (new, old)}
    if len(counts) > 1 or not given.keys() >= set(names(old)):
        raise GraphUnknown
    live = named_tensors(new)
    twins = {id(t): live[p] for p, t in named_tensors(old).items() if equal(live.get(p), t)}
    own = copy_module(old, lambda tensor: twins.get(id(tensor), tensor))
    return own, tuple(given[name] for name in names(old))


class Sampler(_torch.TorchDispatchMode):
    """A mode that keeps a sample of each tensor that an operator takes or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.samples: Samples = defaultdict(list)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note([args, kwargs])
        self.samples[op.__name__.partition(".")[0].strip("_")] += _numbers(args, kwargs or {})
        result = op(*args, **kwargs or {})
        self._note(result)
        return result

    def _note(self, value: Any) -> None:
        for tensor in _readable(value):
            self.samples[tensor.shape, tensor.dtype].append(_sample(tensor))


def _readable(value: Any) -> list[Tensor]:
    """The tensors in a value that have data, taken out of any `vmap` or `jvp` wrapper."""
    with temporarily_clear_interpreter_stack():  # A tangent of zeros has no storage.
        inner = [whole_batch(tensor) for tensor in tensors_in(value)]
        inner = [torch.zeros(t.shape, dtype=t.dtype) if t._is_zerotensor() else t for t in inner]
    return [t for t in inner if is_plain(t) and has_own_data(t) and not t.is_meta]


def _with_tangents(value: Any) -> list[Tensor]:
    tensors = tensors_in(value)
    return [
        *tensors,
        *tensors_in([forward_ad.unpack_dual(each, level=0).tangent for each in tensors]),
    ]


def _numbers(args: Any, kwargs: Any) -> list[Any]:
    return [each for each in (*args, *kwargs.values()) if type(each) in (int, float)]


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: (len(flat) // 256) | 1].clone()
