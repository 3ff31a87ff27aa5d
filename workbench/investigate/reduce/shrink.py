"""Making the tensors of a subgraph smaller, for as long as it fails."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule

from workbench import _torch
from workbench.checks.compare.symptoms import paired_results
from workbench.graph.modules import copy_module
from workbench.graph.program import Program, named_arguments
from workbench.graph.subgraph import Subgraph
from workbench.investigate.fixes.surgery import refresh_metadata
from workbench.investigate.reduce.trial import Failure, Trials
from workbench.tensors.comparison import gap
from workbench.tensors.values import aspect, is_plain, storage_id, tensors_in

Resize = Callable[[int], int]
# Arguments that hold sizes, under the names that ATen's schemas give them.
_SIZES = {
    *("size", "sizes", "shape", "normalized_shape", "output_size", "input_size"),
    *("split_size", "split_sizes", "start", "end", "length"),
}
_UNKNOWN = object()  # Metadata that is yet to be worked out for the new sizes.


def shrunk(failure: Failure, trials: Trials) -> Failure:
    if not _can_shrink(failure):
        return failure
    tried: set[int] = set()
    while size := max(_sizes(failure.subgraph) - tried, default=0):
        # Sizes stay unlike each other, so that a reader can tell the dims apart.
        small = next(n for n in count(2) if n not in _sizes(failure.subgraph))
        tried |= {size, small}
        if small < size:
            found = (
                trials.failure(subgraph, failure.passes)
                for subgraph in _smaller(failure, size, small)
            )
            failure = next(filter(None, found), failure)
    if any(_is_loose(tensor) for tensor in _tensors(failure.subgraph)):
        compact = _resized(failure.subgraph, lambda size: size, {})
        failure = (compact and trials.failure(compact, failure.passes)) or failure
    return failure


def _tensors(subgraph: Subgraph) -> list[Tensor]:
    return tensors_in([subgraph.values, list(subgraph.program.tensors.values())])


def _sizes(subgraph: Subgraph) -> set[int]:
    return {size for tensor in _tensors(subgraph) for size in tensor.shape if size > 1}


def _is_loose(tensor: Tensor) -> bool:
    return tensor.untyped_storage().nbytes() > 4 * tensor.numel() * tensor.element_size()


def _can_shrink(failure: Failure) -> bool:
    if failure.pipeline.steps[-1].policy.min_snr is not None:
        return False  # Other sizes give a lossy pass other statistics, and so another fault.
    subgraph, tensors = failure.subgraph, _tensors(failure.subgraph)
    if subgraph.earlier or not all(isinstance(value, Tensor) for value in subgraph.values):
        return False
    held = subgraph.program.attributes.values()
    if not all(map(is_plain, tensors)) or any(isinstance(value, nn.Module) for value in held):
        return False
    return aspect(subgraph.values, "shape") == aspect(subgraph.example, "shape")


def _smaller(failure: Failure, size: int, small: int) -> Iterator[Subgraph]:
    """Dims of this size alone, or also the products that it is a factor of."""
    resizes: list[Resize] = [
        lambda n: small if n == size else n,
        lambda n: n // size * small if 0 < n < 2**62 and n % size == 0 else n,
    ]
    focus = _worst_place(failure)
    for resize in resizes:
        for start in [focus, {}] if focus.get(size) else [{}]:
            if subgraph := _resized(failure.subgraph, resize, start):
                yield subgraph


def _worst_place(failure: Failure) -> dict[int, int]:
    """For each size, the position along a dim of that size where the results differ most."""
    before, after = (stage.run for stage in failure.pipeline.stages[-2:])
    pairs = paired_results(before, after).values() if before and after else ()
    for new, old in pairs:
        if isinstance(new.value, Tensor) and (found := gap(new.value, old.value)) and found.count:
            return dict(zip(new.value.shape, found.where, strict=False))
    return {}


def _resized(subgraph: Subgraph, resize: Resize, starts: Mapping[int, int]) -> Subgraph | None:
    """None if the operators do not take the new sizes."""
    tensors = {id(t): t for t in [*_tensors(subgraph), *tensors_in(subgraph.example)]}
    holders = Counter(map(storage_id, tensors.values()))
    changed = {size: resize(size) for size in _sizes(subgraph) if resize(size) != size}
    done: dict[int, Tensor] = {}

    def shrink(tensor: Tensor) -> Tensor:
        if id(tensor) not in done:
            part = tensor.detach()
            for dim, size in enumerate(tensor.shape):
                length = resize(size)
                part = part.narrow(dim, min(starts.get(size, 0), size - length), length)
            if holders[storage_id(tensor)] <= 1:  # Aliases keep their common storage.
                part = _valid_indices(_laid_out_like(part, tensor), changed)
            is_weight = isinstance(tensor, nn.Parameter)
            done[id(tensor)] = nn.Parameter(part, tensor.requires_grad) if is_weight else part
        return done[id(tensor)]

    values, example = tuple(map(shrink, subgraph.values)), tuple(map(shrink, subgraph.example))
    program = Program(_resized_module(subgraph.program.module, shrink, resize, example))
    program.places = subgraph.program.places
    if any(node.meta.get("val") is _UNKNOWN for node in program.nodes.values()):
        return None
    recorded = subgraph.recorded and _resized_module(subgraph.recorded, shrink, resize, example)
    for node in recorded.graph.nodes if recorded else ():
        if node.meta.get("val") is _UNKNOWN:
            del node.meta["val"]
    return replace(subgraph, program=program, values=values, example=example, recorded=recorded)


def _resized_module(
    source: GraphModule,
    shrink: Callable[[Tensor], Tensor],
    resize: Resize,
    example: tuple[Any, ...],
) -> GraphModule:
    module, mode = copy_module(source, shrink), _torch.FakeTensorMode()

    def resized(argument: Any) -> Any:
        return resize(argument) if type(argument) is int and argument > 0 else argument

    for node in module.graph.nodes:
        if tensors_in(node.meta.get("val")):
            node.meta["val"] = _UNKNOWN
        node.meta.pop("tensor_meta", None)
        for position, (key, argument) in enumerate(named_arguments(node).items()):
            if key in _SIZES and key in node.kwargs:
                node.update_kwarg(key, torch.fx.node.map_aggregate(argument, resized))
            elif key in _SIZES:
                node.update_arg(position, torch.fx.node.map_aggregate(argument, resized))
    for node, value in zip(module.graph.find_nodes(op="placeholder"), example, strict=True):
        node.meta["val"] = mode.from_tensor(value, static_shapes=True)
    refresh_metadata(module)
    module.recompile()
    return module


def _laid_out_like(part: Tensor, whole: Tensor) -> Tensor:
    """A small copy that keeps the order of dims in memory, gaps, broadcasts and an offset."""
    strides, step, dense = [0] * whole.dim(), 1, 1
    for dim in sorted(range(whole.dim()), key=lambda d: (whole.stride(d), whole.shape[d] > 1)):
        if whole.stride(dim) and whole.shape[dim] > 1:
            step *= 2 if whole.stride(dim) > dense else 1
            strides[dim], step = step, step * part.shape[dim]
            dense = whole.stride(dim) * whole.shape[dim]
        elif whole.stride(dim):
            strides[dim] = step
    offset = min(whole.storage_offset(), step)
    result = whole.new_zeros(offset + step).as_strided(part.shape, strides, offset)
    once = tuple(slice(None if stride else 1) for stride in strides)
    result[once].copy_(part[once])
    return result


def _valid_indices(tensor: Tensor, changed: Mapping[int, int]) -> Tensor:
    """Integers that could index a dim that has shrunk are folded into its new range."""
    if tensor.dtype != torch.int64 or not tensor.numel() or tensor.is_meta or 0 in tensor.stride():
        return tensor
    others = (old for old in changed if old not in tensor.shape)
    fitting = [old for old in others if changed[old] <= tensor.max() < old]
    return tensor.remainder_(changed[min(fitting)]) if fitting else tensor
