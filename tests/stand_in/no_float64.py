"""Importing this gives the process `sim:0`: not CUDA, and without float64, like Apple's GPUs."""

import os

import torch
from torch.utils import backend_registration

from tests.stand_in import children, dispatch, memory, runtime
from tests.stand_in.machine import MACHINE


class DeviceModule(backend_registration._DummyBackendModule):
    """`torch.sim`, with what `torch.mps` has."""

    def synchronize(self, device=None):
        MACHINE.synchronize(device)

    def manual_seed(self, seed):
        MACHINE[0].generator.manual_seed(seed)

    manual_seed_all = manual_seed

    def get_rng_state(self, device=None):
        return MACHINE[device].generator.get_state()

    def set_rng_state(self, state, device=None):
        MACHINE[device].generator.set_state(state)


os.environ["CUDA_VISIBLE_DEVICES"] = ""  # Torch allows one kind of accelerator.
backend_registration._setup_privateuseone_for_python_backend("sim", DeviceModule())
MACHINE.plug_in("sim", count=1, has_float64=False)
runtime.install_accelerator()
memory.install()
dispatch.install("PrivateUse1")
# Torch prints through float64, except on the devices that it knows to lack it.
torch._tensor_str.tensor_totype = lambda tensor: tensor.cpu().double()
children.inherit(__name__)
