"""Repros of compilers and of tracing, and saved tests as a project runs them."""

import linecache
import os
import re
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import workbench as wb
from tests.investigate.subjects import X, debug
from tests.rewrites import aten, bypass, calls, retarget

pytestmark = [pytest.mark.usefixtures("quick_save"), pytest.mark.filterwarnings("ignore")]


def run_test(folder):
    runpy.run_path(str(folder / "test_repro.py"))["test_regression"]()


def saved(lowering, folder):
    repro = lowering.reduce()
    script = (repro.save(folder) / "repro.py").read_text()
    assert "import workbench" not in script
    with pytest.raises(AssertionError):
        run_test(folder)
    return repro, script


def readme_sections(folder):
    _, *parts = re.split(r"^## (.*)$", (folder / "README.md").read_text(), flags=re.MULTILINE)
    return dict(zip(parts[::2], map(str.strip, parts[1::2]), strict=True))


def chain(x):
    return (x.exp() + 1).tanh().sum(0).abs()


def wrong_tanh(graph):
    for node in graph.find_nodes(op="call_function", target=aten.tanh.default):
        node.target = aten.sigmoid.default


def my_backend(gm, inputs):
    wrong_tanh(gm.graph)
    gm.recompile()
    return gm


def test_a_backend_is_called_on_the_one_operator(tmp_path):
    repro, script = saved(debug(chain, X, wb.backend(my_backend)), tmp_path)
    assert repro.op_count == 1
    assert "def my_backend" in script
    assert "tensors.pt" not in script
    assert "test_repro.my_backend" in (tmp_path / "test_repro.py").read_text()


def test_a_backend_that_raises_is_called_too(tmp_path):
    def refuses(gm, inputs):
        if gm.graph.find_nodes(op="call_function", target=torch.ops.aten.tanh.default):
            raise NotImplementedError("no tanh")
        return gm

    repro, _ = saved(debug(chain, X, wb.backend(refuses)), tmp_path)
    assert repro.op_count == 1
    sections = readme_sections(tmp_path)
    assert "calls the compiler itself" in sections["Reduced"]
    assert sections["Expected"].startswith("No exception")
    assert "NotImplementedError: no tanh" in sections["Got"]
    assert sections["Workaround"] == "No setting that avoids it is known."


def test_the_readme_is_a_whole_bug_report(tmp_path):
    lowering = debug(chain, X, retarget(aten.tanh.default, aten.sigmoid.default, "to_sigmoid"))
    repro, script = saved(lowering, tmp_path)
    assert (tmp_path / "README.md").read_text().startswith("# to_sigmoid: values at aten.sigmoid")
    sections = readme_sections(tmp_path)
    titles = ["Reduced", "Expected", "Got", "Reason", "Workaround", "To reproduce", "Versions"]
    assert list(sections) == titles
    assert "It takes one pass: to_sigmoid." in sections["Reduced"]
    assert repro.code in sections["Reduced"]
    assert sections["Expected"] == "The graph after the pass behaves as the graph before it does."
    assert "output 0 differs in" in sections["Got"]
    assert lowering.verdict.headline in sections["Reason"]
    assert sections["Workaround"] == "To avoid it, leave out the pass to_sigmoid."
    assert script[script.index("import copy") :].strip() in sections["To reproduce"]
    assert "It reads `tensors.pt`" in sections["To reproduce"]
    assert sections["To reproduce"].endswith(repro.about_test)
    assert f"- torch: {torch.__version__.partition('+')[0]}" in sections["Versions"]


@pytest.mark.slow
def test_an_inductor_custom_pass_is_called_through_torch_compile(tmp_path, monkeypatch):
    options = {"post_grad_custom_post_pass": wrong_tanh}
    [lowering] = wb.debug_compile(lambda x: x.exp().tanh(), X, options=options)
    repro, script = saved(lowering, tmp_path)
    assert "torch.compile(" in script
    assert ".exp(" not in script.partition("class Reduced")[2].partition("def example_calls")[0]
    assert "your own code" in repro.about_test
    monkeypatch.setattr(sys.modules[__name__], "wrong_tanh", lambda graph: None)
    run_test(tmp_path)


def writing(x):
    return x.add_(1).sin()


@pytest.mark.parametrize(
    ("model", "old", "new", "words"),
    [
        (torch.sin, aten.sin.default, aten.cos.default, "output 0 differs in"),
        (torch.abs, aten.abs.default, aten.log.default, "became nan"),
        (torch.sin, aten.sin.default, aten.sum.default, "is torch.float32 of shape ()"),
        (torch.sin, aten.sin.default, aten.isnan.default, "is torch.bool of shape"),
        (torch.clone, aten.clone.default, aten.alias.default, "is in the storage of input 0"),
        (writing, aten.add_.Tensor, aten.add.Tensor, "the write to input 0 is absent"),
    ],
)
def test_a_script_names_its_symptom_and_passes_once_that_is_gone(model, old, new, words, tmp_path):
    saved(debug(model, X - X.mean(), retarget(old, new)), tmp_path)
    symptom = runpy.run_path(str(tmp_path / "repro.py"))["symptom"]
    assert words in symptom()
    symptom.__globals__["After"] = symptom.__globals__["Before"]
    assert symptom() is None


def scaled_norm(x, s):
    return nn.functional.layer_norm(x * s, x.shape[-1:], eps=s / 2)


@pytest.mark.slow
def test_a_fault_of_a_cache_keeps_the_calls_that_filled_it(tmp_path):
    compiled = torch.compile(scaled_norm)
    with wb.watch() as recording:
        for s in (0.2, 0.4, 0.8):
            compiled(X, s)
    [lowering] = (each for each in recording if each.verdict)
    assert lowering.verdict.stage == "cache"
    script = (lowering.reduce().save(tmp_path) / "repro.py").read_text()
    assert re.findall(r", (0\.\d)\), \{\}", script) == ["0.2", "0.4", "0.8"]


class Impatient(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x) * (2 if torch.compiler.is_exporting() else 3)


def test_a_finding_of_trace_exports_the_users_own_model(tmp_path):
    lowering = debug(Impatient(), X)
    assert lowering.verdict.stage == "trace"
    _, script = saved(lowering, tmp_path)
    assert "class Impatient" in script
    assert "torch.export.export(" in script


@torch.library.custom_op("repro_tests::widen", mutates_args=())
def widen(x: torch.Tensor) -> torch.Tensor:
    return x.double()


@widen.register_fake
def _(x):
    return torch.empty_like(x)


def test_a_wrong_fake_kernel_goes_to_opcheck(tmp_path):
    repro, script = saved(debug(lambda x: widen(x.sin()), X), tmp_path)
    assert repro.op_count == 1
    assert "torch.library.opcheck" in script
    assert "register_fake" in script


def test_metadata_of_an_override_may_be_a_namespace(tmp_path):
    def fuse(gm):
        [relu] = calls(gm, aten.relu.default)
        relu.args[0].meta["floor"] = SimpleNamespace(at=0.5)
        bypass(relu)

    with wb.run_as("floor", lambda floor, op, *args: op(*args).clamp(min=floor.at)):
        _, script = saved(debug(lambda x: x.sin().relu(), X, fuse), tmp_path)
    assert "SimpleNamespace(**{'at': 0.5})" in script


CELL = """
import torch
class Base:
    OLD = torch.ops.aten.sin.default
class Swap(Base):
    def __init__(self, new):
        self.new = new
    def __call__(self, gm):
        for node in gm.graph.find_nodes(op="call_function", target=self.OLD):
            node.target = self.new
"""


def test_a_class_from_a_notebook_cell_is_called(tmp_path, monkeypatch):
    name, scope = "/ipykernel_1/123.py", {"__name__": "__main__"}
    monkeypatch.setitem(linecache.cache, name, (len(CELL), None, CELL.splitlines(True), name))
    exec(compile(CELL, name, "exec"), scope)
    repro, _ = saved(debug(torch.sin, X, scope["Swap"](aten.cos.default)), tmp_path)
    assert "a copy of the pass" in repro.about_test
    assert "class Swap(Base)" in (tmp_path / "test_repro.py").read_text()


def test_a_fault_under_autocast_is_saved_under_autocast(tmp_path):
    widen_product = retarget(aten.matmul.default, aten.mul.Tensor)
    with torch.autocast("cpu", torch.bfloat16):
        lowering = debug(lambda x: x @ x, torch.eye(4), widen_product)
    assert lowering.verdict.kind == "dtype"
    assert "torch.autocast('cpu', torch.bfloat16)" in saved(lowering, tmp_path)[1]


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x).abs()


def test_a_fault_on_a_later_call_keeps_the_state_that_it_needs(tmp_path):
    sequence = [(torch.ones(3) * step,) for step in (1, -0.5, -0.75)]
    wrong = retarget(aten.abs.default, aten.relu.default)
    lowering = wb.debug(Running(), passes=[wrong], calls=sequence, decompose=False)
    repro, _ = saved(lowering, tmp_path)
    assert (repro.args[0] == -0.25).all()


class Counting(Running):
    def forward(self, x):
        result = x * self.total
        self.total.add_(1)
        return result


def test_a_pass_that_bakes_in_state_is_reduced_with_the_earlier_calls(tmp_path):
    def bake(gm):
        for node in calls(gm, aten.mul.Tensor):
            node.update_arg(1, gm.total[0].item())

    sequence = [(torch.ones(3),), (torch.ones(3) * 2,)]
    lowering = wb.debug(Counting(), passes=[bake], calls=sequence, decompose=False)
    assert "copy of the pass" in saved(lowering, tmp_path)[0].about_test
    assert len(torch.load(tmp_path / "tensors.pt")["earlier"]) == 1


@pytest.fixture(scope="module")
def badly_calibrated():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    torch.manual_seed(0)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(xnnpack.get_symmetric_quantization_config())
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 4)).eval()
    passes = wb.quantization_passes(quantizer, [torch.randn(4, 8) / 50])
    return wb.debug(model, torch.randn(4, 8), passes, decompose=False)


@pytest.mark.slow
def test_a_quantization_fault_keeps_its_calibration_and_its_observers(badly_calibrated, tmp_path):
    def scales(module):
        nodes = (n for n in module.graph.nodes if ".quantize_per_tensor" in str(n.target))
        return {node.args[1] for node in nodes}

    repro = badly_calibrated.reduce()
    assert min(scales(repro.graph_module)) == min(scales(badly_calibrated[-1].graph_module))
    assert "HistogramObserver" in (repro.save(tmp_path / "bug") / "repro.py").read_text()
    assert "a copy of the pass" in repro.about_test
    loaded = wb.load(badly_calibrated.save(tmp_path / "bug.wb"))
    assert torch.equal(
        *(each["calibrate"].value("output")[0] for each in (loaded, badly_calibrated))
    )
    assert loaded.reduce().finding.kind == "values"


@pytest.mark.slow
def test_a_fix_of_quantization_leaves_no_observer_and_no_changed_weight(badly_calibrated):
    fix = badly_calibrated.fixes()[0]
    assert fix.scope == "sites"
    assert "activation_post_process" not in repr(fix.diff)
    assert "contents changed" not in repr(fix.diff)


def test_a_replayed_fusion_keeps_the_nodes_that_hold_the_wrong_dim(tmp_path):
    def model(x):
        raised = (x - x.amax(0, keepdim=True)).exp()
        return raised / raised.sum(0, keepdim=True)

    def fuse_softmax(gm):
        [x], [div] = gm.graph.find_nodes(op="placeholder"), calls(gm, aten.div.Tensor)
        div.target, div.args = aten.softmax.int, (x, -1)
        gm.graph.eliminate_dead_code()

    repro = wb.load(debug(model, X, fuse_softmax).save(tmp_path / "bug.wb")).reduce()
    assert len(repro.args) == 1
    assert torch.allclose(repro.before(*repro.args)[0], repro.args[0].softmax(0))


def test_a_saved_graph_that_is_malformed_gets_a_repro_without_its_pass(tmp_path):
    def reorder(gm):
        calls(gm, aten.exp.default)[0].prepend(calls(gm, aten.tanh.default)[0])

    loaded = wb.load(debug(chain, X, reorder).save(tmp_path / "bug.wb"))
    assert loaded.verdict.kind == "malformed"
    assert "runs the graphs" in saved(loaded, tmp_path / "bug")[0].about_test


PASSES = """
import torch
def first(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.{}.default
def second(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.tanh.default
"""


@pytest.mark.slow
def test_pytest_collects_two_repros_and_a_second_checkout_tests_itself(tmp_path, monkeypatch):
    one, two = tmp_path / "one", tmp_path / "two"
    (one / "src").mkdir(parents=True)
    (one / "pyproject.toml").touch()
    (one / "src" / "project_passes.py").write_text(PASSES.format("cos"))
    monkeypatch.syspath_prepend(one / "src")
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    module = __import__("project_passes")
    for name in ("first", "second"):
        debug(torch.sin, X, getattr(module, name)).reduce().save(one / "bugs" / f"the-{name}")
    del sys.modules["project_passes"]
    shutil.copytree(one, two)
    (two / "src" / "project_passes.py").write_text(PASSES.format("sin"))
    assert str(one) not in (two / "bugs" / "the-first" / "test_repro.py").read_text()
    command = [sys.executable, "-m", "pytest", "-q", "-rA", "--tb=no"]
    quick = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    said = subprocess.run(command, cwd=two, env=quick, capture_output=True, text=True).stdout
    assert "PASSED bugs/the-first/test_repro.py" in said
    assert "FAILED bugs/the-second/test_repro.py::test_regression - Assert" in said
