"""Letting a new snapshot share with the one before what its pass left alone."""

from collections import OrderedDict
from operator import is_
from typing import Any

from torch import nn

from workbench.graph.program import Program


def share_unchanged(new: Program, old: Program) -> None:
    """Give `new` the equal metadata and weight holders of `old`. Nothing writes to either."""
    for name in new.nodes.keys() & old.nodes.keys():
        call = new.calls[name]
        if call.override is None and call == old.calls[name]:
            new.calls[name] = old.calls[name]
        if _alike(new.nodes[name].meta, old.nodes[name].meta):
            new.nodes[name].meta = old.nodes[name].meta
    if not (_has_tied_modules(new.module) or _has_tied_modules(old.module)):
        _share_children(new.module, old.module)


def _has_tied_modules(root: nn.Module) -> bool:
    modules = [module for _, module in root.named_modules(remove_duplicate=False)]
    return len(set(map(id, modules))) < len(modules)


def _share_children(new: nn.Module, old: nn.Module) -> None:
    """Only the bare modules in which export keeps weights, since those are never called."""
    olds = dict(old.named_children())
    for name, child in new.named_children():
        if type(child) is nn.Module and type(twin := olds.get(name)) is nn.Module:
            _share_children(child, twin)
            if _alike(vars(child), vars(twin)):
                new._modules[name] = twin


def _alike(a: Any, b: Any) -> bool:
    """Whether both are built-in containers of the very same objects."""
    if a is b or type(a) is not type(b):
        return a is b
    if type(a) in (dict, OrderedDict):
        return not (a or b) or (list(a) == list(b) and _all_alike(a.values(), b.values()))
    if type(a) in (list, tuple):
        return len(a) == len(b) and _all_alike(a, b)
    return type(a) is set and a == b


def _all_alike(a: Any, b: Any) -> bool:
    return all(map(is_, a, b)) or all(map(_alike, a, b))
