"""Where traced graphs come from."""

import functools
import gc
import inspect
import sysconfig
from typing import Any

from torch import _decomp
from torch.export import ExportedProgram
from torch.fx import GraphModule
from torch.fx.experimental import proxy_tensor


def make_fx_trace() -> Any:
    """The function that every `make_fx` calls with the tracer, the function and its inputs."""
    return proxy_tensor._MakefxTracer.trace


@functools.cache
def core_decompositions() -> dict[Any, Any]:
    """For `make_fx`, whose dispatcher takes composite operators apart by itself."""
    return _decomp._core_aten_decompositions_post_autograd()


def program_holding(module: GraphModule) -> ExportedProgram | None:
    """A program's graph does not know its program, which alone has the weights."""
    holders = gc.get_referrers(module)
    names = [each for each in holders if isinstance(each, dict) and "_graph_signature" in each]
    holders += gc.get_referrers(*names) if names else []
    return next((each for each in holders if type(each) is ExportedProgram), None)


def is_importing_library() -> bool:
    """Whether an installed module is being imported. Some trace their patterns then."""
    frame, installed = inspect.currentframe(), sysconfig.get_path("purelib")
    while frame := frame and frame.f_back:
        code = frame.f_code
        caller = frame.f_back.f_code.co_filename if frame.f_back else ""
        is_import = code.co_name == "<module>" and "importlib._bootstrap" in caller
        if is_import and code.co_filename.startswith(installed):
            return True
    return False
