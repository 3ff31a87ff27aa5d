"""`dynamic_shapes` for a graph that takes a dict of tensors in place of each object."""

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn
from torch.export import Dim

from workbench._torch import pytree
from workbench.errors import WorkbenchError
from workbench.recording.capture.interface import Arguments, named_arguments
from workbench.recording.capture.objects import is_object, opened, tensors_inside


class NotDynamic(WorkbenchError):
    """The error for `dynamic_shapes` that cannot be honoured."""


def resolve_shapes(shapes: Any, model: nn.Module, arguments: Arguments) -> Any:
    """`arguments` must hold the user's own tensors, by which a `ShapesCollection` is keyed."""
    if hasattr(shapes, "dynamic_shapes"):
        return shapes.dynamic_shapes(model, *opened(arguments))
    named = named_arguments(model, arguments)
    if isinstance(shapes, Mapping):
        return {name: _for_value(spec, named.get(name)) for name, spec in shapes.items()}
    return _for_value(shapes, tuple(named.values())) if shapes is not None else None


def _for_value(spec: Any, value: Any) -> Any:
    """Torch reports a spec that does not fit its value, so such a one is passed on as it is."""
    if not any(map(is_object, pytree.tree_leaves(value))):
        return spec
    if spec is None:
        return pytree.tree_map(lambda _: None, opened(value))
    if is_object(value):
        return _for_object(spec, tensors_inside(value), type(value).__name__)
    if isinstance(value, dict) and isinstance(spec, Mapping):
        return {key: _for_value(item, value.get(key)) for key, item in spec.items()}
    if isinstance(value, (tuple, list)) and isinstance(spec, Sequence) and len(spec) == len(value):
        return type(spec)(map(_for_value, spec, value))  # type: ignore[call-arg]
    return spec


def _for_object(spec: Any, tensors: dict[str, Tensor], kind: str) -> dict[str, Any]:
    if isinstance(spec, Mapping) and spec.keys() <= tensors.keys():
        return {path: spec.get(path) for path in tensors}
    if isinstance(spec, Mapping) and all(isinstance(dim, int) for dim in spec):
        return {path: {d: spec[d] for d in spec if d < t.dim()} for path, t in tensors.items()}
    paths = ", ".join(map(repr, list(tensors)[:4]))
    if len(tensors) > 4:
        paths += ", ..."
    raise NotDynamic(
        f"`dynamic_shapes` for the {kind} is {spec!r:.80}",
        f"give None, one {{dim: Dim}} for all its tensors, or one for each by path ({paths})",
    )


def varying_shapes(model: nn.Module, calls: Sequence[Arguments]) -> Any:
    """The dims and integers that differ between calls of one structure. None if none does."""

    def spec_of(*values: Any) -> Any:
        if isinstance(values[0], Tensor) and not values[0].is_nested:
            sizes = zip(*(value.shape for value in values), strict=True)
            return {dim: Dim.AUTO for dim, each in enumerate(sizes) if len(set(each)) > 1} or None
        return Dim.AUTO if type(values[0]) is int and len(set(values)) > 1 else None

    trees = [opened(arguments) for arguments in calls]
    specs = list(map(spec_of, *map(pytree.tree_leaves, trees)))
    if not any(specs):
        return None
    tree = pytree.tree_unflatten(specs, pytree.tree_structure(trees[0]))
    return tuple(named_arguments(model, tree).values())
