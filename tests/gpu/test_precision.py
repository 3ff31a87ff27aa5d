"""Every entry point works in full precision, and leaves the user's settings as they were."""

import pytest
import torch
from torch import Tensor, nn

import workbench as wb
from tests.gpu.subjects import outcome
from tests.rewrites import aten, retarget

pytestmark = pytest.mark.cuda
cudnn, matmul = torch.backends.cudnn, torch.backends.cuda.matmul
REDUCTIONS = [f"allow_{half}_reduced_precision_reduction" for half in ("fp16", "bf16")]
SEEN = []


def shortcuts():
    """The settings that trade precision for speed, and whether each is on."""
    return {
        "tf32 matmul": matmul.fp32_precision == "tf32",
        "tf32 convolution": cudnn.conv.fp32_precision == "tf32",
        "kernel search": cudnn.benchmark,
        "fp16 accumulation": matmul.allow_fp16_accumulation,
        **{name: getattr(matmul, name) for name in REDUCTIONS},
    }


def settings():
    split_k = [getattr(matmul, f"{name}_split_k") for name in REDUCTIONS]
    precisions = [each.fp32_precision for each in (matmul, cudnn, cudnn.conv, cudnn.rnn)]
    return shortcuts(), split_k, precisions, cudnn.deterministic


@pytest.fixture(autouse=True)
def _every_shortcut():
    flags = {name: getattr(matmul, name) for name in ("allow_fp16_accumulation", *REDUCTIONS)}
    for name in flags:
        setattr(matmul, name, True)
    before = torch.get_float32_matmul_precision()
    with cudnn.flags(enabled=True, benchmark=True, allow_tf32=True):
        torch.set_float32_matmul_precision("high")
        assert all(shortcuts().values())
        yield
    torch.set_float32_matmul_precision(before)
    for name, value in flags.items():
        setattr(matmul, name, value)


@torch.library.custom_op("gpu_tests::spy", mutates_args=())
def spy(x: Tensor) -> Tensor:
    SEEN.append({name for name, is_on in shortcuts().items() if is_on})
    return x.cos()


spy.register_fake(torch.empty_like)


def spied_on():
    """The spy runs in every stage, and is the faulty node too. Old stages are evicted."""
    plant = retarget(aten.sin.default, torch.ops.gpu_tests.spy.default)
    return wb.debug(lambda x: spy(x).sin(), torch.randn(8), [plant], memory_budget=0, reuse=False)


ENTRY_POINTS = {
    "debug": lambda lowering: spied_on(),
    "reduce": lambda lowering: lowering.reduce(),
    "fixes": lambda lowering: lowering.fixes(),
    "compare_devices": lambda lowering: lowering.compare_devices("cpu", "cuda"),
    "evicted value": lambda lowering: lowering[0].value("spy"),
}


@pytest.mark.parametrize("name", ENTRY_POINTS)
def test_no_shortcut_is_on_while_a_node_runs(name):
    before = settings()
    lowering = spied_on()
    SEEN.clear()
    ENTRY_POINTS[name](lowering)
    assert SEEN
    assert set().union(*SEEN) == set()
    assert settings() == before


@pytest.mark.parametrize("name", REDUCTIONS)
def test_a_ban_on_split_k_comes_back(name):
    setattr(matmul, name, (False, False))
    before = settings()
    spied_on()
    assert settings() == before


def test_an_evicted_value_comes_back_with_the_same_numbers():
    job = (
        lambda x: (x @ x).sin(),
        torch.randn(64, 64),
        [retarget(aten.sin.default, aten.cos.default)],
    )
    kept, evicted = (wb.debug(*job, memory_budget=size, reuse=False) for size in (None, 0))
    assert torch.equal(evicted[0].value("matmul"), kept[0].value("matmul"))


def test_tf32_and_a_cudnn_search_cause_no_alarm():
    model = nn.Sequential(nn.Conv2d(32, 64, 3), nn.BatchNorm2d(64), nn.Linear(30, 256)).eval()
    lowering = wb.debug(model, torch.randn(4, 32, 32, 32), wb.passes.ATEN_LOWERING)
    assert torch.get_float32_matmul_precision() == "high"
    assert (lowering.device.type, outcome(lowering)) == ("cuda", "ok")
    assert lowering.compare_devices("cpu", "cuda") is None
