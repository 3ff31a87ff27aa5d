"""A watch around each test, in the process that runs the tests."""

import contextlib
import gc
import warnings
from collections.abc import Callable, Collection, Generator
from dataclasses import asdict
from pathlib import Path
from types import FunctionType
from unittest import TestCase

import pytest
from torch.export import ExportedProgram

from workbench.api.objects.recording import Recording
from workbench.api.options import Options
from workbench.errors import WorkbenchError
from workbench.fuzzing.fired import NotingWatch
from workbench.integrations.inductor.compiled import compiled_function_of
from workbench.pytest_plugin.files import file_name, save
from workbench.pytest_plugin.fuzzer import Fuzzer
from workbench.pytest_plugin.verdicts import Marker, Verdict, verdict_on
from workbench.recording.intercept import intercepted
from workbench.watching.exported import current_watcher
from workbench.watching.watch import Watch


class _OpenWatch:
    """The watch of one test, from the set-up of its fixtures on."""

    def __init__(self, item: pytest.Item, marker: Marker, watch: Watch) -> None:
        self.item, self.marker = item, marker
        self.watch, self._hooks = watch, contextlib.ExitStack()
        self._hooks.enter_context(self.watch.hooked())
        self.awaits_raise = False
        for function in (pytest.raises, TestCase.assertRaises, TestCase.assertRaisesRegex):
            self._hooks.enter_context(intercepted(function, self._raises))

    def _raises(
        self, original: Callable[..., object], /, *args: object, **kwargs: object
    ) -> object:
        self.awaits_raise = True
        return original(*args, **kwargs)

    def close(self) -> bool:
        """Remove the hooks, unless a fixture's own watch lies on top. Returns whether it did."""
        is_innermost = current_watcher() in (None, self.watch.exports)
        if is_innermost:
            self._hooks.close()
        return is_innermost


class Watcher:
    """The hooks of pytest that watch a test, and put the verdict on its report."""

    def __init__(
        self, allowed: Collection[str], folder: Path | None, fuzzer: Fuzzer | None
    ) -> None:
        self._allowed, self._folder, self._fuzzer = allowed, folder, fuzzer
        self._open: list[_OpenWatch] = []
        self._judged: tuple[Recording, Marker, bool] | None = None
        self._has_garbage = False

    def pytest_sessionstart(self) -> None:
        _freeze_imported_objects()

    def pytest_collection_finish(self) -> None:
        with Watch(Options()).hooked():  # This imports the compilers.
            pass
        _freeze_imported_objects()

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None]:
        try:
            marker = Marker.of(item, self._allowed)
        except WorkbenchError as error:
            yield  # pytest can tear down only what it has set up.
            raise pytest.fail.Exception(f"the marker `wb_watch`: {error}", False) from None
        if not marker.skip:
            watch = (NotingWatch if self._fuzzer else Watch)(marker.options)
            self._open.append(_OpenWatch(item, marker, watch))
        yield

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None]:
        try:
            yield
        except (Exception, SystemExit, pytest.fail.Exception):
            self._judge(item)
            raise
        self._judge(item)

    def _judge(self, item: pytest.Item) -> None:
        """Judge the test before its fixtures go, since they may hold the graphs' operators."""
        if self._open and self._open[-1].item is item and self._open[-1].close():
            ended = self._open.pop()
            with warnings.catch_warnings(action="ignore"):  # The test's filters are for the test.
                self._judged = (recording := ended.watch.judged()), ended.marker, ended.awaits_raise
                # A test that expects an error has a pass that is wrong on purpose.
                if self._fuzzer and isinstance(ended.watch, NotingWatch) and not ended.marker.error:
                    self._fuzzer.gather(ended.watch, recording)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        """Only here is it known how a test of unittest, or one marked `xfail`, has ended."""
        report = yield
        judged, self._judged = self._judged, None
        if judged is None or (report.skipped and not hasattr(report, "wasxfail")):
            return report
        recording, marker, awaits_raise = judged
        self._has_garbage = bool(recording)
        verdict = verdict_on(recording, marker, report.passed, awaits_raise)
        if self._folder and verdict.report and recording:
            verdict.saved = save(
                recording, self._folder / file_name(item.nodeid.rpartition("/")[2], item.nodeid)
            )
        _amend(report, verdict)
        return report

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None]:
        try:
            yield
        finally:
            self._close()
            if self._has_garbage:
                self._has_garbage = False
                gc.collect()  # Graphs are cyclic, and their tensors do not set off a collection.

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self) -> None:
        self._close()
        gc.unfreeze()

    def _close(self) -> None:
        while self._open and self._open[-1].close():
            self._open.pop()


def _freeze_imported_objects() -> None:
    """Keep what has been imported out of the garbage collection that follows each test.

    A watch asks the collector for earlier compiled functions and exported programs, and would not
    find a frozen one. So nothing is frozen if a module has made one.
    """
    gc.collect()
    for each in gc.get_objects():
        is_compiled = type(each) is FunctionType and compiled_function_of(each) is each
        if is_compiled or type(each) is ExportedProgram:
            return
    gc.freeze()


def _amend(report: pytest.TestReport, verdict: Verdict) -> None:
    text = "\n\n".join(filter(None, [verdict.objection, verdict.report, verdict.saved]))
    if report.passed and verdict.objection:
        report.outcome = "skipped" if hasattr(report, "wasxfail") else "failed"
        report.longrepr = text
    elif text and hasattr(report.longrepr, "addsection"):
        report.longrepr.addsection("workbench", text)  # type: ignore[union-attr]
    vars(report)["wb_verdict"] = asdict(verdict)
