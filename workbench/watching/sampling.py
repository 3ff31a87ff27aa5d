"""The rules for which of many calls of compiled code are checked."""

from collections.abc import Callable, Hashable

from torch import Tensor

from workbench import _torch
from workbench.recording.hooks.reachable import ReachableState

_MOST_FORMS = 32


class CallSample:
    """A sample of calls: the first few, each with new kinds of arguments, and powers of two."""

    def __init__(self, first: int) -> None:
        self._first, self._forms = first, set[Hashable]()

    def takes(self, number: int, form: Callable[[], Hashable]) -> bool:
        """Whether to check call `number`. `form` describes its arguments."""
        known = len(self._forms)
        if known < _MOST_FORMS:
            self._forms.add(form())
        return len(self._forms) > known or number <= self._first or number.bit_count() == 1


class StateChanges:
    """The plain Python values that a function reaches, and which of them have changed so far."""

    _MOST = 4

    def __init__(self) -> None:
        self._first: dict[Hashable, str] | None = None
        self._changed, self._count = set[Hashable](), 0

    def has_news(self, *objects: object) -> bool:
        """Whether one of them differs from the first call's for the first time."""
        with _torch.unobserved():
            state = ReachableState({"": objects})
        now: dict[Hashable, str] = {("form", path): form for path, form in state.forms.items()}
        now |= {p: repr(leaf) for p, leaf in state.leaves.items() if not isinstance(leaf, Tensor)}
        self._first = now if self._first is None else self._first
        changed = {path for path, _ in now.items() ^ self._first.items()}
        if changed <= self._changed or self._count >= self._MOST:
            return False
        self._changed |= changed
        self._count += 1
        return True
