"""Saving a lowering and loading it again changes nothing that can be read from it."""

import dataclasses
import importlib
import json
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import workbench as wb
from tests import models
from tests.api.members import members
from tests.compatibility import save_files
from tests.rewrites import aten, bypass, calls, div_to_mul, editing, retarget
from workbench.files import schema
from workbench.tensors.comparison import equal
from workbench.tensors.values import aspect
from workbench.views.model.listing import pass_source

pytestmark = pytest.mark.filterwarnings("ignore")
sin_to_cos = retarget(aten.sin.default, aten.cos.default, "sin_to_cos")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("files") / "bug.wb"


def reloaded(lowering, path, **options):
    return wb.load(lowering.save(path, **options))


def value_or_error(stage, name):
    try:
        return stage.value(name)
    except wb.WorkbenchError as error:
        return error.cause


def assert_same_report(loaded, live):
    assert loaded.findings == live.findings
    assert list(map(str, loaded.findings)) == list(map(str, live.findings))
    assert [(s.name, s.status) for s in loaded] == [(s.name, s.status) for s in live]
    assert [repr(s.diff) for s in loaded] == [repr(s.diff) for s in live]


def assert_same(loaded, live):
    assert_same_report(loaded, live)
    assert loaded.to_dict() == live.to_dict()
    for new, old in zip(reversed(loaded.stages), reversed(live.stages), strict=True):
        for name in old.nodes.index:
            got, expected = value_or_error(new, name), value_or_error(old, name)
            if not isinstance(expected, nn.Module):
                assert equal(got, expected), (old.name, name)
                assert aspect(got, "strides") == aspect(expected, "strides")
        steady = [column for column in old.nodes if column not in ("seconds", "ms")]
        assert new.nodes[steady].astype(str).equals(old.nodes[steady].astype(str))


class Mixture(nn.Module):
    """Some of: a branch, a write to a buffer, a write to an input, and a size that data decides."""

    def __init__(self, parts):
        super().__init__()
        self.parts, self.fc = parts, nn.Linear(4, 4)
        self.register_buffer("total", torch.ones(8)[2::2][:1])

    def forward(self, x, y):
        x = self.fc(x).sin() / 3.0
        for part in self.parts:
            if part == "cond":
                x = torch.cond(x.sum() > 0, lambda t: t.sin(), lambda t: t.exp().sin(), (x,))
            elif part == "buffer":
                x = x + self.total.add_(x.mean().detach())
            elif part == "input":
                x = x * y[1:].mul_(2).sum()
            elif part == "nonzero":
                x = x + (x > 0).nonzero().float().sum()
            elif part == "random":
                x = x + torch.rand_like(x)
            else:
                x = x.t().contiguous().view(-1).view(4, -1).t()
        return {"out": x, "rows": x.shape[0]}


def in_bodies(gm):
    for body in gm.children():
        if isinstance(body, torch.fx.GraphModule):
            sin_to_cos(body)


def raises(gm):
    raise KeyError("no such pattern")


PARTS = st.sampled_from(["cond", "buffer", "input", "nonzero", "random", "view"])
PASSES = st.sampled_from(
    [sin_to_cos, div_to_mul, in_bodies, raises, editing(aten.contiguous.default, bypass)]
)


@settings(max_examples=12)
@given(st.lists(PARTS, max_size=4, unique=True), st.lists(PASSES, max_size=3), st.booleans())
def test_no_finding_diff_or_value_changes(path, parts, passes, is_dynamic):
    torch.manual_seed(0)
    shapes = ({0: torch.export.Dim.AUTO}, None) if is_dynamic else None
    args = torch.randn(5, 4), torch.randn(3, 2).t()
    live = wb.debug(Mixture(parts), args, passes, dynamic_shapes=shapes, decompose=False)
    loaded = reloaded(live, path)
    assert_same(loaded, live)
    for lowering in (live, loaded):
        lowering.apply(retarget(aten.cos.default, aten.sin.default, "back"))
    assert_same_report(loaded, live)


@pytest.mark.parametrize("layout", [torch.strided, torch.jagged], ids=str)
def test_nested_tensors(layout, path):
    x = torch.nested.nested_tensor([torch.randn(n, 4) for n in (2, 5)], layout=layout)
    wrong = retarget(aten.relu.default, aten.tanh.default)
    live = wb.debug(lambda x, y: (x + y).relu(), (x, x * 2), [wrong])
    assert live.verdict.kind == "values"
    assert_same(reloaded(live, path), live)


@pytest.mark.slow
def test_the_edge_dialect_takes_its_own_passes_again(path):
    from executorch.backends.xnnpack._passes import FuseActivationPass, FuseBatchNormPass
    from executorch.exir import to_edge

    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    exported = torch.export.export(model.eval(), (torch.randn(1, 3, 6, 6),))
    live = wb.debug(to_edge(exported).exported_program(), passes=[FuseActivationPass])
    loaded = reloaded(live, path)
    assert_same(loaded, live)
    for lowering in (live, loaded):
        assert lowering.apply(FuseBatchNormPass).status == "close"
    assert_same_report(loaded, live)


@pytest.mark.parametrize("name", ["mean_bakes_example_length", "elu_branch_poisons_gradient"])
def test_what_probes_and_gradients_found_is_kept_and_can_be_reduced(name, path):
    case = importlib.import_module(f"tests.cases.{name}")
    options = {
        "probe": 4,
        "gradients": True,
        "dynamic_shapes": getattr(case, "DYNAMIC_SHAPES", None),
    }
    live = wb.debug(*case.build(), case.PASSES, **options)
    loaded = reloaded(live, path)
    assert loaded.verdict.is_hidden
    assert loaded.to_dict() == live.to_dict()
    assert loaded.reduce().finding.kind == live.verdict.kind
    assert loaded.apply(div_to_mul).status == "inherits"


def test_a_sequence_of_calls_with_several_graphs_is_kept(path):
    sequence = [(torch.ones(2, 3),), (torch.ones(2, 3) * -3,), (torch.ones(5, 3),)]
    wrong = retarget(aten.abs.default, aten.relu.default)
    live = wb.debug(save_files.Running(), passes=[wrong], calls=sequence, decompose=False)
    loaded = reloaded(live, path)
    assert loaded.to_dict() == live.to_dict()
    assert loaded.on(loaded.verdict.probe)[0].value("abs_1").tolist() == [4, 4, 4]
    for lowering in (live, loaded):
        lowering.apply(retarget(aten.relu.default, aten.abs.default, "back"))
    assert loaded.verdict is None
    assert_same_report(loaded, live)


def test_a_backends_results_are_kept(path):
    def off_by_one(gm, inputs):
        sin_to_cos(gm)
        return gm

    live = wb.debug(lambda x: x.exp().sin(), torch.randn(4), [wb.backend(off_by_one)])
    assert_same(reloaded(live, path), live)


def test_passes_that_wait_or_are_off_keep_their_places(path):
    live = wb.debug(torch.sin, torch.randn(4), [div_to_mul, div_to_mul], decompose=False)
    loaded = reloaded(live.disable("div_to_mul").load([sin_to_cos]), path)
    assert (loaded.pipeline, loaded.disabled) == (live.pipeline, ["div_to_mul"])
    assert loaded.to_dict() == live.to_dict()
    with pytest.raises(wb.WorkbenchError, match="does not have its code"):
        loaded.resume()
    assert loaded.apply(sin_to_cos).status == "failed"


def test_a_loaded_lowering_can_be_saved_again(path):
    live = wb.debug(*models.stateful(), [retarget(aten.tanh.default, aten.sin.default)])
    assert_same(reloaded(reloaded(live, path), path), live)


def test_a_recording_keeps_its_titles_and_notes(path):
    lowerings = [wb.debug(torch.sin, torch.randn(4), p, decompose=False) for p in ([], sin_to_cos)]
    live = wb.Recording(zip("ab", lowerings, strict=True), ["two of nine calls were checked"])
    loaded = reloaded(live, path)
    assert isinstance(loaded, wb.Recording)
    assert loaded.to_dict() == live.to_dict()


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(256, 512))
        self.register_buffer("corner", self.weight.detach()[3::2, 5:].t())

    def forward(self, a, b):
        a.add_(1)
        return (b @ self.weight).sin() / 2.0, self.corner.sum()


def tied():
    base = torch.randn(600)
    return wb.debug(Tied(), (base[:300], base[20:532:2]), [div_to_mul, sin_to_cos], decompose=False)


def test_weights_are_stored_once_with_their_strides_and_sharing(path):
    live = tied()
    loaded = reloaded(live, path)
    assert path.stat().st_size < 1.1 * 256 * 512 * 4
    assert_same(loaded, live)
    module = loaded[-1].graph_module
    assert (module.corner.stride(), module.corner.storage_offset()) == ((1, 1024), 3 * 512 + 5)
    module.weight.data.zero_()
    assert not module.corner.any()


def test_without_weights_it_holds_no_tensor(path):
    live = tied()
    loaded = reloaded(live, path, weights=False)
    assert zipfile.ZipFile(path).namelist() == ["header.json", "content.json"]
    assert [f.headline for f in loaded.findings] == [f.headline for f in live.findings]
    assert [(s.status, repr(s.diff)) for s in loaded] == [(s.status, repr(s.diff)) for s in live]
    assert "saved without tensors" in repr(loaded)
    assert loaded[-1].value("sin").is_meta
    assert loaded.to_html(path.with_suffix(".html")).exists()
    assert loaded.apply(retarget(aten.cos.default, aten.sum.default)).findings[0].kind == "shape"
    with pytest.raises(wb.WorkbenchError, match="no values"):
        loaded.reduce()


def content(path):
    return zipfile.ZipFile(path).read("content.json").decode()


@dataclasses.dataclass
class Patient:
    dose: torch.Tensor
    name: str


class Priced(nn.Module):
    def __init__(self):
        super().__init__()
        self.prices = nn.Parameter(SECRETS.clone())

    def forward(self, x):
        return (x * self.prices).sin()


def notes_the_weights(gm):
    for node in gm.graph.nodes:
        node.meta["range"] = gm.meta["range"] = gm.prices.tolist()


def prints_the_weights(gm):
    raise ValueError(f"cannot fold {gm.prices.tolist()}")


SECRETS, PATIENT = torch.tensor([86421.5, 97531.5]), "Ada Quillfeather"
neg_to_abs = retarget(aten.neg.default, aten.abs.default)
PRIVATE = {
    "an object": lambda: wb.debug(lambda p: p.dose.sin(), calls=[(Patient(SECRETS, PATIENT),)] * 2),
    "a probe": lambda: wb.debug(lambda p: p.dose.sin(), (Patient(SECRETS, PATIENT),), probe=2),
    "text": lambda: wb.debug(lambda x, name: (x.sin(), name), (SECRETS, PATIENT), decompose=False),
    "a dynamic number": lambda: wb.debug(
        lambda x, n: (x + n).sin(),
        (SECRETS, 86421),
        dynamic_shapes=(None, torch.export.Dim.DYNAMIC),
        decompose=False,
    ),
    "a number": lambda: wb.debug(lambda x, n: x.sin(), (SECRETS, 86421), decompose=False),
    "tolist": lambda: wb.debug(lambda x: (x.sin(), x.tolist()), SECRETS, decompose=False),
    "a finding": lambda: wb.debug(lambda x: (-x, x.sin()), SECRETS, [neg_to_abs], decompose=False),
    "metadata": lambda: wb.debug(Priced(), torch.ones(2), [notes_the_weights], decompose=False),
    "an error": lambda: wb.debug(Priced(), torch.ones(2), [prints_the_weights], decompose=False),
}


@pytest.mark.parametrize("holder", PRIVATE)
def test_without_weights_it_holds_no_number_or_text_of_the_data(holder, path):
    live = PRIVATE[holder]()
    loaded = reloaded(live, path, weights=False)
    times_aside = re.sub(r'seconds":[\d.e-]+', "", content(path))
    assert not re.search("86421|97531|Quillfeather", times_aside)
    assert [f.id for f in loaded.findings] == [f.id for f in live.findings]
    assert [stage.status for stage in loaded] == [stage.status for stage in live]
    assert not loaded.apply(sin_to_cos).findings


def test_sources_are_named_relative_to_their_project(path):
    def opens_a_file(gm):
        raise FileNotFoundError(f"no table in {Path(__file__).with_name('table.py')}")

    live = wb.debug(
        *models.stateful(), [opens_a_file, retarget(aten.tanh.default, aten.sin.default)]
    )
    loaded = reloaded(live, path)
    for folder in (Path(__file__).parents[2], Path(torch.__file__).parents[1], sys.base_prefix):
        assert f"{folder}/" not in content(path)
    assert "no table in tests/api/table.py" in loaded.verdict.cause
    assert loaded.findings[1].source == live.findings[1].source


def test_the_same_lowering_gives_the_same_bytes_whatever_has_been_read(path):
    live = save_files.gradients()
    before = live.save(path).read_bytes()
    assert len(live[-1].nodes) and repr(live)
    assert live.save(path).read_bytes() == before


def test_every_field_of_the_schema_is_in_the_docs():
    page = (Path(__file__).parents[2] / "docs" / "file-format.md").read_text()
    for name, record in vars(schema).items():
        if isinstance(record, type) and dataclasses.is_dataclass(record):
            section = page.partition(f"**{name}**")[2].partition("\n**")[0]
            assert [
                f.name for f in dataclasses.fields(record) if f"`{f.name}`" not in section
            ] == []


def test_another_program_finds_the_verdict_in_the_json(path):
    live = save_files.probes()
    data = json.loads(content(live.save(path)))
    [lowering] = data["lowerings"]
    assert lowering["statuses"] == [stage.status for stage in live]
    assert [data["findings"][row]["cause"] for row in lowering["findings"]] == [live.verdict.cause]


def test_prefill_and_decode_take_a_new_pass_after_decomposing(path):
    live = wb.debug(torch.abs, calls=[(torch.ones(4, 2),), (-torch.ones(1, 2),)])
    loaded = reloaded(live, path)
    for lowering in (live, loaded):
        assert lowering.apply(save_files.abs_to_relu).findings[0].call == 1
    assert_same_report(loaded, live)


def test_fixes_say_why_a_saved_pass_has_none_and_work_on_a_new_one(path):
    live = wb.debug(lambda x: x.sin().neg(), torch.randn(4), [sin_to_cos], decompose=False)
    loaded = reloaded(live, path)
    assert "does not have their code" in repr(loaded.fixes())
    loaded = reloaded(live.undo().load([div_to_mul]).resume(), path)
    loaded.apply(neg_to_abs)
    assert loaded.use(loaded.fixes()[0]).verdict is None


def test_an_interrupted_check_goes_on_after_loading(path):
    def interrupt(gm):
        raise KeyboardInterrupt

    live = wb.debug(torch.abs, torch.ones(3), probe=4, gradients=True, decompose=False)
    with pytest.raises(KeyboardInterrupt):
        live.load([save_files.abs_to_relu, interrupt]).resume()
    loaded = reloaded(live, path)
    assert loaded.to_dict() == live.to_dict()
    assert loaded.disable("interrupt").resume().verdict.is_hidden


OWN_OPERATORS = """
import torch

RAN = []

@torch.library.custom_op("NAMESPACE::store", mutates_args=())
def store(x: torch.Tensor, where: str) -> torch.Tensor:
    RAN.append(where)
    return x + 1

store.register_fake(lambda x, where: torch.empty_like(x))
"""


@pytest.mark.parametrize("namespace", ["files_test", "quantized"])
def test_a_custom_operator_runs_only_if_its_module_is_named(namespace, path, monkeypatch):
    name = f"own_{namespace}_operators"
    path.with_name(f"{name}.py").write_text(OWN_OPERATORS.replace("NAMESPACE", namespace))
    monkeypatch.syspath_prepend(path.parent)
    module = importlib.import_module(name)
    wb.debug(lambda x: module.store(x, "disk"), torch.ones(2), decompose=False).save(path)
    module.RAN.clear()
    for imports in ([], ["json", torch]):
        stage = wb.load(path, imports=imports)[0]
        assert "only if you name its module" in stage.notes[-1]
        with pytest.raises(wb.WorkbenchError, match="has no value"):
            stage.value("store")
    assert module.RAN == []
    for named in (name, module):
        assert wb.load(path, imports=[named])[0].value("store").tolist() == [2, 2]


@pytest.mark.parametrize("imports", ["json", ["no_such_module"], [3], None])
def test_bad_imports_are_refused(imports, path):
    with pytest.raises(wb.WorkbenchError, match="imports"):
        wb.load(path, imports=imports)


IN_A_CELL = """
import sys, torch, workbench as wb

def wrong(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default

def model(x):
    return x.sin()

wb.debug(model, torch.ones(2), [wrong], decompose=False).save(sys.argv[1])
"""
IN_IPYTHON = f"""
from IPython.core.interactiveshell import InteractiveShell
InteractiveShell.instance().run_cell({IN_A_CELL!r}, store_history=True).raise_error()
"""


@pytest.mark.slow
def test_notebook_cells_keep_their_names(path):
    environment = os.environ | {"IPYTHONDIR": str(path.parent)}
    subprocess.run([sys.executable, "-c", IN_IPYTHON, path], check=True, env=environment)
    loaded = wb.load(path)
    assert (loaded.verdict.source, loaded.verdict.pass_source) == ("Cell In[1]:8", "Cell In[1]:5")
    assert pass_source(loaded[1]._function)["file"] == "Cell In[1]"


MEMBERS = """
import json, sys
import executorch.exir
import workbench as wb
from tests.api.members import members
print(json.dumps([members(wb.load(path)) for path in sys.argv[1:]]))
"""


@pytest.mark.slow
def test_every_public_member_is_the_same_in_another_process(tmp_path):
    left_out = save_files.no_weights, save_files.inductor, save_files.onnx, save_files.executorch
    live = {make.__name__: make() for make in save_files.SUBJECTS if make not in left_out}
    live["executorch"] = save_files.executorch(nn.Sequential(nn.Sigmoid(), nn.Softplus()))
    paths = [subject.save(tmp_path / f"{name}.wb") for name, subject in live.items()]
    command, root = [sys.executable, "-c", MEMBERS, *paths], Path(__file__).parents[2]
    loaded = json.loads(subprocess.check_output(command, cwd=root).splitlines()[-1])
    for (name, subject), found in zip(live.items(), loaded, strict=True):
        expected = members(subject)
        assert {k: (found.get(k), v) for k, v in expected.items() if found.get(k) != v} == {}, name


@pytest.mark.parametrize(
    "make",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_mkldnn(),
        lambda x: torch.quantize_per_tensor(x, 0.1, 2, torch.quint8),
        lambda x: torch.quantize_per_channel(
            x, torch.ones(3) / 9, torch.ones(3).long(), 0, torch.qint8
        ),
        lambda x: x.to(torch.complex64).conj(),
        lambda x: x.to(torch.float8_e4m3fn),
        lambda x: x[:0],
    ],
)
def test_unusual_tensors_survive(make, path):
    def attach(gm):
        gm.extra = make(torch.randn(3, 3))

    live = wb.debug(torch.sin, torch.randn(2), [attach], decompose=False)
    got, expected = (each[-1].graph_module.extra for each in (reloaded(live, path), live))
    assert repr(got) == repr(expected)


def test_an_override_that_is_not_in_force_is_not_run_plainly(path):
    def fuse(gm):
        [relu] = calls(gm, aten.relu.default)
        relu.args[0].meta["floor"] = SimpleNamespace(at=0.0)
        bypass(relu)

    rule = lambda floor, op, *args: op(*args).clamp(min=floor.at)  # noqa: E731
    with wb.run_as("floor", rule):
        live = wb.debug(lambda x: x.sin().relu() / 2.0, torch.randn(9), [fuse], decompose=False)
        assert_same(reloaded(live, path), live)
    loaded = wb.load(path)
    assert "override that is not in force" in loaded["fuse"].notes[-1]
    assert "cannot be computed" not in repr(loaded["trace"])
    assert loaded.apply(div_to_mul).status == "unchecked"
    assert loaded.verdict is None


ELSEWHERE = """
import sys, torch, workbench as wb
known = set(sys.modules)
lowering = wb.load(sys.argv[1])
assert not [name for name in set(sys.modules) - known if name.startswith(("tests", "workbench.ex"))]
print(lowering)
print(lowering[-1].diff, lowering.reduce().op_count, lowering.widget.overview["headline"])
lowering.to_html(sys.argv[1] + ".html")
"""


@pytest.mark.slow
def test_another_process_needs_neither_model_nor_passes_and_says_what_it_lacks(path):
    wrong = retarget(aten.sigmoid.default, aten.tanh.default, "wrong")

    def model(x):
        return x.exp().sigmoid(), torch.ops.examples_test.double(x)

    torch.library.custom_op(
        "examples_test::double", mutates_args=(), schema="(Tensor x) -> Tensor"
    )(lambda x: x * 2).register_fake(torch.empty_like)
    live = wb.debug(model, torch.randn(4), [wrong], decompose=False)
    command = [sys.executable, "-c", ELSEWHERE, live.save(path)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    assert str(live.verdict) in done.stdout
    assert "`examples_test.double.default` is not registered in this process" in done.stdout


def test_pickling_points_to_save():
    with pytest.raises(wb.WorkbenchError, match=r"lowering\.save"):
        pickle.dumps(wb.trace(torch.sin, torch.ones(2), decompose=False))
