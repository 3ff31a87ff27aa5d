"""The banner, the picture and the inspector tell of the same finding, site, call and rank."""

import json
import re

import pytest
import torch

import workbench as wb
from tests.views import lessons, subjects

aten = torch.ops.aten
PYTHON_REPR = re.compile(r"<(built-in|function|class|\w*OpOverload)| at 0x")


def opened(lowering):
    controller = lowering._controller()
    _, overview, selection = controller.state("")
    return controller, overview, selection


def sites_of(lowering):
    """Each site of each finding, as the front end goes to it."""
    controller, overview, _ = opened(lowering)
    for first_seen in overview["findings"]:
        controller.act("view", {"input": first_seen["input"]})
        findings = controller.state("")[1]["findings"]
        [(index, finding)] = [(i, f) for i, f in enumerate(findings) if f["id"] == first_seen["id"]]
        for site in finding["sites"]:
            at = {"stage": finding["stage"], "name": site}
            banner = finding
            if site != finding["sites"][0]:
                banner = finding | controller.ask("site", at | {"finding": index})
            scene = controller.ask("scene", {"stage": finding["stage"], "around": site})
            yield site, banner, scene, controller.ask("node", at)


def check_agreement(site, banner, scene, inspector):
    boxes, cause = {box["id"]: box for box in scene["boxes"]}, "\n".join(banner["cause"])
    assert f"`{site}` ({inspector['op']})" in banner["headline"]
    assert boxes[site]["fault"] == banner["severity"]
    assert not PYTHON_REPR.search(json.dumps([banner, scene, inspector]))
    assert inspector["ran"] or inspector["raises"] or inspector["isCompiled"]
    assert bool(inspector["raises"]) == (banner["kind"] == "crash")
    for other in set(banner["sites"]) - {site}:
        assert f"`{other}`" not in cause + banner["help"]
    if banner["kind"] in ("values", "nonfinite"):
        assert inspector["same"] is not True
    own = re.search(rf"`{site}`(?:, which)? differs by .*", cause)
    if inspector["errorMap"] and (said := own[0] if own else ""):
        drawn = inspector["errorMap"]
        assert f"in {drawn['count']} of {drawn['total']} elements" in said
        assert f"at {drawn['where']}" in said
        old = float(re.search(r": (\S+) became", said)[1])
        assert old == pytest.approx(float(drawn["old"]), rel=1e-4)


@pytest.mark.parametrize("lesson", lessons.LESSONS, ids=lambda lesson: lesson.__name__)
def test_every_finding_of_a_lesson(lesson):
    torch.manual_seed(0)
    for lowering in lesson():
        _, overview, selection = opened(lowering)
        verdict = overview["findings"][0]
        assert (overview["input"], selection["node"]) == (verdict["input"], verdict["node"])
        seen = list(sites_of(lowering))
        assert len(seen) >= len(lowering.findings) > 0
        for parts in seen:
            check_agreement(*parts)
        if lesson is lessons.ranks:
            assert verdict["jobs"] == []
            assert lowering.undo().undo().verdict is None
        elif lesson is lessons.executorch:
            [(_, banner, _, inspector)] = seen
            assert f"in {inspector['errorMap']['count']} of 32" in banner["cause"][0]
        else:
            assert verdict["jobs"] == ["fixes", "reduce"]


def test_a_step_of_a_rewrite_that_differs_on_purpose_has_no_error_map():
    def reassociate(gm):
        first, second = gm.graph.find_nodes(op="call_function", target=aten.mm.default)
        (x, a), b = first.args, second.args[1]
        first.args, second.args = (a, b), (x, first)

    args = tuple(torch.randn(3, 4, 4))
    lowering = wb.debug(lambda x, a, b: x.mm(a).mm(b), args, [reassociate], decompose=False)
    inspector = opened(lowering)[0].ask("node", {"stage": 1, "name": "mm"})
    assert lowering.outcome == "ok"
    assert (inspector["errorMap"], inspector["same"], inspector["isStep"]) == (None, None, True)


def test_a_node_that_a_backend_breaks_is_said_to_be_compiled():
    def sin_as_cos(gm, inputs):
        for node in lessons.calls(gm, aten.sin.default):
            node.target = aten.cos.default
        gm.recompile()
        return gm

    lowering = wb.debug(lambda x: x.sin() + 1, torch.randn(4), [wb.backend(sin_as_cos)])
    [(_, banner, _, inspector)] = sites_of(lowering)
    assert inspector["isCompiled"]
    assert banner["jobs"] == ["reduce"]
    assert not opened(lowering)[1]["stages"][-1]["canBeAsked"]


def test_fixes_are_found_while_the_input_that_shows_the_fault_is_on_screen():
    lowering = subjects.hidden_by_the_example()
    controller, overview, _ = opened(lowering)
    assert overview["input"] is not None
    assert controller.act("fixes", {"finding": 0})["fixes"]
    controller.act("use", {"finding": 0, "fix": 0})
    overview = controller.state("")[1]
    assert (overview["outcome"], overview["input"]) == ("ok", None)


def test_a_patch_that_does_not_fit_is_not_blamed_on_the_pass():
    passes = subjects.small_crash().fixes()[0].passes
    verdict = wb.debug(torch.sin, torch.ones(2), passes).verdict
    assert verdict.headline == "the patch of a fix does not fit this graph"
    assert "revert" in verdict.help
