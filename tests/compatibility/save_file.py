"""Save a file of the present format version: python -m tests.compatibility.save_file

Users hold such files too, so run this only for a new version, and never to make a test pass.
"""

import json
import sys
from pathlib import Path

import torch
from torch import nn

import workbench as wb
from tests.rewrites import aten, calls, emit
from workbench.recording.archive import container


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)
        self.register_buffer("total", torch.zeros(4)[::2])

    def forward(self, x):
        wave = (x * 2).sin()
        self.total.add_(1)
        chosen = torch.cond(x.sum() > 0, torch.tanh, torch.exp, (x,))
        return {"wave": wave, "mean": self.fc(chosen).mean(0) + self.total}


def bake_length(gm):
    for node in calls(gm, aten.mean.dim):
        node.target, node.args = aten.div.Tensor, (emit(node, aten.sum.dim_IntList, *node.args), 3)


def sin_to_cos(gm):
    calls(gm, aten.sin.default)[0].target = aten.cos.default


def main():
    torch.manual_seed(0)
    x, shapes = torch.arange(12.0).view(3, 4) / 8, ({0: torch.export.Dim("rows", min=2, max=9)},)
    passes = [bake_length, sin_to_cos]
    lowering = wb.debug(Model(), x, passes, dynamic_shapes=shapes, probe=2, gradients=True)
    path = lowering.save(Path(__file__).with_name(f"version_{container.VERSION}.wb"))
    with container.reading(path) as contents:
        text = json.dumps(contents.data)
    packages = Path(torch.__file__).parents[1]
    for folder, name in (
        (packages, "packages"),
        (sys.base_prefix, "python"),
        (Path.cwd(), "project"),
    ):
        text = text.replace(str(folder), f"/{name}")
    container.write(path, contents._replace(data=json.loads(text)))


if __name__ == "__main__":
    main()
