"""From Graphviz source to a picture or to coordinates, in another process.

pygraphviz holds the GIL and cannot be interrupted, so it does not run in the kernel.
"""

import shutil
import subprocess
import sys

_PYGRAPHVIZ = (
    "import sys, pygraphviz;"
    "graph = pygraphviz.AGraph(string=sys.stdin.buffer.read().decode());"
    "sys.stdout.buffer.write(graph.draw(format=sys.argv[1], prog='dot'))"
)
_SECONDS = 20


class LayoutError(Exception):
    """A failure to draw a picture. The message says what to do about it."""


def to_svg(source: str) -> str:
    svg = render(source, "svg", _SECONDS)
    return svg[svg.index("<svg") :]


def render(source: str, form: str, seconds: float) -> str:
    """Graphviz's output in one of its text formats."""
    commands = [[dot, f"-T{form}"]] if (dot := shutil.which("dot")) else []
    data = source.encode(errors="backslashreplace")
    problem = (
        "Graphviz is needed for the picture: install it with `apt install graphviz`, "
        "`brew install graphviz` or `conda install graphviz`."
    )
    for command in [*commands, [sys.executable, "-c", _PYGRAPHVIZ, form]]:
        try:
            done = subprocess.run(
                command, input=data, capture_output=True, timeout=seconds, check=True
            )
        except subprocess.TimeoutExpired:
            raise LayoutError(f"Graphviz took over {seconds} s to lay the picture out.") from None
        except (OSError, subprocess.CalledProcessError):
            if command in commands:
                problem = f"Graphviz (`{dot}`) failed to lay the picture out."
            continue
        if (output := done.stdout.decode()).rstrip().endswith(("</svg>", "}")):
            return output
    raise LayoutError(problem)
