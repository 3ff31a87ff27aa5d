"""What is particular to other projects' compilers. Importing this registers each of them."""

from workbench.api.registry import register
from workbench.integrations import executorch, inductor, onnx, quantization

for _each in (inductor, executorch, onnx, quantization):
    register(_each.INTEGRATION)
