"""Saves a file of each sort with the release that is on PYTHONPATH: `save_files.py FOLDER [NAME]`.

Beside each goes what the live lowering gave. Users hold such files too, so run this only for a
new version of the format, and never to make a test pass.
"""

import hashlib
import json
import sys
import zipfile
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import nn

import workbench as wb

aten = torch.ops.aten
X = torch.arange(12.0).view(3, 4) / 8


def calls(gm, target):
    return gm.graph.find_nodes(op="call_function", target=target)


def sin_to_cos(gm):
    for node in calls(gm, aten.sin.default):
        node.target = aten.cos.default


def abs_to_relu(gm):
    for node in calls(gm, aten.abs.default):
        node.target = aten.relu.default


def drop_clones(gm):
    for node in calls(gm, aten.clone.default):
        node.replace_all_uses_with(node.args[0])
        gm.graph.erase_node(node)


def bake_length(gm):
    for node in calls(gm, aten.mean.dim):
        with gm.graph.inserting_before(node):
            total = gm.graph.call_function(aten.sum.dim_IntList, node.args)
        node.target, node.args = aten.div.Tensor, (total, 3)


def detach_sin(gm):
    for node in calls(gm, aten.sin.default):
        with gm.graph.inserting_before(node):
            node.args = (gm.graph.call_function(aten.detach.default, node.args),)


def coarsen(gm):
    for node in calls(gm, aten.mul.Tensor):
        node.args = node.args[0], 2.001


def raises(gm):
    raise KeyError("no such pattern")


def nothing(gm):
    pass


class Wave(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 2)

    def forward(self, x):
        return self.fc((x * 2).sin()).mean(0)


class Running(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.total.add_(x.sum(0)).abs()


@dataclass
class Batch:
    x: torch.Tensor


def crash():
    return wb.debug(lambda x: x.t().contiguous().view(-1).sin(), X, [drop_clones, nothing])


def probes():
    return wb.debug(lambda batch: batch.x.abs() + 1, (Batch(X),), [abs_to_relu], probe=6)


def gradients():
    return wb.debug(lambda x: x.sin() + x, X, [detach_sin, nothing], gradients=True, probe=2)


def two_graphs():
    sequence = [(torch.ones(2, 3),), (torch.ones(2, 3),), (torch.ones(1, 3) * -9,)]
    return wb.debug(Running(), passes=[abs_to_relu], calls=sequence)


def dynamic_shapes():
    shapes = ({0: torch.export.Dim("rows", min=2, max=9)},)
    return wb.debug(Wave(), X, [bake_length], dynamic_shapes=shapes, probe=3)


def training_step():
    model = Wave()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)

    def step(x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return wb.debug(step, X, [sin_to_cos])


def summed(x):
    return torch.distributed._functional_collectives.all_reduce(x.sin(), "sum", "0") + 1


def build_rank(rank):
    import torch.distributed._functional_collectives  # noqa: F401

    return summed, (X + rank,)


def ranks():
    return wb.debug_ranks(build_rank, [sin_to_cos], decompose=False)


def no_weights():
    return wb.debug(Wave(), X, [sin_to_cos], probe=2)


def edited_pipeline():
    passes = [wb.lossy(coarsen, min_snr=30), nothing, raises, sin_to_cos]
    lowering = wb.debug(Wave(), X, passes, decompose=False, tolerance=1e-4)
    return lowering.disable("nothing").load([abs_to_relu])


def patched():
    lowering = crash()
    return lowering.use(lowering.fixes()[0])


def backend():
    def careless(gm, inputs):
        sin_to_cos(gm)
        gm.recompile()
        return gm

    return wb.debug(Wave(), X, [wb.backend(careless)], decompose=False)


def compared():
    return wb.compare(nn.GELU(), nn.GELU("tanh"), (X,))


def export():
    with wb.watch() as recording:
        torch.export.export(Wave(), (X,)).run_decompositions()
    return recording


def inductor():
    def wrong(graph):
        sin_to_cos(graph.owning_module)

    with wb.watch() as recording:
        options = {"post_grad_custom_post_pass": wrong}
        torch.compile(Wave(), options=options)(X).sum().backward()
    return recording


def executorch(model=None):
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir import to_edge_transform_and_lower

    with wb.watch() as recording:
        program = torch.export.export((model or Wave()).eval(), (X,))
        to_edge_transform_and_lower(program, partitioner=[XnnpackPartitioner()]).to_executorch()
    return recording


def onnx():
    with wb.watch() as recording:
        torch.onnx.export(Wave().eval(), (X,), verbose=False)
    return recording


SUBJECTS = [crash, probes, gradients, two_graphs, dynamic_shapes, training_step, no_weights]
SUBJECTS += [edited_pipeline, patched, backend, compared, export, executorch, onnx, inductor]


def attempt(read):
    try:
        return read()
    except wb.WorkbenchError:
        return None


def numbers(stage):
    """What the stage returns, flat."""
    nodes = stage.nodes
    outputs = attempt(lambda: stage.value(nodes.index[nodes.op == "output"][0])) or ()
    return [x for out in outputs if torch.is_tensor(out) for x in out.flatten().tolist()]


def rows(table):
    return table.drop(columns="probe").astype(str).to_numpy().tolist()


def observed(lowering, with_values):
    """What a file of this lowering must give, for good."""
    return {
        "findings": [
            {
                "id": f.id,
                "text": str(f),
                "sites": list(f.sites),
                "call": f.call,
                "ranks": [*f.ranks],
            }
            for f in lowering.findings
        ],
        "outcome": lowering.to_dict()["outcome"],
        "passes": [lowering.pipeline, lowering.pending, lowering.disabled],
        "probes": attempt(lambda: rows(lowering.probes)),
        "calls": attempt(lambda: rows(lowering.calls)),
        "stages": [
            {
                "name": stage.name,
                "status": stage.status,
                "patched": stage.patched,
                "snr": stage.snr,
                "diff": repr(stage.diff),
                "phases": " ".join(stage.nodes.get("phase", ())),
                "values": numbers(stage) if with_values else [],
            }
            for stage in lowering
        ],
    }


def without_local_paths(path):
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    folders = {
        Path(torch.__file__).parents[1]: "/packages",
        Path(wb.__file__).parents[1]: "/packages",
        Path(sys.base_prefix): "/python",
        Path(__file__).parent: "/project",
    }
    for folder, neutral in folders.items():
        text = members["content.json"]
        members["content.json"] = text.replace(f"{folder}/".encode(), f"{neutral}/".encode())
    digest = {"sha256": hashlib.sha256(members["content.json"]).hexdigest()}
    members["header.json"] = json.dumps(json.loads(members["header.json"]) | digest)
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)


def main(folder, *names):
    for make in (ranks, *SUBJECTS):
        if names and make.__name__ not in names:
            continue
        torch.manual_seed(0)
        subject, weights = make(), make is not no_weights
        path = subject.save(Path(folder, f"{make.__name__}.wb"), weights=weights)
        without_local_paths(path)
        lowerings = subject if isinstance(subject, wb.Recording) else [subject]
        expected = [observed(lowering, weights) for lowering in lowerings]
        path.with_suffix(".json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
