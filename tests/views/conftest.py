import os

import pytest

import workbench as wb
from workbench import examples


@pytest.fixture
def broken():
    """`remove_clones` makes a view crash in each of two layers."""
    return wb.debug(*examples.tiny_transformer(2), examples.PIPELINE)


@pytest.fixture(scope="module")
def browser():
    from tests.views.browser import chromium, find_chromium

    if find_chromium() is None:
        reason = "needs Chromium on PATH: `apt install chromium`, or your system's equivalent"
        (pytest.fail if "CI" in os.environ else pytest.skip)(reason)
    with chromium() as started:
        yield started
