"""What IPython is given when a lowering is displayed."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from workbench.errors import WorkbenchError

if TYPE_CHECKING:
    from workbench.views.widget import Workbench

_WIDGET_VIEW = "application/vnd.jupyter.widget-view+json"


def widget_of(lowering: Any) -> "Workbench":
    try:
        from workbench.views.widget import Workbench
    except ImportError as error:
        raise WorkbenchError(
            f"the interactive view needs {error.name}", "pip install anywidget"
        ) from error
    return Workbench(lowering)


def show(plain: str, static_html: Callable[[], str], live_widget: Callable[[], Any]) -> None:
    """Two outputs: the widget, and a static view that the widget hides once a kernel answers it.

    In one bundle, a reopened notebook would choose the dead widget and show nothing.
    """
    from IPython.core.getipython import get_ipython
    from IPython.display import display

    if getattr(get_ipython(), "kernel", None) is None:
        display({"text/plain": plain}, raw=True)
        return
    html = static_html()
    try:
        widget = live_widget()
    except WorkbenchError:  # anywidget is not installed, and the static view says it all.
        pass
    else:
        view = {"version_major": 2, "version_minor": 0, "model_id": widget.model_id}
        display({_WIDGET_VIEW: view, "text/plain": ""}, raw=True)
        html = f'<div class="{widget.static_class}">{html}</div>'
    display({"text/plain": plain, "text/html": html}, raw=True)
