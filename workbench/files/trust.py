"""Whose operators a file may run: torch's, the known dialects', and those that the caller names."""

import importlib
import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from types import ModuleType

from workbench import _torch
from workbench.errors import WorkbenchError, cell_name, summarize

_KNOWN_PACKAGES = ("torch", "torchao", "executorch", "workbench")
# Those of their operators that are defined in C++, and so have no file here.
_KNOWN_NAMESPACES = {
    *("aten", "prims", "inductor", "export", "sparse", "mkl", "mkldnn", "onednn", "onnx"),
    *("quantized", "_quantized", "quantization", "quantized_decomposed", "torchao", "llama"),
    *("_c10d_functional", "_c10d_functional_autograd", "_dtensor", "c10d", "tosa"),
}


@dataclass(frozen=True)
class Trust:
    """The modules whose operators may run, besides the known ones."""

    modules: tuple[ModuleType, ...] = ()
    operators: frozenset[str] = frozenset()  # Those that importing the modules registered.
    is_own_file: bool = False  # The workbench has just written it, to carry a lowering over.

    @classmethod
    def of(cls, imports: Iterable[str | ModuleType]) -> "Trust":
        if isinstance(imports, str) or not isinstance(imports, Iterable):
            raise WorkbenchError(f"`imports` is {imports!r:.60}", 'pass a list, as in ["my_ops"]')
        before = set(_torch.operator_names())
        modules = tuple(map(_imported, imports))
        added = set(_torch.operator_names()) - before
        return cls(modules, frozenset(name.partition(".")[0] for name in added))

    def covers(self, operator: _torch.OpOverload | _torch.HigherOrderOperator) -> bool:
        if self.is_own_file:
            return True
        known = [sys.modules[name] for name in _KNOWN_PACKAGES if name in sys.modules]
        if isinstance(operator, _torch.HigherOrderOperator):
            home = getattr(sys.modules.get(type(operator).__module__), "__file__", "")
            return any(_holds(module, home) for module in (*known, *self.modules))
        name, namespace = operator.name(), operator.namespace
        home = _torch.defining_file(name)
        is_known = any(_holds(m, home) for m in known) if home else namespace in _KNOWN_NAMESPACES
        if is_known:
            return True
        files = [*_torch.registering_files(name), *filter(None, [_torch.fake_kernel_file(name)])]
        return name.partition(".")[0] in self.operators or any(
            module.__name__.partition(".")[0] == namespace or any(_holds(module, f) for f in files)
            for module in self.modules
            if module not in known
        )


def _imported(module: str | ModuleType) -> ModuleType:
    if isinstance(module, ModuleType):
        return module
    try:
        return importlib.import_module(module)
    except Exception as error:
        raise WorkbenchError(
            f"cannot import {module!r:.60}: {summarize(error)}",
            "give `imports` modules, or names that import in plain Python",
        ) from error


def _holds(module: ModuleType, file: str) -> bool:
    """Whether a file is a module's own, or lies in its package."""
    if module.__name__ == "__main__" and cell_name(file):
        return True
    real = os.path.realpath(file) + os.sep
    places = [getattr(module, "__file__", None), *getattr(module, "__path__", ())]
    return any(real.startswith(os.path.realpath(place) + os.sep) for place in places if place)
