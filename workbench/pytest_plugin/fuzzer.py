"""`--wb-fuzz`: gathering seeds while the tests run, and fuzzing each pass after them."""

import hashlib
import re
import traceback
from collections.abc import Collection, Generator
from dataclasses import asdict, dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import pytest

from workbench.api.entry import debug
from workbench.api.objects.recording import Recording
from workbench.errors import WorkbenchError
from workbench.fuzzing.corpus import Corpus
from workbench.fuzzing.fired import FiredPass, Hunt, NotingWatch
from workbench.fuzzing.tester import silently
from workbench.pytest_plugin.files import file_name, save

_MOST_SETTINGS = 3  # Of one pass.
_MOST_SEEDS = 12  # Of one stage.


@dataclass
class PassReport:
    """What came of fuzzing one pass. It is plain data, which xdist sends to its controller."""

    name: str
    trials: int = 0
    fired: int = 0
    gap: str = ""
    # By the line of the pass that is at fault.
    counterexamples: dict[str, str] = field(default_factory=dict)
    unconfirmed: int = 0
    own_error: str = ""  # A traceback.


class Fuzzer:
    """The hooks of pytest that fuzz, in the process that runs the tests and so has the passes."""

    def __init__(
        self, seconds: float, only: Collection[str], corpus: Path, claims: Path, save: Path | None
    ) -> None:
        """The workers of xdist share the folders, and whoever claims a pass first fuzzes it."""
        self._seconds, self._only = seconds, only
        self._corpus, self._claims, self._save = corpus, claims, save
        self.passes: dict[str, dict[str, FiredPass]] = {}  # By name, and then by settings.
        self.reports: list[PassReport] = []

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["wb_claims"] = str(self._claims)

    def corpus_of(self, name: str) -> Corpus:
        return Corpus(self._corpus / re.sub(r"[^\w.-]+|^\.", "_", name, flags=re.ASCII)[:120])

    def gather(self, watch: NotingWatch, recording: Recording) -> None:
        for fired in watch.fired_passes(recording):
            if (name := fired.pass_.name) in self._only or not self._only:
                with silently():
                    self.corpus_of(name).add("cases", list(islice(fired.seeds, _MOST_SEEDS)))
                fired.seeds, known = iter(()), self.passes.setdefault(name, {})
                rival = known.get(fired.settings)
                is_kept = fired.context > rival.context if rival else len(known) < _MOST_SETTINGS
                if is_kept:
                    known[fired.settings] = fired

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtestloop(self, session: pytest.Session) -> Generator[None, object, object]:
        result = yield
        output = getattr(session.config, "workeroutput", {}).setdefault("wb_fuzz", [])
        terminal = session.config.pluginmanager.get_plugin("terminalreporter")
        for name, by_settings in sorted(self.passes.items()):
            for fired in filter(self._claim, by_settings.values()):
                if terminal:
                    terminal.write_line(f"fuzzing {name}")
                    terminal.flush()
                self.reports.append(report := PassReport(name))
                try:
                    self._fuzz(fired, report)
                except WorkbenchError as error:
                    report.gap = error.cause
                except Exception:  # It fails the run. Raised here, it would cost the tests' report.
                    report.gap = "the workbench itself failed"
                    report.own_error = traceback.format_exc()
                output.append(asdict(report))
        return result

    def _claim(self, fired: FiredPass) -> bool:
        name = hashlib.sha256(ascii((fired.pass_.name, fired.settings)).encode()).hexdigest()
        try:
            (self._claims / name).touch(exist_ok=False)
        except FileExistsError:
            return False
        return True

    def _fuzz(self, fired: FiredPass, report: PassReport) -> None:
        hunt = fired.fuzz(self.corpus_of(report.name), self._seconds)
        if isinstance(hunt, str):
            report.gap = f"it never fired on the graphs cut from the tests: {hunt}"
            return
        result = hunt.result
        report.trials, report.fired = result.trials, result.fired
        report.gap = next((gap.text for gap in result.gaps), "")
        self._confirm(hunt, report)
        if result.interrupted:
            raise KeyboardInterrupt

    def _confirm(self, hunt: Hunt, report: PassReport) -> None:
        """Report the gravest confirmed failure of each line of the pass. The corpus has all."""
        for repro, case in hunt.campaign.repros:
            finding = repro.finding
            line = finding.pass_source or ("raises" if finding.kind == "pass_raised" else "edits")
            if line in report.counterexamples:
                continue
            if (how := hunt.confirmation(case)) is None:
                report.unconfirmed += 1
                continue
            parts = [f"{repro!r}", how]
            if self._save:
                path = self._save / file_name(f"fuzz-{report.name}", line)
                with silently():
                    parts.append(save(debug(repro), path))
            report.counterexamples[line] = "\n".join(parts)
