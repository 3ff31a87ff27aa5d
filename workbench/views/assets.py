"""The front end's files as one ES module, for the widget and for the HTML file."""

import json
from pathlib import Path

_FOLDER = Path(__file__).parent / "frontend"


def script(entry: str) -> str:
    """Source text that leaves the exports of the file `entry` in the constant `entry`."""
    files = sorted([*_FOLDER.glob("*.js"), *_FOLDER.glob("*.css")])
    sources = {file.name: file.read_text(encoding="utf-8") for file in files}
    linker = sources.pop("link.js")
    # With `<` escaped, no source text can end the script element that holds it.
    table = json.dumps(sources).replace("<", "\\u003c")
    return f"{linker}\nconst entry = await import(link({table}, {json.dumps(entry)}));\n"
