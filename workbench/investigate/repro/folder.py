"""Writing a repro's files. They are handed over once they have failed in a scratch folder."""

import os
import runpy
import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

import torch

from workbench.errors import WorkbenchError, summarize
from workbench.execution.randomness import seeded
from workbench.investigate.reduce.reduction import Reduction
from workbench.investigate.reduce.trial import Failure
from workbench.investigate.repro import regression
from workbench.investigate.repro.python_source import NoSource, PythonSource
from workbench.investigate.repro.report import write_report
from workbench.investigate.repro.script import REPRODUCED, Script, write_script
from workbench.results.finding import Finding

FILES = ("repro.py", "tensors.pt", "test_repro.py", "README.md")
_PATIENCE = 600  # Seconds.


def require_room(folder: object, overwrite: bool = False) -> Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise WorkbenchError(f"{folder!r:.60} is not a path", 'name a folder, such as "bug"')
    target = Path(folder).expanduser()
    if os.path.lexists(target) and not target.is_dir():
        raise WorkbenchError(f"{target} is not a folder", "name a folder, new or existing")
    taken = [name for name in FILES if os.path.lexists(target / name)]
    if taken and not overwrite:
        raise WorkbenchError(
            f"{target} already has {', '.join(taken)}",
            "name another folder, or in Python pass overwrite=True",
        )
    return target


def save(reduction: Reduction, original: Finding, graphs: str, target: Path) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        script, output = _failing_script(reduction.failure, original, scratch)
        about_test = _failing_test(reduction.failure, original, script, scratch)
        report = write_report(reduction, original, graphs, output, about_test)
        _write(scratch / "README.md", report)
        try:
            target.mkdir(parents=True, exist_ok=True)
            for name in FILES:
                (target / name).unlink(missing_ok=True)  # A link must not lead the write elsewhere.
                shutil.copyfile(scratch / name, target / name)
        except OSError as error:
            raise WorkbenchError(
                f"cannot write to {target}: {error.strerror}", "name a folder that you can write to"
            ) from error


def _write(path: Path, text: str) -> None:
    path.write_text(text, encoding="utf-8", errors="backslashreplace")


def _failing_script(failure: Failure, original: Finding, folder: Path) -> tuple[Script, str]:
    """The user's code is copied in if that works, so that the script needs torch alone."""
    problem, tried = "", set()
    for imports_first in (False, True):
        try:
            script = write_script(
                failure, original.probe.calls if original.probe else 1, imports_first
            )
        except (NoSource, RecursionError) as error:
            problem = f"no code can be written for {error}"
            continue
        if script.text in tried:
            continue
        tried.add(script.text)
        _write(folder / "repro.py", script.text)
        try:
            torch.save(script.tensors, folder / "tensors.pt")
        except Exception as error:
            problem = f"its tensors cannot be saved ({summarize(error, 160)})"
            break
        fails, output = _run_afresh(folder)
        if fails:
            return script, output
        problem = f"in a fresh process, the script ends with: {output.splitlines()[-1]:.200}"
    raise WorkbenchError(
        f"the repro was not saved: {problem}",
        "define the pass and any custom operator in a module that can be imported; meanwhile, "
        "repro.before, repro.graph_module and repro.args hold the reduced case",
    )


def _run_afresh(folder: Path) -> tuple[bool, str]:
    try:
        done = subprocess.run(
            [sys.executable, "repro.py"],
            cwd=folder,
            env=os.environ | {"PYTHONIOENCODING": "utf-8"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=_PATIENCE,
        )
    except subprocess.TimeoutExpired:
        return False, f"no answer in {_PATIENCE} s"
    fails = done.returncode == 1 and REPRODUCED in done.stdout
    output = done.stdout if fails or not done.returncode else done.stderr
    return fails, output.strip() or f"exit status {done.returncode}"


def _failing_test(failure: Failure, original: Finding, script: Script, folder: Path) -> str:
    """Write the best test that does fail, and say what it runs."""
    path = folder / "test_repro.py"
    source = PythonSource({"wb", "runpy", regression.TEST_FUNCTION}, imports_first=True)
    try:
        if failure.subgraph.recorded is None:
            _write(path, regression.live_test(failure, original, script, source))
            if _fails_with(path, f"[{original.kind}]"):
                copied = "a copy of the pass" if source.copies_code else "the pass itself"
                return f"It runs {copied}, and needs aten-workbench."
    except NoSource:
        pass
    _write(path, regression.frozen_test())
    return "It runs the graphs in `repro.py`, as the pass could not be made to fail from a file."


def _fails_with(path: Path, words: str) -> bool:
    search_path = list(sys.path)
    try:
        with seeded(), warnings.catch_warnings(action="ignore"):
            runpy.run_path(str(path))[regression.TEST_FUNCTION]()
    except Exception as error:
        return isinstance(error, AssertionError) and words in str(error)
    finally:
        sys.path[:] = search_path
    return False
