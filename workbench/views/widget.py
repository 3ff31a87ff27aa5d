"""The workbench as an anywidget. Only the pass list and the selection are synced."""

import uuid
from typing import Any

import anywidget
import traitlets

from workbench.errors import WorkbenchError, summarize
from workbench.views import assets
from workbench.views.model.controller import ACTIONS


class Workbench(anywidget.AnyWidget):
    """The ipywidget that shows a lowering, or the proxy of an isolated one."""

    _esm = assets.script("kernel.js") + "export default entry.default;"

    overview = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    static_class = traitlets.Unicode().tag(sync=True)

    def __init__(self, lowering: Any) -> None:
        self._guard, self._controller, self._revision = lowering._lock, lowering._controller(), 0
        self._stamp, overview, selection = self._controller.state("")
        super().__init__(
            overview=(overview or {}) | {"revision": 0},
            selection=selection,
            static_class=f"aten-workbench-{uuid.uuid4().hex}",
        )
        self.observe(self._follow_browser, "selection")
        self.on_msg(self._reply)

    def follow_lowering(self) -> None:
        with self._guard, self.hold_sync():
            self._stamp, overview, selection = self._controller.state(self._stamp)
            if overview is not None:
                self._revision += 1
                self.overview = overview | {"revision": self._revision}
            self.selection = selection

    def _follow_browser(self, change: Any) -> None:
        with self._guard:
            self._controller.choose(change.new.get("stage"), change.new.get("node"))

    def _reply(self, _: object, message: dict[str, Any], buffers: object) -> None:
        reply: dict[str, Any]
        try:
            with self._guard:
                reply = {"answer": self._answer(message)}
        except WorkbenchError as error:
            reply = {"error": str(error)}
        except Exception as error:  # Raised here, it would reach no one and the view would wait.
            reply = {"error": summarize(error)}
        self.send({"id": message.get("id"), **reply})

    def _answer(self, message: dict[str, Any]) -> Any:
        if message["revision"] != self._revision:
            raise WorkbenchError("the pipeline has changed since", "try again")
        kind = message["kind"]
        handle = (
            self._controller.act if kind in ACTIONS and kind != "save" else self._controller.ask
        )
        return handle(kind, message["parameters"])
