"""The rule for which of many calls of compiled code are checked."""

from collections.abc import Callable, Hashable

_MOST_FORMS = 32


class CallSample:
    """It takes the first calls, each with arguments of a new form, and every power of two."""

    def __init__(self, first: int) -> None:
        self._first, self._forms = first, set[Hashable]()

    def takes(self, number: int, form: Callable[[], Hashable]) -> bool:
        """`form` describes the arguments. It is no longer asked once many forms have been seen."""
        known = len(self._forms)
        if known < _MOST_FORMS:
            self._forms.add(form())
        return len(self._forms) > known or number <= self._first or number.bit_count() == 1
