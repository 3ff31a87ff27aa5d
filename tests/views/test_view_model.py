import base64
import gc
import gzip
import importlib
import json
import pickle
import pkgutil
import re
import subprocess
import sys
import weakref

import pytest
import torch

import workbench as wb
from tests import cases
from tests.views import subjects
from workbench import examples
from workbench.views import layout
from workbench.views.model import geometry
from workbench.views.model.folding import MOST_BOXES
from workbench.views.model.overview import overview
from workbench.views.model.queries import Queries
from workbench.views.model.statistics import error_map, statistics


def answers_of(lowering):
    return Queries(lowering._snapshot())


def boxes_of(scene):
    return {box["id"]: box for box in scene["boxes"]}


def stored_in(path):
    packed = re.search(r'id="answers">([^<]*)<', path.read_text(encoding="utf-8"))[1]
    content = json.loads(gzip.decompress(base64.b64decode(packed)))

    def ask(kind, /, **parameters):
        key = json.dumps([kind, sorted(parameters.items())], separators=(",", ":"))
        return json.loads(content["answers"][content["index"][key]])

    return ask


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(cases.__path__)])
def test_every_view_of_a_known_case_can_be_made_and_marks_its_finding(name, tmp_path):
    case = importlib.import_module(f"tests.cases.{name}")
    shapes = getattr(case, "DYNAMIC_SHAPES", None)
    lowering = wb.debug(*case.build(), case.PASSES, dynamic_shapes=shapes)
    ask = stored_in(lowering.to_html(tmp_path / "report.html"))

    assert all(ask("scene", stage=stage.index)["boxes"] for stage in lowering)
    assert (overview(lowering._snapshot())["outcome"] == "error") == bool(lowering.verdict)
    for finding in lowering.findings:
        scene = ask("scene", stage=finding.stage_index, around=finding.node)
        assert boxes_of(scene)[finding.node]["fault"] == finding.severity
        assert "<img" in finding._repr_html_()


def test_the_file_tells_nothing_of_weights_or_of_what_is_made_from_them_alone(broken, tmp_path):
    ask = stored_in(broken.to_html(tmp_path / "report.html"))
    weight = next(name for name in broken[1].nodes.index if name.endswith("qkv_weight"))
    [transposed] = ask("node", stage=1, name=weight)["users"]
    for name in (weight, transposed):
        assert ask("node", stage=1, name=name)["statistics"] is None
        assert answers_of(broken).node(1, name)["statistics"]["histogram"]
    assert ask("node", stage=1, name="bmm")["statistics"]["histogram"]


def test_a_node_that_feeds_itself_is_drawn_with_its_loop():
    case = importlib.import_module("tests.cases.fusion_feeds_node_to_itself")
    lowering = wb.debug(*case.build(), case.PASSES)
    node, stage = lowering.verdict.node, lowering.verdict.stage_index
    edges = answers_of(lowering).scene(stage, around=node)["edges"]
    assert any(edge["from"] == edge["to"] == node and edge["points"] for edge in edges)


def test_a_file_that_cannot_be_written(broken, tmp_path):
    with pytest.raises(wb.WorkbenchError, match="cannot write"):
        broken.to_html(tmp_path / "absent" / "report.html")


def test_what_was_not_compared_has_no_error_figure(broken):
    answers, verdict = answers_of(broken), broken.verdict
    errors = answers.measure(verdict.stage_index, "error")
    assert errors["bmm"] == 0
    assert errors.keys().isdisjoint(verdict.sites)
    assert answers.measure(0, "error") == {}
    assert answers.node(0, "embedding")["same"] is None


def test_a_node_after_a_crash_says_that_it_ran_on_a_stand_in(broken):
    answers, verdict = answers_of(broken), broken.verdict
    [user] = answers.node(verdict.stage_index, verdict.node)["users"]
    assert answers.node(verdict.stage_index, user)["afterCrash"]
    assert not answers.node(verdict.stage_index, "bmm")["afterCrash"]


def test_history_follows_a_node_from_its_origin_to_its_removal(broken):
    node = answers_of(broken).node(1, "clone")
    assert node["trail"] == ["contiguous", "clone", "clone", None, None]
    events = [(event["stage"], event["change"]) for event in node["history"]]
    assert (events[0], events[-1]) == ((0, "traced"), (3, "removed"))


@pytest.mark.parametrize("with_modules", [False, True])
def test_a_long_graph_stays_within_the_budget_however_much_is_unfolded(with_modules):
    answers = answers_of(subjects.chain(1500, with_modules))
    overview_boxes = answers.scene(0)["boxes"]
    assert len(overview_boxes) < 30
    groups = [name for name in answers.measure(0, "time") if name.startswith("/")]
    scene = answers.scene(0, opened=groups, reveal="cos_default_400")
    assert len(scene["boxes"]) <= MOST_BOXES
    assert "cos_default_400" in boxes_of(scene)
    assert "were folded" in scene["note"]


def test_a_layout_that_runs_long_gives_a_message(broken, monkeypatch):
    geometry._laid_out.cache_clear()
    monkeypatch.setattr(geometry, "SECONDS", 1e-6)
    assert "Graphviz took over" in answers_of(broken).scene(0)["failed"]


def test_pygraphviz_stands_in_for_a_missing_dot(broken, monkeypatch):
    expected = boxes_of(answers_of(broken).scene(0)).keys()
    geometry._laid_out.cache_clear()
    monkeypatch.setattr(layout.shutil, "which", lambda name: None)
    assert boxes_of(answers_of(broken).scene(0)).keys() == expected


def test_statistics_count_what_is_not_finite_and_survive_a_mask():
    lowest = torch.finfo(torch.float32).min
    found = statistics(torch.tensor([lowest, lowest, 0, 0, torch.nan, torch.inf]))
    assert (found["nan"], found["inf"], sum(found["histogram"])) == (1, 1, 4)
    assert found["mean"] == pytest.approx(lowest / 2, rel=1e-3)


def test_the_error_map_finds_the_row_that_differs():
    old = torch.zeros(2, 3, 4)
    new = old.clone()
    new[1, 2] = torch.tensor([0, 1, 0, 0.5])
    found = error_map(new, old)
    assert (found["where"], found["grid"]) == ([1, 2, 1], ["0000"] * 5 + ["0905"])
    assert found["dims"] == [[1, 1, 1], [2, 2, 1], [1, 3, 2]]


def test_a_finding_displays_its_pictures_and_is_still_plain_data(broken):
    verdict = broken.verdict
    assert isinstance(verdict, wb.Finding)
    assert verdict is broken.findings[0] is broken["remove_clones"].findings[0]
    assert type(copy := pickle.loads(pickle.dumps(verdict))) is wb.Finding
    assert (copy, hash(copy)) == (verdict, hash(verdict))
    assert "memory-picture" in verdict._repr_html_()
    assert "same edit ×2" in broken["remove_clones"]._repr_html_()


def test_static_views_show_markup_as_text():
    lowering = subjects.hostile()
    for shown in (lowering, lowering[1], lowering.verdict):
        assert "&lt;script&gt;" in shown._repr_html_()
        assert "<script" not in shown._repr_html_()


def test_the_source_of_a_pass_is_its_own_text(broken):
    code = "".join(words for _, words in answers_of(broken).source(3)["tokens"])
    assert code.startswith("def remove_clones(")
    assert examples.remove_clones.__doc__ in code


def test_closing_the_widget_frees_the_lowering():
    lowering = subjects.clone_bug()
    first = lowering.widget
    first.close()
    assert lowering.widget is not first
    lowering.widget.close()
    held = weakref.ref(lowering)
    del lowering, first
    gc.collect()
    assert held() is None


def test_importing_loads_no_notebook_library():
    late = {"anywidget", "ipywidgets", "IPython", "graphviz", "pygments"}
    code = (
        "import sys, torch, pandas; before = set(sys.modules); import workbench;"
        f"print(sorted({late} & (set(sys.modules) - before)))"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.strip() == "[]"
