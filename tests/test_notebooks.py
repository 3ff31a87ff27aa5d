import re
from pathlib import Path

import nbformat
from nbclient import NotebookClient

ROOT = Path(__file__).parent.parent


def test_the_first_notebook(tmp_path):
    notebook = nbformat.read(next((ROOT / "notebooks").glob("01*.ipynb")), as_version=4)
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": tmp_path}}).execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", ())]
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
