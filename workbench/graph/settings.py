"""The plain objects in which modules keep their settings, such as a layer's config."""

import argparse
import dataclasses
import functools
import sys
from types import SimpleNamespace
from typing import Any

from torch import nn

from workbench.graph.places import is_own_file, is_user_file

# Objects that lie deeper in one another are shared, so that a trainer is not copied with its data.
MOST_NESTED = 3
_SPECIAL = ("__call__", "__copy__", "__del__", "__new__", "__slots__")


def is_settings(value: Any) -> bool:
    """Whether a value is a namespace, a mutable dataclass or a plain object of the user's."""
    kind: type = type(value)
    return _is_settings_class(kind)


@functools.lru_cache(1024)
def _is_settings_class(kind: type) -> bool:
    if kind in (SimpleNamespace, argparse.Namespace):
        return True
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<interactive>"
    is_mutable = dataclasses.is_dataclass(kind) and not kind.__dataclass_params__.frozen  # type: ignore[attr-defined]
    if not (is_own_file(file) or (is_mutable and is_user_file(file))):
        return False
    # A hook is known by its identity, and an object with a destructor is more than its fields.
    is_plain = not any(name in vars(base) for base in kind.__mro__[:-1] for name in _SPECIAL)
    return is_plain and bool(kind.__dictoffset__) and not issubclass(kind, nn.Module)
