"""How a repro calls ExecuTorch."""

import copy
import inspect
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from workbench.plugins import CompilerCall, Constructed


def with_executorch(model: Any, args: Any, kwargs: Any, **options: Any) -> Any:
    import executorch.kernels.quantized  # noqa: F401
    from executorch.exir import EdgeCompileConfig, to_edge_transform_and_lower
    from executorch.runtime import Runtime

    config = options.get("compile_config", {"_check_ir_validity": False})
    options["compile_config"] = EdgeCompileConfig(**config)
    exported = torch.export.export(
        model, args, kwargs, dynamic_shapes=options.pop("dynamic_shapes", None)
    )
    lowered = to_edge_transform_and_lower(exported, **options).to_executorch()
    count = len(exported.graph_signature.user_outputs)  # What it writes to comes ahead of these.

    def run(*args: Any, **kwargs: Any) -> Any:
        program = Runtime.get().load_program(lowered.buffer)
        outputs = program.load_method("forward").execute(tree_leaves((args, kwargs)))
        return copy.deepcopy(outputs[len(outputs) - count :])

    return run


def _options(options: dict[str, Any], draws: bool) -> list[dict[str, Any]]:
    """The options to try: new partitioners first, since a used one holds much needless state."""
    used = options.get("partitioner") or ()
    try:
        for each in used:
            inspect.signature(type(each)).bind()
    except TypeError:
        return [options]
    new = {**options, "partitioner": [Constructed(type(each)) for each in used]}
    return [new, options] if used else [options]


CALL = CompilerCall("ExecuTorch", with_executorch, ("executorch",), _options)
