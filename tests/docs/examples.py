"""Running the examples of a page of the manual, in order, as one script.

| Block | What happens |
|---|---|
| `python` | It runs, and so does each test that it defines. With `>>>` it is a doctest. |
| `python title="name.py"` | It becomes that file. |
| `text`, straight after `python` | That is what the code prints. `...` stands for any text. |
| `console`, in a guide | The `workbench` command runs, and prints what follows it. |

Guides and the README stand alone. A reference page may use the names of `GIVEN`.
"""

import contextlib
import doctest
import io
import re
import shlex
import sys
from pathlib import Path

import torch

from workbench import cli

ROOT = Path(__file__).parents[2]
PAGES = sorted(path.relative_to(ROOT).as_posix() for path in ROOT.glob("docs/**/*.md"))
# Too slow for CI, where other tests cover their features. `benchmarks.doc_examples` runs them.
SLOW = ("ci", "investigating", "ranks")
SLOW += ("integrations/aot_inductor", "integrations/backends")
SLOW = tuple(f"docs/{name}.md" for name in SLOW)
GIVEN = """
import torch
import workbench as wb
from workbench import examples

model, args = examples.tiny_transformer(1)
other_args = (args[0].flip(1),)
passes = examples.PIPELINE
PASSES = [my_pass := wb.passes.eliminate_dead_code]
"""
GIVEN_TO = {"docs/file-format.md": "wb.debug(model, args, passes).save('bug.wb')"}
GIVEN_TO["docs/integrations/openvino.md"] = "import sys; sys.modules['openvino_telemetry'] = None"
_BLOCK = re.compile(
    r"^```(\w+)(?: title=\"(.*?)\")?\n(.*?)^```\n(?:\n```text\n(.*?)^```\n)?", re.M | re.S
)
_FLAGS = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE


def has_examples(page):
    return "```py" in (ROOT / page).read_text()


def _printed(work):
    with contextlib.redirect_stdout(io.StringIO()) as out:
        work()
    return out.getvalue()


def _require_output(printed, shown):
    assert doctest.OutputChecker().check_output(shown, printed, _FLAGS), f"it printed:\n{printed}"


def _run_python(code, names, file):
    """From a file, since findings and repros quote source lines."""
    known = set(names)
    file.write_text(code)
    exec(compile(code, str(file), "exec"), names)
    for name in sorted(names.keys() - known):
        if name.startswith("test_"):
            names[name]()


def _run_doctest(code, names, page):
    test = doctest.DocTestParser().get_doctest(code, names, page, page, 0)
    assert not doctest.DocTestRunner(optionflags=_FLAGS).run(test).failed


def _run_command(block):
    line, _, shown = block.partition("\n")
    words = shlex.split(line.removeprefix("$ workbench "))
    _require_output(_printed(lambda: cli.main(words)), shown)


def run_page(page, folder):
    is_reference = not page.startswith(("docs/guides", "README"))
    names = {"__name__": "example"}
    with contextlib.chdir(folder), contextlib.ExitStack() as stack, torch.random.fork_rng():
        sys.path.insert(0, str(folder))
        stack.callback(sys.path.remove, str(folder))
        stack.callback(lambda: [sys.modules.pop(file.stem, 0) for file in folder.glob("*.py")])
        if is_reference:
            exec(GIVEN + GIVEN_TO.get(page, ""), names)
        for number, block in enumerate(_BLOCK.finditer((ROOT / page).read_text())):
            kind, title, code, shown = block.groups()
            assert kind != "py", "an example is a `python` block, and must run"
            if kind == "console" and not is_reference:
                _run_command(code)
            elif title:
                (folder / title).write_text(code)
            elif kind == "python" and code.startswith(">>>"):
                _run_doctest(code, names, page)
            elif kind == "python":
                file = folder / f"example_{number}.py"
                printed = _printed(lambda: _run_python(code, names, file))  # noqa: B023
                if shown:
                    _require_output(printed, shown)
