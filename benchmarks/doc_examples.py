"""Run the manual's examples that are too slow for CI: python -m benchmarks.doc_examples"""

import tempfile
from pathlib import Path

from tests.docs.examples import SLOW, run_page


def main() -> None:
    for page in SLOW:
        with tempfile.TemporaryDirectory() as folder:
            run_page(page, Path(folder))
        print(f"{page}: ok", flush=True)


if __name__ == "__main__":
    main()
