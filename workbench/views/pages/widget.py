"""The workbench as an anywidget. Only the overview and the selection are synced."""

import json
import uuid
from functools import partial
from typing import Any

import anywidget
import traitlets
from IPython.display import display, update_display

from workbench.errors import WorkbenchError, summarize
from workbench.views import assets
from workbench.views.model.controller import ACTIONS, Controller
from workbench.views.pages.display import Bundle, static_view

# The rule hides the widget's output until it is live, and with it JupyterLab's "model not found".
_STATIC = """<div class="{key}" data-edition="{edition}"><style>
.jp-OutputArea-child:has(+ .jp-OutputArea-child .{key}):not(:has([data-workbench])) {{
  display: none;
}}</style><p style="margin:0;font-size:12px;opacity:0.7">This is the static view. The interactive
workbench takes its place when the kernel is free. If it does not, or a widget error shows above,
run the notebook again up to this cell.</p>{html}</div>"""


def _sendable(data: Any) -> Any:
    """Jupyter cannot encode a lone surrogate, which an exception's text may hold."""
    return json.loads(json.dumps(data, ensure_ascii=False).encode(errors="replace"))


class Workbench(anywidget.AnyWidget):
    """The ipywidget that shows a lowering, the proxy of an isolated one, or a recording."""

    _esm = assets.widget_script()

    overview = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    key = traitlets.Unicode().tag(sync=True)  # The model's id, and the class of the static views.
    edition = traitlets.Int().tag(sync=True)  # Goes up when the static views are rewritten.

    def __init__(self, subject: Any) -> None:
        self._subject, self._is_displayed = subject, False
        self._recording = subject if isinstance(subject, list) else None
        self._lowerings = [subject] if self._recording is None else list(subject)
        self._chosen = 0 if self._recording is None else subject._overview().opening
        self._controllers: dict[int, Controller] = {}
        self._stamps: dict[int, str] = {}
        self._revision = 0
        key = f"aten-workbench-{uuid.uuid4().hex}"
        overview, selection = self._state(self._chosen, "")
        super().__init__(
            model_id=key, key=key, overview=self._completed(overview or {}), selection=selection
        )
        self.observe(self._follow_browser, "selection")
        self.on_msg(self._reply)
        for position, lowering in enumerate(self._lowerings if self._recording else ()):
            lowering._follow(partial(self._follow_member, position))

    def show(self) -> None:
        """Display the widget, and a static view that is rewritten after every edit."""
        data, metadata = self._repr_mimebundle_() or ({}, {})  # Colab needs the metadata.
        display(data | {"text/plain": ""}, metadata=metadata, raw=True)
        display(self._static(), raw=True, display_id=self.key)
        self._is_displayed = True

    def _static(self) -> Bundle:
        view = static_view(self._subject)
        html = _STATIC.format(key=self.key, edition=self.edition, html=view["text/html"])
        return view | {"text/html": html}

    def _controller(self, position: int) -> Controller:
        if position not in self._controllers:
            self._controllers[position] = self._lowerings[position]._controller()
        return self._controllers[position]

    def _state(self, position: int, known: str) -> tuple[dict[str, Any] | None, dict[str, Any]]:
        self._stamps[position], overview, selection = self._controller(position).state(known)
        return overview, _sendable(selection)

    def _completed(self, overview: dict[str, Any]) -> dict[str, Any]:
        overview = overview | {"revision": self._revision}
        if self._recording is not None:
            whole = self._subject._overview()
            overview["chooser"] = {
                "chosen": self._chosen,
                "outcome": whole.outcome,
                "closing": whole.closing(with_index=False),
                "rows": [[row.title, row.outcome, row.line] for row in whole.rows],
                "source": whole.source,
            }
        return _sendable(overview)

    def follow_lowering(self) -> None:
        self._follow_member(self._chosen)

    def _follow_member(self, position: int) -> None:
        with self._lowerings[position]._lock, self.hold_sync():
            overview, selection = self._state(position, self._stamps.get(position, ""))
            if overview is not None and self._is_displayed:
                self.edition += 1
                update_display(self._static(), raw=True, display_id=self.key)
            if position == self._chosen:
                self._publish(overview, selection)
            elif overview is not None:
                self._publish(self.overview, self.selection)  # The chooser has changed.

    def _publish(self, overview: dict[str, Any] | None, selection: dict[str, Any]) -> None:
        if overview is not None:
            self._revision += 1
            self.overview = self._completed(overview)
        self.selection = selection

    def _follow_browser(self, change: Any) -> None:
        with self._lowerings[self._chosen]._lock:
            self._controller(self._chosen).choose(change.new.get("stage"), change.new.get("node"))

    def _reply(self, _: object, message: dict[str, Any], buffers: object) -> None:
        reply: dict[str, Any]
        try:
            with self._lowerings[self._chosen]._lock:
                reply = {
                    "answer": self._answer(
                        message["kind"], message["parameters"], message["revision"]
                    )
                }
        except WorkbenchError as error:
            reply = {"error": str(error)}
        except KeyboardInterrupt:
            reply = {"error": "Interrupted. The stages that were finished are kept."}
        except Exception as error:  # Raised here, it would reach no one and the view would wait.
            reply = {"error": summarize(error)}
        self.send(_sendable({"id": message.get("id"), **reply}))

    def _answer(self, kind: str, parameters: dict[str, Any], revision: int) -> Any:
        if kind == "start":
            if parameters["missed"]:
                self.send_state(["overview", "selection", "edition"])
            return assets.sources()
        if kind == "static":
            return self._static()
        if revision != self._revision:
            raise WorkbenchError("the pipeline has changed since", "try again")
        if kind == "choose":
            self._chosen = range(len(self._lowerings))[parameters["position"]]
            with self.hold_sync():
                return self._publish(*self._state(self._chosen, ""))
        controller = self._controller(self._chosen)
        is_edit = kind in ACTIONS and kind != "save"
        return (controller.act if is_edit else controller.ask)(kind, parameters)
