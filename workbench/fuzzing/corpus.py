"""The cases of one pass in a folder, as JSON, for a later run to start from."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, get_args

import torch

from workbench.fuzzing.cases.case import Case, OpCall, Ref, parameters
from workbench.fuzzing.cases.inputs import EXTREME, LAYOUTS, ORDINARY, Input, Role
from workbench.fuzzing.cases.operators import can_call, registered
from workbench.paths import atomic_write, writing_errors

Shelf = Literal["failures", "cases"]
_VERSION, _MOST_CASES = 1, 300
_ENUMS = torch.dtype, torch.memory_format, torch.layout


@dataclass(frozen=True)
class Corpus:
    """A folder with a file for each case. A file's name is its hash, so runs can share one."""

    folder: Path

    def add(self, shelf: Shelf, cases: list[Case]) -> None:
        """Failures are kept for good, and other cases while there is room."""
        folder = self.folder / shelf
        with writing_errors(folder):
            folder.mkdir(parents=True, exist_ok=True)
        known = set(folder.glob("*.json"))
        for case in cases:
            text = json.dumps(_encoded(case), default=_tagged).encode()
            path = folder / f"{hashlib.sha256(text).hexdigest()[:16]}.json"
            if path not in known and (shelf == "failures" or len(known) < _MOST_CASES):
                known.add(path)
                with atomic_write(path, lambda _: True, "a case") as file:
                    file.write(text)

    def read(self, shelf: Shelf) -> tuple[list[Case], list[Path]]:
        """The cases, and the files that are damaged or name an operator that is not loaded."""
        cases, unusable, known = [], [], {op for ops in registered().values() for op in ops}
        for path in sorted((self.folder / shelf).glob("*.json")):
            try:
                cases.append(_decoded(json.loads(path.read_bytes(), object_hook=_untagged), known))
            except (OSError, ValueError, TypeError, LookupError, RecursionError):
                unusable.append(path)
        return cases, unusable


def _encoded(case: Case) -> dict[str, Any]:
    nodes = [
        [key, "input", vars(node)] if isinstance(node, Input) else [key, node.op, node.arguments]
        for key, node in case.nodes.items()
    ]
    return vars(case) | {"version": _VERSION, "nodes": nodes}


def _tagged(value: Any) -> dict[str, Any]:
    if isinstance(value, Ref):
        return {"$ref": [value.node, value.part]}
    if isinstance(value, _ENUMS):
        return {"$torch": str(value).removeprefix("torch.")}
    return {f"${type(value).__name__}": str(value)}


def _untagged(item: dict[str, Any]) -> Any:
    match item:
        case {"$ref": [int(node), int() | None as part]}:
            return Ref(node, part)
        case {"$torch": str(name)} if isinstance(vars(torch).get(name), _ENUMS):
            return vars(torch)[name]
        case {"$device": "cpu"}:
            return torch.device("cpu")
        case {"$complex": str(text)}:
            return complex(text)
    _require(not any(key.startswith("$") for key in item))
    return item


def _decoded(data: Any, known: set[str]) -> Case:
    _require(data["version"] == _VERSION)
    nodes: dict[int, Input | OpCall] = {}
    for key, op, fields in data["nodes"]:
        if op == "input":
            nodes[int(key)] = _input(**fields)
        else:
            _require(op in known and can_call(op))
            _require(set(fields) <= {parameter.name for parameter in parameters(op)})
            nodes[int(key)] = OpCall(op, dict(fields))
    _require(all(type(ref) is Ref for ref in data["returned"]))
    marks = tuple(data["returned"]), tuple(map(int, data["dead"]))
    return Case(nodes, *marks, data["dynamic"] and int(data["dynamic"]), bool(data["in_cond"]))


def _input(shape: Any, numbers: Any, seed: Any, **fields: Any) -> Input:
    node = Input(tuple(shape), **fields, seed=seed, numbers=numbers and tuple(numbers))
    _require(all(type(each) is int and 0 <= each < 2**31 for each in (*shape, seed)))
    _require(all(isinstance(each, (int, float)) for each in numbers or ()))
    _require(isinstance(node.dtype, torch.dtype) and node.role in get_args(Role))
    _require(node.fill in ORDINARY | EXTREME and node.layout in LAYOUTS)
    return node


def _require(holds: bool) -> None:
    if not holds:
        raise ValueError("not a case")
