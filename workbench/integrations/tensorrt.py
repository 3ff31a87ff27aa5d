"""Torch-TensorRT. Its passes are run by `torch.fx` managers, which a watch sees by itself."""

import sys
from typing import Any

from workbench.plugins import Hooks, Integration

_LOWERING = "torch_tensorrt.dynamo.lowering.passes._aten_lowering_pass"
_NO_ENGINES = "the TensorRT partitions and engines that are built from this graph were not checked"


def _install(hooks: Hooks) -> None:
    def post_lowering(run: Any, *args: Any, **kwargs: Any) -> Any:
        module = run(*args, **kwargs)
        hooks.follow(module).unchecked(_NO_ENGINES)
        return module

    hooks.intercept(sys.modules[_LOWERING].post_lowering, post_lowering)


INTEGRATION = Integration("tensorrt", {_LOWERING: _install})
