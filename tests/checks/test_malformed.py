"""A pass that leaves something that is no valid graph."""

import workbench as wb
from tests import models
from tests.checks.subjects import X, chain, check, only_finding
from tests.rewrites import aten, bypass, calls, editing, retarget


def test_use_before_definition_and_its_repair():
    def sort(gm):
        calls(gm, aten.tanh.default)[0].prepend(calls(gm, aten.sin.default)[0])

    late = editing(aten.sin.default, lambda n: n.next.append(n))
    check(only_finding(chain, X, late), "malformed", "tanh", "defined after it")
    repaired = only_finding(chain, X, late, lambda gm: gm, sort)
    assert (repaired.severity, repaired.repaired_by) == ("warning", "sort")

    wrong = retarget(aten.cos.default, aten.neg.default, "wrong")
    verdict = wb.debug(chain, X, [late, wrong, sort]).verdict
    assert (verdict.stage, verdict.op) == ("wrong", "aten.neg.default")


def test_a_cycle():
    loop = editing(aten.sin.default, lambda n: n.update_arg(0, n.next))
    check(only_finding(chain, X, loop), "malformed", "sin", "`sin` ← `tanh` ← `sin`")


def test_a_missing_attribute():
    finding = only_finding(*models.mlp(), lambda gm: delattr(gm, "2"))
    check(finding, "malformed", "2.weight", "does not have")
    assert len(finding.sites) == 2


def test_an_erased_input():
    def stale_reference(gm):
        [sin], [cos] = calls(gm, aten.sin.default), calls(gm, aten.cos.default)
        bypass(sin)
        cos.args = (sin,)

    check(only_finding(chain, X, stale_reference), "malformed", "cos", "erased")


def test_no_output():
    finding = only_finding(chain, X, lambda gm: gm.graph.erase_node(gm.graph.output_node()))
    assert (finding.kind, finding.cause) == ("malformed", "the graph has no output node")
