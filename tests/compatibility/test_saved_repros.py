"""Repros that version 0.1.0 saved still run, and fail for their own fault.

`save_repros.py` made the folders. Users hold such files too, so never edit them to pass a test.
Two of them need the upgrade step that CHANGELOG.md gives, which is made on a copy.
"""

import ast
import importlib
import re
import runpy
import shutil
from pathlib import Path

import pytest
import torch

from tests.compatibility import save_repros
from tests.investigate.conftest import quick_save  # noqa: F401

SAVED = Path(__file__).with_name("saved_repros")
# How each script's report starts, and how its test's message does.
FAULTS = {
    "example_operator": (
        "output 0 differs",
        "error[values]: pass 1 `fuse_swish_with_hidden_write`",
    ),
    "fused_activation": (
        "output 0 differs",
        "error[values]: pass 1 `fuse_activation` breaks `sin`",
    ),
    "library_operator": ("output 0 differs", "error[values]: pass 1 `lower_resize_with_pytorch"),
    "lossy_pass": ("output 0 differs", "error[values]: pass 1 `coarsen` breaks `sin`"),
    "metadata_override": ("output 0 differs", "output 0 differs"),
    "packed_linear": ("output 0 differs", "error[values]: pass 1 `pack_without_bias`"),
    "plain_pass": ("the graph raises RuntimeError: view", "error[crash]: pass 1 `remove_clones`"),
    "probe": ("output 0 differs", "error[values]: pass 1 `abs_to_relu` breaks `abs_1`"),
    "raising_pass": ("the pass raises IndexError", "error[pass_raised]: pass 1 `read_missing"),
}
every_repro = pytest.mark.parametrize("name", sorted(folder.name for folder in SAVED.iterdir()))


UPGRADES = {
    r"import workbench\.(pipeline\.conventions|integrations\.inductor\.meanings)\n": "",
    r"object\.__new__\(.*Lossy\)\n.*\{'passes': (.*), 'min_snr': (.*)\}\)": r"wb.lossy(\1, \2)",
    r"[\w.]*\._unpacked_linear\((\w+), \w+, (\w+), (\w+), \w+\)": (
        r"torch.nn.functional.linear(\1, \2, \3)"
    ),
}


@pytest.fixture(scope="module")
def upgraded(tmp_path_factory):
    folder = shutil.copytree(SAVED, tmp_path_factory.mktemp("old") / "repros")
    for path in (folder / "lossy_pass" / "test_repro.py", folder / "packed_linear" / "repro.py"):
        for old, new in UPGRADES.items():
            path.write_text(re.sub(old, new, path.read_text()))
    return folder


@every_repro
def test_the_script_reproduces_its_fault(upgraded, name, capsys):
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(upgraded / name / "repro.py"), run_name="__main__")
    assert end.value.code == 1
    assert capsys.readouterr().out.startswith(f"reproduced: {FAULTS[name][0]}")


def failure_of(folder):
    test = runpy.run_path(str(folder / "test_repro.py"))["test_regression"]
    with pytest.raises(AssertionError) as failure:
        test()
    return str(failure.value)


@every_repro
def test_the_regression_test_fails_for_its_fault(upgraded, name):
    if name == "packed_linear" and not torch.backends.mkl.is_available():
        pytest.skip("its pass needs MKL")
    assert failure_of(upgraded / name).startswith(FAULTS[name][1])


def test_a_lossy_pass_keeps_its_bound(upgraded):
    assert "30 dB" in failure_of(upgraded / "lossy_pass")


def names_of_ours(code):
    """Each module of the package that the code imports, and each dotted name that it reads."""
    for node in ast.walk(ast.parse(code)):
        assert not (isinstance(node, ast.ImportFrom) and node.module.startswith("workbench"))
        if isinstance(node, ast.Import):
            yield from (each.name for each in node.names if each.name.startswith("workbench"))
        elif isinstance(node, ast.Attribute) and re.fullmatch(
            r"(workbench|wb)[\w.]+", text := ast.unparse(node)
        ):
            yield re.sub(r"^wb\b", "workbench", text)


@pytest.mark.skipif(not torch.backends.mkl.is_available(), reason="one pass needs MKL")
@pytest.mark.usefixtures("quick_save")
def test_new_repros_use_public_names_only(tmp_path):
    modules = [f"workbench{end}" for end in ("", ".examples", ".ops", ".passes", ".testing")]
    public = {f"{m}.{name}" for m in modules for name in importlib.import_module(m).__all__}
    torch.manual_seed(0)
    used = set()
    for name, repro in save_repros.repros():
        folder = repro.save(tmp_path / name)
        used |= {each for path in folder.glob("*.py") for each in names_of_ours(path.read_text())}
        assert ("runs the graphs" in repro.about_test) == (name == "metadata_override")
    assert {"workbench.lossy", "workbench.ops", "workbench.examples.remove_clones"} <= used
    assert used <= {*modules, *public}
