"""The private parts of Dynamo and Inductor that are read or intercepted."""

import contextlib
import copy
import functools
import gc
import importlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any
from unittest import mock

import torch

from workbench.errors import WorkbenchError, summarize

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


# Compiled functions

_FOUND = weakref.WeakSet[Any]()


def _wrapper_code(api: SimpleNamespace) -> CodeType:
    constants = inspect.unwrap(api.wrap).__code__.co_consts
    return next(c for c in constants if isinstance(c, CodeType) and c.co_name == "compile_wrapper")


def compiled_functions(api: SimpleNamespace) -> list[Any]:
    """The functions that `torch.compile` has returned so far. A module has one as its `forward`.

    The collector does not list what `gc.freeze` has set aside, so earlier finds are remembered.
    """
    code = _wrapper_code(api)
    _FOUND.update(filter(inspect.isfunction, gc.get_referrers(code)))
    return [function for function in _FOUND if function.__code__ is code]


def compiled_graphs(api: SimpleNamespace) -> list[Any]:
    """The functions through which Dynamo's bytecode calls all the graphs compiled so far."""
    hooks = (hook for hooks in list(api.cleanups.values.values()) for hook in hooks)
    found = (hook.scope.get(hook.name) for hook in hooks if hook.name.startswith("__compiled_fn"))
    return [function_of_graph(each) for each in found if callable(each)]


def function_of_graph(compiled: Any) -> Any:
    """Dynamo wraps a backend's function in a function, and a backend's module in a module."""
    own = vars(compiled)
    return compiled if inspect.isfunction(compiled) else own.get("_forward") or own["forward"]


def compiled_function_of(compiled: Any) -> Any:
    """The function through which the calls of a compiled object go. None for any other object."""
    own = getattr(compiled, "__dict__", {})
    found = (compiled, *map(own.get, ("_forward", "forward", "_compiled_call_impl")))
    is_wrapper = (
        f for f in found if inspect.isfunction(f) and f.__code__.co_name == "compile_wrapper"
    )
    return next(is_wrapper, None)


@dataclass(frozen=True)
class Compiled:
    """What `torch.compile` was given."""

    function: Callable[..., Any]
    backend: Any
    fullgraph: bool = False
    dynamic: bool | None = None

    @classmethod
    def behind(cls, api: SimpleNamespace, wrapper: Any) -> "Compiled | None":
        """None for Dynamo's other wrappers, as that of an export."""
        cells = dict(zip(wrapper.__code__.co_freevars, wrapper.__closure__, strict=True))
        context = cells["self"].cell_contents
        if not isinstance(context, api.compiling_context) or context.export:
            return None
        backend = api.innermost_backend(context.callback)
        return cls(cells["fn"].cell_contents, backend, context.fullgraph, context._dynamic)

    @property
    def target(self) -> Any:
        """The user's own module or function."""
        function: Any = self.function
        if inspect.isfunction(function) and "external_utils" in function.__code__.co_filename:
            function = vars(function)["__wrapped__"]
        is_module_call = getattr(function, "__name__", "").endswith("call_impl")
        return function.__self__ if is_module_call else function

    @property
    def name(self) -> str:
        return str(getattr(self.target, "__name__", type(self.target).__name__))

    def starts_with(self, code: CodeType) -> bool:
        """Whether a call has done nothing yet when it enters this code."""
        if code is self.function.__code__:
            return True
        forward = getattr(self.target, "forward", None)
        return code is getattr(forward, "__code__", None) and not self.target._forward_pre_hooks

    def privately(self, api: SimpleNamespace) -> Callable[..., Any]:
        """The same compile, sharing no compiled code with the user's or with an earlier one."""
        known = inspect.signature(torch.compile).parameters
        isolation = {name: True for name in ("isolate_recompiles",) if name in known}
        keywords = {"nopython": self.fullgraph, "dynamic": self.dynamic, **isolation}
        return api.optimize(_Private(self.backend), **keywords)(self.function)


class _Private:
    """A backend that Dynamo takes for another one than that which it wraps."""

    def __init__(self, backend: Any) -> None:
        self.backend, self.__name__ = backend, backend_name(backend)

    def __call__(self, module: Any, inputs: Any) -> Any:
        return self.backend(module, inputs)


def symbolic_examples(module: Any) -> list[Any]:
    """The fake inputs that Dynamo traced a graph with, if any size or float in it is symbolic."""
    fakes = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    numbers = (node.meta.get("example_value") for node in module.graph.nodes)
    is_symbolic = any(isinstance(each, (torch.SymInt, torch.SymFloat)) for each in numbers)
    return fakes if is_symbolic and all(each is not None for each in fakes) else []


@contextlib.contextmanager
def tracing(api: SimpleNamespace, fakes: list[Any]) -> Iterator[None]:
    """What Dynamo sets up around its call of a backend, and clears after it."""
    guards = torch._guards
    try:
        with guards.tracing(guards.TracingContext(guards.detect_fake_mode(fakes))):
            yield
    finally:
        api.floats_to_fix.clear()


@contextlib.contextmanager
def examples_for(
    api: SimpleNamespace, module: Any, inputs: list[Any], dims: list[Any]
) -> Iterator[list[Any]]:
    """The inputs to compile a graph with. `dims` has the dynamic ones of each, and `()` for an int.

    Inductor fakes inputs itself, but with no symbols, which the body of a loop needs too.
    """
    from torch._dynamo.source import ConstantSource
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental import symbolic_shapes as shapes

    has_loop = any("while_loop" in str(node.target) for node in module.graph.nodes)
    if not has_loop and all(own is None for own in dims):
        yield inputs
        return
    env, kinds = shapes.ShapeEnv(), shapes.DimDynamic
    mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)

    def fake(index: int, value: Any, own: Any) -> Any:
        source = ConstantSource(f"input_{index}")
        if not isinstance(value, torch.Tensor):
            if own is None:
                return value
            return env.create_symintnode(env.create_symbol(value, source), hint=value)
        sizes = [kinds.DUCK if dim in (own or ()) else kinds.STATIC for dim in range(value.dim())]
        context: Any = shapes.StatelessSymbolicContext(dynamic_sizes=sizes)
        return mode.from_tensor(value, source=source, symbolic_context=context)

    fakes = list(map(fake, range(len(inputs)), inputs, dims))
    with torch._guards.tracing(torch._guards.TracingContext(mode)), api.virtual.set_fake_mode(mode):
        yield fakes


def backend_of(api: SimpleNamespace, output_graph: Any) -> Any:
    """The user's own, also where DDP has put its optimizer in front of it."""
    backend = api.innermost_backend(output_graph.compiler_fn)
    if isinstance(optimizer := getattr(backend, "__self__", None), api.ddp_optimizer):
        backend = api.innermost_backend(optimizer.backend_compile_fn)
    return backend.backend if isinstance(backend, _Private) else backend


def backend_name(backend: Any) -> str:
    names = (getattr(backend, key, None) for key in ("compiler_name", "__name__"))
    return str(next(filter(None, names), type(backend).__name__))


def inductor_with(api: SimpleNamespace, mode: Any, options: Any, dynamic: Any) -> Any:
    """The backend that `torch.compile` makes of these arguments."""
    try:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"`options` is a {type(options).__name__}, not a dict")
        given = dict(options or {}) or None
        compiled = torch.compile(lambda: None, mode=mode, options=given, dynamic=dynamic)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise WorkbenchError(
            f"torch.compile refuses this `mode` or these `options`: {summarize(error, 120)}",
            "torch._inductor.list_options() and list_mode_options() list the known ones",
        ) from error
    wrapper = compiled_function_of(compiled)
    if wrapper is None or (found := Compiled.behind(api, wrapper)) is None:
        raise WorkbenchError("Dynamo is switched off", "unset TORCHDYNAMO_DISABLE")
    return found.backend


def with_options(backend: Any, options: Mapping[str, Any]) -> Any:
    """Inductor's own backend holds options that outrank the global settings."""
    if not isinstance(getattr(backend, "config", None), dict):
        return backend
    changed = copy.copy(backend)
    changed.config = {**backend.config, **options}
    return changed


def is_helper_compile(api: SimpleNamespace) -> bool:
    """Whether Dynamo works for an export, or for an operator such as `cond` in eager code."""
    in_operator = getattr(api.operator_utils, "_in_hop_compile", bool)
    return torch.compiler.is_exporting() or in_operator()


# Settings


def _values(config: Any) -> dict[str, Any]:
    """Without the deep copy that `get_config_copy` makes of the user's passes."""
    entries = config._config.items()
    return {
        key: getattr(config, key)
        for key, entry in entries
        if entry.alias is None and not getattr(entry, "deprecated", False)
    }


def has_setting(config: Any, key: str) -> bool:
    return key in config._config


def changed_settings(config: Any) -> dict[str, Any]:
    defaults = config._config
    return {k: v for k, v in _values(config).items() if not _same(v, defaults[k].default)}


def _same(a: Any, b: Any) -> bool:
    return a is b or (type(a) is type(b) and a == b)


@dataclass(frozen=True)
class Settings:
    """The configuration of Dynamo, AOTAutograd and Inductor."""

    values: tuple[dict[str, Any], ...]

    @classmethod
    def current(cls, api: SimpleNamespace) -> "Settings":
        values = tuple(map(_values, (api.dynamo_config, api.aot_config, api.config)))
        return cls(values)

    @contextlib.contextmanager
    def restored(self, api: SimpleNamespace) -> Iterator[None]:
        configs = api.dynamo_config, api.aot_config, api.config
        with contextlib.ExitStack() as stack:
            for config, saved in zip(configs, self.values, strict=True):
                other = {k: v for k, v in saved.items() if not _same(v, getattr(config, k))}
                stack.enter_context(config.patch(other))
            yield


@contextlib.contextmanager
def shape_history(api: SimpleNamespace, history: Any) -> Iterator[None]:
    """Dynamo makes the sizes dynamic that it has seen to vary. With None, it has seen none."""
    with (
        mock.patch.object(api.shape_history, "_CODE_STATE", history),
        api.dynamo_config.patch(
            automatic_dynamic_local_pgo=False, automatic_dynamic_remote_pgo=False
        ),
    ):
        yield


@contextlib.contextmanager
def in_a_child(api: SimpleNamespace) -> Iterator[None]:
    """Dynamo may trace again, and writes no file. A fork was made with its lock held."""
    api.compile_lock._at_fork_reinit()
    local = {"automatic_dynamic_local_pgo": False, "automatic_dynamic_remote_pgo": False}
    with api.dynamo_config.patch(local):
        yield


@contextlib.contextmanager
def graph_caches_off(api: SimpleNamespace) -> Iterator[None]:
    """A hit would skip every pass. Compiled kernels stay cached, as they are keyed by source."""
    with (
        api.config.patch(fx_graph_cache=False, fx_graph_remote_cache=False),
        api.aot_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False),
    ):
        forced_on = (  # An environment variable outranks a patch.
            api.config.fx_graph_cache
            or api.config.fx_graph_remote_cache
            or api.aot_config.enable_autograd_cache
            or api.aot_config.enable_remote_autograd_cache
        )
        with api.config.patch({"force_disable_caches": True} if forced_on else {}):
            yield


def cache_hits(api: SimpleNamespace) -> dict[str, int]:
    """By the setting that switches each cache on."""
    counters = api.counters
    return {
        "enable_autograd_cache": counters.get("aot_autograd", {}).get("autograd_cache_hit", 0),
        "fx_graph_cache": counters.get("inductor", {}).get("fxgraph_cache_hit", 0),
    }


@contextlib.contextmanager
def dynamo_restored(api: SimpleNamespace) -> Iterator[None]:
    """Keep what the user has compiled, and forget the rest."""

    def seen() -> list[Any]:
        return [code for reference in api.seen_code.seen if (code := reference())]

    in_use = {id(code): code for code in seen() if api.cache_entries(code)}
    most = max((len(api.cache_entries(code)) for code in in_use.values()), default=0)
    try:
        with api.dynamo_config.patch(recompile_limit=api.dynamo_config.recompile_limit + most):
            yield
    finally:
        with api.compile_lock:
            for code in seen():
                if id(code) not in in_use:
                    api.reset_code(code)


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
