"""The front end's files, for the widget and for the HTML file."""

import json
from functools import cache
from pathlib import Path

_FOLDER = Path(__file__).parent / "frontend"
_UNLINKED = ("link.js", "kernel.js")


def _read(name: str) -> str:
    return (_FOLDER / name).read_text(encoding="utf-8")


@cache
def sources() -> dict[str, str]:
    """The text of each module and style sheet, which link.js joins in the browser."""
    files = sorted([*_FOLDER.glob("*.js"), *_FOLDER.glob("*.css")])
    return {file.name: _read(file.name) for file in files if file.name not in _UNLINKED}


def widget_script() -> str:
    """anywidget gives a module 2 s to start, so this one is small and fetches `sources` later."""
    return "\n".join(map(_read, _UNLINKED))


def file_script() -> str:
    # With `<` escaped, no source text can end the script element that holds it.
    table = json.dumps(sources()).replace("<", "\\u003c")
    return f'{_read("link.js")}\nawait (await import(link({table}, "file.js"))).start();'
