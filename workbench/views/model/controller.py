"""All that the widget asks of a lowering, in plain data, so that the two can live apart."""

import uuid
from typing import Any, Protocol

from workbench.views.model.queries import Answers
from workbench.views.model.overview import overview
from workbench.views.model.remedies import REMEDIES, Investigated, Remedies
from workbench.views.snapshot import Selection, Snapshot

ACTIONS = ("step", "resume", "undo", "enable", "disable", "move", *REMEDIES)


class Subject(Investigated, Protocol):
    """What a controller needs of a lowering, besides the methods that `ACTIONS` names."""

    _progress: bool | None

    @property
    def selection(self) -> Selection: ...
    def select(self, stage: str, node: str | None = None) -> None: ...


class Controller:
    """The widget's way to one lowering: it answers questions, and carries out actions."""

    def __init__(self, lowering: Subject) -> None:
        self._lowering = lowering
        self._lay_out(lowering._view.snapshot)

    def _lay_out(self, snapshot: Snapshot) -> None:
        self._answers, self._remedies = Answers(snapshot), Remedies(self._lowering, snapshot)
        self._stamp = uuid.uuid4().hex

    def _catch_up(self) -> None:
        snapshot = self._lowering._view.snapshot
        if not snapshot.same_as(self._answers.snapshot):
            self._lay_out(snapshot)

    def state(self, known: str) -> tuple[str, dict[str, Any] | None, dict[str, Any]]:
        """A stamp, the overview unless the stamp is the `known` one, and the selection."""
        self._catch_up()
        shown = None if known == self._stamp else overview(self._answers.snapshot)
        return self._stamp, shown, self._lowering.selection._asdict()

    def choose(self, stage: str, node: str | None) -> None:
        self._catch_up()
        chosen = Selection(stage, node)
        # A click may have been made on a stage that has gone since.
        if chosen != self._lowering.selection and self._answers.snapshot.holds(chosen):
            self._lowering.select(*chosen)

    def ask(self, kind: str, parameters: dict[str, Any]) -> Any:
        """Whatever leaves the lowering as it is."""
        self._catch_up()
        return (
            self.act(kind, parameters) if kind in ACTIONS else self._answers.ask(kind, parameters)
        )

    def act(self, kind: str, parameters: dict[str, Any]) -> Any:
        self._catch_up()
        # A progress bar would have no cell to appear in.
        progress, self._lowering._progress = self._lowering._progress, False
        try:
            if kind in REMEDIES:
                return getattr(self._remedies, kind)(**parameters)
            getattr(self._lowering, kind)(**parameters)
        finally:
            self._lowering._progress = progress
        return None
