"""A watch says `ok` only of what it compared."""

import gc
import multiprocessing

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd

import workbench as wb
from tests.integrations.titles import short_titles

aten = torch.ops.aten
pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("afresh")]


def capped(module, _):
    return lambda *values: [each.clamp(max=6) for each in module(*values)]


def plus_one(backend="eager"):
    return torch.compile(lambda x: x + 1, backend=backend)


def kinds(recording):
    return recording.outcome, {gap.kind for gap in recording.gaps}


def test_a_block_that_raised():
    with pytest.raises(KeyError), wb.watch() as recording:
        plus_one()(torch.ones(2))
        raise KeyError
    assert kinds(recording) == ("incomplete", {"raised"})


def test_an_export_that_no_watched_compiler_finished():
    with wb.watch() as recording:
        torch.export.export(nn.ReLU(), (torch.ones(2),)).run_decompositions()
    assert kinds(recording) == ("incomplete", {"unfinished"})


def test_a_call_in_a_forked_worker():
    compiled = plus_one()
    with wb.watch() as recording:
        compiled(torch.ones(2))
        worker = multiprocessing.get_context("fork").Process(target=compiled, args=[torch.ones(2)])
        worker.start()
        worker.join()
    assert kinds(recording) == ("incomplete", {"unseen"})


@pytest.mark.parametrize(("was_found", "outcome"), [(False, "incomplete"), (True, "error")])
def test_a_function_that_the_collector_does_not_list(monkeypatch, was_found, outcome):
    compiled = plus_one(capped)
    if was_found:  # As the pytest plugin does before it freezes.
        with wb.watch():
            pass
    monkeypatch.setattr(gc, "get_referrers", lambda *_: [])  # As after `gc.freeze()`.
    with wb.watch() as recording:
        compiled(torch.ones(2))
        compiled(torch.full([2], 9.0))
    assert recording.outcome == outcome


def test_a_call_in_an_inner_watch():
    compiled = plus_one(capped)
    with wb.watch() as outer:
        compiled(torch.ones(2))
        with wb.watch() as inner:
            compiled(torch.full([2], 9.0))
    assert (kinds(outer), inner.outcome) == (("incomplete", {"unseen"}), "error")


def test_every_call_of_a_cheap_loop_is_checked():
    compiled = plus_one(capped)
    with wb.watch() as recording:
        for step in range(12):
            compiled(torch.full([2], 9.0 if step == 10 else 1.0))
    assert (recording.outcome, short_titles(recording)[-1]) == ("error", "graph 1, call 11")


def test_a_joined_recording_has_the_worse_outcome():
    with wb.watch() as clean:
        plus_one()(torch.ones(2))
    with wb.watch() as failed:
        plus_one(capped)(torch.full([2], 9.0))
    clean += failed
    assert (clean.outcome, len(clean.titles)) == ("error", 2)


def test_a_wrong_backward_is_not_put_down_to_rounding():
    def wrong_backward(module, _):
        for node in module.graph.find_nodes(op="call_function", target=aten.tanh_backward.default):
            node.target = aten.sigmoid_backward.default
        module.recompile()
        return module

    backend = aot_autograd(fw_compiler=lambda module, _: module, bw_compiler=wrong_backward)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
    with wb.watch() as recording:
        torch.compile(model, backend=backend)(torch.randn(3, 4)).sum().backward()
    assert recording.verdict.kind == "gradient"


@pytest.mark.parametrize(("passes", "outcome"), [(1, "ok"), (2, "incomplete")])
def test_a_second_backward_pass_through_one_call_is_a_gap(passes, outcome):
    torch.compiler.reset()
    with wb.watch() as recording:
        loss = torch.compile(torch.sin, backend="eager")(torch.randn(3, requires_grad=True)).sum()
        for _ in range(passes):
            loss.backward(retain_graph=True)
    assert recording.outcome == outcome
