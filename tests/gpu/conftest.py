"""The same tests run on a real GPU and, under a plugin from `tests.stand_in`, on a stand-in."""

import pytest
import torch

from tests.stand_in.machine import MACHINE
from workbench.execution.hazards import LOST


@pytest.fixture(autouse=True)
def _working_stand_in():
    yield
    MACHINE.reset()
    LOST.clear()


@pytest.fixture
def machine():
    if MACHINE.type is None:
        pytest.skip("needs the stand-in's switches")
    MACHINE.reset()
    return MACHINE


@pytest.fixture
def real_gpu():
    if MACHINE.type is not None:
        pytest.skip("needs a real GPU")


@pytest.fixture(scope="session")
def torchvision():
    pytest.importorskip("torchvision")
    if MACHINE.type == "cuda":
        from tests.stand_in import dispatch

        dispatch.install("CUDA", "torchvision")


@pytest.fixture
def second_gpu():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    return torch.device("cuda", 1)
