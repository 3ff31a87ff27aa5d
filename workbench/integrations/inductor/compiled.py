"""What `torch.compile` returns, and the functions and backends behind it."""

import copy
import gc
import inspect
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import CodeType, SimpleNamespace
from typing import Any

import torch

from workbench.errors import WorkbenchError, summarize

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
    """The Python function that runs a graph, whether the backend gave a function or a module."""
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
        """Read the arguments from a wrapper's closure. None for other wrappers, as an export's."""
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
    """A wrapper that makes Dynamo take a backend for a new one, and so reuse no code."""

    def __init__(self, backend: Any) -> None:
        self.backend, self.__name__ = backend, backend_name(backend)

    def __call__(self, module: Any, inputs: Any) -> Any:
        return self.backend(module, inputs)


def backend_of(api: SimpleNamespace, output_graph: Any) -> Any:
    """The user's backend for a graph, also where DDP has put its optimizer in front of it."""
    backend = api.innermost_backend(output_graph.compiler_fn)
    if isinstance(optimizer := getattr(backend, "__self__", None), api.ddp_optimizer):
        backend = api.innermost_backend(optimizer.backend_compile_fn)
    return unwrapped(backend)


def unwrapped(backend: Any) -> Any:
    """A backend without the wrapper that a private compile puts around it."""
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
    """A copy of Inductor's backend with more options. Any other backend is returned as it is."""
    if not isinstance(getattr(backend, "config", None), dict):
        return backend
    changed = copy.copy(backend)
    changed.config = {**backend.config, **options}
    return changed
