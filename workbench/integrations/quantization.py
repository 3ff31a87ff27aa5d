"""torchao's pt2e flow, in a watch and as passes. Importing this does not import torchao."""

import sys
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from workbench.plugins import Hooks, Integration, WorkbenchError, lossy

_PT2E = "torchao.quantization.pt2e.quantize_pt2e"
_MODES = "torchao.quantization.pt2e.export_utils"  # The first imports it.
_NOT_WATCHED = (
    "a model that is trained for quantization, or was prepared outside the block, is not held "
    "against its float form; it is the reference for what follows it"
)


class _Pt2e:
    """The hooks on post-training quantization."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks, pt2e = hooks, sys.modules[_PT2E]
        hooks.intercept(pt2e.prepare_pt2e, self._prepare)
        hooks.intercept(pt2e.convert_pt2e, self._convert)
        hooks.intercept(pt2e.prepare_qat_pt2e, self._unwatched)
        modes = sys.modules[_MODES]
        for switch in (modes._move_exported_model_to_eval, modes._move_exported_model_to_train):
            hooks.intercept(switch, self._switch_mode)

    def _switch_mode(self, run: Any, model: GraphModule) -> Any:
        """Stop following a model whose dropout and batch norm are switched on purpose."""
        before = model.code
        with self._hooks.ignoring():
            result = run(model)
        if model.code != before:
            self._hooks.release(model)
        return result

    def _prepare(self, run: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        def prepare_pt2e(module: GraphModule) -> Any:
            with self._hooks.ignoring():
                return run(module, *args, **kwargs)

        if not isinstance(model, GraphModule):
            return prepare_pt2e(model)
        graph = self._hooks.follow(model, step="prepare_pt2e")
        prepared = graph.apply(prepare_pt2e, model)
        graph.use_next_call()  # The export's example may lie outside the calibrated ranges.
        return prepared

    def _convert(self, run: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        def convert_pt2e(module: GraphModule) -> Any:
            with self._hooks.ignoring():  # Its own managers get a graph that is half converted.
                return run(module, *args, **kwargs)

        if not (isinstance(model, GraphModule) and self._hooks.is_following(model)):
            return self._unwatched(run, model, *args, **kwargs)
        return self._hooks.follow(model, step="convert_pt2e").apply(lossy(convert_pt2e), model)

    def _unwatched(self, run: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        self._hooks.note(_NOT_WATCHED)
        self._hooks.release(model)
        with self._hooks.ignoring():
            result = run(model, *args, **kwargs)
        self._hooks.release(result)
        return result


def quantization_passes(
    quantizer: object, batches: Iterable[object], min_snr: float = 20.0
) -> list[object]:
    """The stages `prepare`, `calibrate` and `convert`, of which the last is lossy.

    Args:
        quantizer: A pt2e quantizer, such as an `XNNPACKQuantizer`.
        batches: The calibration inputs, each a tuple of arguments or one tensor.
        min_snr: The signal-to-noise ratio, in decibels, that the outputs must keep.
    """
    try:
        from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
    except ImportError as error:
        raise WorkbenchError("quantization needs torchao", "pip install torchao") from error
    if not hasattr(quantizer, "annotate"):
        raise WorkbenchError(
            f"a {type(quantizer).__name__} is not a pt2e quantizer",
            "pass an instance of torchao.quantization.pt2e.quantizer.Quantizer",
        )
    is_list = isinstance(batches, Iterable) and not isinstance(batches, Tensor)
    # Held as a list, because `replace` and `fixes` calibrate again.
    calls = [(b,) if isinstance(b, Tensor) else b for b in batches] if is_list else []
    if not calls or not all(isinstance(call, (tuple, list)) for call in calls):
        raise WorkbenchError(
            "there are no calibration batches", "pass a list of argument tuples, such as [(x,)]"
        )

    def prepare(gm: GraphModule) -> GraphModule:
        return prepare_pt2e(gm, quantizer)

    def calibrate(gm: GraphModule) -> None:
        # A saved repro gets a copy of this function, so it uses torch alone.
        devices = [t.device for t in (*gm.parameters(), *gm.buffers()) if t.device.type != "cpu"]
        device = devices[0] if devices else None
        with torch.no_grad():
            for call in calls:
                gm(*tree_map_only(Tensor, lambda t: t.to(device, copy=True), call))

    def convert(gm: GraphModule) -> GraphModule:
        return convert_pt2e(gm)

    return [prepare, calibrate, lossy(convert, min_snr)]


INTEGRATION = Integration("quantization", {_PT2E: _Pt2e})
