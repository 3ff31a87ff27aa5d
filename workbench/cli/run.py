"""`workbench run`: a whole program inside `watch`, in a child process."""

import argparse
import json
import os
import runpy
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from workbench.api.isolation import shared_call
from workbench.api.isolation.proxy import require_isolation_options
from workbench.api.recording import Recording
from workbench.cli import check
from workbench.errors import WorkbenchError
from workbench.execution.hazards import CALL_OBSERVERS, Site
from workbench.integrations.judging import lowering_of_death
from workbench.integrations.watch import parse_options, watch
from workbench.testing import objection_to_recording

_OPTIONS = ("device", "probe", "gradients")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "workbench run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.description = (
        "Exits with 0 when clean, 1 on a finding or if no compiler ran, and 2 on misuse or if "
        "the program itself fails."
    )
    check.add_check_arguments(parser)
    add = parser.add_argument
    add("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, as `python -m` does")
    add("script", nargs=argparse.REMAINDER, help="the script, and then its own arguments")


def _command(parsed: argparse.Namespace) -> list[str]:
    command = [*(parsed.module or ()), *parsed.script]
    return command[1:] if command[:1] == ["--"] else command


def _options(parsed: argparse.Namespace) -> dict[str, Any]:
    return {name: value for name in _OPTIONS if check.is_given(value := getattr(parsed, name))}


def run(parsed: argparse.Namespace, arguments: Sequence[str]) -> int:
    """`arguments` are those of the command line, which the child parses again."""
    if not (command := _command(parsed)):
        raise WorkbenchError("there is no program to run", "name a script, or a module after -m")
    if parsed.module is None and not Path(command[0]).exists():
        raise WorkbenchError(f"there is no file at {command[0]}", "give its path from this folder")
    check.require_places(parsed)
    require_isolation_options(True, parsed.timeout)
    parse_options(**_options(parsed))
    with tempfile.TemporaryFile() as memory, tempfile.TemporaryFile("w+") as answer:
        memory.truncate(shared_call.SIZE)
        files = memory.fileno(), answer.fileno()
        call = [sys.executable, "-c", _START, json.dumps([files, list(arguments)])]
        running = shared_call.SharedCall(files[0])
        how = _wait(subprocess.Popen(call, pass_fds=files), running, parsed.timeout)
        answer.seek(0)
        if status := answer.read():
            return int(status)
        if (last := running.read()[1]) is None:
            raise WorkbenchError(
                f"outside any compiler, the program {how}, so nothing was judged",
                "if a compiled kernel may have corrupted memory, try "
                "wb.debug_compile(..., isolate=True)",
            )
    return _report(Recording([(command[0], lowering_of_death(last.site, how))]), parsed)


_START = "import sys; from workbench.cli import run; run.child(sys.argv[1])"


def _wait(child: "subprocess.Popen[bytes]", running: Any, timeout: float | None) -> str:
    """Words for how the child ended. An interrupt reaches it from the terminal too."""
    shown, since = None, time.monotonic()
    while True:
        try:
            code = child.wait(timeout and 0.1)
            break
        except KeyboardInterrupt:
            child.wait()
            raise
        except subprocess.TimeoutExpired:
            count, call = running.read()
            if count != shown or call is None:
                shown, since = count, time.monotonic()
            elif timeout and time.monotonic() - since > timeout:
                child.kill()
                child.wait()
                return f"does not finish within {timeout:g} s"
    means = signal.Signals(-code).name if code < 0 else f"exit status {code}"
    return f"kills its process with {means}"


class _Announcer:
    """An observer that shows the parent which pass or compiled graph is running."""

    def __init__(self, file: int) -> None:
        self._shared, self._sites = shared_call.SharedCall(file), list[Site]()

    def enter(self, site: Site, given: Any) -> None:
        self._sites.append(site)
        self._show()

    def leave(self) -> None:
        self._sites.pop()
        self._show()

    def give_up(self, reason: str) -> None:
        """The program goes on as it would without us."""

    def _show(self) -> None:
        self._shared.show(shared_call.RunningCall(self._sites[-1], 0, 0) if self._sites else None)


def child(message: str) -> None:
    (memory, answer), arguments = json.loads(message)
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    parsed, folder = parser.parse_args(arguments), os.getcwd()
    CALL_OBSERVERS.append(_Announcer(memory))
    try:
        with watch(**_options(parsed)) as recording:
            failure = _run_program(_command(parsed), parsed.module is not None)
        os.chdir(folder)
        status = _report(recording, parsed, failure)
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    os.write(answer, str(status).encode())


def _run_program(command: list[str], is_module: bool) -> str | None:
    """As `python` does. Returns how it failed, if it did."""
    sys.argv = command
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    if is_module and find_spec(command[0].partition(".")[0]) is None:
        raise WorkbenchError(f"there is no module named `{command[0]}`", "check its spelling")
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        if not isinstance(end.code, (int, type(None))):
            print(end.code, file=sys.stderr)
        return (
            f"exits with status {int(end.code) if isinstance(end.code, int) else 1}"
            if end.code
            else None
        )
    except Exception as error:
        traceback.print_exc()
        return f"raises {type(error).__name__}"
    return None


def _report(recording: Recording, parsed: argparse.Namespace, failure: str | None = None) -> int:
    print(recording, flush=True)
    objection = objection_to_recording(recording, parsed.strict)
    if not recording.verdict and (failure or objection):
        print(f"failed: the program {failure}" if failure else f"failed: {objection}")
    guilty = next((each for each in recording if each.verdict == recording.verdict), None)
    check.write_files(recording, guilty, parsed)
    return 2 if failure and not recording.verdict else 1 if objection else 0
