"""What is particular to other projects' compilers. Importing this registers each of them."""

from workbench.integrations import (
    aot_inductor,
    executorch,
    inductor,
    onnx,
    openvino,
    quantization,
    tensorrt,
)

for _each in (inductor, aot_inductor, executorch, onnx, openvino, quantization, tensorrt):
    _each.INTEGRATION.register()
