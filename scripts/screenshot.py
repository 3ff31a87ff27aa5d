"""Make the README's picture: python -m scripts.screenshot

It shows BERT-base with random weights in a real JupyterLab, and needs Chromium and no network.
"""

import tempfile
from pathlib import Path

from tests.views.browser import ROOT, chromium, jupyterlab, watched_page

PICTURE = ROOT / "docs" / "images" / "workbench.png"
SETUP = """
import workbench as wb
from benchmarks.bert_workload import bert, remove_clones, with_fault
lowering = wb.debug(*bert(tokens=32), with_fault(remove_clones), progress=False)
"""


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab(Path(home)) as lab,
        chromium() as browser,
    ):
        page, problems = watched_page(browser, device_scale_factor=1.5)
        notebook = lab.open(page)
        notebook.python(SETUP)
        workbench = notebook.show("lowering")
        workbench.get_by_label("Hide unchanged").check()
        page.mouse.move(0, 0)
        if problems:
            raise SystemExit("\n".join(problems))
        workbench.screenshot(path=PICTURE)
    print(f"wrote {PICTURE.relative_to(ROOT)}")


if __name__ == "__main__":
    main()
