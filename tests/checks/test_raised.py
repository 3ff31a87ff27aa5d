"""A pass that raises."""

import workbench as wb
from tests.checks.subjects import X, chain, check, merge, only_finding
from tests.rewrites import aten, calls, remove_clones, retarget


def test_names_the_line_and_the_node_of_the_failing_loop():
    def fragile(gm):
        for earlier in calls(gm, aten.sin.default):
            assert earlier.users
        for node in calls(gm, aten.cos.default):
            node.args[3]

    check(only_finding(chain, X, fragile), "pass_raised", "cos", "IndexError", "node.args[3]")


def test_half_made_edits_do_not_reach_later_passes():
    def quits(gm):
        calls(gm, aten.cos.default)[0].target = aten.sin.default
        raise SystemExit(3)

    lowering = wb.debug(chain, X, [quits, retarget(aten.cos.default, aten.cos.default)])
    assert [(f.kind, f.node) for f in lowering.findings] == [("pass_raised", None)]


def test_a_pass_that_trips_over_an_earlier_crash_is_not_blamed():
    def runs_it(gm):
        gm(X)

    lowering = wb.debug(merge, X, [remove_clones, runs_it])
    assert [f.stage for f in lowering.findings] == ["remove_clones"]
    assert lowering["runs_it"].status == "not run"
