"""Finding where a graph leaves the path of the eager function that it was traced from."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workbench import _torch
from workbench.checks.locate.symptoms import difference_between
from workbench.engine.stage import JudgedStage
from workbench.graph.program import CALLS
from workbench.recording.real_call import RealCall, RepeatedCall
from workbench.recording.saved_call import has_own_data
from workbench.tensors.values import is_plain, tensors_in


class _Values(_torch.TorchDispatchMode):
    """A mode that keeps a digest of each tensor that an operator takes or gives."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: dict[Any, list[Tensor]] = defaultdict(list)

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._note([args, kwargs])
        result = op(*args, **kwargs or {})
        self._note(result)
        return result

    def _note(self, value: Any) -> None:
        for tensor in filter(_is_readable, tensors_in(value)):
            self.seen[tensor.shape, tensor.dtype].append(_digest(tensor))

    def has(self, tensor: Tensor) -> bool:
        digest = _digest(tensor)
        alike = self.seen[tensor.shape, tensor.dtype]
        return any(difference_between(digest, other) is None for other in alike)


def _is_readable(tensor: Tensor) -> bool:
    return is_plain(tensor) and has_own_data(tensor) and not tensor.is_meta


def _digest(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: (len(flat) // 256) | 1].clone()


def first_node_unlike_eager(
    call: RealCall, function: Callable[..., Any], stages: Sequence[JudgedStage]
) -> tuple[int, str] | None:
    """The first node whose value no eager operator takes or gives, with its graph's position."""
    values = _Values()

    def overheard(*args: Any, **kwargs: Any) -> Any:
        with values:
            return function(*args, **kwargs)

    if RepeatedCall(call, overheard, "the eager function").result.error:
        return None
    for position, stage in enumerate(stages):
        for name, node in stage.program.nodes.items() if stage.run else ():
            step = stage.run.steps[name]  # type: ignore[union-attr]
            made = filter(_is_readable, tensors_in(step.value)) if node.op in CALLS else ()
            is_unset = "empty" in str(node.target)
            with torch.no_grad():
                if any(
                    not values.seen[t.shape, t.dtype] if is_unset else not values.has(t)
                    for t in made
                ):
                    return position, name
    return None
