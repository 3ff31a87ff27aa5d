"""Importing this gives the process `cuda:0` and `cuda:1`."""

import os

from tests.stand_in import attention, autograd, children, dispatch, graphs, memory, nested, runtime
from tests.stand_in.machine import MACHINE

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # A real driver must never see these pointers.
MACHINE.plug_in("cuda", count=2)
runtime.install_accelerator()
runtime.install_cuda()
memory.install()
dispatch.install("CUDA")
attention.install()
nested.install()
autograd.install()
graphs.install()
children.inherit(__name__)
