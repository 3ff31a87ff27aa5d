"""From Graphviz source to SVG, in another process.

pygraphviz holds the GIL and cannot be interrupted, so it does not run in the kernel.
"""

import shutil
import subprocess
import sys

_PYGRAPHVIZ = (
    "import sys, pygraphviz;"
    "graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode());"
    "sys.stdout.buffer.write(graph.draw(format='svg', prog='dot'))"
)
_SECONDS = 20


class LayoutError(Exception):
    """No picture could be drawn. The message says what to do about it."""


def to_svg(source: str) -> str:
    commands = [[dot, "-Tsvg"]] if (dot := shutil.which("dot")) else []
    for command in [*commands, [sys.executable, "-c", _PYGRAPHVIZ]]:
        try:
            done = subprocess.run(
                command, input=source.encode(), capture_output=True, timeout=_SECONDS, check=True
            )
        except subprocess.TimeoutExpired:
            raise LayoutError(f"Graphviz took over {_SECONDS} s to lay the picture out.") from None
        except (OSError, subprocess.CalledProcessError):
            continue
        svg = done.stdout.decode()
        if "<svg" in svg:
            return svg[svg.index("<svg") :]
    raise LayoutError(
        "Graphviz is needed for the picture: install it with `apt install graphviz`, "
        "`brew install graphviz` or `conda install graphviz`."
    )
