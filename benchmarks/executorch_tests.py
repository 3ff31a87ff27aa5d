"""The pytest plugin on the tests that ExecuTorch's wheel ships.

python -m benchmarks.executorch_tests FOLDER [--sample N] [--seed 0] [--fuzz SECONDS]
                                      [--unseeded TRIALS] [SUITE ...]
The tests run once as they are and once watched, and FOLDER keeps the reports of both. This module
is also the plugin of those runs that draws the sample, and notes each test's own result.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import os
import random
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

SUITES = ("backends/xnnpack/test", "backends/transforms/test", "exir")
ROOT = Path(__file__).parents[1]


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--sample", type=int)
    parser.addoption("--seed", type=int)
    parser.addoption("--unseeded", type=int)
    parser.addoption("--results", type=Path)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """A file is drawn, and then one of its tests, or a few parametrized ones would be all."""
    rng, files = random.Random(config.option.seed), dict[Path, list[pytest.Item]]()
    for item in sorted(items, key=lambda each: each.nodeid):
        files.setdefault(item.path, []).append(item)
    print(f"{len(items)} tests in {len(files)} files")
    drawn = set()
    while len(drawn) < min(config.option.sample or len(items), len(items)):
        tests = rng.choice([tests for tests in files.values() if tests])
        drawn.add(tests.pop(rng.randrange(len(tests))))
    done = read(config.option.results)
    items[:] = [item for item in items if item in drawn and item.nodeid not in done]


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_setup(item: pytest.Item) -> object:
    """Tests that draw their inputs must draw the same ones in both runs."""
    sys.modules["torch"].manual_seed(0)
    random.seed(0)
    return (yield)


def pytest_configure(config: pytest.Config) -> None:
    config.pluginmanager.register(_Results(config.option.results))


def pytest_sessionfinish(session: pytest.Session) -> None:
    """Which of the passes that the tests fired does the fuzzer fire with no seed?"""
    config = session.config
    if not config.option.unseeded:
        return
    from benchmarks.fuzz_patterns import until_fired
    from workbench.fuzzing.campaign import Campaign

    fired = {}
    for name, by_settings in config.pluginmanager.get_plugin("workbench-fuzzer").passes.items():
        pass_ = next(iter(by_settings.values()))
        tester = pass_.tester or next(pass_.testers())[0]
        limits = None, config.option.unseeded, 0, True, 10, False
        campaign = Campaign(tester, *limits, search_class=until_fired(math.inf))
        with contextlib.suppress(sys.modules["workbench"].WorkbenchError):
            fired[name] = campaign.run([], tester.first_clues()).fired
    config.option.results.with_name("unseeded.json").write_text(json.dumps(fired))


class _Results:
    """A line for each test as it ends, so that a run which dies can go on after that test."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("a", buffering=1)

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        print(json.dumps({"test": nodeid, "passed": None, "verdict": None}), file=self._file)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if (report.when == "call" or not report.passed) and not hasattr(report, "context"):
            verdict = getattr(report, "wb_verdict", None)
            passed = verdict["passed"] if verdict else report.passed
            row = {"test": report.nodeid, "passed": passed, "verdict": verdict}
            print(json.dumps(row | {"seconds": report.duration}), file=self._file)


def read(results: Path) -> dict[str, dict]:
    """By test, its last line. `passed` is None if the process died in it."""
    lines = results.read_text().splitlines() if results.exists() else []
    return {row["test"]: row for row in map(json.loads, lines)}


def run(options: argparse.Namespace, name: str, *flags: str) -> dict[str, dict]:
    home = Path(importlib.util.find_spec("executorch").submodule_search_locations[0])
    results = options.folder / f"{name}.jsonl"
    ended = results.with_suffix(".ended")
    while not ended.exists():
        command = [sys.executable, "-m", "pytest", "-q", "-p", "benchmarks.executorch_tests"]
        command += ["-p", "pytest_workbench", "-p", "no:cacheprovider", "-c", os.devnull]
        command += ["--import-mode=importlib", "--continue-on-collection-errors", "--tb=short"]
        command += [f"--rootdir={home.parent}", f"--results={results}", f"--seed={options.seed}"]
        command += [f"--sample={options.sample}", "--disable-warnings", "--show-capture=no", *flags]
        command += [str(home / suite) for suite in options.suites or SUITES]
        # Some tests call `flatc`, which lies beside Python.
        path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
        environment = os.environ | {"PYTHONPATH": str(ROOT), "PATH": path}
        with (options.folder / f"{name}.log").open("a") as log:
            known = len(read(results))
            done = subprocess.run(
                command, cwd=options.folder, env=environment, stdout=log, stderr=log
            )
        if done.returncode >= 0 or len(read(results)) == known:
            ended.touch()
    return read(results)


def print_firing(folder: Path) -> None:
    reports = json.loads((folder / "report.json").read_text())["fuzzed"]
    names = {each["name"] for each in reports}
    fired = {"with seeds": {each["name"] for each in reports if each["fired"]}}
    if (path := folder / "unseeded.json").exists():
        fired["without"] = {name for name, count in json.loads(path.read_text()).items() if count}
    for way, own in fired.items():
        print(
            f"{way}: {len(own)} of {len(names)} passes fire; not {', '.join(sorted(names - own))}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("suites", nargs="*", help="paths below ExecuTorch's own folder")
    parser.add_argument("--sample", type=int, default=0, help="tests to draw (default: all)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fuzz", metavar="SECONDS", help="fuzz each pass that fired for so long")
    parser.add_argument("--unseeded", default=0, metavar="TRIALS", help="and again with no seed")
    options = parser.parse_intermixed_args()
    options.folder.mkdir(exist_ok=True)
    flags = ["--wb-watch", "--wb-save=failures", "--wb-json=report.json"]
    if options.fuzz:
        flags += [f"--wb-fuzz={options.fuzz}", "--wb-corpus=corpus"]
        flags += [f"--unseeded={options.unseeded}"]
    watched = run(options, "watched", *flags)
    plain = run(options, "plain")
    results = {test: row["passed"] for test, row in watched.items()}
    differing = [test for test, row in plain.items() if results.get(test) != row["passed"]]
    print(f"{len(plain)} tests, of which {sum(bool(row['passed']) for row in plain.values())} pass")
    print(f"with another result when watched: {differing or 'none'}")
    verdicts = {test: row["verdict"] for test, row in watched.items() if row["verdict"]}
    lowering = {test: each for test, each in verdicts.items() if each["passes"] and each["passed"]}
    outcomes = Counter(each["outcome"] for each in lowering.values())
    print(f"{len(lowering)} pass and lower a model: {dict(outcomes)}")
    for test, each in lowering.items():
        if each["outcome"] != "ok":
            print(f"{each['outcome']}: {test}: {each['reason']}")
    if options.fuzz:
        print_firing(options.folder)


if __name__ == "__main__":
    main()
