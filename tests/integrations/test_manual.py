import re
import runpy
from pathlib import Path

import pytest

PAGES = Path(__file__).parents[2] / "docs"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", ["executorch", "plugins", "quantization", "tensorrt", "fuzzing", "writing-passes"]
)
def test_the_example_prints_what_the_page_shows(page, capsys, tmp_path):
    text = next(PAGES.rglob(f"{page}.md")).read_text()
    (script := tmp_path / "example.py").write_text(re.search(r"```python\n(.*?)```", text, re.S)[1])
    runpy.run_path(str(script))
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", text, re.DOTALL)[1]
