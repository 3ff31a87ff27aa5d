import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

ROOT = Path(__file__).parents[2]
FIRST, *LATER = sorted((ROOT / "notebooks").glob("*.ipynb"))


def outputs_of(path, folder):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    return [output for cell in notebook.cells for output in cell.get("outputs", ())]


@pytest.fixture(autouse=True)
def _offline(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")


@pytest.mark.parametrize("path", LATER, ids=lambda path: path.stem)
def test_a_notebook_runs_and_shows_a_diagnostic(path, tmp_path):
    shown = [
        o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs_of(path, tmp_path)
    ]
    assert re.search(r"error\[\w+\]: |ok: no error", "\n".join(shown))


def test_the_first_notebook(tmp_path):
    outputs = outputs_of(FIRST, tmp_path)
    text = "\n".join(o.get("text") or o.get("data", {}).get("text/plain", "") for o in outputs)
    assert "view size is not compatible" in text
    assert "pass 3 `remove_clones` breaks `view_9`" in text
    assert "same edit ×12" in text
    assert "`approximate_one_gelu` breaks `gelu_6`" in text
    assert text.strip().splitlines()[-1].startswith("ok: no error in 5 stages")
    assert any("view_9" in o.get("data", {}).get("text/html", "") for o in outputs)


def test_the_readme_example_prints_what_the_readme_shows(capsys):
    readme = (ROOT / "README.md").read_text()
    exec(re.search(r"```python\n(.*?)```", readme, re.DOTALL)[1], {})
    shown = re.search(r"```text\n(.*?)```", readme, re.DOTALL)[1]
    assert capsys.readouterr().out.startswith(shown)
