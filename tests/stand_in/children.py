"""Python children get the stand-in too, as they would get a real GPU."""

import os
from pathlib import Path

VARIABLE = "STAND_IN_GPU"  # The module that `site/sitecustomize.py` imports.
_HERE = Path(__file__).resolve().parent


def inherit(module):
    paths = [str(_HERE / "site"), str(_HERE.parents[1])]
    paths += filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    os.environ.update({VARIABLE: module, "PYTHONPATH": os.pathsep.join(dict.fromkeys(paths))})


def without_a_gpu():
    """The environment for a child that finds no GPU, be it real or a stand-in."""
    return os.environ | {VARIABLE: "", "CUDA_VISIBLE_DEVICES": ""}
