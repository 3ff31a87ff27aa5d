"""Reading the code that Inductor generates, with the nodes behind each kernel."""

import contextlib
import re
import textwrap
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

from torch.fx import Node

from workbench.graph.modules import graph_modules
from workbench.recording.intercept import intercepted, shielded
from workbench.results.generated import Kernel

_QUOTED = re.compile(r"'''\n(.*)'''", re.DOTALL)  # In Python, a kernel is a string.
_BENCHMARK = re.compile(r"^def (get_args|benchmark_compiled_module)\(.*", re.DOTALL | re.MULTILINE)


class _Reader:
    """What one thread's code generation has defined so far."""

    def __init__(self, kernels: list[Kernel]) -> None:
        self._kernels, self._thread = kernels, threading.get_ident()
        self._bodies: dict[str, str] = {}
        self._fused: dict[str, list[Node]] = {}
        self._external: list[tuple[str, str, list[Node]]] = []  # Function, buffer and nodes.

    @property
    def _is_own(self) -> bool:
        return threading.get_ident() == self._thread

    def define(self, run: Any, wrapper: Any, *args: Any, **kwargs: Any) -> Any:
        given = dict(zip(("kernel_name", "kernel_body"), args, strict=False)) | kwargs
        if self._is_own:
            self._bodies[given["kernel_name"]] = given["kernel_body"]
        return run(wrapper, *args, **kwargs)

    def call(self, run: Any, schedule: Any, name: str, is_extern: bool = False) -> Any:
        """Note the nodes behind a kernel. Inductor reports them even with provenance off."""
        if self._is_own and is_extern:
            origins = [schedule.origin_node] if schedule.origin_node else schedule.origins
            self._external.append((name, schedule.get_name(), list(origins)))
        elif self._is_own:
            parts = (p for each in schedule if not isinstance(each, type) for p in each.get_nodes())
            self._fused.setdefault(name, []).extend(o for p in parts for o in p.node.origins)
        return run(schedule, name, is_extern)

    def generate(self, run: Any, lowering: Any) -> Any:
        made = run(lowering)
        if self._is_own:  # The last one counts: constants and autotuning have graphs before it.
            text = "\n".join(part.value for part in made if part)
            self._kernels[:] = self._read(text, lowering)
        return made

    def _read(self, text: str, lowering: Any) -> list[Kernel]:
        names = {
            node: f"{path}.{node.name}".lstrip(".")
            for path, module in graph_modules(lowering.orig_gm)
            for node in module.graph.nodes
            if node.op == "call_function"
        }

        def named(origins: list[Node]) -> tuple[str, ...]:
            own = set(origins)
            return tuple(name for node, name in names.items() if node in own)

        language, kernels = "cpp" if lowering.cpp_wrapper else "python", []
        for name, body in self._bodies.items():
            source = quoted[1] if (quoted := _QUOTED.search(body)) else body
            text = text.replace(source.strip(), "...")
            own = "python" if "triton" in name or "@triton" in source else "cpp"
            kernels.append(Kernel(name, _tidy(source), own, named(self._fused.get(name, []))))
        for function, buffer, origins in self._external:
            call = rf"^.*{re.escape(function)}\(.*$"
            lines = re.findall(call, text, re.MULTILINE)
            line = next((each for each in lines if re.search(rf"\b{buffer}(_handle)?\b", each)), "")
            source = _tidy(line or function)
            kernels.append(Kernel(f"{function} ({buffer})", source, language, named(origins)))
        order = {name: index for index, name in enumerate(names.values())}
        kernels.sort(key=lambda kernel: order[kernel.nodes[-1]] if kernel.nodes else len(order))
        return [*kernels, Kernel("wrapper", _tidy(_BENCHMARK.sub("", text)), language)]


def _tidy(source: str) -> str:
    return textwrap.dedent(source).strip() + "\n"


@contextlib.contextmanager
def generated_code(api: SimpleNamespace) -> Iterator[list[Kernel]]:
    """Yield a list that gets the kernels before they are built, so also if building fails."""
    kernels: list[Kernel] = []
    reader = _Reader(kernels)
    with (
        intercepted(api.define_kernel, shielded(reader.define)),
        intercepted(api.kernel_origins, shielded(reader.call)),
        intercepted(api.codegen, shielded(reader.generate)),
    ):
        yield kernels
