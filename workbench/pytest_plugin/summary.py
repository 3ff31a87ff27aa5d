"""The verdicts of all tests, in the process that reports them."""

import textwrap
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from workbench.cli.outputs import write_json
from workbench.errors import WorkbenchError
from workbench.pytest_plugin.fuzzer import PassReport
from workbench.pytest_plugin.verdicts import Outcome, Verdict

_WORDS: dict[Outcome, str] = {
    "error": "with an error",
    "incomplete": "incomplete",
    "expected": "with an expected error",
    "ok": "ok",
    "idle": "ran no compiler",
}
_MOST_LISTED = 20
_EARLY_EXITS = pytest.ExitCode.INTERRUPTED, pytest.ExitCode.INTERNAL_ERROR
_NEVER_FIRED = "no pass of this name changed a graph in the tests, so it was not fuzzed"


class Summary:
    """The hooks of pytest that gather verdicts, and print them after the tests."""

    def __init__(
        self,
        json: Path | None,
        is_verbose: bool,
        fuzzed: list[PassReport] | None,
        to_fuzz: Collection[str],
    ) -> None:
        """`fuzzed` grows as passes are fuzzed, and is None without `--wb-fuzz`.

        `to_fuzz` has the names that `--wb-pass` gave.
        """
        self._fuzzed, self._to_fuzz = fuzzed, to_fuzz
        self._json, self._most = json, None if is_verbose else _MOST_LISTED
        self._verdicts: dict[str, Verdict] = {}
        self._is_cut_short = False  # Some test was to be judged, and was not.
        self._json_line = ""

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if verdict := getattr(report, "wb_verdict", None):
            self._verdicts[report.nodeid] = Verdict(**verdict)
        elif report.failed and report.when not in ("call", "teardown"):
            self._is_cut_short = True  # A fixture raised, or a worker of xdist died.

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        self._is_cut_short |= report.failed

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if self._fuzzed is not None:
            sent = getattr(node, "workeroutput", {}).get("wb_fuzz", ())
            self._fuzzed += [PassReport(**report) for report in sent]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        self._is_cut_short |= bool(session.shouldfail) or session.exitstatus in _EARLY_EXITS
        if self._fuzzed is not None:
            missed = set(self._to_fuzz) - {report.name for report in self._fuzzed}
            self._fuzzed += [PassReport(name, gap=_NEVER_FIRED) for name in sorted(missed)]
        has_failed = any(report.own_error for report in self._fuzzed or ())
        if (has_failed or self._counterexamples()) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED
        if self._json:  # Not with the terminal's summary, which `--no-summary` turns off.
            try:
                self._json_line = f"wrote {write_json(self._json, self._as_data())}"
            except WorkbenchError as error:
                self._json_line = f"error: {error}"
                session.exitstatus = session.exitstatus or pytest.ExitCode.USAGE_ERROR

    def _counterexamples(self) -> list[str]:
        """Their texts, each fault once, though its pass was fuzzed with several settings."""
        reports = sorted(self._fuzzed or (), key=lambda report: report.name)
        found = {(r.name, line): text for r in reports for line, text in r.counterexamples.items()}
        return list(found.values())

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        terminalreporter.section("workbench")
        terminalreporter.line("\n".join(self._lines()))
        if self._json_line:
            terminalreporter.line(self._json_line)

    def _passes(self) -> tuple[Counter[str], Counter[str]]:
        """By pass, the number of tests in which it ran, and in which it changed a graph."""
        seen = sorted(pair for each in self._verdicts.values() for pair in each.passes.items())
        return Counter(name for name, _ in seen), Counter(name for name, fired in seen if fired)

    def _lines(self) -> Iterator[str]:
        ran, fired = self._passes()
        yield from _wrapped("changed a graph", (f"{n} ({fired[n]} of {ran[n]})" for n in fired))
        yield from _wrapped("never changed a graph", (name for name in ran if name not in fired))
        for outcome in ("incomplete", "error"):
            found = sorted((t, v.reason) for t, v in self._verdicts.items() if v.outcome == outcome)
            for test, reason in found[: self._most]:
                yield f"{outcome}: {test}: {reason.splitlines()[0]}"
            if hidden := len(found) - len(found[: self._most]):
                yield f"{outcome}: {hidden} more, which -v lists"
        counts = Counter(verdict.outcome for verdict in self._verdicts.values())
        parts = [f"{counts[key]} {words}" for key, words in _WORDS.items() if key in counts]
        if self._is_cut_short:
            yield "incomplete: some tests did not get as far as a verdict"
        yield f"watched tests: {', '.join(parts) or 'none'}"
        if self._fuzzed is not None:
            yield from (f"\n{text}\n" for text in self._counterexamples())
            yield from map(_line_of, sorted(self._fuzzed, key=lambda report: report.name))
            totals = len({report.name for report in self._fuzzed}), len(self._counterexamples())
            yield "fuzzed passes: {}, counterexamples: {}".format(*totals)

    def _as_data(self) -> dict[str, Any]:
        ran, fired = self._passes()
        outcomes = {verdict.outcome for verdict in self._verdicts.values()}
        is_open = self._is_cut_short or "incomplete" in outcomes or outcomes <= {"idle"}
        is_open |= any(report.gap for report in self._fuzzed or ())
        has_error = "error" in outcomes or self._counterexamples()
        return {
            "version": 1,
            "outcome": "error" if has_error else "incomplete" if is_open else "ok",
            "tests": {test: asdict(verdict) for test, verdict in sorted(self._verdicts.items())},
            "passes": {name: {"ran": ran[name], "changed": fired[name]} for name in ran},
            "fuzzed": list(map(asdict, self._fuzzed or ())),
            "report": "\n".join(self._lines()),
        }


def _line_of(report: PassReport) -> str:
    parts = []
    if report.trials:
        parts.append(f"{report.trials:,} trials, {report.fired:,} fired")
    if report.counterexamples:
        parts.append(f"counterexamples: {len(report.counterexamples)}")
    if report.unconfirmed:
        parts.append(f"failures that its compiler does not reach: {report.unconfirmed}")
    if report.gap:
        parts.append(f"incomplete: {report.gap}")
    return f"{report.name}: {'; '.join(parts)}\n{report.own_error}".rstrip()


def _wrapped(title: str, items: Iterable[str]) -> list[str]:
    """A titled list, wrapped between items: their own spaces are no-break ones meanwhile."""
    text = ", ".join(item.replace(" ", "\xa0") for item in items)
    lines = textwrap.wrap(f"{title}: {text}", 100, subsequent_indent="  ", break_long_words=False)
    return [line.replace("\xa0", " ") for line in lines] if text else []
