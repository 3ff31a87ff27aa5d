"""max_pool2d_with_indices(x)[0]  ->  max_pool2d(x), and likewise for batch norm and layer norm"""

import operator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from workbench.passes.support.editing import erase_unused, finish, insert_known, replace
from workbench.passes.support.meta import require_meta, tensor_of
from workbench.passes.support.operators import arguments, aten, calls, graphs

_FORMS: dict[Any, Any] = {
    aten.max_pool2d_with_indices.default: aten.max_pool2d.default,
    aten.max_pool3d_with_indices.default: aten.max_pool3d.default,
    aten.native_layer_norm.default: aten.layer_norm.default,
    aten.native_batch_norm.default: aten.batch_norm.default,
    aten._native_batch_norm_legit_no_training.default: aten.batch_norm.default,
}


def use_single_outputs(gm: GraphModule) -> GraphModule:
    """Use the form with one result where nothing reads the indices or the saved statistics."""
    require_meta(gm)
    for graph in graphs(gm):
        for node in calls(graph, *_FORMS):
            read = [user for user in node.users if user.users or user.op == "output"]
            if not read or not all(map(_takes_the_first, read)) or arguments(node).get("training"):
                continue
            form = _FORMS[node.target]
            if form is aten.batch_norm.default and not _has_one_value_per_channel(node):
                continue
            single = insert_known(node, read[0].meta["val"], form, *_arguments_for(form, node))
            erase_unused(*(node.users.keys() - read))
            for user in read:
                replace(user, single)
    return finish(gm)


def _takes_the_first(user: Node) -> bool:
    return user.target is operator.getitem and user.args[1:] == (0,) and tensor_of(user) is not None


def _has_one_value_per_channel(norm: Node) -> bool:
    """Whether the statistics fit `batch_norm`, which checks that. The other forms do not."""
    x, *given = (tensor_of(value) for value in arguments(norm).values() if isinstance(value, Node))
    if x is None or x.dim() < 2:
        return False
    return all(
        each is not None and each.dim() == 1 and statically_known_true(each.shape[0] == x.shape[1])
        for each in given
    )


def _arguments_for(form: Any, node: Node) -> list[Any]:
    # Without cuDNN, the norms run the very kernel that they ran before.
    given = {"training": False, "cudnn_enabled": False, "cudnn_enable": False, **arguments(node)}
    return [given[argument.name] for argument in form._schema.arguments]
