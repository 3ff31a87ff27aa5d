"""A finding that a notebook displays with its pictures."""

from dataclasses import fields
from typing import Any

from workbench.lineage.changes import Changes
from workbench.results.finding import Finding
from workbench.views import notebook


def _values(finding: Finding) -> tuple[Any, ...]:
    return tuple(getattr(finding, field.name) for field in fields(finding))


class ShownFinding(Finding):
    """A finding with the graphs for its pictures. A copy or a pickle is the plain finding."""

    _changes: Changes | None = None

    @classmethod
    def of(cls, finding: Finding, changes: Changes) -> "ShownFinding":
        shown = cls(*_values(finding))
        object.__setattr__(shown, "_changes", changes)
        return shown

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Finding) and Finding(*_values(self)) == Finding(*_values(other))

    __hash__ = Finding.__hash__

    def __reduce__(self) -> tuple[Any, ...]:
        return Finding, _values(self)

    def _repr_html_(self) -> str | None:
        return notebook.finding_html(self, self._changes) if self._changes else None
