"""The verdicts of all tests, in the process that reports them."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from workbench.cli.outputs import write_json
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


class Summary:
    """The hooks of pytest that gather verdicts, and print them after the tests."""

    def __init__(
        self, json: Path | None, is_verbose: bool, fuzzed: list[PassReport] | None
    ) -> None:
        """`fuzzed` grows as passes are fuzzed. It is None without `--wb-fuzz`."""
        self._fuzzed = fuzzed
        self._json, self._most = json, None if is_verbose else _MOST_LISTED
        self._verdicts: dict[str, Verdict] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if verdict := getattr(report, "wb_verdict", None):
            self._verdicts[report.nodeid] = Verdict(**verdict)

    @pytest.hookimpl(optionalhook=True)
    def pytest_testnodedown(self, node: Any) -> None:
        if self._fuzzed is not None:
            sent = getattr(node, "workeroutput", {}).get("wb_fuzz", ())
            self._fuzzed += [PassReport(**report) for report in sent]

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        has_failed = any(report.own_error for report in self._fuzzed or ())
        if (has_failed or self._counterexamples()) and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def _counterexamples(self) -> list[str]:
        """A pass that was fuzzed with several settings has each fault once."""
        reports = sorted(self._fuzzed or (), key=lambda report: report.name)
        found = {(r.name, line): text for r in reports for line, text in r.counterexamples.items()}
        return list(found.values())

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        terminalreporter.section("workbench")
        terminalreporter.line(text := "\n".join(self._lines()))
        if self._json:
            write_json(self._json, self._as_data() | {"report": text})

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
        yield f"watched tests: {', '.join(parts) or 'none'}"
        if self._fuzzed is not None:
            yield from (f"\n{text}\n" for text in self._counterexamples())
            yield from map(_line_of, sorted(self._fuzzed, key=lambda report: report.name))
            totals = len({report.name for report in self._fuzzed}), len(self._counterexamples())
            yield "fuzzed passes: {}, counterexamples: {}".format(*totals)

    def _as_data(self) -> dict[str, Any]:
        ran, fired = self._passes()
        outcomes = {verdict.outcome for verdict in self._verdicts.values()}
        is_open = "incomplete" in outcomes or outcomes <= {"idle"}
        is_open |= any(report.gap for report in self._fuzzed or ())
        has_error = "error" in outcomes or self._counterexamples()
        return {
            "version": 1,
            "outcome": "error" if has_error else "incomplete" if is_open else "ok",
            "tests": {test: asdict(verdict) for test, verdict in sorted(self._verdicts.items())},
            "passes": {name: {"ran": ran[name], "changed": fired[name]} for name in ran},
            "fuzzed": list(map(asdict, self._fuzzed or ())),
        }


def _line_of(report: PassReport) -> str:
    parts = [f"{report.trials:,} trials, {report.fired:,} fired"] * bool(report.trials)
    parts += [f"counterexamples: {len(report.counterexamples)}"] * bool(report.counterexamples)
    if report.unconfirmed:
        parts.append(f"failures that its compiler does not reach: {report.unconfirmed}")
    parts += [f"incomplete: {report.gap}"] * bool(report.gap)
    return f"{report.name}: {'; '.join(parts)}\n{report.own_error}".rstrip()


def _wrapped(title: str, items: Iterable[str]) -> list[str]:
    """A no-break space keeps each item on one line."""
    text = ", ".join(item.replace(" ", "\xa0") for item in items)
    lines = textwrap.wrap(f"{title}: {text}", 100, subsequent_indent="  ", break_long_words=False)
    return [line.replace("\xa0", " ") for line in lines] if text else []
