"""Outputs replace no input and no file of another kind, and do not show the home folder."""

import base64
import gzip
import importlib
import json
import re
import resource
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests.investigate.conftest import quick_save  # noqa: F401
from tests.investigate.subjects import X, debug
from tests.rewrites import aten, retarget
from workbench.cli import main


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.fixture(scope="module")
def lowering():
    return debug(torch.sin, X, retarget(aten.sin.default, aten.cos.default))


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("check model.pt2 --save ./model.pt2", "the input"),
        ("check empty.py:build --json empty.py", "the input"),
        ("diff a.wb b.wb --save link.wb", "the input `a.wb`"),
        ("open a.wb --html a.wb --no-browser", "the input"),
        ("open a.wb --html index.html --no-browser", "is not a page"),
        ("fuzz m:p --seeds old.json --json old.json", "the input"),
        ("run --json old.json train.py --baseline=old.json", "the input"),
        ("run --json train.py config.json", "is not a JSON report"),
        ("check model.pt2 --json config.json", "is not a JSON report"),
        ("check model.pt2 --html new --json new", "the output of --html"),
        ("check model.pt2 --html README.md --repro .", "the output of --html"),
        ("check model.pt2 --json new --repro new/bug", "the folder of --repro"),
    ],
)
def test_an_output_that_would_destroy_a_file_is_refused(command, words, capsys):
    files = dict.fromkeys(["model.pt2", "a.wb", "b.wb", "train.py"], "data") | {
        "empty.py": "",
        "index.html": '<!doctype html>\n<html lang="en">',
        "config.json": '{"version": 1}',
        "old.json": '{"version": 1, "outcome": "ok", "report": ""}',
    }
    for name, text in files.items():
        Path(name).write_text(text)
    Path("link.wb").symlink_to("a.wb")
    assert main(command.split()) == 2
    assert words in capsys.readouterr().err
    assert {p.name: p.read_text() for p in Path().iterdir() if not p.is_symlink()} == files


def test_reports_replace_their_own_kind():
    command = ["check", "tests.investigate.subjects:positive", "--json=~r", "--html=~p"]
    wb.Recording().to_html("~p")
    assert [main(command), main(command)] == [0, 0]
    assert json.loads(Path("~r").read_text())["outcome"] == "ok"


@pytest.mark.usefixtures("quick_save")
def test_a_full_disk_keeps_the_old_files(lowering):
    repro, recording = lowering.reduce(), wb.Recording([("one", lowering)])
    writers = [
        lambda: lowering.to_html("page"),
        lambda: recording.to_html("page"),
        lambda: repro.save("bug", overwrite=True),
    ]
    for write in writers:
        write()
    before = {p: p.read_bytes() for p in Path().rglob("*") if p.is_file()}
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) is signal.SIG_IGN  # As Python leaves it.
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        for write in writers:
            with pytest.raises(wb.WorkbenchError, match="cannot write"):
                write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert {p: p.read_bytes() for p in Path().rglob("*") if p.is_file()} == before


PROJECT = """
import torch

class Model(torch.nn.Module):
    def forward(self, x):
        return x.sin()

def build():
    return Model(), (torch.ones(3),)

def wrong(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default

def raises(gm):
    import pathlib, sys
    pathlib.Path(sys.modules[__name__].__file__).with_name("absent.yaml").read_text()

PASSES = [wrong, raises]
"""


def test_nothing_that_is_shared_shows_the_home_folder(tmp_path, monkeypatch):
    project = tmp_path / "alice smith" / "project"
    (project / "src").mkdir(parents=True)
    (project / "pyproject.toml").touch()
    (project / "src" / "shared_model.py").write_text(PROJECT)
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.syspath_prepend(project / "src")
    flags = ["--json", "report", "--html", "page"]
    assert main(["check", "shared_model:build", "--passes", "shared_model:PASSES", *flags]) == 1
    verdict = json.loads(Path("report").read_text())["verdict"]
    assert verdict["source"] == "src/shared_model.py:6"
    assert verdict["pass_source"] == "src/shared_model.py:13"

    module = importlib.import_module("shared_model")
    live = wb.debug(*module.build(), module.PASSES)
    assert live.verdict.source == f"{module.__file__}:6"
    live.reduce(live.findings[-1]).save("bug")
    del sys.modules["shared_model"]
    answers = re.search(r'id="answers">([^<]*)', Path("page").read_text())[1]
    shared = [path.read_bytes() for path in (Path("report"), Path("page"), *Path("bug").iterdir())]
    for content in (*shared, gzip.decompress(base64.b64decode(answers))):
        assert b"alice" not in content
    done = subprocess.run([sys.executable, "bug/repro.py"], capture_output=True, text=True)
    assert done.stdout.startswith("reproduced: the pass raises FileNotFoundError")
