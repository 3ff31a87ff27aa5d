"""A progress bar that appears only when work takes long."""

import sys
import threading
import time
from typing import Any

_PATIENCE = 1.5  # Seconds.
_TIMED = "{l_bar}{bar}| {n:.0f}/{total:g} s{postfix}"


class Progress:
    """A tqdm bar over passes and nodes, or nothing where no one watches."""

    def __init__(self, wanted: bool | None, total: int, seconds: float | None = None) -> None:
        """With `seconds`, the bar fills with time, however many steps there are."""
        interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
        form = {"total": seconds, "bar_format": _TIMED} if seconds else {"total": total}
        is_shown = interactive if wanted is None else wanted
        self._bar = _make_bar(wanted, form) if is_shown else None
        self._seconds, self._started = seconds, time.monotonic()
        self._label, self._nodes, self._shown = "", 0, 0.0
        # Tracing reports nothing while it works, so something else must bring the bar up.
        self._timer = threading.Timer(_PATIENCE + 0.1, self._refresh)

    def __enter__(self) -> "Progress":
        if self._bar is not None:
            self._timer.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._timer.cancel()
        if self._bar is not None:
            self._bar.close()

    def begin(self, label: str) -> None:
        self._label, self._nodes = label, 0
        self._refresh()

    def tick(self) -> None:
        self._nodes += 1
        if self._bar is not None and time.monotonic() - self._shown > 0.2:
            self._refresh()

    def end(self, counts: str = "") -> None:
        if self._bar is not None:
            if counts:
                self._bar.set_postfix_str(counts, refresh=False)
            if self._seconds:
                self._bar.update(min(time.monotonic() - self._started, self._seconds) - self._bar.n)
            else:
                self._bar.total = max(self._bar.total or 0, self._bar.n + 1)
                self._bar.update()

    def _refresh(self) -> None:
        if self._bar is not None:
            self._shown = time.monotonic()
            self._bar.set_description_str(self._label, refresh=False)
            self._bar.set_postfix_str(f"{self._nodes} nodes" if self._nodes else "", refresh=False)
            self._bar.update(0)


class _CellOutput:
    """A file that shows its last line in a cell. A widget would leave "model not found" behind."""

    encoding = "utf-8"

    def __init__(self) -> None:
        self._handle: Any = None

    def write(self, text: str) -> None:
        from IPython.display import display

        bundle = {"text/plain": line} if (line := text.strip()) else {}
        if self._handle:
            self._handle.update(bundle, raw=True)
        elif bundle:
            self._handle = display(bundle, raw=True, display_id=True)

    def flush(self) -> None:
        pass


def _make_bar(wanted: bool | None, form: dict[str, Any]) -> Any:
    try:
        from tqdm import tqdm
    except ImportError:  # A machine with torch and pandas alone.
        return None
    shell = ipython.get_ipython() if (ipython := sys.modules.get("IPython")) else None
    file: Any = _CellOutput() if hasattr(shell, "kernel") else None
    delay = 0 if wanted else _PATIENCE
    return tqdm(unit="step", leave=False, miniters=0, delay=delay, file=file, **form)
