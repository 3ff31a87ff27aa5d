"""torchao's pt2e flow as passes. Importing this does not import torchao."""

import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.utils._pytree import tree_map_only

from workbench.api.registry import Integration
from workbench.errors import WorkbenchError
from workbench.recording.passes.conventions import lossy
from workbench.watching.exported import ExportWatcher

_PT2E = "torchao.quantization.pt2e.quantize_pt2e"
_NOT_WATCHED = (
    "the quantized model is the reference for what follows it; wb.quantization_passes judges "
    "what quantizing costs"
)


def hooks(watcher: ExportWatcher) -> dict[str, Callable[[], None]]:
    """Quantizing changes a model on purpose, so a watch takes up the quantized model's export."""

    def unwatched(run: Any, *args: Any, **kwargs: Any) -> Any:
        watcher.remarks.append(_NOT_WATCHED)
        for module in (each for each in (*args, *kwargs.values()) if isinstance(each, GraphModule)):
            watcher.forget(module)
        with watcher.muted():
            result = run(*args, **kwargs)
        watcher.forget(result)
        return result

    def install() -> None:
        for name in ("prepare_pt2e", "prepare_qat_pt2e", "convert_pt2e"):
            watcher.intercept(getattr(sys.modules[_PT2E], name), unwatched)

    return {_PT2E: install}


def quantization_passes(quantizer: Any, batches: Iterable[Any], min_snr: float = 20.0) -> list[Any]:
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


INTEGRATION = Integration("quantization", export_hooks=hooks)
