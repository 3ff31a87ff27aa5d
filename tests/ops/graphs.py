import torch
from torch.fx.experimental.proxy_tensor import make_fx


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        return self.function(*args)


def traced(function, *args):
    """Far quicker than export."""
    return make_fx(lambda *inputs: function(*inputs))(*args)


def targets(gm):
    return [str(node.target) for node in gm.graph.nodes if node.op == "call_function"]


def assert_meta_true(gm, *args):
    """For a graph with static shapes."""
    interpreter = torch.fx.Interpreter(gm, garbage_collect_values=False)
    interpreter.run(*args)
    for node, real in interpreter.env.items():
        if node.op == "call_function" and isinstance(real, torch.Tensor):
            assert layout_of(node.meta["val"]) == layout_of(real), node.format_node()


def layout_of(tensor):
    if tensor.is_nested:
        return tensor.layout, [layout_of(piece) for piece in tensor.detach().unbind()]
    steps = [step for size, step in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]
    return tensor.shape, tensor.dtype, steps if tensor.numel() else None
