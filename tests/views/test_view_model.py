import base64
import dataclasses
import gc
import graphlib
import gzip
import importlib
import json
import pickle
import pkgutil
import re
import subprocess
import sys
import types
import weakref

import pytest
import torch
from torch import nn

import workbench as wb
from tests import cases
from tests.views import subjects
from workbench import examples
from workbench.results.loss import Loss, NodeLoss
from workbench.results.partitions import Assignment, Partitioning
from workbench.views import layout, loss
from workbench.views.model import geometry
from workbench.views.model.folding import MOST_BOXES
from workbench.views.model.overview import overview
from workbench.views.model.queries import Queries
from workbench.views.model.statistics import error_map, statistics
from workbench.views.pages import html_file

aten = torch.ops.aten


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
        assert ask("node", stage=1, name=name)["statistics"] == []
        assert answers_of(broken).node(1, name)["statistics"][0]["histogram"]
    assert ask("node", stage=1, name="bmm")["statistics"][0]["histogram"]


def test_the_file_shows_the_fallbacks_of_a_partitioner_that_took_nothing(tmp_path):
    lowering = wb.debug(lambda x: x.relu(), torch.ones(2), [lambda gm: gm] * 3)
    last = len(lowering) - 1
    fallback = Assignment("relu", lowering[last].nodes.op["relu"], reason="not supported")
    cut = Partitioning("nothing", (fallback,), last)
    snapshot = dataclasses.replace(lowering._snapshot(), partitioning=cut)
    ask = stored_in(html_file.write(snapshot, None, tmp_path / "report.html"))
    assert ask("node", stage=last, name="relu")["fallback"] == "not supported"
    assert ask("node", stage=last - 1, name="relu")["fallback"] is None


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


def test_scenes_share_a_process_and_are_laid_out_alone_if_it_fails(broken, monkeypatch):
    def render(source, *args):
        counts.append(source.count("digraph"))
        if fails and counts[-1] > 1:
            raise layout.LayoutError("too slow")
        return real(source, *args)

    queries, real = answers_of(broken), layout.render
    monkeypatch.setattr(layout, "render", render)
    for fails in (False, True):
        geometry._laid_out.cache_clear()
        counts = []
        scenes = [queries.unplaced_scene(0), queries.unplaced_scene(0, around="output")]
        assert all(box["x"] > 0 for scene in geometry.placed(scenes) for box in scene["boxes"])
        assert counts == ([2, 1, 1] if fails else [2])


def test_pygraphviz_stands_in_for_a_missing_dot(broken, monkeypatch):
    expected = boxes_of(answers_of(broken).scene(0)).keys()
    geometry._laid_out.cache_clear()
    monkeypatch.setattr(layout.shutil, "which", lambda name: None)
    assert boxes_of(answers_of(broken).scene(0)).keys() == expected


def test_statistics_count_what_is_not_finite_and_survive_a_mask():
    lowest = torch.finfo(torch.float32).min
    found = statistics(torch.tensor([lowest, lowest, 0, 0, torch.nan, torch.inf]))
    assert (found["nan"], found["inf"], sum(found["histogram"])) == (1, 1, 4)
    assert float(found["mean"]) == pytest.approx(lowest / 2, rel=1e-3)


def test_figures_equal_torchs_for_each_tensor_of_a_tuple():
    ids = torch.tensor([[3, 50256, 2**53 + 1, 7]])
    queries = answers_of(wb.trace(lambda ids: ids.topk(3), ids, decompose=False))
    values, indices = queries.node(0, "topk")["statistics"]
    assert (values["index"], values["min"], values["max"]) == ("[0]", "7", str(2**53 + 1))
    assert (indices["index"], indices["std"]) == ("[1]", "1")  # Of 1, 2 and 3.
    assert statistics(torch.tensor([0.5, 50256.0]))["max"] == "50256"


def has_cycle(scene):
    order = graphlib.TopologicalSorter()
    for edge in scene["edges"]:
        order.add(edge["to"], edge["from"])
    try:
        order.prepare()
    except graphlib.CycleError:
        return True
    return False


class Shares(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.shared, self.other = (
            torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()) for _ in range(2)
        )

    def forward(self, x):
        return self.shared(self.shared(self.other(self.shared(x))))


@pytest.mark.parametrize("knows_calls", [True, False])
def test_a_module_is_a_box_for_each_call_and_draws_no_cycle(knows_calls):
    module = torch.export.export(Shares(), (torch.ones(1, 2),)).module()
    for node in module.graph.nodes if not knows_calls else ():
        stack = node.meta.get("nn_module_stack", {})
        node.meta["nn_module_stack"] = {key.partition("@")[0]: item for key, item in stack.items()}
    scene = answers_of(wb.trace(module, torch.ones(1, 2))).scene(0, opened=[])
    titles = [box["lines"][0] for box in scene["boxes"] if box["kind"] == "group"]
    assert titles == ["▸ shared", "▸ other", "▸ shared #2", *["▸ shared #3"] * knows_calls]
    assert not has_cycle(scene)


def small_llama(layers):
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    options = {"num_key_value_heads": 1, "use_cache": False, "attn_implementation": "eager"}
    model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=layers, **sizes, **options))
    return model.eval(), torch.zeros(1, 4, dtype=torch.long)


def test_llama_opens_on_its_layers():
    scene = answers_of(wb.trace(*small_llama(3), decompose=False)).scene(0)
    assert {f"/model.layers.{i}" for i in range(3)} <= boxes_of(scene).keys()
    assert len(scene["boxes"]) <= 14
    assert not has_cycle(scene)


def test_llamas_attention_keeps_its_modules_and_names_the_rest_by_function():
    answers = answers_of(wb.trace(*small_llama(1)))
    boxes = answers.scene(1, inside="/model.layers.0.self_attn")["boxes"]
    lines = [box["lines"] for box in boxes if box["frame"] == "/model.layers.0.self_attn"]
    titles = {first.removeprefix("▸ ") for first, *_ in lines}
    assert {"q_proj", "k_proj", "v_proj", "o_proj", "apply_rotary_pos_emb()"} <= titles
    assert not any(" … " in title for title in titles)
    assert any("softmax" in line for box in lines for line in box)
    assert not has_cycle(answers.scene(1, inside="/model.layers.0.self_attn"))


def test_a_module_of_one_operator_goes_by_its_own_name_and_a_trace_has_no_marks():
    answers = answers_of(subjects.mixed())
    boxes = boxes_of(answers.scene(1))
    assert boxes["convolution"]["lines"][:2] == ["first", "aten.convolution.default"]
    assert not any(box["change"] for box in boxes.values())
    assert any(box["change"] for box in answers.scene(1, side="after")["boxes"])


def test_many_modules_are_not_folded_with_the_nodes_between_them():
    class Long(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.steps = torch.nn.ModuleList(torch.nn.ReLU() for _ in range(30))

        def forward(self, x):
            for step in self.steps:
                x = step(x).sin()
            return x

    boxes = answers_of(wb.trace(Long(), torch.ones(1), decompose=False)).scene(0)["boxes"]
    assert {f"steps.{i}" for i in range(30)} <= {box["lines"][0] for box in boxes}


def test_a_diff_across_stages_leaves_out_what_came_back_and_leads_with_a_changed_number():
    def larger_eps(gm):
        norms = gm.graph.find_nodes(op="call_function", target=aten.native_layer_norm.default)
        norms[-1].update_arg(4, 0.001)

    model = torch.nn.Sequential(*(m for _ in range(2) for m in (nn.Linear(4, 4), nn.LayerNorm(4))))
    lowering = wb.debug(model, torch.randn(2, 3, 4), [wb.passes.compose_linear, larger_eps])
    diff = lowering.diff(0, -1)
    assert "linear" not in diff.code.replace("(linear", "")
    assert diff.edits.edit[0].startswith("eps 1e-05 → 0.001")


def test_side_by_side_the_left_half_has_the_old_node_alone():
    queries = answers_of(subjects.wrong_numbers())
    old, new = (
        boxes_of(queries.scene(3, side=side, edit=["gelu_1"]))["gelu_1"]["lines"][-1]
        for side in ("before", "after")
    )
    assert (old, new) == ("approximate: 'none'", "approximate: 'none' → 'tanh'")


def test_the_bars_of_a_lossy_stage_are_as_their_caption_says():
    nodes = NodeLoss("sin", 40.0, 40.0), NodeLoss("cos", 10.0, 10.0)
    noise, program = Loss(30.0, 20.0, nodes), wb.trace(lambda x: x.sin().cos(), torch.ones(1))
    first, second = loss.bars(noise, program._history[0].program)
    assert "A longer bar is more noise" in loss.caption(noise)
    assert (first["text"], second["text"]) == ("10.0 dB", "40.0 dB")
    assert first["share"] > second["share"]
    assert not first["over"]  # The bound is on the outputs, which keep to it.


def test_any_text_of_an_exception_reaches_the_file_and_the_notebook(tmp_path):
    def raises(gm):
        raise ValueError("a name from os.listdir: \udcff \x00 {braces}")

    lowering = wb.debug(torch.sin, torch.ones(2), [raises])
    assert "\\udcff" in lowering.to_html(tmp_path / "report.html").read_text(encoding="utf-8")
    sent = json.dumps([lowering._repr_html_(), lowering.widget.overview], ensure_ascii=False)
    assert sent.encode().count(b"{braces}") >= 2
    lowering.widget.close()


def test_the_display_carries_the_metadata_that_colab_needs(broken, monkeypatch):
    output = types.SimpleNamespace(
        enable_custom_widget_manager=lambda: None,
        _widgets=types.SimpleNamespace(_installed_url="manager.js"),
    )
    monkeypatch.setitem(sys.modules, "google.colab.output", output)
    shown = []
    monkeypatch.setattr(
        "workbench.views.pages.widget.display", lambda data, **how: shown.append(how)
    )
    broken.widget.show()
    [metadata] = shown[0]["metadata"].values()
    assert metadata == {"colab": {"custom_widget_manager": {"url": "manager.js"}}}
    broken.widget.close()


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
