"""How far ATEN_LOWERING shrinks five real architectures, and whether the workbench objects.

Run from the repository root: python -m benchmarks.shrink [MODEL ...]
The models are full size, with random weights, so nothing is downloaded.
"""

import argparse
import operator
import time
from collections.abc import Callable

import pandas as pd
import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.fx import GraphModule

import workbench as wb
from workbench.passes import ATEN_LOWERING

Case = tuple[nn.Module, Tensor]


def _tokens() -> Tensor:
    return torch.randint(0, 30000, (1, 128))


def _image() -> Tensor:
    return torch.randn(1, 3, 224, 224)


def _calibrated(model: nn.Module) -> Case:
    """Fresh batch norms do nothing, which would make folding them trivially exact."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = None
    with torch.no_grad():
        model.train()(torch.randn(4, 3, 224, 224))
    return model, _image()


MODELS: dict[str, Callable[[], Case]] = {
    "BERT-base": lambda: (transformers.BertModel(transformers.BertConfig()), _tokens()),
    "GPT-2": lambda: (transformers.GPT2Model(transformers.GPT2Config(use_cache=False)), _tokens()),
    "ViT-B/16": lambda: (transformers.ViTModel(transformers.ViTConfig()), _image()),
    "ResNet-18": lambda: _calibrated(torchvision.models.resnet18()),
    "MobileNetV2": lambda: _calibrated(torchvision.models.mobilenet_v2()),
}


def count_calls(gm: GraphModule) -> int:
    """`getitem` only picks a result apart, so it does not count."""
    calls = [node for node in gm.graph.nodes if node.op == "call_function"]
    return sum(node.target is not operator.getitem for node in calls)


def measure(name: str) -> dict[str, object]:
    torch.manual_seed(0)
    model, example = MODELS[name]()
    program = torch.export.export(model.eval(), (example,)).run_decompositions()
    gm = program.module()
    before = count_calls(gm)
    started = time.process_time()
    for step in ATEN_LOWERING:
        step(gm)
    seconds, after = time.process_time() - started, count_calls(gm)
    lowering = wb.debug(program, passes=ATEN_LOWERING)
    return {
        "model": name,
        "calls before": before,
        "calls after": after,
        "removed": f"{1 - after / before:.0%}",
        "CPU seconds": round(seconds, 1),
        "findings": len(lowering.findings),
        "statuses": ", ".join(sorted(set(lowering.summary.status))),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown model {', '.join(unknown)}; choose from {', '.join(MODELS)}")
    print(pd.DataFrame(map(measure, names)).to_string(index=False))


if __name__ == "__main__":
    main()
