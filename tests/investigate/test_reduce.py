import functools
import runpy
import sys

import pytest
import torch
from torch import nn

import workbench as wb
from tests import models
from tests.investigate.subjects import X, debug, merge, rewrite
from tests.rewrites import (
    aten,
    bypass,
    calls,
    div_to_mul,
    editing,
    remove_clones,
    retarget,
    square_to_mul,
)
from workbench import examples

pytestmark = pytest.mark.usefixtures("quick_save")


def run_test(folder):
    runpy.run_path(str(folder / "test_repro.py"))["test_regression"]()


@pytest.fixture(scope="module")
def transformer():
    return wb.debug(*examples.tiny_transformer(2), examples.PIPELINE)


def test_a_crash_keeps_the_order_of_its_strides_at_small_sizes(transformer):
    repro = transformer.reduce()
    [x] = repro.args
    assert (repro.op_count, repro.passes) == (1, [examples.remove_clones])
    assert x.numel() <= 24 and x.stride(2) > x.stride(1)
    repro.before(x)
    with pytest.raises(RuntimeError, match="view size is not compatible"):
        repro.graph_module.forward(x)


def test_the_one_value_that_matters_is_kept():
    x = torch.randn(300, 200)
    x[250, 170] = 20.5
    clamp = rewrite(aten.relu.default, aten.clamp.default, arguments=lambda n: (*n.args, 0, 20))
    [small] = debug(lambda x: x.relu().sum(0), x, clamp).reduce().args
    assert small.numel() == 6 and small.max() == 20.5


def test_an_offset_is_kept_and_a_large_storage_is_not():
    def from_the_start(node):
        shape = list(node.meta["val"].shape)
        node.target, node.args = aten.as_strided.default, (node.args[0], shape, [1], 0)

    big = torch.randn(50_000)
    lowering = debug(
        lambda x: x[700:740].view(-1).exp(), big, editing(aten.view.default, from_the_start)
    )
    [small] = lowering.reduce().args
    assert small.storage_offset() > 0 and small.untyped_storage().nbytes() < 100


def test_inputs_that_share_storage_still_do(tmp_path):
    def model(x):
        y = x.sin()
        return y[1:].relu() + y[:-1]

    repro = debug(model, X, retarget(aten.relu.default, aten.relu_.default)).reduce()
    saved = torch.load(repro.save(tmp_path) / "tensors.pt", weights_only=True)
    whole, part = saved["args"]
    assert part.storage_offset() == 4
    assert part.untyped_storage().data_ptr() == whole.untyped_storage().data_ptr()


def test_the_fewest_passes_that_are_needed_together(tmp_path):
    def drop_small_factors(gm):
        for node in calls(gm, aten.mul.Tensor):
            if isinstance(node.args[1], float):
                node.update_arg(1, round(node.args[1], 1))

    passes = square_to_mul, div_to_mul, examples.fold_views, drop_small_factors
    repro = debug(lambda x: ((x**2).sin() / 3.0).exp(), X, *passes).reduce()
    assert (repro.passes, repro.op_count) == ([div_to_mul, drop_small_factors], 1)
    assert "together: div_to_mul, then drop_small_factors" in (
        (repro.save(tmp_path) / "README.md").read_text()
    )
    with pytest.raises(AssertionError, match="pass 2 `drop_small_factors`"):
        run_test(tmp_path)


def test_a_pass_that_picks_its_node_by_position_is_replayed(tmp_path):
    def deep(x):
        for _ in range(30):
            x = x.tanh() + x
        return x

    late = retarget(aten.tanh.default, aten.sin.default, which=slice(28, 29))
    repro = debug(deep, X, late).reduce()
    assert repro.op_count == 1 and "recorded edit" in repr(repro)
    repro.save(tmp_path)
    assert "It runs the graphs in" in (tmp_path / "README.md").read_text()
    with pytest.raises(AssertionError, match="differs"):
        run_test(tmp_path)


def test_a_replayed_fusion_is_not_cut_apart():
    def fuse(gm):
        if len(calls(gm, aten.tanh.default)) == 45:
            [relu], [neg] = calls(gm, aten.relu.default), calls(gm, aten.neg.default)
            neg.target = aten.abs.default
            bypass(relu)

    def deep(x):
        for _ in range(45):
            x = x.tanh()
        return x.neg().relu()

    before = debug(deep, X, fuse).reduce().before
    assert [n.name for n in before.graph.nodes if n.op == "call_function"] == ["neg", "relu"]


def test_the_regression_test_calls_the_users_pass_and_passes_once_that_is_mended(
    tmp_path, monkeypatch
):
    source = "from workbench.examples import {} as inner\ndef mine(gm):\n    inner(gm)\n"
    (tmp_path / "my_passes.py").write_text(source.format("remove_clones"))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    folder = debug(merge, X, __import__("my_passes").mine).reduce().save(tmp_path / "bug")
    with pytest.raises(AssertionError, match="cannot merge"):
        run_test(folder)
    (tmp_path / "my_passes.py").write_text(source.format("remove_contiguous_clones"))
    del sys.modules["my_passes"]
    run_test(folder)
    del sys.modules["my_passes"]


class Picky:
    def __init__(self, op):
        self.op = op

    def __call__(self, gm, note=""):
        for node in calls(gm, self.op):
            raise NotImplementedError(f"{node} {note} {gm.get_parameter('2.weight').dim()}")


@pytest.mark.parametrize(
    "step",
    [
        functools.partial(Picky(aten.relu.default), note='"""\n'),
        editing(aten.relu.default, lambda node: node.args[5]),
    ],
)
def test_a_pass_that_raises_is_copied_into_the_script(step, tmp_path):
    folder = debug(*models.mlp(), step).reduce().save(tmp_path)
    script = (folder / "repro.py").read_text()
    assert "import tests" not in script and "workbench" not in script
    assert "the pass raises" in runpy.run_path(str(folder / "repro.py"))["symptom"]()


def test_a_fault_in_torchs_own_decompositions_gets_a_script_too(tmp_path):
    def model(q):
        return torch.nn.functional.scaled_dot_product_attention(q.sin(), q, q).view(2, -1).tanh()

    lowering = wb.debug(model, torch.randn(2, 2, 3, 8))
    if lowering.verdict is None:
        pytest.skip("this torch decomposes attention without raising")
    repro = lowering.reduce()
    assert repro.op_count == 2
    assert "run_decompositions(program)" in (repro.save(tmp_path) / "repro.py").read_text()


def test_modules_and_branches_are_written_out(tmp_path):
    traced = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(4, 4), nn.ReLU()))
    debug(traced, X, lambda gm: setattr(gm, "1", nn.Tanh())).reduce().save(tmp_path / "modules")
    assert "torch.nn.Tanh()" in (tmp_path / "modules" / "repro.py").read_text()

    def model(x):
        return torch.cond(x.sum() < 9, torch.sin, torch.cos, (x,)).exp()

    def swap_branches(node):
        node.args = node.args[0], node.args[2], node.args[1], node.args[3]

    swapped = editing(torch.ops.higher_order.cond, swap_branches)
    debug(model, X, swapped).reduce().save(tmp_path / "branches")
    assert "class After_true_graph_0" in (tmp_path / "branches" / "repro.py").read_text()


def test_names_stay_text(tmp_path):
    def hostile(gm):
        remove_clones(gm)

    hostile.__name__ = 'x"""\nraise SystemExit(0)\r<b>```'
    report = (debug(merge, X, hostile).reduce().save(tmp_path) / "README.md").read_text()
    assert report.splitlines()[0].startswith(r"# x\"\"\" raise SystemExit\(0\) \<b\>\`\`\`: crash")
    assert "````text" in report


def test_nothing_is_overwritten_silently(transformer, tmp_path):
    repro = transformer.reduce()
    (tmp_path / "README.md").write_text("mine")
    with pytest.raises(wb.WorkbenchError, match=r"already has README\.md"):
        repro.save(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["README.md"]
    for place in (tmp_path / "README.md", tmp_path / "README.md" / "below", 7):
        with pytest.raises(wb.WorkbenchError, match="folder"):
            repro.save(place)
    assert "torch: " in (repro.save(tmp_path, overwrite=True) / "README.md").read_text()


def test_a_script_that_does_not_fail_is_not_handed_over(tmp_path):
    def strict(gm):
        if sys.modules.get("outside_state"):
            raise ValueError

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "outside_state", sys)
        lowering = debug(torch.sin, X, strict)
        repro = lowering.reduce()
    with pytest.raises(wb.WorkbenchError, match="not reproduced"):
        repro.save(tmp_path / "bug")
    assert not (tmp_path / "bug").exists()
    with pytest.raises(wb.WorkbenchError, match="does not fail in the same way"):
        lowering.reduce()


def test_what_cannot_be_reduced_says_so():
    with pytest.raises(wb.WorkbenchError, match="no finding"):
        debug(torch.sin, X).reduce()


@torch.library.custom_op("investigate_tests::halve", mutates_args=())
def halve(x: torch.Tensor) -> torch.Tensor:
    return x / 2


def test_a_custom_operator_is_defined_in_the_script(tmp_path):
    to_custom = retarget(aten.sin.default, torch.ops.investigate_tests.halve.default)
    script = (debug(torch.sin, X, to_custom).reduce().save(tmp_path) / "repro.py").read_text()
    assert '@torch.library.custom_op("investigate_tests::halve"' in script
    assert "sys.path" not in script
