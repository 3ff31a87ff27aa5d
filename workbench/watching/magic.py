"""`%%watch`: `watch` around a notebook's cell."""

import ast
from types import CodeType
from typing import TYPE_CHECKING, Any

from workbench.api.objects.recording import Recording
from workbench.errors import WorkbenchError, raise_if_ours
from workbench.watching.watch import watch

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

_USAGE = "write a name for the recording, options, or both: %%watch recording tolerance=1e-3"


def _parse(line: str, names: dict[str, Any]) -> tuple[str | None, dict[str, Any]]:
    words = line.replace(", ", ",").split()
    name = words.pop(0) if words and words[0].isidentifier() else None
    try:
        call: Any = ast.parse(f"f({','.join(word.strip(',') for word in words)})", mode="eval").body
        if call.args:
            raise SyntaxError("an option has no name")
        values = {k.arg: compile(ast.Expression(k.value), "%%watch", "eval") for k in call.keywords}
        return name, {key: eval(code, names) for key, code in values.items()}
    except (SyntaxError, NameError) as error:
        raise WorkbenchError(f"cannot read `%%watch {line}`: {error}", _USAGE) from None


def _compiled(shell: Any, line: str, cell: str) -> list[CodeType]:
    """The cell under its own number and lines. The code shows the value of a last expression.

    A nested `run_cell` would take the next cell's number, and keep exceptions from Run All.
    """
    skipped = len(cell) - len(cell.lstrip())  # IPython drops blank lines at the start.
    source = (
        f"# %%watch {line}\n" + "\n" * cell.count("\n", 0, skipped) + shell.transform_cell(cell)
    )
    path = shell.compile.cache(source, shell.displayhook.prompt_count)
    body = shell.transform_ast(shell.compile.ast_parse(source, path)).body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    parts = {"exec": ast.Module(body, []), "single": ast.Interactive(last)}
    return [shell.compile(tree, path, mode) for mode, tree in parts.items()]


def load_ipython_extension(shell: "InteractiveShell") -> None:
    """What `%load_ext workbench` calls."""

    def watch_cell(line: str, cell: str) -> Recording:
        """Run the cell inside `wb.watch`, and show the recording.

        `%%watch NAME` also keeps it under that name. Options follow, as in `tolerance=1e-3`.
        """
        __tracebackhide__ = True
        name, options = _parse(line, shell.user_ns)
        codes, block, recording = _compiled(shell, line, cell), watch(**options), Recording()
        try:
            with block as recording:
                shell.user_ns.update({name: recording} if name else {})
                for code in codes:
                    exec(code, shell.user_global_ns, shell.user_ns)
        except Exception as error:
            raise_if_ours(error)
            if recording:  # What was compiled before the exception may explain it.
                recording._ipython_display_()
            raise
        return recording

    shell.register_magic_function(watch_cell, "cell", "watch")
