"""Faults that lie in an operator's registration: its kernels, its fake kernel and its schema."""

import os
from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from workbench import _torch
from workbench.checks.compare.pair import Report
from workbench.checks.explain.explanation import Explanation, finding_at
from workbench.errors import listed, raise_if_ours, summarize
from workbench.graph.dispatch import kernels_of, route_of
from workbench.graph.effects import effects_of, inputs_named
from workbench.graph.program import Program, named_arguments, op_name
from workbench.graph.run import NodeRun, Run
from workbench.graph.subgraph import read_results
from workbench.recording.capture.export import quiet
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.tensors.values import aspect, is_plain, map_tensors, show_aspect, tensors_in


def _custom(node: Node) -> Any:
    operator = _torch.operator_of(node.target) if node.op == "call_function" else None
    return operator if operator is not None and effects_of(node).opaque else None


def missing_kernel(node: Node, step: NodeRun) -> Explanation:
    operator = _torch.operator_of(node.target)
    tensors = tensors_in(list(step.inputs.values()))
    if operator is None or not tensors or not all(map(_torch.is_dispatched_plainly, tensors)):
        return Explanation()
    route = route_of(operator, tensors)
    if route.arrives or not _torch.is_dispatched(operator):
        return Explanation()
    keys = ", ".join(kernel.key for kernel in kernels_of(operator)) or "no key"
    line = f"missing kernel: {op_name(node)} has none for {route.backend}, only for {keys}"
    remedy = f"register a {route.backend} kernel, or say how it runs with wb.run_as"
    return Explanation([line], ("missing kernel", op_name(node)), help=remedy)


def unrunnable_nodes(program: Program, with_data: bool) -> dict[str, str]:
    """Why each node that exists only for a backend cannot be run, by full name."""
    found, computes = {}, dict[Any, bool]()
    for prefix, body in program.walk():
        for name, node in body.nodes.items():
            if override := body.overrides.get(name):
                if override.function is None:
                    found[prefix + name] = override.text
            elif with_data and (operator := _custom(node)):
                if operator not in computes:
                    computes[operator] = not _torch.is_dispatched(operator) or any(
                        kernel.computes or kernel.key == "Python"  # The one for tensor subclasses.
                        for kernel in kernels_of(operator)
                    )
                if not computes[operator]:
                    found[prefix + name] = "missing kernel: it has none for any device"
    return found


def unrun_notes(program: Program, reasons: dict[str, str]) -> tuple[Reason, ...]:
    groups: dict[tuple[str, str], list[str]] = {}
    for name, reason in reasons.items():
        body, local = program.find(name)
        groups.setdefault((op_name(body.nodes[local]), reason), []).append(name)
    return tuple(
        Reason(
            "not_runnable",
            f"{listed(names, 2)} ({op}) cannot be run ({reason}); wb.run_as can say how",
        )
        for (op, reason), names in groups.items()
    )


def undeclared_write(node: Node, step: NodeRun) -> Explanation:
    if _custom(node) is None:
        return Explanation()
    declared = tensors_in([step.inputs[i] for i in inputs_named(node, effects_of(node).writes)])
    secret = [
        key
        for key in named_arguments(node)
        if not set(inputs_named(node, (key,))).isdisjoint(step.wrote)
        and not any(
            _torch.share_storage(tensor, other)
            for tensor in tensors_in([step.inputs[i] for i in inputs_named(node, (key,))])
            for other in declared
        )
    ]
    if not secret:
        return Explanation()
    line = (
        f"undeclared mutation: {op_name(node)} writes to its argument {listed(secret)}, "
        f"and its schema does not say so: {_torch.schema_of(node.target)}"
    )
    remedy = f"declare the write (mutates_args, or Tensor(a!) {secret[0]}), or write to a copy"
    return Explanation([line], ("undeclared", op_name(node)), help=remedy)


def _wrong_fake(node: Node, step: NodeRun) -> tuple[str, Explanation] | Reason | None:
    """The aspect in which the fake kernel, given the real inputs, differs from the real one."""
    operator = _custom(node)
    if operator is None or not step.has_value or step.borrowed:
        return None
    if not all(map(is_plain, tensors_in([step.value, *step.inputs.values()]))):
        return None
    with _torch.FakeTensorMode(allow_fallback_kernels=False, shape_env=ShapeEnv()) as mode:
        inputs = map_tensors(lambda t: mode.from_tensor(t, static_shapes=True), step.inputs)
        args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda n: inputs[n.name])
        try:
            with quiet():
                fake = operator(*args, **kwargs)
        except Exception as error:
            raise_if_ours(error)
            if not _torch.has_fake_kernel(operator):
                return None
            text = f"the fake kernel of {op_name(node)} raises {summarize(error, 120)}"
            return Reason("fake_kernel", f"{text}, so it was not held against the real one")
    pairs = [(fake, step.value)]
    if isinstance(step.value, (tuple, list)):
        read = read_results(node)
        parts = enumerate(zip(fake, step.value, strict=False))
        pairs = [pair for index, pair in parts if read is None or index in read]
    pairs = [pair for pair in pairs if all(isinstance(part, Tensor) for part in pair)]
    pairs = [pair for pair in pairs if all(isinstance(size, int) for size in pair[0].shape)]
    for name, word in (("shape", "shape"), ("dtype", "dtype"), ("layout", "strides")):
        for claimed, real in pairs:
            if aspect(claimed, name) != aspect(real, name):
                line = (
                    f"the fake kernel of {op_name(node)} disagrees with the real one: it gives "
                    f"{word} {show_aspect(claimed, word)}, not {show_aspect(real, word)}"
                )
                places = (kernel.place for kernel in kernels_of(operator) if kernel.key == "Meta")
                where = "".join(f" at {os.path.basename(place)}" for place in places)
                remedy = f"correct the fake kernel{where}; torch.library.opcheck tests it"
                return word, Explanation([line], ("fake", op_name(node)), help=remedy)
    return None


def registration_findings(
    program: Program,
    run: Run,
    stale: Mapping[str, str],
    names: Iterable[str],
    known: Collection[str] = (),
) -> Report:
    """Check the custom operators among these nodes.

    A defect is a warning until it does harm. `known` has the nodes that are blamed already.
    """
    groups: dict[object, Finding] = {}
    report = Report()
    for name in names:
        node, step = program.nodes[name], run.steps[name]
        if _custom(node) is None or name in program.overrides:
            continue
        found = []
        if isinstance(wrong := _wrong_fake(node, step), Reason):
            if wrong not in report.unchecked:
                report.unchecked.append(wrong)
        elif wrong:
            report.wrong_fakes.append(name)
            word, why = wrong
            harmful = stale.get(name) == word and word != "strides"
            finding = finding_at("stale_meta", program, name, [], why)
            finding = replace(finding, detail=stale.get(name, "fake"))
            found.append((why, finding if harmful else replace(finding, severity="warning")))
        if (why := undeclared_write(node, step)).lines:
            finding = finding_at("mutation", program, name, [], why)
            found.append((why, replace(finding, severity="warning")))
        for why, finding in () if name in known else found:
            first = groups.get(why.pattern)
            groups[why.pattern] = replace(first, sites=(*first.sites, name)) if first else finding
    return replace(report, findings=list(groups.values()))
