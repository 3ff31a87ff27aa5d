import runpy

import pytest

from workbench.investigate.repro import folder


@pytest.fixture(scope="module")
def quick_save():
    """Have `save` try its script in this process. Starting torch afresh takes seconds each time."""

    def run_here(place, *_):
        found = runpy.run_path(str(place / "repro.py"))["symptom"]()
        return bool(found), found or "not reproduced"

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(folder, "_run_afresh", run_here)
        yield
