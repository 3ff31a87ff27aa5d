"""Writing a repro's files. They are handed over once they have failed in a scratch folder."""

import contextlib
import os
import pickle
import runpy
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

import torch

from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.randomness import seeded
from workbench.investigate.reduce.reduction import Reduction
from workbench.investigate.repro import regression
from workbench.investigate.repro.compiler_case import CompilerCase
from workbench.investigate.repro.python_source import NoSource, PythonSource
from workbench.investigate.repro.report import write_report
from workbench.investigate.repro.script import REPRODUCED, Script, compiler_scripts, pass_script
from workbench.investigate.repro.tensor_source import Saveable
from workbench.paths import as_path, atomic_write, shared_data, writing_errors
from workbench.tensors.values import map_tensors

FILES = ("repro.py", "tensors.pt", "test_repro.py", "README.md")
_PATIENCE = 600  # Seconds.


def require_room(folder: object, overwrite: bool = False) -> Path:
    target = as_path(folder)
    if os.path.lexists(target) and not os.path.isdir(target):
        raise WorkbenchError(f"{target} is not a folder", "name a folder, new or existing")
    taken = [name for name in FILES if os.path.lexists(target / name)]
    if taken and not overwrite:
        raise WorkbenchError(
            f"{target} already has {', '.join(taken)}",
            "name another folder, or in Python pass overwrite=True",
        )
    nearest = next(each for each in (target, *target.parents) if os.path.lexists(each))
    if not (os.path.isdir(nearest) and os.access(nearest, os.W_OK)):
        raise WorkbenchError(f"cannot write to {target}", "name a folder that you can write to")
    return target


def save(
    reduction: Reduction,
    case: CompilerCase | None,
    graphs: str,
    target: Path,
    workaround: Callable[[], str],
) -> str:
    """Write the files of a repro, and return a sentence on what its test runs."""
    with writing_errors(target), tempfile.TemporaryDirectory() as temporary:
        scratch, draft = Path(temporary), _Draft(reduction, case, Path(temporary), target.resolve())
        script, output = draft.failing_script()
        about_test = draft.failing_test(script)
        report = write_report(
            reduction,
            case if script.options is not None else None,
            graphs,
            shared_data(output),
            about_test,
            script.text,
            workaround(),
        )
        _write(scratch / "README.md", report)
        _hand_over(scratch, target)
    return about_test


def _hand_over(scratch: Path, target: Path) -> None:
    """All files are written before the first replaces an old one, so two repros never mix."""
    target.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        for name in FILES:
            if (target / name).is_symlink():  # It must not lead the write out of the folder.
                (target / name).unlink()
            # `require_room` has refused any file that the user did not ask to overwrite.
            file = stack.enter_context(atomic_write(target / name, lambda _: True, "a repro"))
            with (scratch / name).open("rb") as draft:
                shutil.copyfileobj(draft, file)
            file.flush()


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


class _Draft:
    """The files of a repro in a scratch folder, written anew until they fail."""

    def __init__(
        self, reduction: Reduction, case: CompilerCase | None, scratch: Path, target: Path
    ) -> None:
        self._failure, self._finding, self._case = reduction.failure, reduction.finding, case
        self._scenario, self._scratch = reduction.pipeline.scenario, scratch
        self._constants: list[torch.Tensor] = []
        self._source = partial(PythonSource, target, self._constants)

    def _scripts(self) -> Iterator[Callable[[], Script]]:
        """The user's code is copied in if that works, so that the script needs none of it."""
        if self._case:
            yield from compiler_scripts(self._case, self._finding, self._scenario, self._source)
        if failure := self._failure:
            yield from (partial(pass_script, failure, self._source, b) for b in (False, True))

    def failing_script(self) -> tuple[Script, str]:
        problems, tried = [], set()
        for write in self._scripts():
            self._constants.clear()
            try:
                script = write()
            except (NoSource, RecursionError) as error:
                problems.append(f"no code can be written for {error}")
                continue
            if script.text in tried:
                continue
            tried.add(script.text)
            _write(self._scratch / "repro.py", script.text)
            self._write_tensors(script)
            is_fatal = bool(self._finding.raised and self._finding.raised.is_fatal)
            fails, output = _run_afresh(self._scratch, script.source.roots, is_fatal)
            if fails:
                return script, output
            problems.append(
                f"in a fresh process, the script ends with: {output.splitlines()[-1]:.200}"
            )
        why = "; ".join(dict.fromkeys(problems)) or "the model is not at hand"
        raise WorkbenchError(
            f"the repro was not saved: {why}",
            "define the pass and any custom operator in a module that can be imported; meanwhile, "
            "repro.before, repro.graph_module and repro.args hold the reduced case",
        )

    def _write_tensors(self, script: Script) -> None:
        tensors = map_tensors(Saveable(), script.tensors | {"constants": self._constants})
        try:
            torch.save(tensors, self._scratch / "tensors.pt")
        except (RuntimeError, TypeError, AttributeError, pickle.PickleError) as error:
            raise WorkbenchError(
                f"the repro was not saved: its tensors cannot be ({summarize(error, 160)})",
                "repro.before, repro.graph_module and repro.args hold the reduced case",
            ) from error

    def failing_test(self, script: Script) -> str:
        """Write the best test that does fail, and say what it runs."""
        path, failure = self._scratch / "test_repro.py", self._failure
        source = self._source(regression.RESERVED, True, is_script=False)
        with contextlib.suppress(NoSource, RecursionError):
            if script.options is not None:  # The script has just failed with equal options.
                _write(path, regression.compiler_test(script, source))
                self._write_tensors(script)
                if source.copies_code:
                    return "It calls the compiler with a copy of your code."
                return f"It calls the compiler{' with your own code' if source.roots else ''}."
            if failure and failure.calls_its_passes:
                _write(path, regression.live_test(failure, self._finding, script, source))
                self._write_tensors(script)
                if _fails_with(path, f"[{self._finding.kind}]"):
                    copied = "a copy of the pass" if source.copies_code else "the pass itself"
                    return f"It runs {copied}, and needs aten-workbench."
        if script.options is not None:
            _write(path, regression.frozen_test("Fails until the compiler is fixed."))
            return (
                "It calls the compiler as `repro.py` does, with the copies of your code in there."
            )
        summary = "Fails until `After` in repro.py is fixed. It does not call the pass itself."
        _write(path, regression.frozen_test(summary))
        return (
            "It runs the graphs in `repro.py`, as the pass could not be made to fail from a file."
        )


def _run_afresh(folder: Path, roots: Iterable[Path], is_fatal: bool) -> tuple[bool, str]:
    """Whether the script fails in a new process, and what it says. `roots` go on its path."""
    search_path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), *map(str, roots)]))
    try:
        done = subprocess.run(
            [sys.executable, "repro.py"],
            cwd=folder,
            env=os.environ | {"PYTHONIOENCODING": "utf-8", "PYTHONPATH": search_path},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_PATIENCE} s"
    if is_fatal and done.returncode < 0:
        return True, f"killed by {signal.Signals(-done.returncode).name}"
    fails = done.returncode == 1 and REPRODUCED in done.stdout
    output = done.stdout if fails or not done.returncode else done.stderr
    return fails, output.strip() or f"exit status {done.returncode}"


def _fails_with(path: Path, words: str) -> bool:
    search_path = list(sys.path)
    try:
        with seeded(), warnings.catch_warnings(action="ignore"):
            runpy.run_path(str(path))[regression.TEST_FUNCTION]()
    except AssertionError as error:
        return words in str(error)
    except Exception as error:
        raise_if_ours(error)
    finally:
        sys.path[:] = search_path
    return False
