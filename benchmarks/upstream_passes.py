"""The passes of other projects, by name, as `wb.fuzz` takes them."""

import contextlib
import importlib
import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

from torch.fx.passes.infra.pass_base import PassBase

from tests.integrations import tensorrt
from workbench.integrations.executorch.dialect import to_edge
from workbench.recording.passes.decompose import may_decompose

Subject = tuple[str, Any, dict[str, Any]]  # A name, a pass and options of `fuzz`.


def _executorch(package: str) -> Iterator[Subject]:
    """The classes that need no argument but the program."""
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        with contextlib.suppress(ImportError):
            module = importlib.import_module(f"{package}.{found.name}")
            for name, kind in inspect.getmembers(module, inspect.isclass):
                if kind.__module__ != module.__name__ or not issubclass(kind, PassBase):
                    continue
                parameters = inspect.signature(kind).parameters.values()
                needed = [p.name for p in parameters if p.default is p.empty and p.kind < 2]
                if not inspect.isabstract(kind) and all("program" in each for each in needed):
                    yield name, kind, {"prepare": to_edge}


def transforms() -> Iterator[Subject]:
    return _executorch("executorch.backends.transforms")


def xnnpack() -> Iterator[Subject]:
    return _executorch("executorch.backends.xnnpack._passes")


def torch_tensorrt() -> Iterator[Subject]:
    """Its passes get functional graphs."""
    importlib.import_module("torch._dynamo")  # It looks for TensorRT, and trips over a stand-in.
    with tensorrt.lowering_package() as lowering:
        passes = importlib.import_module(f"{lowering.__name__}.passes._aten_lowering_pass")

        def decompose(exported_program: Any) -> Any:
            return _decomposed(exported_program, {})

        options = {"settings": tensorrt.Settings(), "prepare": decompose}
        for each in (*passes.pre_lowering_pass_list, *passes.post_lowering_pass_list):
            yield each.__name__, each, options


def inductor() -> Iterator[Subject]:
    """Its patterns get functional graphs that its own table has decomposed."""
    import torch
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.fx_passes import joint_graph, post_grad
    from torch._inductor.virtualized import V

    joint_graph.lazy_init(torch.device("cpu"))
    post_grad.lazy_init(torch.device("cpu"))

    table = select_decomp_table()

    def decompose(exported_program: Any) -> Any:
        return _decomposed(exported_program, table)

    def in_fake_mode(apply: Any) -> Any:
        def patterns(gm: torch.fx.GraphModule) -> None:
            with V.set_fake_mode(torch._guards.detect_fake_mode(_values(gm))):
                apply(gm.graph)
            torch._inductor.pattern_matcher.stable_topological_sort(gm.graph)

        return patterns

    matchers = {"joint.early": joint_graph.early_patterns, "joint": joint_graph.patterns}
    matchers |= {f"joint.{i}": each for i, each in enumerate(joint_graph.pass_patterns[1:], 1)}
    matchers |= {f"post_grad.{i}": each for i, each in enumerate(post_grad.pass_patterns)}
    for name, matcher in matchers.items():
        yield name, in_fake_mode(matcher.apply), {"prepare": decompose}
    for each in (post_grad.remove_noop_ops, joint_graph.constant_fold_uniform_value):
        yield each.__name__, each, {"prepare": decompose}
    yield "remove_redundant_views", joint_graph.remove_redundant_views, {"prepare": decompose}


def _decomposed(program: Any, table: Any) -> Any:
    return program.run_decompositions(table) if may_decompose(program, table) else program


def _values(gm: Any) -> list[Any]:
    return [node.meta.get("val") for node in gm.graph.nodes]


PROJECTS = {each.__name__: each for each in (transforms, xnnpack, torch_tensorrt, inductor)}
