"""What ExecuTorch's graphs mean, where eager execution would make something else of them."""

import contextlib
from typing import Any

from torch.fx import GraphModule

from workbench import _torch
from workbench.graph.modules import attribute, graph_modules, set_attribute
from workbench.graph.overrides import run_as
from workbench.graph.program import Program
from workbench.integrations.tracks import Dialect
from workbench.recording.exported_recorder import ExportedRecorder, Signature, unlifted
from workbench.recording.recorder import Frame
from workbench.recording.step import Policy

# Integer kernels and fused rescaling move results by a step of the quantization.
QUANTIZED_SNR = 20.0
_QUANTIZED = ("quantized_decomposed", "cortex_m", "cadence", "torchao")


def is_quantized(program: Program) -> bool:
    schemas = (
        _torch.schema_of(n.target) for _, body in program.walk() for n in body.nodes.values()
    )
    return any(schema.name.partition("::")[0] in _QUANTIZED for schema in filter(None, schemas))


def open_delegates(root: GraphModule, recorder: ExportedRecorder) -> None:
    """Make each delegate a call of the graph that it was given. Its payload is judged apart."""
    for _, module in list(graph_modules(root)):
        for node in module.graph.nodes:
            if getattr(node.target, "__name__", "") == "executorch_call_delegate":
                holder: Any = node.args[0]
                lowered = attribute(module, holder.target)
                program = lowered.original_module
                body = unlifted(program.graph_module, Signature.of(program), recorder.keep)
                set_attribute(module, holder.target, body)
                node.op, node.target, node.args = "call_module", holder.target, node.args[1:]
                node.meta["delegate"] = lowered.backend_id
                module.graph.erase_node(holder)


class Edge(Dialect):
    """The edge dialect and those of the delegates."""

    def program(self, frame: Frame) -> Program:
        with contextlib.ExitStack() as stack:
            for key in ("input_qparams", "output_qparams"):
                stack.enter_context(run_as(key, None))
            return super().program(frame)

    def policy(self, frame: Frame, given: Program, program: Program) -> Policy:
        """Edge operators copy where ATen's give views, and the runtime lays out its own memory."""
        min_snr = QUANTIZED_SNR if is_quantized(given) or is_quantized(program) else None
        return Policy(True, False, min_snr, excused=("layout", "aliasing", "stale_meta"))
