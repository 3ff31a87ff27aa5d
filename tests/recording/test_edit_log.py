"""The log of a pass's edits."""

import contextlib
import gc
import weakref

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import workbench as wb
from tests.rewrites import aten, calls, done, emit, swap

X = torch.linspace(0.5, 2, 6)


class Injected(RuntimeError):
    pass


def careful(gm):
    """Correct. It makes every kind of edit, and swallows whatever those raise."""
    with contextlib.suppress(Exception):
        (node,) = calls(gm, aten.neg.default)
        swap(node, new := emit(node, aten.mul.Tensor, node.args[0], 1))
        new.update_arg(1, -1)
        return make_fx(done(gm))(X)


@pytest.mark.parametrize(
    "target",
    [
        "edit_log._note",
        "edit_log._own_part",
        "edit_log._retraced_node",
        "edit_log._node_of_line",
        "edit_log.pass_stack",
        "history.Log.history",
        "log_reader.telling_line",
    ],
)
def test_an_error_of_our_own_reaches_the_caller(monkeypatch, target):
    def broken(*args):
        raise Injected

    with monkeypatch.context() as patch, pytest.raises(Injected):
        patch.setattr(f"workbench.recording.edits.{target}", broken)
        wb.debug(torch.neg, X, [careful], decompose=False)
    assert wb.debug(torch.neg, X, [careful], decompose=False)[-1].status == "exact"


def test_the_log_keeps_no_graph_of_the_pass_alive():
    seen = []

    def twice(gm):
        between = make_fx(gm)(X)
        seen.append(weakref.ref(between.graph))
        result = torch.fx.Transformer(between).transform()
        del between
        gc.collect()
        seen.append(seen[0]())
        return result

    wb.debug(torch.neg, X, [twice], decompose=False)
    assert seen[1] is None
