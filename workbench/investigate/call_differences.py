"""What a caller sees differently after two calls that cannot be seen into."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from workbench.checks.aliasing import sharing_changes
from workbench.checks.locate.symptoms import Symptom, difference_between
from workbench.graph.run import Result, Run, Slot
from workbench.recording.real_call import OUTPUT, CallResult, RealCall
from workbench.results.finding import Kind
from workbench.tensors.comparison import Tolerance, equal


@dataclass(frozen=True)
class Difference:
    """One thing that a caller sees differently. One in numbers may yet prove to be rounding."""

    kind: Kind
    path: str
    line: str
    new: Any = None
    old: Any = None
    in_numbers: bool = False

    @property
    def key(self) -> tuple[Kind, str]:
        return self.kind, self.path


def differences_between(
    new: CallResult, old: CallResult, call: RealCall, tolerance: Tolerance | None
) -> list[Difference]:
    """`old` is the eager function's result, unless two compiles are compared."""
    if new.error and not old.error:
        return [
            Difference("crash", "", f"the compiled function raises {new.error}, and eager does not")
        ]
    if old.error and not new.error:
        return [
            Difference(
                "crash", "", f"eager raises {old.error}\nthe compiled function raises nothing"
            )
        ]
    if new.error:
        return []
    found = _of_structure(new, old) or _of_values(new.outputs, old.outputs, "output", tolerance)
    found += _of_values(new.state, old.state, "attribute", tolerance)
    found += [
        Difference("mutation", path, f"after the call, `{path}` is a {form}; it was a {was}")
        for path, was in old.forms.items()
        if (form := new.forms.get(path, was)) != was and not _is_output(path)
    ]
    changes = sharing_changes(_as_run(old, call), _as_run(new, call))
    found += [Difference("aliasing", str(change.slot.key), change.line) for change in changes]
    for path in sorted((old.differentiable - new.differentiable) & new.outputs.keys()):
        line = f"{_label(path)} requires no gradient; it did"
        found.append(Difference("gradient", path, line))
    return found + _of_gradients(new, old, call, tolerance)


def _is_output(path: str) -> bool:
    return path == OUTPUT or path.startswith((f"{OUTPUT}[", f"{OUTPUT}."))


def _label(path: str) -> str:
    return "the output" if path == OUTPUT else path if _is_output(path) else f"`{path}`"


def _of_structure(new: CallResult, old: CallResult) -> list[Difference]:
    for path, was in old.forms.items():
        if _is_output(path) and (form := new.forms.get(path, was)) != was:
            return [Difference("shape", path, f"{_label(path)} is a {form}; it was a {was}")]
    for path in old.outputs | new.outputs:
        if (path in old.outputs) != (path in new.outputs):
            what = "is missing" if path in old.outputs else "is new"
            if isinstance((old.outputs | new.outputs)[path], Tensor) or "." not in path:
                return [Difference("shape", path, f"{_label(path)} {what}")]
    return []


def _of_values(
    new: dict[str, Any], old: dict[str, Any], side: Any, tolerance: Tolerance | None
) -> list[Difference]:
    found = []
    for path, was in old.items():
        now = new.get(path, was)
        if isinstance(was, Tensor) or isinstance(now, Tensor) or isinstance(was, float):
            kind = difference_between(now, was, tolerance)
        else:
            kind = None if equal(now, was) else "values"
        if kind:
            results = Result(_label(path), now), Result(_label(path), was)
            symptom = Symptom(kind, Slot(side, path), *results)
            in_numbers = kind in ("values", "nonfinite") and isinstance(was, (Tensor, float))
            found.append(Difference(symptom.kind, path, symptom.describe(), now, was, in_numbers))
    return found


def _of_gradients(
    new: CallResult, old: CallResult, call: RealCall, tolerance: Tolerance | None
) -> list[Difference]:
    if new.backward_error and old.gradients is not None:
        line = f"the compiled backward pass raises {new.backward_error}, and eager's does not"
        return [Difference("gradient", "", line)]
    if new.gradients is None or old.gradients is None:
        return []
    found = []
    for path in old.gradients | new.gradients:
        now, was = new.gradients.get(path), old.gradients.get(path)
        if now is None and not call.tap.has_all:
            continue
        now = torch.zeros_like(old.gradients[path]) if now is None else now
        was = torch.zeros_like(now) if was is None else was
        if kind := difference_between(now, was, tolerance):
            label = f"the gradient of `{path}`"
            symptom = Symptom(kind, Slot("output", path), Result(label, now), Result(label, was))
            in_numbers = kind in ("values", "nonfinite")
            found.append(Difference("gradient", path, symptom.describe(), now, was, in_numbers))
    return found


def _as_run(result: CallResult, call: RealCall) -> Run:
    """Only arguments count among the state: a cache may hold an output, or a copy of it."""
    results = {Slot("output", p): Result(_label(p), v) for p, v in result.outputs.items()}
    for path in call.saved.before.keys() & result.state.keys():
        if call.saved.is_argument(path):
            results[Slot("input", path)] = Result(f"input `{path}`", result.state[path])
    return Run({}, dict(sorted(results.items(), key=lambda item: item[0].kind == "output")))
