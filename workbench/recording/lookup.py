"""Reading an expression's value from a frame without running any code of the user's."""

import ast
import inspect
from collections.abc import Mapping
from typing import Any

import torch

UNKNOWN = object()
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device)
_CONTAINERS = (list, tuple, dict)


def looked_up(expression: ast.expr, scope: Mapping[str, Any]) -> Any:
    """What an expression gives, as far as that takes only looking things up, and else `UNKNOWN`."""
    match expression:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return scope.get(name, UNKNOWN)
        case ast.Attribute(owner, name):
            holder = looked_up(owner, scope)
            found = UNKNOWN if holder is UNKNOWN else inspect.getattr_static(holder, name, UNKNOWN)
            return UNKNOWN if inspect.isdatadescriptor(found) else found
        case ast.Subscript(owner, index):
            items, key = looked_up(owner, scope), looked_up(index, scope)
            if type(items) in _CONTAINERS and type(key) in _PLAIN:
                return (items if type(items) is dict else dict(enumerate(items))).get(key, UNKNOWN)
        case ast.Call(ast.Name("len"), [argument]):
            if type(items := looked_up(argument, scope)) in _CONTAINERS:
                return len(items)
        case ast.Call(ast.Attribute(owner, "size" | "stride" as method), []):
            if type(tensor := looked_up(owner, scope)) in (torch.Tensor, torch.nn.Parameter):
                return tuple(getattr(tensor, method)())
    return UNKNOWN


def is_plain_value(value: Any) -> bool:
    """Whether it is a number, a text or the like, or a sequence of those, and so safe to print."""
    items = value if type(value) in (list, tuple, torch.Size) else [value]
    return all(type(item) in _PLAIN for item in items)
