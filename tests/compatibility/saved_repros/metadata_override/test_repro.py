"""Fails until `After` in repro.py is mended. It does not call the pass itself."""

import runpy
from pathlib import Path


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    found = repro["symptom"]()
    assert not found, found
