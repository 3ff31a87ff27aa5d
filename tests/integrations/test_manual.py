import re
from pathlib import Path

import pytest

PAGES = Path(__file__).parents[2] / "docs" / "integrations"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", ["executorch", "quantization", "tensorrt"])
def test_the_example_prints_what_the_page_shows(page, capsys):
    text = (PAGES / f"{page}.md").read_text()
    exec(re.search(r"```python\n(.*?)```", text, re.DOTALL)[1], {})
    assert capsys.readouterr().out == re.search(r"```text\n(.*?)```", text, re.DOTALL)[1]
