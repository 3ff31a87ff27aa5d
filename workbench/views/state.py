"""What a lowering's views show: the selection, and the input whose run is on screen."""

import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from workbench.results.probe import Probe
from workbench.views import display
from workbench.views.snapshot import LoweringSnapshot, Selection

if TYPE_CHECKING:
    from workbench.views.widget import Workbench


class ViewState:
    """The state that all views of one lowering share."""

    def __init__(self, lowering: Any) -> None:
        self._lowering: Any = weakref.ref(lowering)  # A cycle would hold on to its tensors.
        self._selection: Selection | None = None
        self._viewed: tuple[Probe, LoweringSnapshot] | None = None  # In place of the example's run.
        self._widget: Workbench | None = None

    @property
    def widget(self) -> "Workbench":
        if self._widget is None or self._widget.comm is None:
            self._widget = display.widget_of(self._lowering())
        return self._widget

    @property
    def snapshot(self) -> LoweringSnapshot:
        own = self._lowering()._snapshot()
        if self._viewed is None:
            return own
        probe, other = self._viewed
        rows = [row for row in own.passes if (row.stage or 0) < len(other.stages)]
        return replace(other, passes=tuple(rows), probe=probe)

    @property
    def selection(self) -> Selection:
        snapshot, chosen = self.snapshot, self._selection
        return chosen if chosen and snapshot.holds(chosen) else snapshot.opening

    def select(self, selection: Selection) -> None:
        self._selection = selection
        self._notify()

    def show_run_on(self, probe: Probe | None) -> None:
        """With None, show the run on the example."""
        self._viewed = (probe, self._lowering().on(probe)._snapshot()) if probe else None
        self._notify()

    def after_edit(self) -> None:
        self._viewed = None
        self._notify()

    def _notify(self) -> None:
        if self._selection and not self.snapshot.holds(self._selection):
            self._selection = None
        if self._widget is not None:
            self._widget.follow_lowering()
