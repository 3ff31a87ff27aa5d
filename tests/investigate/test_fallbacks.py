"""What partitioners leave out, why, and at what cost."""

import inspect
import json

import pytest
import torch
from torch import nn
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner
from torch.fx.passes.operator_support import OperatorSupportBase, create_op_support

import workbench as wb

aten = torch.ops.aten


class Support(OperatorSupportBase):
    widest, reads = 16, 0

    @property
    def banned(self):
        self.reads += 1
        return aten.tanh.default

    def is_node_supported(self, submodules, node):
        if node.op != "call_function" or node.target == self.banned:
            return False
        return self.fits(node)

    def fits(self, node):
        width = node.meta["val"].shape[-1]
        return width <= self.widest


def network():
    layers = nn.Linear(8, 16), nn.ReLU(), nn.Tanh(), nn.Sigmoid(), nn.Linear(16, 64)
    return nn.Sequential(*layers), (torch.randn(4, 8),)


def partition(gm, support=None):
    return CapabilityBasedPartitioner(gm, support or Support()).partition_and_fuse()


def require_the_three_fallbacks(lowering):
    left = lowering.fallbacks
    assert list(left.index) == ["linear_1", "tanh", "sigmoid"]
    assert (list(left.flops), left.module.iloc[0]) == ([2 * 4 * 16 * 64, 0, 0], "4")
    line = inspect.getsourcelines(Support.fits)[1] + 2
    assert left.reason["linear_1"] == (
        "`width <= self.widest` is false, and width is 64, and self.widest is 16, "
        f"at test_fallbacks.py:{line}"
    )
    assert left.reason["tanh"].startswith("`node.target == self.banned` is true")
    assert "too small" in left.reason["sigmoid"]
    assert "put 2 of 5 operators in 1 partition, with 11.1% of the FLOPs" in repr(lowering)


def test_a_pass_that_partitions(tmp_path):
    lowering = wb.debug(*network(), [partition], decompose=False)
    for each in (lowering, lowering.fork(), wb.load(lowering.save(tmp_path / "cut.wb"))):
        require_the_three_fallbacks(each)
    told = json.loads(json.dumps(lowering.to_dict()))["partitioning"]
    assert (told["delegated_share"], told["fallbacks"][0]["node"]) == (
        pytest.approx(1 / 9),
        "linear_1",
    )
    colours = lowering._controller().ask("measure", {"stage": 1, "kind": "partition"})
    assert (colours["fused_0.relu"], colours["tanh"]) == ("partition 0", "✗ fallback")
    assert lowering.undo().fallbacks.empty and "partition" not in repr(lowering)


def test_both_halves_of_an_or_are_the_reason():
    def is_supported(_, node):
        return node.target is aten.relu.default or node.op == "get_attr"

    support = create_op_support(is_supported)
    lowering = wb.debug(*network(), [lambda gm: partition(gm, support)], decompose=False)
    both = "`node.target is aten.relu.default` is false, and `node.op == 'get_attr'` is false"
    assert lowering.fallbacks.reason["tanh"].startswith(both)


def test_a_watch_reads_the_one_real_call_of_each_test():
    plain, watched = Support(), Support()
    partition(torch.export.export(*network()).module(), plain)
    with wb.watch() as recording:
        partition(torch.export.export(*network()).module(), watched)
    require_the_three_fallbacks(recording[0])
    assert watched.reads == plain.reads


def test_each_recompile_has_its_own_fallbacks():
    def backend(gm, inputs):
        for node in gm.graph.nodes:
            node.meta["val"] = node.meta.get("example_value")
        return partition(gm)

    compiled = torch.compile(lambda x: torch.cos(torch.sin(x)), backend=backend, dynamic=False)
    with wb.watch() as recording:
        compiled(torch.ones(4))
        compiled(torch.ones(40))
    assert [len(each.fallbacks) for each in recording] == [0, 2]
