"""Small lowerings, built the same way in tests and in the kernels that they start."""

import time

import torch
from torch import nn

import workbench as wb
from workbench import examples

aten = torch.ops.aten
HOSTILE = '<img src=x onerror="throw 1"></script><script>throw 2</script>\\N\\l\'&amp;'


def clone_bug():
    return wb.debug(*examples.tiny_transformer(2), examples.PIPELINE)


def loaded():
    return wb.trace(*examples.tiny_transformer(2)).load(examples.PIPELINE)


def idle(gm):
    pass


def approximate_gelu(gm):
    gm.graph.find_nodes(op="call_function", target=aten.gelu.default)[-1].kwargs = {
        "approximate": "tanh"
    }


def wrong_numbers():
    return wb.debug(*examples.tiny_transformer(2), [idle, approximate_gelu])


def hidden_by_the_example():
    def abs_to_relu(gm):
        gm.graph.find_nodes(op="call_function", target=aten.abs.default)[
            0
        ].target = aten.relu.default

    x = torch.linspace(1, 2, 12).view(3, 4)
    return wb.debug(lambda x: x.abs().sqrt(), x, [abs_to_relu], probe=4, decompose=False)


def sub_to_add(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.sub.Tensor):
        if isinstance(node.args[1], float):
            node.target, node.args = aten.add.Tensor, (node.args[0], -node.args[1])
            node.kwargs = {}


def one_case_too_many():
    def model(x):
        return torch.sub(x - 1, 0.5, alpha=2) - 0.25

    return wb.debug(model, torch.ones(3), [sub_to_add], decompose=False)


def two_faults():
    """The example shows the second, and only another input the first."""

    def abs_to_relu(gm):
        gm.graph.find_nodes(op="call_function", target=aten.abs.default)[
            0
        ].target = aten.relu.default

    def sin_to_cos(gm):
        for node in gm.graph.find_nodes(op="call_function", target=aten.sin.default):
            node.target = aten.cos.default

    def model(x):
        return x.abs(), x.sin()

    x = torch.linspace(1, 2, 12).view(3, 4)
    return wb.debug(model, x, [abs_to_relu, sin_to_cos], probe=4, decompose=False)


def drop_times_one(gm):
    for node in gm.graph.find_nodes(op="call_function", target=aten.mul.Tensor):
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)


def two_rewrites_with_one_user():
    def model(x):
        return (x.sin() * 1 + x.cos() * 1).tanh() * 1

    return wb.debug(model, torch.ones(3), [drop_times_one], decompose=False)


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Conv2d(1, 1, 1)

    def forward(self, x):
        y = self.first(x)
        return y.half() + 1, y.bfloat16(), y > 0, y.softmax(-1)


def mixed():
    return wb.trace(Mixed(), torch.ones(1, 1, 2, 2))


def many_idle():
    return wb.debug(torch.sin, torch.ones(2), [idle] * 12, decompose=False)


def hostile():
    """Markup in a module's path, a source line, a pass's name and an exception."""
    module = torch.fx.symbolic_trace(nn.Sequential(nn.ReLU(), nn.Tanh(), nn.Sigmoid()))
    for node in module.graph.nodes:
        node.meta["nn_module_stack"] = {"key": (HOSTILE, "Module")}
        node.meta["stack_trace"] = f'File "model.py", line 1, in forward\n    {HOSTILE}'

    def raises(gm):
        raise ValueError(HOSTILE)

    raises.__name__ = HOSTILE
    return wb.debug(module, torch.ones(2), [raises])


def chain(nodes, with_modules):
    """A long graph, made directly because tracing it would take minutes."""
    graph = torch.fx.Graph()
    last = graph.placeholder("x")
    for index in range(nodes):
        last = graph.call_function((aten.sin.default, aten.cos.default)[index % 2], (last,))
        if with_modules:
            path = f"layers.{index // 100}.part_{index // 10 % 10}"
            last.meta["nn_module_stack"] = {path: (path, "Module")}
    graph.output(last)
    return wb.trace(torch.fx.GraphModule(nn.Module(), graph), torch.ones(2))


def slow_and_loud(gm):
    print("working on", len(gm.graph.nodes), "nodes", flush=True)
    time.sleep(100)


def slow():
    return wb.trace(torch.sin, torch.ones(2)).load([slow_and_loud, idle])


def small_crash():
    def merge(x):
        return x.t().contiguous().view(-1)

    return wb.debug(merge, torch.ones(2, 3), [examples.remove_clones])


def recording():
    """As from `debug_compile`, which would take a minute."""
    clean = wb.trace(torch.sin, torch.ones(2))
    return wb.Recording([("clean", clean), ("broken", small_crash())])
