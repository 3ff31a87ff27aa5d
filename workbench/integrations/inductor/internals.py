"""The private parts of Dynamo and Inductor that are read or patched, and their restoration."""

import contextlib
import importlib
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch.fx import GraphModule

from workbench.errors import WorkbenchError, summarize

_COMPILE_FX = "torch._inductor.compile_fx"
_OBSERVER = "torch.fx.passes.graph_transform_observer:GraphTransformObserver"
_NEEDED = {
    "compile_fx": f"{_COMPILE_FX}:compile_fx",
    "compile_fx_inner": f"{_COMPILE_FX}:compile_fx_inner",
    "pre_grad": f"{_COMPILE_FX}:_recursive_pre_grad_passes",
    "joint": f"{_COMPILE_FX}:_recursive_joint_graph_passes",
    "post_grad": f"{_COMPILE_FX}:_recursive_post_grad_passes",
    "enter": f"{_OBSERVER}.__enter__",
    "exit": f"{_OBSERVER}.__exit__",
    "graph_pass": f"{_OBSERVER}.apply_graph_pass",
    "module_pass": f"{_OBSERVER}.apply_gm_pass",
    "lowering_pattern": "torch._inductor.pattern_matcher:LoweringPatternEntry.apply",
    "sort": "torch._inductor.pattern_matcher:stable_topological_sort",
    "config": "torch._inductor:config",
    "mode_options": "torch._inductor:list_mode_options",
    "aot_config": "torch._functorch:config",
    "descriptors": "torch._functorch._aot_autograd:descriptors",
    "dynamo_config": "torch._dynamo:config",
    "fallbacks": "torch._dynamo.exc:exceptions_allowed_to_be_fallback",
    "restart": "torch._dynamo.exc:RestartAnalysis",
    "skip_frame": "torch._dynamo.exc:SkipFrame",
    "compile_lock": "torch._dynamo.convert_frame:compile_lock",
    "seen_code": "torch._dynamo.convert_frame:input_codes",
    "shape_history": "torch._dynamo.pgo:_CODE_STATE",
    "cache_entries": "torch._C._dynamo.eval_frame:_debug_get_cache_entry_list",
    "reset_code": "torch._C._dynamo.eval_frame:reset_code",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
}


def hooks_not_found(detail: str) -> WorkbenchError:
    return WorkbenchError(
        f"Inductor's passes cannot be watched on torch {torch.__version__}: {detail}",
        "use torch 2.14, or give your passes to wb.debug and Inductor to wb.backend",
    )


def _locate(key: str) -> tuple[Any, str]:
    module, _, path = _NEEDED[key].partition(":")
    *owners, name = path.split(".")
    holder: Any = importlib.import_module(module)
    for owner in owners:
        holder = getattr(holder, owner)
    return holder, name


def load() -> SimpleNamespace:
    """Everything in `_NEEDED`, or an error that names what this torch lacks."""
    found = {}
    for key, place in _NEEDED.items():
        try:
            found[key] = getattr(*_locate(key))
        except (ImportError, AttributeError) as error:
            raise hooks_not_found(f"it has no {place.replace(':', '.')}") from error
    if "inner_compile" not in inspect.signature(found["compile_fx"]).parameters:
        raise hooks_not_found("its compile_fx takes no `inner_compile`")
    return SimpleNamespace(**found)


def wrapped(key: str, wrapper: Callable[..., Any]) -> contextlib.AbstractContextManager[Any]:
    """Send the calls of a function to `wrapper`, with the function as first argument."""
    holder, name = _locate(key)
    original = getattr(holder, name)
    return mock.patch.object(holder, name, lambda *a, **k: wrapper(original, *a, **k))


def settings(api: SimpleNamespace, mode: Any, options: Any, dynamic: Any) -> dict[str, Any]:
    """Inductor's configuration for these arguments of `torch.compile`."""
    try:
        if options is not None and not isinstance(options, Mapping):
            raise TypeError(f"`options` is a {type(options).__name__}, not a dict")
        torch.compile(lambda: None, mode=mode, options=dict(options or {}) or None, dynamic=dynamic)
    except (RuntimeError, TypeError, AttributeError) as error:
        raise WorkbenchError(
            f"torch.compile refuses this `mode` or these `options`: {summarize(error, 120)}",
            "torch._inductor.list_options() and list_mode_options() list the known ones",
        ) from error
    given = api.mode_options(mode, dynamic) if mode else options or {}
    return {
        "fallback_random": True,  # Inductor's own generator draws other numbers than eager.
        **{key.replace("-", "_"): value for key, value in given.items()},
        "freezing_discard_parameters": False,  # It would empty the user's model.
    }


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


def isolation() -> dict[str, Any]:
    """Arguments that keep a compile from using up the recompiles of the user's own."""
    name = "isolate_recompiles"
    return {name: True} if name in inspect.signature(torch.compile).parameters else {}


@contextlib.contextmanager
def dynamo_restored(api: SimpleNamespace) -> Iterator[None]:
    """Start with no memory of earlier shapes, and keep what the user has compiled."""

    def seen() -> list[Any]:
        return [code for reference in api.seen_code.seen if (code := reference())]

    in_use = {id(code): code for code in seen() if api.cache_entries(code)}
    try:
        with (
            mock.patch.object(*_locate("shape_history"), None),
            api.dynamo_config.patch(
                recompile_limit=api.dynamo_config.recompile_limit
                + max((len(api.cache_entries(code)) for code in in_use.values()), default=0),
                automatic_dynamic_local_pgo=False,
                automatic_dynamic_remote_pgo=False,
            ),
        ):
            yield
    finally:
        with api.compile_lock:
            for code in seen():
                if id(code) not in in_use:
                    api.reset_code(code)


def steers_dynamo(api: SimpleNamespace, error: BaseException) -> bool:
    """Whether an exception asks Dynamo to trace again or to break the graph."""
    return isinstance(error, (api.restart, api.skip_frame, *api.fallbacks))


def innermost(error: BaseException) -> BaseException:
    while isinstance(inner := getattr(error, "inner_exception", None), BaseException):
        error = inner
    return error


def is_inductor_code(function: Any) -> bool:
    function = getattr(function, "func", function)
    module = sys.modules.get(getattr(function, "__module__", ""))
    is_function = inspect.isfunction(function)
    return is_function and module is not None and module.__name__.startswith("torch._inductor")


def kernels_only(api: SimpleNamespace, config: Mapping[str, Any]) -> Callable[..., Any]:
    """A backend that lowers a graph and generates its code, with no pass before that."""

    def inductor(module: GraphModule, inputs: list[Any]) -> Any:
        for node in module.graph.nodes:  # These belong to the fake mode of a finished compile.
            node.meta = {}
        with (
            graph_caches_off(api),
            api.config.patch({**config, "use_post_grad_passes": False}),
        ):
            try:
                compiled = api.compile_fx_inner(module, inputs, is_inference=True)
            except Exception as error:
                raise innermost(error) from None
        return lambda *values: compiled(list(values))

    return inductor
