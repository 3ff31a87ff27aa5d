"""`workbench run`: a whole program inside `watch`, in a child process."""

import argparse
import contextlib
import os
import runpy
import signal
import sys
import tempfile
import traceback
from collections.abc import Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

from workbench.api.isolation import shared_call
from workbench.api.isolation.proxy import require_isolation_options
from workbench.api.loading import load
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import NOTHING_SEEN, Recording
from workbench.cli import check, rescue
from workbench.cli.outputs import require_outputs
from workbench.cli.supervision import Ending, Supervisor
from workbench.errors import WorkbenchError
from workbench.paths import writing_errors
from workbench.results.reasons import Reason
from workbench.watching.judging import lowering_of_death
from workbench.watching.watch import parse_options, watch

_INTERRUPTED = "is stopped by SIGINT"
_START = "import sys; from workbench.cli import run; run.child(sys.argv[1], sys.argv[2:])"
_OPTIONS = ("device", "probe", "gradients")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "workbench run [OPTIONS] (SCRIPT | -m MODULE) [ARGS ...]"
    parser.description = (
        "Exits with 0 when clean, 1 on a finding, 2 on misuse or if the program itself fails, "
        "and 3 when incomplete."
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
    if parsed.module is None and not os.path.exists(command[0]):
        raise WorkbenchError(f"there is no file at {command[0]}", "give its path from this folder")
    require_outputs(parsed, [*command, *(word.partition("=")[2] for word in command)])
    require_isolation_options(True, parsed.timeout)
    parse_options(_options(parsed))
    with tempfile.TemporaryDirectory(prefix="workbench-") as name:
        folder = Path(name)
        with writing_errors(folder), (folder / rescue.RUNNING).open("w+b") as memory:
            memory.truncate(shared_call.SIZE)
            running = shared_call.SharedCall(memory.fileno())
        call = [sys.executable, "-c", _START, name, *arguments]
        ending = Supervisor(folder, running, parsed.timeout).run(call)
        if (folder / rescue.STATUS).exists():
            status = int((folder / rescue.STATUS).read_text())
        else:
            status = _report_death(ending, folder / rescue.RECORDING, parsed)
    if status == 128 + signal.SIGINT or (ending.stopped_by and ending.is_stop):
        _end_by(ending.stopped_by or signal.SIGINT)
    return status


def _end_by(number: int) -> None:
    """As the program did, so that a shell's loop or a job runner knows that it was stopped."""
    sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _report_death(ending: Ending, saved: Path, parsed: argparse.Namespace) -> int:
    kept = Recording(unchecked=[Reason("interrupted", "what was recorded could not be saved")])
    if saved.exists():
        kept = cast(Recording, load(saved))
    if ending.site:
        death = _command(parsed)[0], lowering_of_death(ending.site, ending.how)
        return _report(_cut_short(kept, ending.how, [death]), parsed)
    if not kept:  # An empty report would replace the last one.
        print(f"error: the program {ending.how}, and nothing was judged", file=sys.stderr)
    if not ending.is_stop:
        print(
            "help: it died outside any compiler. If a compiled kernel may have corrupted memory, "
            "try wb.debug_compile(..., isolate=True)",
            file=sys.stderr,
        )
    return _report(_cut_short(kept, ending.how), parsed, ending.how) if kept else 2


def _cut_short(
    recording: Recording, how: str, first: Iterable[tuple[str, Lowering]] = ()
) -> Recording:
    """The recording of a program that did not reach its end, which is never `ok`."""
    titled = [*first, *zip(recording.titles, recording, strict=True)]
    gaps = [gap for gap in recording.unchecked if gap != NOTHING_SEEN or not titled]
    gaps.append(Reason("interrupted", f"the program {how}, so the rest of it was not checked"))
    return Recording(titled, recording.notes, gaps, recording.calls)


def child(shared: str, arguments: Sequence[str]) -> None:
    """Run the program in this process. `shared` is the folder that the parent reads."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    parsed, folder = parser.parse_args(arguments), os.getcwd()
    watching = contextlib.ExitStack()

    def save(path: Path) -> None:
        watching.close()
        try:
            recording.save(path)
        except WorkbenchError:  # Such as a tensor subclass, or no room for the weights.
            recording.save(path, weights=False)

    try:
        with watching:
            recording = watching.enter_context(watch(**_options(parsed)))
            with rescue.Rescue(Path(shared), save):
                failure = _run_program(_command(parsed), parsed.module is not None)
        os.chdir(folder)
        status = _report(_cut_short(recording, failure) if failure else recording, parsed, failure)
        status = 128 + signal.SIGINT if failure == _INTERRUPTED else status
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    Path(shared, rescue.STATUS).write_text(str(status))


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
    except KeyboardInterrupt:
        traceback.print_exc()
        return _INTERRUPTED
    except Exception as error:
        traceback.print_exc()
        return f"raises {type(error).__name__}"
    return None


def _report(recording: Recording, parsed: argparse.Namespace, failure: str | None = None) -> int:
    print(recording, flush=True)
    if failure and not recording.verdict:
        print(f"failed: the program {failure}")
    status = 2 if failure and not recording.verdict else check.status_of(recording, parsed)
    guilty = next((each for each in recording if each.verdict == recording.verdict), None)
    check.write_files(recording, guilty, parsed)
    return status
