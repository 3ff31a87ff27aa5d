"""The workbench as an anywidget. Only the pass list and the selection are synced."""

import uuid
from contextlib import AbstractContextManager
from typing import Any, Protocol

import anywidget
import traitlets

from workbench.core.errors import WorkbenchError, summarize
from workbench.views import assets
from workbench.views.model.answers import Answers
from workbench.views.model.overview import overview
from workbench.views.model.remedies import REMEDIES, Investigated, Remedies
from workbench.views.model.snapshot import Selection, Snapshot

_ACTIONS = ("step", "resume", "undo", "enable", "disable", "move")


class Subject(Investigated, Protocol):
    """What the widget needs of a lowering, besides the methods that `_ACTIONS` names."""

    _progress: bool | None

    @property
    def _lock(self) -> AbstractContextManager[Any]: ...
    @property
    def selection(self) -> Selection: ...
    def select(self, stage: str, node: str | None = None) -> None: ...
    def _shown_snapshot(self) -> Snapshot: ...


class Workbench(anywidget.AnyWidget):
    _esm = assets.script("kernel.js") + "export default entry.default;"

    overview = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    static_class = traitlets.Unicode().tag(sync=True)

    def __init__(self, lowering: Subject) -> None:
        self._lowering, self._revision = lowering, 0
        self._answers = Answers(lowering._shown_snapshot())
        self._remedies = Remedies(lowering, self._answers.snapshot)
        super().__init__(
            overview=overview(self._answers.snapshot) | {"revision": 0},
            selection=lowering.selection._asdict(),
            static_class=f"aten-workbench-{uuid.uuid4().hex}",
        )
        self.observe(self._follow_browser, "selection")
        self.on_msg(self._reply)

    def follow_lowering(self) -> None:
        with self._lowering._lock, self.hold_sync():
            snapshot = self._lowering._shown_snapshot()
            if not snapshot.same_as(self._answers.snapshot):
                self._answers, self._revision = Answers(snapshot), self._revision + 1
                self._remedies = Remedies(self._lowering, snapshot)
                self.overview = overview(snapshot) | {"revision": self._revision}
            self.selection = self._lowering.selection._asdict()

    def _follow_browser(self, change: Any) -> None:
        chosen = Selection(change.new.get("stage"), change.new.get("node"))
        with self._lowering._lock:
            # A click may have been made on a stage that has gone since.
            if chosen != self._lowering.selection and self._answers.snapshot.holds(chosen):
                self._lowering.select(*chosen)

    def _reply(self, _: object, message: dict[str, Any], buffers: object) -> None:
        reply: dict[str, Any]
        try:
            with self._lowering._lock:
                reply = {"answer": self._answer(message)}
        except WorkbenchError as error:
            reply = {"error": str(error)}
        except Exception as error:  # Raised here, it would reach no one and the view would wait.
            reply = {"error": summarize(error)}
        self.send({"id": message.get("id"), **reply})

    def _answer(self, message: dict[str, Any]) -> Any:
        kind, parameters = message["kind"], message["parameters"]
        if message["revision"] != self._revision:
            raise WorkbenchError("the pipeline has changed since", "try again")
        if kind not in (*_ACTIONS, *REMEDIES):
            return self._answers.ask(kind, parameters)
        # A progress bar would have no cell to appear in.
        progress, self._lowering._progress = self._lowering._progress, False
        try:
            if kind in REMEDIES:
                return getattr(self._remedies, kind)(**parameters)
            getattr(self._lowering, kind)(**parameters)
        finally:
            self._lowering._progress = progress
        return None
