"""The library that kernels are registered with. `workbench.ops` has defined the schemas before."""

import torch

LIBRARY = torch.library.Library("workbench", "FRAGMENT")
