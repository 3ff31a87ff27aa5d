"""`assert_lowering`, `to_dict` and `workbench check`."""

import json
import re
import sys
from pathlib import Path

import pytest
import torch

import workbench as wb
from tests import models
from tests.investigate import subjects
from tests.investigate.subjects import X, abs_to_relu, debug, merge
from tests.rewrites import aten, editing, remove_clones
from workbench.cli import main

HERE = "tests.investigate.subjects"


@pytest.fixture(autouse=True)
def _search_path_kept(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


def test_an_assertion_fails_with_the_diagnostic():
    with pytest.raises(AssertionError, match=r"(?s)^error\[crash\].*cannot merge"):
        wb.testing.assert_lowering(merge, X, [remove_clones], decompose=False)
    assert len(wb.testing.assert_lowering(merge, X, [], decompose=False)) == 1


def test_what_was_not_checked_does_not_pass_in_silence():
    options = {"decompose": False, "device": "meta"}
    with pytest.warns(wb.testing.IncompleteCheckWarning, match="no data"):
        wb.testing.assert_lowering(torch.sin, X, allow=["no_data"], **options)
    with pytest.raises(AssertionError, match=r"(?s)incomplete.*allow=\['no_data'\]"):
        wb.testing.assert_lowering(torch.sin, X, **options)
    bare = editing(aten.sin.default, lambda node: node.meta.clear())
    with pytest.raises(AssertionError, match=r"^warning: .* leaves no meta"):
        wb.testing.assert_lowering(torch.sin, X, bare, strict=True, decompose=False)
    marked = editing(aten.sin.default, lambda node: node.meta.update(on_device=True))
    with wb.run_as("on_device", None), pytest.raises(AssertionError, match="not_runnable"):
        wb.testing.assert_lowering(torch.sin, X, marked, decompose=False)


def test_the_dict_is_strict_json_with_the_documented_fields():
    content = debug(torch.abs, X.abs(), abs_to_relu, probe=2, gradients=True).to_dict()
    assert json.loads(json.dumps(content, allow_nan=False)) == content
    assert (content["version"], content["outcome"]) == (1, "error")
    assert content["verdict"] == content["findings"][0]
    assert content["verdict"]["input"] == content["probes"][0]["input"]
    manual = (Path(__file__).parents[2] / "docs" / "ci.md").read_text()
    parts = content, content["verdict"], content["stages"][0], content["probes"][0]
    assert {key for part in parts for key in part} <= set(re.findall(r"`(\w+)`", manual))


def test_a_finding_exits_with_1_and_leaves_its_files(tmp_path, capsys):
    files = [f"--{name}={tmp_path / name}" for name in ("html", "json", "repro")]
    command = ["check", f"{HERE}:merging", "--passes", f"{HERE}:PASSES", *files]
    assert main(command) == 1
    assert capsys.readouterr().out.startswith("error[crash]: pass 1 `remove_clones`")
    assert json.loads((tmp_path / "json").read_text())["verdict"]["node"] == "view"
    assert "cannot merge" in (tmp_path / "html").read_text()
    assert "reproduced: the graph raises" in (tmp_path / "repro" / "README.md").read_text()
    assert main(command) == 2
    assert "already has repro.py" in capsys.readouterr().err


def test_flags_reach_the_check():
    command = ["check", f"{HERE}:positive", "--passes", f"{HERE}:abs_to_relu"]
    assert main([*command, "--gradients"]) == 0
    assert main([*command, "--probe"]) == 1


def test_time_adds_a_table_and_a_line_for_each_graph(capsys):
    assert main(["check", f"{HERE}:positive", "--passes", f"{HERE}:abs_to_relu", "--time"]) == 0
    assert re.search(
        r"(?s)seconds +change.*in `abs_to_relu`, the nodes take", capsys.readouterr().out
    )


def test_a_gap_exits_with_3_unless_its_kind_is_allowed(capsys):
    command = ["check", f"{HERE}:positive", "--device", "meta"]
    assert main(command) == 3
    assert "help: to accept that, pass --allow no_data" in capsys.readouterr().out
    assert main([*command, "--allow", "random"]) == 3
    assert main([*command, "--allow", "random", "--allow", "no_data"]) == 0
    with pytest.raises(SystemExit, match="2"):
        main([*command, "--allow", "everything"])


def test_a_saved_program_and_a_file_of_passes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.export.save(torch.export.export(*models.mlp()), "model.pt2")
    Path("idle_passes.py").write_text("PASSES = [lambda gm: gm]")
    assert main(["check", "model.pt2", "--passes", "idle_passes.py:PASSES"]) == 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["absent.pt2"], "no file"),
        (["model"], "module:name"),
        (["absent_module:build"], "cannot import"),
        (["absent.py:build"], "no file"),
        ([f"{HERE}:mergin"], "did you mean `merging`"),
        ([f"{HERE}:merge"], "raises TypeError"),
        ([f"{HERE}:X"], "gives a Tensor"),
        ([f"{HERE}:odd_options"], "did you mean `decompose`"),
        ([f"{HERE}:merging", "--passes", f"{HERE}:X"], "not a pass"),
        ([f"{HERE}:merging", "--device", "gpu"], "not a device"),
        ([f"{HERE}:merging", "--isolate", "--timeout", "0"], "not a timeout"),
        ([f"{HERE}:merging", "--json", "absent/folder/out.json"], "cannot write"),
    ],
)
def test_misuse_exits_with_2(arguments, words, capsys, monkeypatch):
    odd_options = merge, (X,), {"decompos": False}
    monkeypatch.setattr(subjects, "odd_options", lambda: odd_options, raising=False)
    assert main(["check", *arguments]) == 2
    assert words in capsys.readouterr().err
