"""Helpers for writing passes, and correct passes that many tests put around a faulty one."""

import torch
from torch.fx import GraphModule

aten = torch.ops.aten


def calls(gm, op):
    return gm.graph.find_nodes(op="call_function", target=op)


def done(gm):
    gm.graph.eliminate_dead_code()
    gm.recompile()
    return gm


def div_to_mul(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.div.Tensor):
        if isinstance(n.args[1], float):
            n.target, n.args = aten.mul.Tensor, (n.args[0], 1 / n.args[1])
    return done(gm)


def square_to_mul(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.pow.Tensor_Scalar):
        if n.args[1] == 2:
            n.target, n.args = aten.mul.Tensor, (n.args[0], n.args[0])
    return done(gm)


def emit(before, op, *args, **kwargs):
    with before.graph.inserting_before(before):
        new = before.graph.call_function(op, args, kwargs)
    modes = [getattr(source.meta["val"], "fake_mode", None) for source in new.all_input_nodes]

    def value(source):  # make_fx gives each node a fake mode of its own.
        val = source.meta["val"]
        if modes[0] is None or getattr(val, "fake_mode", modes[0]) is modes[0]:
            return val
        with modes[0]:
            return torch.empty_strided(val.shape, val.stride(), dtype=val.dtype)

    new.meta["val"] = op(*torch.fx.map_arg(args, value), **kwargs)
    return new


def fuse_silu(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.mul.Tensor):
        if n.args[1] in calls(gm, aten.sigmoid.default) and n.args[1].args[0] is n.args[0]:
            n.target, n.args = aten.silu.default, n.args[:1]
    return done(gm)


def sub_to_add(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.sub.Tensor):
        if isinstance(n.args[1], float):
            n.target, n.args = aten.add.Tensor, (n.args[0], -n.args[1])
    return done(gm)


def normalize_softmax_dim(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten._softmax.default):
        n.update_arg(1, n.args[1] % n.meta["val"].dim())
    return done(gm)


def neg_to_mul(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.neg.default):
        n.target, n.args = aten.mul.Tensor, (n.args[0], -1)
    return done(gm)


def permute_to_t(gm: GraphModule) -> GraphModule:
    for n in calls(gm, aten.permute.default):
        if n.args[1] == [1, 0]:
            n.target, n.args = aten.t.default, n.args[:1]
    return done(gm)


def retracing(gm: GraphModule) -> GraphModule:
    """Rebuilds every node under a new name and keeps metadata, as ExportPass does."""
    return torch.fx.Transformer(gm).transform()


def remove_clones(gm: GraphModule) -> GraphModule:
    """Faulty."""
    for n in calls(gm, aten.clone.default):
        n.replace_all_uses_with(n.args[0])
    return done(gm)


def editing(op, edit, name="edit", which=slice(None)):
    """A pass that calls `edit` on nodes of one operator."""

    def run(gm: GraphModule) -> None:
        nodes = calls(gm, op)[which]
        assert nodes, f"the graph has no {op}"
        for node in nodes:
            edit(node)

    run.__name__ = name
    return run


def retarget(old, new, name="retarget", which=slice(None)):
    return editing(old, lambda node: setattr(node, "target", new), name, which)


def swap(old, new):
    old.replace_all_uses_with(new)
    old.graph.erase_node(old)


def bypass(node):
    swap(node, node.args[0])


def append(node, op, *args, **kwargs):
    """Put op after a node, in front of all its users."""
    users = list(node.users)
    new = emit(node.next, op, node, *args, **kwargs)
    for user in users:
        user.replace_input_with(node, new)
    return new
