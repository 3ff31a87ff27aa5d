import pytest

from tests.docs.examples import PAGES, SLOW, has_examples, run_page


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page for page in ("README.md", *PAGES) if has_examples(page) and page not in SLOW]
)
def test_the_examples_run_and_print_what_the_page_shows(page, tmp_path):
    run_page(page, tmp_path)
