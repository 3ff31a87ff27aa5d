"""ExecuTorch's managers that build their own passes, and how their backends run them."""

import copy
from collections.abc import Callable
from typing import Any

from torch.export import ExportedProgram


def runner_of(passes: Any) -> Callable[[ExportedProgram], Any] | None:
    """For Arm's, Qualcomm's and Cortex-M's managers, the call by which their backends run them."""
    is_one = isinstance(passes, (list, tuple)) and len(passes) == 1
    given = passes[0] if is_one else passes

    def manager(**attributes: Any) -> Any:
        own = copy.copy(given)
        vars(own).update({"passes": list(given.passes), **attributes})
        return own

    if isinstance(given, type) or not hasattr(given, "passes"):
        return None
    if hasattr(given, "transform_to_backend_pipeline"):
        return lambda ep: manager().transform_to_backend_pipeline(ep, ep.graph_module)
    if hasattr(given, "transform_for_preprocess_pipeline"):
        return lambda ep: manager().transform_for_preprocess_pipeline(ep)
    if hasattr(given, "transform") and hasattr(given, "target_config"):
        return lambda ep: manager(exported_program=ep).transform()
    return None
