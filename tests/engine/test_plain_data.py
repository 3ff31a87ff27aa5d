"""Results are plain data, and importing the package leaves the process as it was."""

import pickle
import subprocess
import sys

import torch

import workbench as wb
from tests.rewrites import aten, remove_clones, retarget

IMPORT = """
import logging, sys
import pandas, torch.export, torch.fx.experimental.symbolic_shapes, torch.nested._internal.ops
from torch.nn.modules import module
from torch.utils import _pytree

def state():
    owners = [torch, torch.Tensor, torch.nn.Module, torch.export.ExportedProgram, torch.fx.Graph,
              torch.fx.GraphModule, torch.fx.Node, torch.fx.Interpreter, torch.fx.proxy.TracerBase]
    return {
        "operators": sorted(torch._C._dispatch_get_all_op_names()),
        "pytrees": {kind for kind in _pytree.SUPPORTED_NODES if "torch" not in kind.__module__},
        "functions": [{k: v for k, v in vars(o).items() if callable(v)} for o in owners],
        "hooks": {k: len(v) for k, v in vars(module).items() if k.endswith("_hooks")},
        "random": torch.get_rng_state().tolist(),
        "logging": (logging.root.level, list(logging.root.handlers), logging.root.manager.disable),
        "flags": (torch.is_grad_enabled(), torch.get_num_threads(), sys.excepthook),
    }

before = state()
import workbench
print([name for name, value in state().items() if value != before[name]])
"""


def test_stage_results_pickle():
    def model(x):
        return x.abs().t().clone(memory_format=torch.contiguous_format).view(-1)

    def raises(gm):
        raise KeyError(lambda: gm)

    passes = [raises, retarget(aten.abs.default, aten.relu.default), remove_clones]
    lowering = wb.debug(model, torch.rand(3, 4), passes, probe=3, decompose=False)
    results = [stage._judged.result for stage in lowering]
    assert [f.kind for f in lowering.findings] == ["pass_raised", "values", "crash"]
    assert pickle.loads(pickle.dumps(results)) == results


def test_importing_registers_and_patches_nothing():
    done = subprocess.run([sys.executable, "-c", IMPORT], capture_output=True, text=True)
    assert done.stdout.strip() == "[]", done.stderr
