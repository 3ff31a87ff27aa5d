"""Cases from other people's graphs: the patterns that a pass matches, and parts of seed models.

A *sketch* is a case with holes in place of inputs and of open arguments.
"""

import itertools
import operator
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn
from torch.fx import Graph, Node

from workbench import _torch
from workbench.fuzzing.cases.arguments import Hole
from workbench.fuzzing.cases.case import Case, OpCall, Ref, parameters
from workbench.fuzzing.cases.inputs import Input, Role
from workbench.fuzzing.cases.operators import can_call
from workbench.graph.subgraph import Subgraph
from workbench.tensors.values import is_plain

_MOST_NUMBERS, _MOST_VARIANTS = 256, 3


class _Unsuited(Exception):
    """A graph with a call that the fuzzer cannot make."""


def name_of(target: object) -> str | None:
    """Of the operator behind a target, if the fuzzer can call it."""
    found = _torch.operator_of(target)
    return str(found) if found is not None and can_call(str(found)) else None


def _call(op: str | None, args: Any, kwargs: Mapping[str, Any]) -> OpCall:
    if op is None or len(args) > sum(not p.kwarg_only for p in parameters(op)):
        raise _Unsuited
    named = dict(zip((p.name for p in parameters(op)), args, strict=False)) | dict(kwargs)
    return OpCall(op, {name: _as_list(value) for name, value in named.items()})


def _as_list(value: Any) -> Any:
    return list(value) if isinstance(value, (tuple, list)) else value


def _picked(source: Any, part: Any) -> Ref:
    if not isinstance(source, Ref):
        raise _Unsuited
    return Ref(source.node, part if isinstance(part, int) else 0)


def of_graph(graph: Graph, given: Mapping[str, Input] | None = None) -> Case | None:
    """Inputs and attributes that are not `given` become holes."""
    nodes, stands_for = dict[int, Input | OpCall](), dict[Node, Any]()

    def resolved(value: Any) -> Any:
        if isinstance(value, (tuple, list)):
            return list(map(resolved, value))
        return stands_for[value] if isinstance(value, Node) else value

    try:
        for key, node in enumerate(graph.nodes):
            if given and node.name in given:
                nodes[key], stands_for[node] = given[node.name], Ref(key)
            elif node.op in ("placeholder", "get_attr"):
                stands_for[node] = Hole(node.name)
            elif node.target is operator.getitem:
                stands_for[node] = _picked(*resolved(node.args))
            elif node.op != "output":
                kwargs = {name: resolved(value) for name, value in node.kwargs.items()}
                nodes[key] = _call(name_of(node.target), resolved(node.args), kwargs)
                stands_for[node] = Ref(key)
    except _Unsuited:
        return None
    return Case(nodes) if Case(nodes).calls else None


def of_subgraph(subgraph: Subgraph) -> Case | None:
    program, given = subgraph.program, {}
    tensors = dict(zip(program.placeholders, subgraph.values, strict=True)) | program.attributes
    for seed, (name, value) in enumerate(tensors.items()):
        if not (isinstance(value, Tensor) and is_plain(value)):
            return None
        role: Role = "parameter" if isinstance(value, nn.Parameter) else "buffer"
        is_kept = value.numel() <= _MOST_NUMBERS and not (value.is_meta or value.is_complex())
        given[name] = Input(
            tuple(value.shape),
            value.dtype,
            role if name in program.attributes else "input",
            "normal" if is_kept or value.is_floating_point() else "index",
            _layout_of(value),
            seed,
            tuple(value.detach().flatten().tolist()) if is_kept else None,
        )
    return of_graph(program.module.graph, given)


def _layout_of(tensor: Tensor) -> str:
    if tensor.is_contiguous():
        return "contiguous"
    is_channels_last = tensor.dim() > 2 and tensor.movedim(1, -1).is_contiguous()
    return "channels_last" if is_channels_last else "transposed"


def of_pattern(pattern: Any) -> Iterator[Case]:
    """Of one of Inductor's patterns. Where it allows several overloads, they take turns."""
    seen = []
    for variant in range(_MOST_VARIANTS):
        reader = _PatternReader(variant)
        try:
            for output in getattr(pattern, "outputs", [pattern]):
                reader.read(output)
        except _Unsuited:
            return
        if (case := Case(reader.nodes)).calls and case not in seen:
            seen.append(case)
            yield case


class _PatternReader:
    """The reader of a tree of `PatternExpr`s, in which one object may stand several times."""

    def __init__(self, variant: int) -> None:
        self.nodes: dict[int, Input | OpCall] = {}
        self._variant, self._known, self._numbers = variant, dict[int, Any](), itertools.count()

    def read(self, pattern: Any) -> Any:
        if isinstance(pattern, (tuple, list)):
            return list(map(self.read, pattern))
        if not hasattr(pattern, "has_multiple_users"):
            return pattern
        if hasattr(pattern, "partial"):  # A list of any length.
            return [self._made(pattern.pattern) for _ in range(2)]
        if id(pattern) not in self._known:
            self._known[id(pattern)] = self._made(pattern)
        return self._known[id(pattern)]

    def _made(self, pattern: Any) -> Any:
        if not hasattr(pattern, "fns"):
            return Hole(getattr(pattern, "name", None) or str(next(self._numbers)))
        args = self.read(getattr(pattern, "args", ()))
        kwargs = {name: self.read(v) for name, v in getattr(pattern, "kwargs", {}).items()}
        if operator.getitem in pattern.fns and args:
            return _picked(*args)
        ops = [op for op in map(name_of, pattern.fns) if op and _fits(op, args, kwargs)]
        call = _call(ops[self._variant % len(ops)] if ops else None, args, kwargs)
        self.nodes[key := len(self.nodes)] = call
        return Ref(key)


def _fits(op: str, args: list[Any], kwargs: Mapping[str, Any]) -> bool:
    positional = [parameter for parameter in parameters(op) if not parameter.kwarg_only]
    pairs = zip(positional, args, strict=False)
    return (
        len(args) <= len(positional)
        and (
            not args or all(p.has_default for p in positional[len(args) :] if p.name not in kwargs)
        )
        and all(p.kind == "Tensor" for p, value in pairs if isinstance(value, Ref))
        and kwargs.keys() <= {parameter.name for parameter in parameters(op)}
    )
