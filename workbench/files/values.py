"""Python values as JSON. What JSON has no word for is an object with one key, its tag."""

import base64
import math
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench._torch import pytree
from workbench.errors import NotTried
from workbench.files import targets
from workbench.files.privacy import WITHHELD, without_paths
from workbench.files.tensors import CONSTANTS, TensorReader, TensorWriter, is_describable
from workbench.files.trust import Trust
from workbench.tensors.values import dtype_name, is_plain, tensors_in

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COLLECTIONS = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}


class NotData(Exception):
    """An error for an object that only its own code could make again."""


class SavedObject(SimpleNamespace):
    """What a file keeps of an object of some other class: how it prints, and its plain fields."""

    __slots__ = ("_text",)

    def __repr__(self) -> str:
        return self._text


class Withheld(SavedObject):
    """A value that a file without weights has left out. A node that reads it goes untried."""

    _text = WITHHELD

    def _refuse(self, *_: Any, **__: Any) -> Any:
        raise NotTried("needs a value that the file was saved without")

    __torch_function__: Any = classmethod(_refuse)  # type: ignore[arg-type]
    __index__ = __float__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _refuse
    __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _refuse


class ValueWriter:
    """A writer of values, whose tensors go to a table."""

    def __init__(self, tensors: TensorWriter) -> None:
        self.tensors, self.with_data = tensors, tensors.with_data
        self.withheld: set[str] = set()  # Texts that were left out, and that no note may quote.

    def data(self, value: Any) -> Any:
        """An input, weight or result. Without data, only what this method lists is written."""
        if self.with_data:
            return self.described(value)
        if value is None or isinstance(value, (Node, torch.dtype, torch.device, *_SYMBOLIC)):
            return self.described(value)
        if isinstance(value, Tensor):
            return self.write(value, self.named)
        if isinstance(value, (list, tuple)):
            items = list(map(self.data, value))
            return items if isinstance(value, list) else {"tuple": items}
        if isinstance(value, dict) and (not value or tensors_in(value)):  # Such keys name inputs.
            pairs = [[k, self.data(item)] for k, item in value.items() if isinstance(k, str)]
            return {"dict": pairs}
        self._withhold(value)
        return {"withheld": None}

    def _withhold(self, value: Any) -> None:
        held = pytree.tree_leaves([value, getattr(value, "__dict__", None)])
        self.withheld.update(text for text in held if isinstance(text, str) and text.strip())

    def inputs(self, values: Sequence[Any]) -> tuple[Any, ...]:
        """A call's inputs. Its tensors' sizes, which Dynamo's graphs take too, are always kept."""
        shapes = (tensor.shape for tensor in tensors_in(values) if is_plain(tensor))
        sizes = {size for shape in shapes for size in shape}
        return tuple(v if type(v) is int and v in sizes else self.data(v) for v in values)

    def write(self, value: Any, other: Callable[[Any], Any] | None = None) -> Any:
        """`other` writes the objects that are not data. Without it, they raise NotData."""
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if isinstance(value, Node):
            return {"node": value.name}
        if isinstance(value, list):
            return [self.write(item, other) for item in value]
        for tag, collection in _COLLECTIONS.items():
            if isinstance(value, collection):
                items = [self.write(item, other) for item in value]
                return {tag: items if isinstance(value, tuple) else sorted(items, key=str)}
        if isinstance(value, dict):
            pairs = [[self.write(part, other) for part in pair] for pair in value.items()]
            return {"ordered" if kind is OrderedDict else "dict": pairs}
        if kind in (slice, range):
            return {kind.__name__: self.write([value.start, value.stop, value.step], other)}
        if (data := self._leaf(value)) is not None:
            return data
        if other is None:
            raise NotData
        return other(value)

    def _leaf(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            is_opaque = _torch.is_fake(value) and not is_describable(value)
            return None if is_opaque else {"tensor": self.tensors.write(value)}
        if isinstance(value, np.generic) and value.dtype.kind in "biufc":
            return {"numpy": [value.dtype.name, self.write(value.item())]}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"array": self.tensors.write(torch.from_numpy(value.copy()))}
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        if isinstance(value, complex):
            return {"complex": self.write([value.real, value.imag])}
        if isinstance(value, _SYMBOLIC):
            is_ragged = _torch.is_ragged_size(value)
            return None if is_ragged else {"symbolic": self.tensors.symbols.write(value)}
        if isinstance(value, (torch.dtype, torch.layout, torch.memory_format, torch.qscheme)):
            return {"torch": dtype_name(value)}
        if isinstance(value, torch.device):
            return {"device": str(value)}
        if isinstance(value, torch.Generator):
            return {"generator": [str(value.device), self.write(bytes(value.get_state().tolist()))]}
        if isinstance(value, bytes):
            return {"bytes": base64.b64encode(value).decode()}
        if isinstance(value, pytree.TreeSpec):
            return {"tree": self.write(_skeleton(value))}
        if value is Ellipsis:
            return {"ellipsis": None}
        name = targets.name_of(value) if callable(value) else None
        return name and {"function": name}

    def described(self, value: Any) -> Any:
        """Like `write`, with a `SavedObject` for each object that is not data."""
        return self.write(value, self._object)

    def _object(self, value: Any) -> Any:
        if isinstance(value, torch.nn.Module) or callable(value):
            return self.named(value)
        fields = getattr(value, "__dict__", {}).items()
        data = {k: self.write(v, self.named) for k, v in fields if not k.startswith("_")}
        text = without_paths(f"{value!r:.200}") if self.with_data else f"<{type(value).__name__}>"
        return {"object": {"text": text, "fields": data}}

    def named(self, value: Any) -> Any:
        name = getattr(value, "__name__", type(value).__name__)
        return {"object": {"text": f"<{name}>", "fields": {}}}


def switches(options: Mapping[str, Any]) -> dict[str, Any]:
    """A compiler's switches and numbers. Text may name a program, as Inductor's `cpp.cxx` does."""
    inner = {key: switches(item) for key, item in options.items() if isinstance(item, Mapping)}
    return inner | {key: item for key, item in options.items() if type(item) in (bool, int, float)}


def _skeleton(spec: Any) -> Any:
    """A tree of this structure, in which a class of the user's becomes a dict or a tuple."""
    if spec.is_leaf():
        return 0
    children, keys = list(map(_skeleton, _torch.child_specs(spec))), spec.context
    if isinstance(keys, list) and len(keys) == len(children) and spec.type is not list:
        is_named = all(isinstance(key, str | int) for key in keys)
        return dict(zip(keys if is_named else range(len(keys)), children, strict=True))
    return children if spec.type is list else tuple(children)


class ValueReader:
    """A reader of what `ValueWriter` wrote."""

    def __init__(self, tensors: TensorReader, trust: Trust) -> None:
        self.tensors, self.trust = tensors, trust

    def read(self, data: Any, node: Callable[[str], Any] = str) -> Any:
        """`node` gives the node that has a name."""
        if isinstance(data, list):
            return [self.read(item, node) for item in data]
        if not isinstance(data, dict):
            return data
        [(tag, content)] = data.items()
        match tag:
            case "node":
                return node(content)
            case "tensor":
                return self.tensors.read(content)
            case "dict" | "ordered":
                return (dict if tag == "dict" else OrderedDict)(self.read(content, node))
            case "slice" | "range" | "complex" if isinstance(content, list):
                kind: Any = {"slice": slice, "range": range, "complex": complex}[tag]
                return kind(*self.read(content, node))
            case "object":
                made = SavedObject(**{k: self.read(v, node) for k, v in content["fields"].items()})
                made._text = str(content["text"])
                return made
            case _ if tag in _COLLECTIONS and isinstance(content, list):  # A range may be endless.
                return _COLLECTIONS[tag](self.read(content, node))
        return self._leaf(tag, content)

    def read_named(self, data: Mapping[str, Any]) -> dict[str, Any]:
        return {name: self.read(item) for name, item in data.items()}

    def _leaf(self, tag: str, content: Any) -> Any:
        match tag:
            case "float":
                return float(content)
            case "torch":
                return CONSTANTS[content]
            case "device":
                return self.tensors.device(content)
            case "symbolic":
                return self.tensors.symbols.read(content)
            case "numpy" if np.dtype(content[0]).kind in "biufc":
                return np.dtype(content[0]).type(self.read(content[1]))
            case "array":
                array = self.tensors.read(content)
                return array if array.is_meta else array.numpy()
            case "generator":
                generator = torch.Generator(self.tensors.device(content[0]))
                if generator.device.type == torch.device(content[0]).type:
                    state = base64.b64decode(content[1]["bytes"])
                    generator.set_state(torch.tensor(list(state), dtype=torch.uint8))
                return generator
            case "bytes":
                return base64.b64decode(content)
            case "tree":
                return pytree.tree_structure(self.read(content))
            case "withheld":
                return Withheld()
            case "ellipsis":
                return Ellipsis
            case "function":
                return targets.look_up(content, self.trust)
        raise ValueError(f"there is no value of kind {tag!r:.40}")
