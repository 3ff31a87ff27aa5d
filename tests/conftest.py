import contextlib
import gc
import os
from pathlib import Path

import pytest
import torch

with contextlib.suppress(ImportError):  # tests/gpu runs without it.
    from hypothesis import settings

    settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
    settings.load_profile("seeded")
torch.set_num_threads(1)  # The tests run in parallel, on small tensors.

# Or each process builds and loads a test program for every vector extension of the CPU.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "1")

GPU_TESTS = Path(__file__).resolve().with_name("gpu")
FIRST = ("test_ranks", "test_notebooks", "test_in_browser", "test_fuzz", "test_inductor")
collect_ignore = ["gpu"]  # pytest still collects it when it is named.


def pytest_configure(config):
    """Hide GPUs from all but the GPU tests, since the workbench runs on one whenever it can."""
    paths = [config.invocation_params.dir / arg.partition("::")[0] for arg in config.args]
    wants_gpu = [path.resolve().is_relative_to(GPU_TESTS) for path in paths]
    if not any(wants_gpu):
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Read when CUDA starts, not when torch loads.
    elif not all(wants_gpu):
        raise pytest.UsageError("the other tests hide the GPU: run `pytest tests/gpu` by itself")


def pytest_collection_modifyitems(items):
    """Start with the longest files. Ranks lead: once a backward has run, they cannot be forked."""
    place = {name: index for index, name in enumerate(FIRST)}
    items.sort(key=lambda item: place.get(item.path.stem, len(FIRST)))


def pytest_collection_finish():
    """Millions of imported objects would be walked by every collection, and by every watch."""
    gc.freeze()
    gc.set_threshold(20_000, 10, 20)


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
