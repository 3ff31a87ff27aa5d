"""Repros that version 0.1.0 saved still run, and fail for their own fault.

`save_repros.py` made the folders. Users hold such files too, so never edit them to pass a test.
"""

import runpy
from pathlib import Path

import pytest
import torch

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


@every_repro
def test_the_script_reproduces_its_fault(name, capsys):
    with pytest.raises(SystemExit) as end:
        runpy.run_path(str(SAVED / name / "repro.py"), run_name="__main__")
    assert end.value.code == 1
    assert capsys.readouterr().out.startswith(f"reproduced: {FAULTS[name][0]}")


def failure_of(name):
    test = runpy.run_path(str(SAVED / name / "test_repro.py"))["test_regression"]
    with pytest.raises(AssertionError) as failure:
        test()
    return str(failure.value)


@every_repro
def test_the_regression_test_fails_for_its_fault(name):
    if name == "packed_linear" and not torch.backends.mkl.is_available():
        pytest.skip("its pass needs MKL")
    assert failure_of(name).startswith(FAULTS[name][1])


def test_a_lossy_pass_keeps_its_bound():
    assert "30 dB" in failure_of("lossy_pass")
