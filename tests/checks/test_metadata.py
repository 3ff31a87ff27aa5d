"""Metadata that no longer describes its tensor."""

import torch

import workbench as wb
from tests.checks.subjects import X, chain, check, only_finding
from tests.rewrites import aten, div_to_mul, editing, remove_clones, retarget


def test_missing_and_stride_metadata_are_warnings():
    bare = only_finding(chain, X, editing(aten.sin.default, lambda n: n.meta.clear()))
    strides = only_finding(lambda x: x.t().contiguous().sin().sum(), X, remove_clones)
    assert [(f.kind, f.severity) for f in (bare, strides)] == [("stale_meta", "warning")] * 2
    assert "says strides (3, 1); the real tensor has (1, 4)" in strides.cause


def test_an_edit_to_metadata_alone():
    lie = editing(aten.sin.default, lambda n: n.meta.update(val=n.meta["val"].long()), "lie")
    check(only_finding(chain, X, lie, div_to_mul), "stale_meta", "sin", "says dtype int64")

    refresh = editing(
        aten.sin.default, lambda n: n.meta.update(val=n.args[0].meta["val"]), "refresh"
    )
    assert only_finding(chain, X, lie, refresh).repaired_by == "refresh"

    lowering = wb.debug(chain, X, [lie, retarget(aten.cos.default, aten.neg.default, "wrong")])
    assert [f.stage for f in lowering.findings] == ["lie", "wrong"]
    assert lowering.verdict.stage == "wrong"


def test_symbolic_sizes():
    lie = editing(aten.sin.default, lambda n: n.meta.update(val=n.meta["val"].repeat(2, 1)))
    finding = only_finding(chain, X, lie, dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    check(finding, "stale_meta", "sin", "2*s")


def test_missing_metadata_is_one_line_however_many_nodes_lack_it():
    def strip(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.meta.clear()

    finding = only_finding(lambda x: sum(x.sin() for _ in range(30)), X, strip)
    assert len(finding.sites) == 30
    assert str(finding) == (
        'warning[stale_meta]: pass 2 `strip` leaves no meta["val"] on `sin` (aten.sin.default), '
        "and 29 more like it"
    )
