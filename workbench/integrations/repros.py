"""Tells the repro writer how to call each compiler, by the name in its `Invocation`."""

from workbench.integrations import onnx_repro
from workbench.integrations.executorch import repro as executorch_repro
from workbench.integrations.inductor import repro as inductor_repro
from workbench.investigate.repro.compiler_case import COMPILERS

COMPILERS["torch.compile"] = inductor_repro.CALL
COMPILERS["executorch"] = executorch_repro.CALL
COMPILERS["onnx"] = onnx_repro.CALL
