"""`debug` under torch.distributed, and `debug_ranks`, on real gloo ranks."""

import os
import time

import pytest
import torch
import torch.distributed as dist

import workbench as wb
from tests.ranks.cases import CASES, only_on, sums, two_sums
from tests.ranks.group import on_ranks
from tests.rewrites import div_to_mul
from workbench.examples import tensor_parallel as examples

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def _imported_before_forking():
    wb.trace(torch.sin, torch.ones(2))


def told(lowering):
    verdict = lowering.verdict
    facts = verdict and (verdict.stage, verdict.kind, verdict.node, verdict.ranks)
    return lowering.to_dict()["outcome"], facts, str(verdict)


def test_every_rank_gets_the_same_right_verdict():
    first, second = on_ranks(lambda rank: {name: told(case(rank)) for name, case in CASES.items()})
    assert first == second
    both = (0, 1)
    assert {name: facts or outcome for name, (outcome, facts, _) in first.items()} == {
        "correct": "ok",
        "correct_with_nothing_kept": "ok",
        "drop_all_reduce": ("drop_all_reduce", "values", "add_1", both),
        "average_for_sum": ("average_for_sum", "values", "all_reduce", both),
        "add_bias_before_sum": ("add_bias_before_sum", "values", "add_tensor", both),
        "drop_wait": ("drop_wait", "malformed", "all_reduce_1", both),
        "wrong_on_one_rank": ("on_one_rank", "values", "sin", both),
        "other_order": ("on_one_rank", "crash", "all_reduce_1", both),
        "other_size": ("on_one_rank", "crash", "all_reduce_1", both),
        "one_collective_fewer": ("on_one_rank", "values", "add", both),
        "raises_on_one_rank": ("split_or_raise", "pass_raised", None, (1,)),
        "on_a_probe": ("on_one_rank", "values", "abs_1", both),
        "on_a_call": ("on_one_rank", "values", "abs_1", both),
        "dtensor": ("wrong_tanh", "values", "tanh", both),
    }
    assert "starts on rank 1" in first["wrong_on_one_rank"][2]
    for name in ("other_order", "other_size", "one_collective_fewer"):
        assert "the ranks would hang" in first[name][2]


def test_a_rank_that_dies_under_torchrun():
    dies = only_on(1, lambda gm: os._exit(1))
    result, nothing = on_ranks(lambda rank: told(sums(rank, dies, div_to_mul)))
    assert (result[1], nothing) == (("on_one_rank", "crash", None, (1,)), None)


def test_four_ranks_from_one_process():
    passes = [examples.split_all_reduce]
    ranks = wb.debug_ranks(examples.parallel_block, passes, world_size=4, decompose=False)
    assert (ranks.outcome, len(ranks), ranks.findings) == ("ok", 4, [])
    parts = [lowering[0].value("linear_1") for lowering in ranks]
    torch.testing.assert_close(ranks[3][1].value("wait_tensor"), sum(parts))
    assert not dist.is_initialized()


@pytest.mark.parametrize("fate", ["dies", "hangs"])
def test_a_lost_rank_is_a_finding_and_leaves_no_process(fate, tmp_path):
    def build(rank):
        (tmp_path / str(os.getpid())).touch()
        return two_sums, torch.ones(3, 4)

    def fatal(gm):
        if dist.get_rank() == 1:
            os.abort() if fate == "dies" else time.sleep(1000)

    verdict = wb.debug_ranks(build, fatal, decompose=False, timeout=2).verdict
    assert (verdict.stage, verdict.ranks) == ("fatal", (1,))
    assert {"dies": "SIGABRT", "hangs": "hangs"}[fate] in verdict.cause
    for process in tmp_path.iterdir():
        with pytest.raises(ProcessLookupError):
            os.kill(int(process.name), 0)


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (torch.nn.ReLU(), {}, "`build` is a ReLU"),
        (examples.parallel_block, {"world_size": 0}, "`world_size` is 0"),
        (examples.parallel_block, {"timeout": 0}, "not a timeout"),
        (examples.parallel_block, {"isolate": True}, "no option `isolate`"),
        (lambda rank: (two_sums, torch.ones(3, 4) * (1 / (1 - rank))), {}, "on rank 1, `build`"),
    ],
)
def test_bad_input(build, options, message):
    with pytest.raises(wb.WorkbenchError, match=message):
        wb.debug_ranks(build, **options)


def test_ranks_are_spawned_once_a_backward_has_run():
    torch.ones((), requires_grad=True).backward()
    passes = [examples.add_bias_before_sum]
    verdict = wb.debug_ranks(examples.parallel_block, passes, decompose=False).verdict
    assert (verdict.stage, verdict.ranks) == ("add_bias_before_sum", (0, 1))
