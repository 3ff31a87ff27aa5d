"""`workbench run`: a whole program inside `watch`, in a child process."""

import argparse
import contextlib
import os
import runpy
import signal
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any, cast

import torch.distributed as dist

from workbench.api.isolation import shared_call
from workbench.api.isolation.proxy import require_isolation_options
from workbench.api.loading import load
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.ranks import of_all_ranks, read_rank
from workbench.api.objects.recording import NOTHING_SEEN, Recording
from workbench.cli import check, rescue, torchrun
from workbench.cli.outputs import require_outputs, save_repro
from workbench.cli.supervision import Ending, Supervisor
from workbench.errors import WorkbenchError
from workbench.execution.peers import show_ranks
from workbench.paths import writing_errors
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.watching.judging import lowering_of_death
from workbench.watching.watch import parse_options, watch

_INTERRUPTED = "is stopped by SIGINT"
_NOT_SAVED = Reason("interrupted", "what was recorded could not be saved")
_NOT_HEARD = Reason("ranks", "nothing is known: no recording from there reached this report")
_START = "import sys; from workbench.cli import run; run.child(sys.argv[1], sys.argv[2:])"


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
    return check.given_flags(parsed, ("device", "probe", "gradients"))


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
        if place := torchrun.own_rank():
            rank = _Rank(*place, folder, parsed)
            ending = Supervisor(folder, running, parsed.timeout, rank.must_stop).run(call)
            return rank.status(ending)
        ending = Supervisor(folder, running, parsed.timeout).run(call)
        if (folder / rescue.STATUS).exists():
            status = int((folder / rescue.STATUS).read_text())
        else:
            status = _report_death(ending, folder / rescue.RECORDING, parsed)
    if status == 128 + signal.SIGINT or (ending.stopped_by and ending.is_stop):
        _end_by(ending.stopped_by or signal.SIGINT)
    return status


class _Rank:
    """The command as one of several under torchrun. One of them reports for all."""

    def __init__(self, rank: int, size: int, folder: Path, parsed: argparse.Namespace) -> None:
        self._rank, self._size, self._folder, self._parsed = rank, size, folder, parsed
        self._meeting: torchrun.Meeting | None = None
        with contextlib.suppress(dist.DistError):
            self._meeting = torchrun.Meeting(rank, size)

    def must_stop(self) -> bool:
        return self._meeting is not None and self._meeting.has_failed()

    def status(self, ending: Ending) -> int:
        failure, saved = self._outcome(ending), self._folder / rescue.RECORDING
        if meeting := self._meeting:
            if failure:
                meeting.tell_failure()
            if ending.stopped_by:
                meeting.hurry()
            with contextlib.suppress(dist.DistError):
                meeting.hand_in(failure, saved)
                return meeting.status(lambda: self._report_all(meeting))
        if self._rank:  # The files are those of rank 0.
            vars(self._parsed).update(html=None, json=None, save=None)
        return self._report({self._rank: (failure, saved)})

    def _outcome(self, ending: Ending) -> str:
        """How the program failed, if it did. Its recording is then ready to be handed in."""
        ended, saved = self._folder / rescue.ENDED, self._folder / rescue.RECORDING
        if (self._folder / rescue.STATUS).exists():  # With no recording, it has printed an error.
            return ended.read_text().strip() if saved.exists() else "cannot be checked"
        _save(_after_death(ending, saved, self._parsed), saved, _needs_values(self._parsed))
        return ending.how

    def _report_all(self, meeting: torchrun.Meeting) -> int:
        files = {rank: self._folder / f"rank{rank}.wb" for rank in range(self._size)}
        handed_in = {rank: (meeting.collect(rank, file), file) for rank, file in files.items()}
        return self._report({n: (w, file) for n, (w, file) in handed_in.items() if w is not None})

    def _report(self, handed_in: dict[int, tuple[str, Path]]) -> int:
        """Report for all. `handed_in` has, by rank, how the program failed and its recording."""

        def read(rank: int, retold: Callable[[Finding], Finding]) -> Recording:
            if rank not in handed_in:
                return Recording(unchecked=[_NOT_HEARD])
            file = handed_in[rank][1]
            return read_rank(file, retold) if file.exists() else Recording(unchecked=[_NOT_SAVED])

        ranks = defaultdict[str, list[int]](list)
        for rank, (failure, _) in handed_in.items():
            ranks[failure].append(rank)
        failures = ", and ".join(f"{how} on {show_ranks(ranks[how])}" for how in ranks if how)
        self._parsed.repro = None  # The program's process has made it.
        try:
            return _report(of_all_ranks(range(self._size), read), self._parsed, failures)
        except WorkbenchError as error:  # The other ranks wait for a status.
            print(f"error: {error}", file=sys.stderr)
            return 2
        finally:
            sys.stdout.flush()


def _end_by(number: int) -> None:
    """Die of the program's signal, so that a shell's loop or a job runner sees it."""
    sys.stdout.flush()
    signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)


def _after_death(ending: Ending, saved: Path, parsed: argparse.Namespace) -> Recording:
    kept = cast(Recording, load(saved)) if saved.exists() else Recording(unchecked=[_NOT_SAVED])
    if ending.site is None:
        return _cut_short(kept, ending.how)
    death = _command(parsed)[0], lowering_of_death(ending.site, ending.how)
    return _cut_short(kept, ending.how, [death])


def _report_death(ending: Ending, saved: Path, parsed: argparse.Namespace) -> int:
    kept = _after_death(ending, saved, parsed)
    if ending.site:
        return _report(kept, parsed)
    if not kept:  # An empty report would replace the last one.
        print(f"error: the program {ending.how}, and nothing was judged", file=sys.stderr)
    if not ending.is_stop:
        print(
            "help: it died outside any compiler. If a compiled kernel may have corrupted memory, "
            "try wb.debug_compile(..., isolate=True)",
            file=sys.stderr,
        )
    return _report(kept, parsed, ending.how) if kept else 2


def _cut_short(
    recording: Recording, how: str, first: Iterable[tuple[str, Lowering]] = ()
) -> Recording:
    """The recording of a program that did not reach its end, which is never `ok`."""
    titled = [*first, *zip(recording.titles, recording, strict=True)]
    shift = len(titled) - len(recording)
    frames = recording._frames.moved({old: old + shift for old in range(len(recording))})
    gaps = [gap for gap in recording.unchecked if gap != NOTHING_SEEN or not titled]
    gaps.append(Reason("interrupted", f"the program {how}, so the rest of it was not checked"))
    return Recording(titled, recording.notes, gaps, recording.calls, frames)


def _needs_values(parsed: argparse.Namespace) -> bool:
    return bool(parsed.save or parsed.html or parsed.time)


def _save(recording: Recording, path: Path, weights: bool = True) -> None:
    try:
        recording.save(path, weights=weights)
    except WorkbenchError:  # Such as a tensor subclass, or no room for the weights.
        recording.save(path, weights=False)


def child(shared: str, arguments: Sequence[str]) -> None:
    """Run the program in this process. `shared` is the folder that the parent reads."""
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    parsed, folder, place = parser.parse_args(arguments), os.getcwd(), torchrun.own_rank()
    watching = contextlib.ExitStack()

    def save(path: Path) -> None:
        watching.close()
        _save(recording, path)

    try:
        with watching:
            recording = watching.enter_context(watch(**_options(parsed)))
            with rescue.Rescue(Path(shared), save):
                failure = _run_program(_command(parsed), parsed.module is not None)
                Path(shared, rescue.ENDED).write_text(f"{failure or ''}\n")
        os.chdir(folder)
        if failure:
            recording = _cut_short(recording, failure)
        status = 0
        if place:
            _save(recording, Path(shared, rescue.RECORDING), _needs_values(parsed))
            if parsed.repro and recording.verdict and torchrun.is_first_to("repro", place[0]):
                save_repro(_guilty(recording).reduce, parsed.repro)
        else:
            status = _report(recording, parsed, failure)
        if failure == _INTERRUPTED:
            status = 128 + signal.SIGINT
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        status = 2
    Path(shared, rescue.STATUS).write_text(str(status))


def _run_program(command: list[str], is_module: bool) -> str | None:
    """Run a script or module as `python` does. Returns how it failed, if it did.

    A process that the program has forked exits here, since its end is not the program's.
    """
    sys.argv, process = command, os.getpid()
    sys.path[0] = os.getcwd() if is_module else os.path.dirname(os.path.realpath(command[0]))
    if is_module and find_spec(command[0].partition(".")[0]) is None:
        raise WorkbenchError(f"there is no module named `{command[0]}`", "check its spelling")
    failure, status = None, 0
    try:
        if is_module:
            runpy.run_module(command[0], run_name="__main__", alter_sys=True)
        else:
            runpy.run_path(command[0], run_name="__main__")
    except SystemExit as end:
        if isinstance(end.code, int):
            status = int(end.code)
        elif end.code is not None:
            print(end.code, file=sys.stderr)
            status = 1
        failure = f"exits with status {status}" if status else None
    except KeyboardInterrupt:
        traceback.print_exc()
        failure, status = _INTERRUPTED, 128 + signal.SIGINT
    except Exception as error:
        traceback.print_exc()
        failure, status = f"raises {type(error).__name__}", 1
    if os.getpid() != process:
        sys.exit(status)
    return failure


def _report(recording: Recording, parsed: argparse.Namespace, failure: str | None = None) -> int:
    check.print_times(zip(recording.titles, recording, strict=True), parsed)
    print(recording, flush=True)
    if failure and not recording.verdict:
        print(f"failed: the program {failure}")
        status = 2
    else:
        status = check.status_of(recording, parsed)
    check.write_files(recording, _guilty(recording) if recording.verdict else None, parsed)
    return status


def _guilty(recording: Recording) -> Lowering:
    return next(each for each in recording if each.verdict == recording.verdict)
