"""`%%watch`: `watch` around a notebook's cell."""

import ast
from typing import Any

from workbench.api.objects.recording import Recording
from workbench.errors import WorkbenchError
from workbench.watching.watch import watch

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


def load_ipython_extension(shell: Any) -> None:
    """What `%load_ext workbench` calls."""

    def watch_cell(line: str, cell: str) -> Recording:
        """Run the cell inside `wb.watch`, and show the recording.

        `%%watch NAME` also keeps it under that name. Options follow, as in `tolerance=1e-3`.
        """
        name, options = _parse(line, shell.user_ns)
        with watch(**options) as recording:
            shell.user_ns.update({name: recording} if name else {})
            # This shows the cell's own value, or its traceback.
            result = shell.run_cell(cell)
            if isinstance(result.error_in_exec, KeyboardInterrupt):
                raise result.error_in_exec
        return recording

    shell.register_magic_function(watch_cell, "cell", "watch")
