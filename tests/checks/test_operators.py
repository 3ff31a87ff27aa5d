"""Custom operators: dispatch tables, defects of registration, and meanings given by users."""

import pytest
import torch
from torch import Tensor

import workbench as wb

aten = torch.ops.aten


def operator(name, kernel, fake=torch.empty_like, device=None):
    op = torch.library.custom_op(
        f"test_operators::{name}",
        kernel,
        mutates_args=(),
        device_types=device,
        schema="(Tensor x) -> Tensor",
    )
    op.register_fake(lambda x: fake(x))
    return getattr(torch.ops.test_operators, name).default, op


def clamped(x: Tensor) -> Tensor:
    return x.clamp(min=0)


sound, _sound = operator("sound", clamped)
cuda_only, _cuda_only = operator("cuda_only", clamped, device="cuda")
wide_fake, _wide = operator("wide_fake", clamped, lambda x: torch.empty_like(x).double())
scribbles, _scribbles = operator("scribbles", lambda x: x.clamp_(min=0).clone())
library = torch.library.Library("test_operators", "FRAGMENT")
library.define("on_device(Tensor x) -> Tensor")
on_device = torch.ops.test_operators.on_device.default


def swap(old, new, refresh=False):
    def swap_operator(gm):
        for node in gm.graph.find_nodes(op="call_function", target=old):
            with gm.graph.inserting_after(node):
                made = gm.graph.call_function(new, node.args)
            made.meta["val"] = new(node.args[0].meta["val"]) if refresh else node.meta["val"]
            node.replace_all_uses_with(made)
            gm.graph.erase_node(node)

    return swap_operator


def debug(model, *passes):
    return wb.debug(model, torch.randn(4, 5), passes, decompose=False, device="cpu")


def simple(x):
    return (x * 2).relu().sin()


def test_the_table_shows_where_kernels_are_written_and_which_is_selected():
    table = wb.dispatch_table(sound, torch.ones(2))
    assert table.selected == "CompositeExplicitAutograd"
    assert table.kernels.loc["CPU", "registered_at"].endswith(
        f"test_operators.py:{clamped.__code__.co_firstlineno}"
    )
    assert table.kernels.index[table.kernels.selected].tolist() == ["CPU"]
    assert wb.dispatch_table(_sound, torch.ones(2, device="meta")).selected == "Meta"
    assert "test_operators::sound(Tensor x) -> Tensor" in repr(table)

    missing = wb.dispatch_table("test_operators::cuda_only", torch.ones(2))
    assert missing.selected is None
    assert missing.kernels.kernel.notna()[["CPU", "CUDA", "Meta"]].tolist() == [False, True, True]


def test_the_route_follows_autocast_and_layout():
    x = torch.ones(2, 2)
    assert wb.dispatch_table(aten.mm, x, x).outcome == "these inputs select Autograd, then CPU"
    with torch.autocast("cpu"):
        assert "select AutocastCPU, then" in wb.dispatch_table(aten.mm, x, x).outcome
    assert wb.dispatch_table(aten.mm, x.to_sparse(), x).selected == "SparseCPU"
    assert wb.dispatch_table(aten.linear, x, x).selected == "CompositeImplicitAutograd"


@pytest.mark.parametrize(
    ("op", "words"),
    [("aten::rellu", "did you mean `aten::relu`"), (torch.relu, "not an operator"),
     (aten.sub, "several overloads")],
)  # fmt: skip
def test_what_names_no_one_operator_is_refused(op, words):
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.dispatch_table(op)


def test_a_sound_operator_gets_no_finding():
    assert not debug(simple, swap(aten.relu.default, sound)).findings


def test_a_missing_kernel():
    (finding,) = debug(simple, swap(aten.relu.default, cuda_only)).findings
    assert (finding.kind, finding.op) == ("crash", str(cuda_only))
    assert "missing kernel" in finding.cause
    assert "none for CPU, only for CUDA" in finding.cause


@pytest.mark.parametrize(("refresh", "severity"), [(True, "error"), (False, "warning")])
def test_a_wrong_fake_kernel_is_an_error_once_metadata_comes_from_it(refresh, severity):
    passes = swap(aten.relu.default, wide_fake, refresh), swap(aten.sin.default, aten.sin.default)
    (finding,) = debug(simple, *passes).findings
    assert (finding.kind, finding.severity, finding.stage_index) == ("stale_meta", severity, 1)
    assert "fake kernel" in finding.cause
    assert "float64, not float32" in finding.cause
    assert finding.repaired_by is None


def reads_again(x):
    doubled = x * 2
    return doubled.relu() + doubled.sin()


@pytest.mark.parametrize(
    ("model", "kind", "severity"),
    [(lambda x: x.relu(), "mutation", "error"), (reads_again, "values", "error"),
     (simple, "mutation", "warning")],
)  # fmt: skip
def test_an_undeclared_mutation(model, kind, severity):
    (finding,) = debug(model, swap(aten.relu.default, scribbles)).findings
    assert (finding.kind, finding.severity) == (kind, severity)
    assert "undeclared mutation: test_operators.scribbles.default writes" in finding.cause


def test_a_node_with_no_way_to_run_leaves_its_stage_not_run():
    lowering = debug(simple, swap(aten.relu.default, on_device))
    assert lowering[-1].status == "not run"
    assert "missing kernel" in lowering[-1].notes[0]
    assert lowering[-1].diff.added == ["on_device_default"]
    assert str(lowering).splitlines()[-1].startswith("incomplete")

    assert lowering.apply(swap(on_device, aten.relu.default)).status == "exact"
    verdict = lowering.replace(-1, swap(on_device, aten.abs.default)).verdict
    assert "`swap_operator` could not be run, and may be at fault" in verdict.cause


def test_an_operator_runs_as_its_user_says():
    lower = swap(aten.relu.default, on_device)
    with wb.run_as(on_device, torch.relu):
        assert debug(simple, lower)[-1].status == "exact"
    with wb.run_as(on_device.overloadpacket, torch.abs):
        assert debug(simple, lower).verdict.node == "on_device_default"
    with wb.run_as(sound, None):
        assert debug(simple, swap(aten.relu.default, sound))[-1].status == "not run"


def test_meaning_in_metadata_is_run_and_a_change_of_it_alone_is_seen():
    def fuse(gm):
        (relu,) = gm.graph.find_nodes(op="call_function", target=aten.relu.default)
        relu.args[0].meta["floor"] = 0.0
        relu.replace_all_uses_with(relu.args[0])
        gm.graph.erase_node(relu)

    def raise_floor(gm):
        gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor)[0].meta["floor"] = 0.5

    def floored(floor, op, *args):
        return op(*args).clamp(min=floor)

    assert debug(simple, fuse).verdict.stage == "fuse"
    with wb.run_as("floor", floored):
        lowering = debug(simple, fuse, raise_floor)
    assert (lowering["fuse"].status, lowering["fuse"].notes) == ("exact", ())
    assert (lowering.verdict.stage, lowering.verdict.node) == ("raise_floor", "mul")
    assert "ran as floored(0.0) and now runs as floored(0.5)" in lowering.verdict.cause


@pytest.mark.parametrize("arguments", [(3, torch.relu), (sound, 3)])
def test_run_as_refuses_what_is_no_operator_or_function(arguments):
    with pytest.raises(wb.WorkbenchError):
        wb.run_as(*arguments)


@pytest.mark.parametrize(
    ("tensor", "order"),
    [
        (torch.ones(2, 3, 4, 5), (0, 1, 2, 3)),
        (torch.ones(1, 3, 4, 5).to(memory_format=torch.channels_last), (0, 2, 3, 1)),
        (torch.ones(2, 1, 4, 5).to(memory_format=torch.channels_last), (0, 1, 2, 3)),
        (torch.ones(2, 3, 4).permute(2, 0, 1), (1, 2, 0)),
    ],
)
def test_the_node_table_has_dim_order(tensor, order):
    lowering = wb.trace(lambda x: x + 1, tensor, decompose=False)
    assert lowering[0].nodes.loc["x", "dim_order"] == order
