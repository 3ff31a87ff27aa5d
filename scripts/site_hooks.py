"""Hooks for MkDocs: the README is the first page, and its links give the order of the others."""

import re
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files

README = (Path(__file__).parents[1] / "README.md").read_text()
SECTIONS = {"guides": "Guides", "": "Topics", "integrations": "Compilers"}


def on_config(config: MkDocsConfig) -> None:
    folder = Path(config.docs_dir)
    found = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*.md"))
    pages = dict.fromkeys([*re.findall(r"\]\(docs/([\w/-]+\.md)\)", README), *found])
    sections = (
        {title: [page for page in pages if page.rpartition("/")[0] == folder]}
        for folder, title in SECTIONS.items()
    )
    config.nav = ["index.md", *sections]


def on_files(files: Files, config: MkDocsConfig) -> None:
    files.append(File.generated(config, "index.md", content=README.replace("](docs/", "](")))
