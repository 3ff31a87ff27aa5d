"""A team's own compiler: `wb.follow`, `wb.Integration` and `assert_integration`."""

import copy
import gc
import os
import subprocess
import sys
import types
import weakref
import zipfile

import pytest
import torch
from torch import nn
from torch.fx.passes.infra.pass_base import PassBase, PassResult
from torch.fx.passes.infra.pass_manager import PassManager

import workbench as wb
from workbench.testing import assert_integration

aten = torch.ops.aten
pytestmark = pytest.mark.filterwarnings("ignore")


def retarget(gm, old, new, *more):
    for node in gm.graph.find_nodes(op="call_function", target=old):
        node.target, node.args = new, (*node.args, *more)
    gm.recompile()
    return gm


def lower_relu(gm):
    return retarget(gm, aten.relu.default, aten.clamp_min.default, 0)


def bounded_relu(gm):
    return retarget(gm, aten.relu.default, aten.clamp.default, 0, 6)


def traced(function, *args):
    return torch.fx.experimental.proxy_tensor.make_fx(function)(*args)


def lowered(function, x, passes=(), runtime=lambda gm: gm, **keywords):
    gm = traced(function, x)
    graph = wb.follow(gm, (x,))
    for each in passes:
        gm = graph.apply(each, gm)
    return graph.compiled("npu", runtime(gm), **keywords)


def place(recording):
    return recording.verdict and (recording.verdict.stage, recording.verdict.kind)


def kinds(recording):
    return {gap.kind for gap in recording.gaps}


X = torch.linspace(-2, 2, 6).reshape(2, 3)


def test_outside_a_watch_calls_are_only_passed_on():
    gm = traced(torch.relu, X)
    graph = wb.follow(gm, (X,))
    assert graph.apply(lambda module, n, k: (module, n, k), gm, 1, k=2) == (gm, 1, 2)
    assert graph.compiled("npu", gm) is gm


def test_a_correct_compiler_is_ok_and_its_code_is_never_called_again():
    calls = []
    with wb.watch() as recording:
        run = lowered(torch.relu, X, [lower_relu], lambda gm: lambda x: calls.append(x) or gm(x))
        run(X), run(X * 2)
    assert [stage.name for (lowering,) in [recording] for stage in lowering][-2:] == [
        "lower_relu",
        "npu",
    ]
    assert (recording.outcome, recording.calls, len(calls)) == ("ok", (2, 2), 2)
    assert torch.equal(copy.deepcopy(run)(X), X.relu())


def test_a_pass_that_is_wrong_only_on_a_later_call_is_the_one_blamed():
    with wb.watch() as recording:
        run = lowered(torch.relu, X, [bounded_relu])
        run(X), run(X * 9)
    assert place(recording) == ("bounded_relu", "values")
    assert recording.titles == ["graph 1", "graph 1, call 2"]


def test_a_wrong_runtime_is_narrowed_to_a_node_on_inputs_that_are_not_the_example(tmp_path):
    def generate(gm, _=None):
        return bounded_relu(copy.deepcopy(gm))

    with wb.watch() as recording:
        lowered(lambda x: x.relu().sin(), X, (), generate, recompile=generate)(X * 9)
    assert (len(recording), recording.verdict.stage, recording.verdict.node) == (1, "npu", "relu")
    assert wb.load(recording.save(tmp_path / "npu.wb")).verdict.node == "relu"


@pytest.mark.parametrize(
    ("runtime", "kind"),
    [
        (lambda gm: lambda x: (gm(x), x), "shape"),
        (lambda gm: lambda x: gm(x).numpy() + 1, "values"),
        (lambda gm: lambda x: gm(x.relu_()), "mutation"),
    ],
)
def test_what_a_runtime_gets_wrong_is_its_own_fault(runtime, kind):
    with wb.watch() as recording:
        lowered(torch.relu, X, [lower_relu], runtime)(X.clone())
    assert place(recording) == ("npu", kind)


def test_a_runtime_that_raises_is_blamed_and_its_exception_is_the_users():
    with pytest.raises(ZeroDivisionError), wb.watch() as recording:
        lowered(torch.relu, X, (), lambda gm: lambda x: 1 / 0)(X)
    assert place(recording) == ("npu", "crash")


def test_code_that_misreads_another_layout_is_blamed():
    with wb.watch() as recording:
        run = lowered(torch.relu, X, (), lambda gm: lambda x: gm(x.as_strided((2, 3), (3, 1))))
        run(X.t().contiguous().t())
    assert place(recording) == ("npu", "values")
    assert "strides (1, 2)" in recording.verdict.cause


def test_code_that_is_not_called_or_not_as_it_was_made_for_is_not_ok():
    with wb.watch() as idle:
        lowered(torch.relu, X, [lower_relu])
    with wb.watch() as misused:
        run = lowered(torch.relu, X, (), lambda gm: lambda x: gm(x[:2]))
        run(X), run(torch.ones(5, 3))
    assert (idle.outcome, kinds(idle)) == ("incomplete", {"unfinished"})
    assert (misused.outcome, kinds(misused)) == ("incomplete", {"untried"})


def test_other_random_numbers_are_no_fault():
    with wb.watch() as recording:
        lowered(lambda x: x + torch.rand_like(x), X)(X)
    assert (recording.findings, kinds(recording)) == ([], {"random"})


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x, *, scale):
        return self.total.add_(x.sum(0)) * scale


@pytest.mark.parametrize("forgets", [False, True])
def test_state_is_carried_from_call_to_call(forgets):
    with wb.watch() as recording:
        program, own = torch.export.export(Total(), (X,), {"scale": X[0]}), Total()
        run = wb.follow(program).compiled(
            "npu", lambda x, scale: (Total() if forgets else own)(x, scale=scale)
        )
        for _ in range(3):
            run(X, scale=X[0])
    assert place(recording) == (("npu", "values") if forgets else None)


def test_weights_that_change_after_compiling_are_no_fault():
    model = nn.Linear(3, 3)
    with torch.no_grad(), wb.watch() as recording:
        gm = torch.export.export(model, (X,)).module()
        run = wb.follow(gm, X).compiled("npu", gm)
        run(X)
        gm.weight.add_(1)
        run(X)
    assert (recording.findings, kinds(recording)) == ([], {"untried"})


def test_managers_lossy_passes_and_copies_are_followed():
    def coarse(gm):
        return retarget(copy.deepcopy(gm), aten.sin.default, aten.tanh.default)

    def listed(gm):
        return PassResult(lower_relu(gm), True)

    with wb.watch() as recording:
        gm = torch.fx.symbolic_trace(lambda x: aten.sin.default(aten.relu.default(x)))
        graph = wb.follow(gm)
        gm = graph.apply(PassManager([listed]), gm).graph_module
        graph.compiled("npu", graph.apply(wb.lossy(coarse, 20), gm))(X / 10)
    (lowering,) = recording
    assert (lowering.pipeline, lowering.outcome) == (["listed", "coarse", "npu"], "ok")
    assert lowering["coarse"].status == "lossy"


def test_a_compiled_model_keeps_nothing_of_the_watch_alive():
    with wb.watch() as recording:
        run = lowered(torch.relu, X)
        run(X)
    module = weakref.ref(recording[0]._checked.pipeline.steps[0].program)
    del recording
    gc.collect()
    assert module() is None
    assert torch.equal(run(X), X.relu())


@pytest.mark.parametrize(
    "misuse",
    [
        lambda: wb.follow(nn.ReLU(), (X,)),
        lambda: wb.follow(traced(torch.relu, X)).compiled("npu", None),
        lambda: wb.follow(traced(torch.relu, X)).compiled("npu", abs, waive=["values"]),
        lambda: wb.Integration("npu", [abs]),
        lambda: wb.Integration("onnx").register(),
        lambda: assert_integration("no such"),
    ],
)
def test_misuse_is_refused(misuse):
    with pytest.raises(wb.WorkbenchError):
        misuse()


DRIVER = """
def tidy(gm):
    gm.graph.eliminate_dead_code()
    gm.recompile()

def build(gm, args):
    tidy(gm)
    return lambda *values: gm(*values)
"""
PLUGIN = """
import workbench as wb

def install(hooks):
    import npu_driver

    def build(original, gm, args):
        return hooks.follow(gm, args).compiled("npu", original(gm, args))

    hooks.intercept(npu_driver.build, build)
    hooks.record_pass(npu_driver.tidy)

INTEGRATION = wb.Integration("npu", {"npu_driver": install})
"""


@pytest.fixture
def driver(monkeypatch):
    module = types.ModuleType("npu_driver")
    exec(DRIVER, vars(module))
    monkeypatch.setitem(sys.modules, "npu_driver", module)
    module.lower = lambda model, args: module.build(torch.export.export(model, args).module(), args)
    return module


def test_the_conformance_test_tells_a_sound_integration_from_others(driver):
    exec(PLUGIN, plugin := {})
    assert_integration(plugin["INTEGRATION"], driver.lower)
    passes_only = wb.Integration("npu", {"npu_driver": lambda h: h.record_pass(driver.tidy)})
    with pytest.raises(AssertionError, match="was not checked"):
        assert_integration(passes_only, driver.lower)
    rebinds = wb.Integration("npu", {"npu_driver": lambda _: setattr(driver, "tidy", lambda gm: 0)})
    with pytest.raises(AssertionError, match=r"npu_driver\.tidy` is still changed"):
        assert_integration(rebinds, driver.lower)


@pytest.mark.parametrize("when", ["installed", "called"])
def test_a_hook_that_fails_does_not_end_the_program(driver, when):
    def install(hooks):
        hooks.intercept(driver.build, lambda original, *args: {}["missing"])
        assert when == "called"

    with wb.Integration("npu", {"npu_driver": install}), wb.watch() as recording:
        result = driver.lower(nn.ReLU(), (X,))(X)
    assert torch.equal(result, X.relu())
    assert "own_error" in kinds(recording)


def test_a_plugin_in_a_wheel_is_found_and_a_broken_one_is_a_gap(tmp_path):
    points = "[aten_workbench.integrations]\nnpu = npu_plugin:INTEGRATION\nbad = absent:X\n"
    wheel, info = tmp_path / "npu-1-py3-none-any.whl", "npu-1.dist-info"
    with zipfile.ZipFile(wheel, "w") as files:
        files.writestr("npu_driver.py", DRIVER)
        files.writestr("npu_plugin.py", PLUGIN)
        files.writestr(f"{info}/METADATA", "Metadata-Version: 2.1\nName: npu\nVersion: 1\n")
        files.writestr(f"{info}/entry_points.txt", points)
        files.extractall(tmp_path / "site")
    script = """
import torch, workbench as wb
with wb.watch() as recording:
    import npu_driver
    x = torch.ones(2)
    npu_driver.build(torch.fx.symbolic_trace(torch.nn.ReLU()), (x,))(x)
print(recording.titles, recording[0].pipeline, recording[0].outcome, *recording.gaps)
"""
    path = os.pathsep.join([str(tmp_path / "site"), *sys.path])
    shown = subprocess.check_output(
        [sys.executable, "-c", script], env=os.environ | {"PYTHONPATH": path}, text=True
    )
    assert shown.startswith("['npu 1'] ['tidy', 'npu'] ok the integration `bad`")


@pytest.mark.parametrize(
    ("load", "expected"),
    [(torch.abs, ("ok", None)), (torch.relu, ("error", "npu")), (None, ("incomplete", None))],
)
def test_probes_reach_code_that_can_be_loaded(load, expected):
    with wb.watch(probe=8) as recording:
        graph = wb.follow(traced(torch.abs, X.abs()), (X.abs(),))
        emitted = graph.emitted("npu", load=load and (lambda: load))
        emitted.loaded().call(X.abs, (X.abs(),))
    assert (recording.outcome, recording.verdict and recording.verdict.stage) == expected


def test_code_that_kills_its_process_is_a_finding_and_the_program_goes_on():
    with wb.watch() as recording:
        graph = wb.follow(traced(torch.relu, X), (X,))
        graph.emitted("npu", load=lambda: os._exit(1), may_crash=True)
    assert place(recording) == ("npu", "crash")


def test_a_pass_is_seen_through_its_method_call():
    class Bounded(PassBase):
        def call(self, module):
            return PassResult(bounded_relu(module), True)

    with wb.watch() as recording:
        Bounded().call(traced(torch.relu, X * 9))
    assert place(recording) == ("Bounded", "values")
