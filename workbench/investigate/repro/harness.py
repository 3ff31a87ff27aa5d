"""The functions that a repro script is given a copy of. They may use torch and nothing of ours."""

from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch


def load_tensors() -> dict[str, Any]:
    """A fresh copy each time, with the strides, offsets and sharing that they had."""
    return torch.load(Path(__file__).with_name("tensors.pt"), weights_only=True)


def run_graph(graph: Any) -> SimpleNamespace:
    tensors = load_tensors()
    module = graph(tensors[graph.__name__])
    for args in [*tensors["earlier"], tensors["args"]]:
        torch.manual_seed(20_240_229)
        with torch.no_grad():
            outputs = module(*args)
    return SimpleNamespace(module=module, args=args, outputs=outputs)


def paired_outputs(before: Any, after: Any) -> list[tuple[str, Any, Any]]:
    olds, news = run_graph(before).outputs, run_graph(after).outputs
    pairs = enumerate(zip(olds, news, strict=True))
    return [(f"output {i}", torch.as_tensor(old), torch.as_tensor(new)) for i, (old, new) in pairs]


def gap_between(old: Any, new: Any, tolerance: float) -> str | None:
    if old.is_nested:
        old, new = (torch.cat([part.flatten() for part in x.unbind()]) for x in (old, new))
    if old.shape != new.shape:
        return f"has shape {tuple(new.shape)}; it had {tuple(old.shape)}"
    if old.is_floating_point() or old.is_complex():
        wrong = ~torch.isclose(new.to(old.dtype), old, rtol=0, atol=tolerance, equal_nan=True)
    else:
        wrong = new != old
    if not wrong.any():
        return None
    example = f"{old[wrong][0].item():.8g} became {new[wrong][0].item():.8g}"
    return f"differs in {int(wrong.sum())} of {wrong.numel()} elements: {example}"


def check_crash(before: Any, after: Any, error: str) -> str | None:
    run_graph(before)
    try:
        run_graph(after)
    except Exception as raised:
        if type(raised).__name__ != error:
            raise
        return f"the graph raises {error}: {raised}"
    return None


def check_malformed(before: Any, after: Any) -> str | None:
    run_graph(before)
    try:
        outputs = run_graph(after).outputs
    except (NameError, AttributeError, TypeError) as raised:
        return f"the graph is no valid program: {raised}"
    return "the graph returns nothing" if outputs is None else None


def check_shape(before: Any, after: Any) -> str | None:
    old, new = (
        [tuple(getattr(output, "shape", ())) for output in run_graph(graph).outputs]
        for graph in (before, after)
    )
    return f"the outputs have shapes {new}; they had {old}" if new != old else None


def check_dtype(before: Any, after: Any) -> str | None:
    for label, old, new in paired_outputs(before, after):
        if new.dtype != old.dtype:
            return f"{label} has dtype {new.dtype}; it had {old.dtype}"
    return None


def check_nonfinite(before: Any, after: Any) -> str | None:
    for label, old, new in paired_outputs(before, after):
        odd = ~(old.isfinite() & new.isfinite())
        if found := gap_between(old[odd], new[odd], 0):
            return f"where it is or was not finite, {label} {found}"
    return None


def check_values(before: Any, after: Any, tolerance: float) -> str | None:
    for label, old, new in paired_outputs(before, after):
        if found := gap_between(old, new, tolerance):
            return f"{label} {found}"
    return None


def check_layout(before: Any, after: Any) -> str | None:
    for label, old, new in paired_outputs(before, after):
        if new.device != old.device:
            return f"{label} is on {new.device}; it was on {old.device}"
        if any(
            n > 1 and a != b for n, a, b in zip(old.shape, old.stride(), new.stride(), strict=True)
        ):
            return f"{label} has strides {new.stride()}; it had {old.stride()}"
    return None


def check_aliasing(before: Any, after: Any) -> str | None:
    def sharing(graph: Any) -> set[str]:
        run = run_graph(graph)
        holders = [(f"input {i}", arg) for i, arg in enumerate(run.args)]
        holders += [("a weight", weight) for weight in run.module.state_dict().values()]
        holders += [(f"output {i}", output) for i, output in enumerate(run.outputs)]
        storages = [
            (label, x.untyped_storage().data_ptr()) for label, x in holders if torch.is_tensor(x)
        ]
        return {
            f"{label} shares storage with {other}"
            for position, (label, storage) in enumerate(storages)
            for other, earlier in storages[:position]
            if label.startswith("output") and storage == earlier
        }

    old, new = sharing(before), sharing(after)
    changes = [f"now {line}" for line in new - old] + [f"no longer: {line}" for line in old - new]
    return "; ".join(sorted(changes)) or None


def check_mutation(before: Any, after: Any, tolerance: float) -> str | None:
    def written(graph: Any) -> dict[str, tuple[Any, Any]]:
        run, fresh = run_graph(graph), load_tensors()
        state = {
            f"input {i}": pair for i, pair in enumerate(zip(fresh["args"], run.args, strict=True))
        }
        weights = fresh[graph.__name__]
        state |= {k: (weights[k], x) for k, x in run.module.state_dict().items() if k in weights}
        return {k: v for k, v in state.items() if torch.is_tensor(v[0]) and gap_between(*v, 0)}

    old, new = written(before), written(after)
    for label, (initial, _) in (new | old).items():
        ends = [side.get(label, (None, initial))[1] for side in (old, new)]
        if found := gap_between(ends[0], ends[1], tolerance):
            return f"after the call, {label} {found}"
    return None


def check_gradient(before: Any, after: Any, tolerance: float) -> str | None:
    def gradients(graph: Any) -> dict[str, Any]:
        tensors = load_tensors()
        module, args = graph(tensors[graph.__name__]), tensors["args"]
        sources = {
            f"input {i}": x
            for i, x in enumerate(args)
            if torch.is_tensor(x) and x.is_floating_point()
        }
        sources = {label: x.requires_grad_() for label, x in sources.items()}
        torch.manual_seed(20_240_229)
        for position, output in enumerate(module(*args)):
            if torch.is_tensor(output) and output.requires_grad:
                weights = torch.randn(
                    output.shape, generator=torch.Generator().manual_seed(position)
                )
                output.backward(weights.to(output), retain_graph=True)
        sources |= dict(module.named_parameters())
        return {k: torch.zeros_like(x) if x.grad is None else x.grad for k, x in sources.items()}

    olds, news = gradients(before), gradients(after)
    for label, old in olds.items():
        if found := gap_between(old, news.get(label, old), tolerance * old.abs().max().item()):
            return f"the gradient of {label} {found}"
    return None


def check_stale_meta(after: Any, aspect: str, claimed: Any) -> str | None:
    value = run_graph(after).module.watched[0]
    real = {"shape": tuple(value.shape), "dtype": value.dtype, "strides": value.stride()}
    if claimed is None:
        return f'the pass leaves no meta["val"] on a tensor of shape {real["shape"]}'
    wrong = real[aspect] != claimed
    return f'meta["val"] says {aspect} {claimed}; the tensor has {real[aspect]}' if wrong else None


def check_pass_raised(before: Any, run_pass: Any, error: str, dynamic_shapes: Any) -> str | None:
    tensors = load_tensors()
    module, args = before(tensors[before.__name__]), tuple(tensors["args"])
    program = torch.export.export(module, args, dynamic_shapes=dynamic_shapes)
    try:
        run_pass(program)
    except (Exception, SystemExit) as raised:
        if type(raised).__name__ != error:
            raise
        return f"the pass raises {error}: {raised}"
    return None
