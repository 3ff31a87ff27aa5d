"""Python values as JSON. What JSON has no word for is an object with one key, its tag."""

import base64
import math
from collections import OrderedDict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from workbench import _torch
from workbench._torch import pytree
from workbench.files import targets
from workbench.files.tensors import (
    CONSTANTS,
    TensorReader,
    TensorWriter,
    is_describable,
)
from workbench.tensors.values import dtype_name

_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_COLLECTIONS = {"size": torch.Size, "tuple": tuple, "set": set, "frozenset": frozenset}


class NotData(Exception):
    """An error for an object that only its own code could make again."""


class SavedObject(SimpleNamespace):
    """What a file keeps of an object of some other class: how it prints, and its plain fields."""

    __slots__ = ("_text",)

    def __repr__(self) -> str:
        return self._text


class ValueWriter:
    """A writer of values, whose tensors go to a table."""

    def __init__(self, tensors: TensorWriter) -> None:
        self._tensors = tensors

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
                return {tag: [self.write(item, other) for item in value]}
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
            return None if is_opaque else {"tensor": self._tensors.write(value)}
        if isinstance(value, np.generic) and value.dtype.kind in "biufc":
            return {"numpy": [value.dtype.name, self.write(value.item())]}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biufc":
            return {"array": self._tensors.write(torch.from_numpy(value.copy()))}
        if isinstance(value, float):
            return float(value) if math.isfinite(value) else {"float": repr(float(value))}
        if isinstance(value, complex):
            return {"complex": self.write([value.real, value.imag])}
        if isinstance(value, _SYMBOLIC):
            return (
                None
                if _torch.is_ragged_size(value)
                else {"symbolic": self._tensors.symbols.write(value)}
            )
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
        return {"object": {"text": f"{value!r:.200}", "fields": data}}

    def named(self, value: Any) -> Any:
        name = getattr(value, "__name__", type(value).__name__)
        return {"object": {"text": f"<{name}>", "fields": {}}}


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

    def __init__(self, tensors: TensorReader) -> None:
        self._tensors = tensors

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
                return self._tensors.read(content)
            case "dict" | "ordered":
                return (dict if tag == "dict" else OrderedDict)(self.read(content, node))
            case "slice" | "range" | "complex":
                kind: Any = {"slice": slice, "range": range, "complex": complex}[tag]
                return kind(*self.read(content, node))
            case "object":
                made = SavedObject(**{k: self.read(v, node) for k, v in content["fields"].items()})
                made._text = str(content["text"])
                return made
            case _ if tag in _COLLECTIONS:
                return _COLLECTIONS[tag](self.read(content, node))
        return self._leaf(tag, content)

    def _leaf(self, tag: str, content: Any) -> Any:
        match tag:
            case "float":
                return float(content)
            case "torch":
                return CONSTANTS[content]
            case "device":
                return self._tensors.device(content)
            case "symbolic":
                return self._tensors.symbols.read(content)
            case "numpy" if np.dtype(content[0]).kind in "biufc":
                return np.dtype(content[0]).type(self.read(content[1]))
            case "array":
                array = self._tensors.read(content)
                return array if array.is_meta else array.numpy()
            case "generator":
                generator = torch.Generator(self._tensors.device(content[0]))
                if generator.device.type == torch.device(content[0]).type:
                    generator.set_state(
                        torch.tensor(list(self.read(content[1])), dtype=torch.uint8)
                    )
                return generator
            case "bytes":
                return base64.b64decode(content)
            case "tree":
                return pytree.tree_structure(self.read(content))
            case "ellipsis":
                return Ellipsis
            case "function":
                shown = content.partition(":")[2]
                missing = targets.Unavailable(shown, targets.why_not(content), content)
                return targets.look_up(content) or missing
        raise ValueError(f"there is no value of kind {tag!r:.40}")
