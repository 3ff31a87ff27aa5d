"""Backward on the stand-in. Autograd's real engine runs it, on its thread for each device."""

import ctypes
from pathlib import Path

import torch

_HAS_CONTEXT = ctypes.CFUNCTYPE(ctypes.c_bool, ctypes.c_void_p, ctypes.c_int8)(lambda *_: True)
# In the virtual table of `AcceleratorHooksInterface`, after two destructors, `isBuilt` and
# `isAvailable`. A table has two entries ahead of where objects point.
_SLOT, _HEADER, _SIZE = 4, 2, 96
_TABLE = (ctypes.c_void_p * _SIZE)()


def install():
    """The engine asks the driver one thing, `hasPrimaryContext`, which no binding can replace."""
    library = ctypes.CDLL(str(Path(torch.__file__).with_name("lib") / "libtorch_cpu.so"))
    get_hooks = library["_ZN2at6detail12getCUDAHooksEv"]
    get_hooks.restype = ctypes.c_void_p
    table, word = ctypes.c_void_p.from_address(get_hooks()), ctypes.sizeof(ctypes.c_void_p)
    ctypes.memmove(_TABLE, table.value - _HEADER * word, ctypes.sizeof(_TABLE))
    _TABLE[_HEADER + _SLOT] = ctypes.cast(_HAS_CONTEXT, ctypes.c_void_p)
    table.value = ctypes.addressof(_TABLE) + _HEADER * word
    for kept in (_TABLE, _HAS_CONTEXT):  # Torch may use them while Python shuts down.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(kept))
