"""What IPython is given when a lowering, or a list of them, is displayed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError
from workbench.views.text import printable

if TYPE_CHECKING:
    from workbench.views.pages.widget import Workbench

Bundle = dict[str, str]


def widget_of(subject: Any) -> "Workbench":
    try:
        from workbench.views.pages.widget import Workbench
    except ImportError as error:
        raise WorkbenchError(
            f"the interactive view needs {error.name}", "pip install anywidget"
        ) from error
    return Workbench(subject)


def static_view(subject: Any) -> Bundle:
    """Of a recording, the table of its lowerings and the one that matters most."""
    if not isinstance(subject, list):
        return {"text/plain": printable(repr(subject)), "text/html": subject._repr_html_()}
    overview = subject._overview()  # type: ignore[attr-defined]
    first = subject[overview.opening]._repr_html_() if subject else ""
    return {"text/plain": printable(repr(subject)), "text/html": printable(overview.html()) + first}


def show_lowering(lowering: Any) -> None:
    _show(lowering, lambda: lowering.widget)


def show_recording(recording: Any) -> None:
    """One workbench, with a chooser."""
    _show(recording, (lambda: widget_of(recording)) if recording else None)


def _show(subject: Any, live_widget: "Callable[[], Workbench] | None") -> None:
    """Two outputs: the widget, and a static view that the widget hides once a kernel answers it.

    In one bundle, a reopened notebook would choose the dead widget and show nothing.
    """
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    if getattr(get_ipython(), "kernel", None) is None:
        display({"text/plain": printable(repr(subject))}, raw=True)
        return
    try:
        widget = live_widget() if live_widget else None
    except WorkbenchError:  # anywidget is not installed, and the static view says it all.
        widget = None
    if widget is None:
        display(static_view(subject), raw=True)
    else:
        widget.show()
