"""The last stage of an ExecuTorch lowering: the real runtime, where it runs here."""

import importlib.util
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from workbench.engine.backends.trial import CompiledCode
from workbench.engine.pipeline import Pipeline
from workbench.errors import deliberate
from workbench.integrations.executorch.dialect import QUANTIZED_SNR, WAIVED, quantized_operators
from workbench.recording.backend import Backend
from workbench.recording.capture.export import quiet
from workbench.recording.step import Compiler, Policy
from workbench.results.reasons import Reason
from workbench.watching.export_history import ExportHistory
from workbench.watching.judging import errors_of

_TOSA = "TOSABackend"
_AFTER_FAULT = Reason("broken_input", "the runtime is not judged on what a faulty pass has made")


def _runtime() -> Any:
    from executorch.runtime import Runtime

    return Runtime.get()


def _absent_backends(pipeline: Pipeline) -> list[str]:
    nodes = (n for _, body in pipeline.steps[-1].program.walk() for n in body.nodes.values())
    used = {node.meta["delegate"] for node in nodes if "delegate" in node.meta}
    return sorted(used - set(_runtime().backend_registry.registered_backend_names))


def _method(manager: Any, name: str) -> Callable[..., Any]:
    """The runtime also returns the buffers and inputs that the program writes to."""
    from torch.export.graph_signature import OutputKind

    specs = manager.exported_program(name).graph_signature.output_specs
    count = sum(spec.kind is OutputKind.USER_OUTPUT for spec in specs)

    def call(*values: Any) -> Any:
        program = _runtime().load_program(manager.buffer)
        outputs = program.load_method(name).execute([_dense(value) for value in values])
        return [o.clone() if isinstance(o, Tensor) else o for o in outputs[len(outputs) - count :]]

    return call


def _dense(value: Any) -> Any:
    return value.clone() if isinstance(value, Tensor) else value


def _lowered(partitioners: Sequence[Any], module: GraphModule, inputs: list[Any]) -> Any:
    """A subgraph of edge operators, lowered as the whole was."""
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower

    with quiet():
        program = torch.export.export(module, tuple(inputs))
        config = EdgeCompileConfig(_check_ir_validity=False)
        edge = to_edge_transform_and_lower(program, None, list(partitioners), None, config)
        return _method(edge.to_executorch(), "forward")


def _against(pipeline: Pipeline, index: int, name: str, function: Any, called: Any) -> Backend:
    """A compiler's stage that is held against an earlier graph, and narrowed down in that."""
    program = pipeline.steps[index].program
    policy = Policy(True, False, QUANTIZED_SNR if quantized_operators(program) else None, WAIVED)
    return Backend.seen(name, program, Compiler(function, called), policy)


def after_program(
    manager: Any,
    method: str,
    history: ExportHistory,
    pipeline: Pipeline,
    partitions: Sequence[Pipeline],
) -> Backend | Reason:
    if any(map(errors_of, (pipeline, *partitions))):
        return _AFTER_FAULT
    if absent := _absent_backends(pipeline):
        text = f"the runtime here has no {' and no '.join(absent)}, so the program was not run"
        return Reason("opaque", text)
    names = [stage.name for stage in pipeline.judged]
    starts = ("to_backend", "weights_to_outputs_pass")
    index = next((i for i, name in enumerate(names) if name in starts), len(names)) - 1
    if quantized_operators(pipeline.steps[index].program):
        importlib.import_module("executorch.kernels.quantized")
    called = CompiledCode(_method(manager, method)).call(pipeline.scenario.inputs.values)
    if called.error and "0x14" in called.error.summary.replace(":", ""):
        text = f"the runtime here lacks a kernel for this program: {called.error}"
        return Reason("opaque", text)
    partitioners = history.invocation.options.get("partitioner", ()) if history.invocation else ()
    function = partial(_lowered, partitioners)
    return _against(pipeline, index, "runtime", function, called)


def after_partition(
    backend: str, payload: bytes, pipeline: Pipeline, _: Sequence[Pipeline]
) -> Backend | None:
    """Only TOSA has a reference model. Other payloads are run with their whole program."""
    if (
        backend != _TOSA
        or errors_of(pipeline)
        or not importlib.util.find_spec("tosa_reference_model")
    ):
        return None
    run = pipeline.judged[0].run
    likes = [result.value for result in run.outputs.values()] if run else []
    nodes = pipeline.steps[0].program.nodes
    pairs = zip(
        pipeline.steps[0].program.placeholders, pipeline.scenario.inputs.values, strict=True
    )
    values = [value for name, value in pairs if nodes[name].users]
    called = CompiledCode(partial(_tosa_reference, payload, likes)).call(values)
    return _against(pipeline, 0, "tosa_reference_model", None, called)


def _tosa_reference(payload: bytes, likes: Sequence[Tensor], *values: Tensor) -> list[Tensor]:
    """TOSA's tensors are dense in the order in which torch's lie in memory."""
    import tosa_reference_model

    inputs = [value.permute(value.dim_order()).contiguous().numpy() for value in values]
    outputs, status = tosa_reference_model.run(payload, inputs, verbosity="NONE")
    if status != tosa_reference_model.GraphStatus.TOSA_VALID:
        raise deliberate(RuntimeError(f"the reference model finds the graph {status.name}"))
    results = [torch.empty_like(like) for like in likes]
    for result, output in zip(results, outputs, strict=True):
        view = result.permute(result.dim_order())
        view.copy_(torch.from_numpy(output).reshape(view.shape))
    return results
