"""The private parts of Dynamo and Inductor that are read or intercepted."""

import functools
import importlib
import inspect
import sys
from types import SimpleNamespace
from typing import Any

import torch

from workbench.errors import WorkbenchError

_COMPILE_FX = "torch._inductor.compile_fx"
_DDP = "torch._dynamo.backends.distributed"
_EVAL_FRAME = "torch._dynamo.eval_frame"
_PATTERNS = "torch._inductor.pattern_matcher"
_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
_NEEDED = {
    "wrap": f"{_EVAL_FRAME}:_TorchDynamoContext.__call__",
    "compiling_context": f"{_EVAL_FRAME}:OptimizeContext",
    "innermost_backend": f"{_EVAL_FRAME}:innermost_backend",
    "skip_code": f"{_EVAL_FRAME}:skip_code",
    "optimize": "torch._dynamo:optimize",
    "lookup_backend": "torch._dynamo.backends.registry:lookup_backend",
    "new_frame": "torch._dynamo.convert_frame:CatchErrorsWrapper.__call__",
    "compile_frame": "torch._dynamo.convert_frame:_compile",
    "log_break": "torch._dynamo.symbolic_convert:InstructionTranslatorBase.log_graph_break",
    "failed_guards": "torch._dynamo.guards:get_and_maybe_log_recompilation_reasons",
    "exceeds_limit": "torch._dynamo.cache_size:exceeds_recompile_limit",
    "call_backend": "torch._dynamo.output_graph:OutputGraph.call_user_compiler",
    "install": "torch._dynamo.output_graph:OutputGraph.install_global_unsafe",
    "ddp_optimizer": f"{_DDP}:DDPOptimizer",
    "compile_part": f"{_DDP}:SubmodCompiler.compile_submod",
    "inductor": "torch:_TorchCompileInductorWrapper",
    "compile_fx": f"{_COMPILE_FX}:compile_fx",
    "compile_fx_inner": f"{_COMPILE_FX}:compile_fx_inner",
    "call_code": "torch._inductor.output_code:CompiledFxGraph.__call__",
    "codegen": "torch._inductor.graph:GraphLowering.codegen",
    "define_kernel": "torch._inductor.codegen.wrapper:PythonWrapperCodegen.define_kernel",
    "kernel_origins": "torch._inductor.debug:set_kernel_post_grad_provenance_tracing",
    "virtual": "torch._inductor.virtualized:V",
    "pre_grad": f"{_COMPILE_FX}:_recursive_pre_grad_passes",
    "joint": f"{_COMPILE_FX}:_recursive_joint_graph_passes",
    "post_grad": f"{_COMPILE_FX}:_recursive_post_grad_passes",
    "enter": f"{_OBSERVER}.__enter__",
    "exit": f"{_OBSERVER}.__exit__",
    "graph_pass": f"{_OBSERVER}.apply_graph_pass",
    "module_pass": f"{_OBSERVER}.apply_gm_pass",
    "lowering_pattern": f"{_PATTERNS}:LoweringPatternEntry.apply",
    "graph_pattern": f"{_PATTERNS}:GraphPatternEntry.apply",
    "replacement_pattern": f"{_PATTERNS}:ReplacementPatternEntry.apply",
    "sort": f"{_PATTERNS}:stable_topological_sort",
    "config": "torch._inductor:config",
    "aot_config": "torch._functorch:config",
    "dynamo_config": "torch._dynamo:config",
    "descriptors": "torch._functorch._aot_autograd:descriptors",
    "counters": "torch._dynamo.utils:counters",
    "compiled_autograd": "torch._dynamo:compiled_autograd",
    "operator_utils": "torch._higher_order_ops:utils",
    "fallbacks": "torch._dynamo.exc:exceptions_allowed_to_be_fallback",
    "restart": "torch._dynamo.exc:RestartAnalysis",
    "floats_to_fix": "torch._dynamo.symbolic_convert:TensorifyState",
    "unsupported": "torch._dynamo.exc:Unsupported",
    "user_error": "torch._dynamo.exc:UserError",
    "skip_frame": "torch._dynamo.exc:SkipFrame",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "seen_code": "torch._dynamo.convert_frame:input_codes",
    "shape_history": "torch._dynamo:pgo",
    "cache_entries": "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
    "cleanups": "torch._dynamo.utils:CleanupManager.instance",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
}
# What Dynamo raises, by design, for a program that it is told to capture whole and cannot.
REFUSALS = ("Unsupported", "UserError", "FailOnRecompileLimitHit", "UncapturedHigherOrderOpError")


def hooks_not_found(detail: str) -> WorkbenchError:
    return WorkbenchError(
        f"Inductor's passes cannot be watched on torch {torch.__version__}: {detail}",
        "use torch 2.14, or give your passes to wb.debug and Inductor to wb.backend",
    )


def load() -> SimpleNamespace:
    """Everything in `_NEEDED`, or an error that names what this torch lacks."""
    found = {}
    for key, place in _NEEDED.items():
        module, _, path = place.partition(":")
        try:
            found[key] = functools.reduce(getattr, path.split("."), importlib.import_module(module))
        except (ImportError, AttributeError) as error:
            raise hooks_not_found(f"it has no {module}.{path}") from error
    return SimpleNamespace(**found)


def is_helper_compile(api: SimpleNamespace) -> bool:
    """Whether Dynamo works for an export, or for an operator such as `cond` in eager code."""
    in_operator = getattr(api.operator_utils, "_in_hop_compile", bool)
    return torch.compiler.is_exporting() or in_operator()


def steers_dynamo(api: SimpleNamespace, error: BaseException) -> bool:
    """Whether an exception asks Dynamo to trace again or to break the graph."""
    return isinstance(error, (api.restart, api.skip_frame)) or (
        type(error).__name__ in REFUSALS and isinstance(error.__context__, api.fallbacks)
    )


def is_inductor_code(function: Any) -> bool:
    function = getattr(function, "func", function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    is_function = inspect.isfunction(function)
    return is_function and module is not None and module.__name__.startswith("torch._inductor")
