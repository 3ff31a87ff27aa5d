"""The verdicts of all tests, in the process that reports them."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pytest

from workbench.cli.outputs import write_json
from workbench.pytest_plugin.verdicts import Verdict
from workbench.results.reasons import Reason
from workbench.results.stage import outcome_of

_WORDS = {
    "error": "with an error",
    "incomplete": "incomplete",
    "expected": "with an expected error",
    "ok": "ok",
    "idle": "ran no compiler",
}
_MOST_LISTED = 20


class Summary:
    """The hooks of pytest that gather verdicts, and print them after the tests."""

    def __init__(self, json: Path | None, is_verbose: bool) -> None:
        self._json, self._most = json, None if is_verbose else _MOST_LISTED
        self._verdicts: dict[str, Verdict] = {}

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if verdict := getattr(report, "wb_verdict", None):
            self._verdicts[report.nodeid] = Verdict(**verdict)

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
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

    def _as_data(self) -> dict[str, Any]:
        ran, fired = self._passes()
        outcomes = {verdict.outcome for verdict in self._verdicts.values()}
        is_open = "incomplete" in outcomes or outcomes <= {"idle"}
        return {
            "version": 1,
            "outcome": outcome_of("error" in outcomes, [Reason("untried", "")] * is_open),
            "tests": {test: asdict(verdict) for test, verdict in sorted(self._verdicts.items())},
            "passes": {name: {"ran": ran[name], "changed": fired[name]} for name in ran},
        }


def _wrapped(title: str, items: Iterable[str]) -> list[str]:
    """A no-break space keeps each item on one line."""
    text = ", ".join(item.replace(" ", "\xa0") for item in items)
    lines = textwrap.wrap(f"{title}: {text}", 100, subsequent_indent="  ", break_long_words=False)
    return [line.replace("\xa0", " ") for line in lines] if text else []
