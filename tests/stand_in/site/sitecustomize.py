"""Python imports this as it starts, once `children.inherit` has put it on the path."""

import importlib
import os

if module := os.environ.get("STAND_IN_GPU"):
    importlib.import_module(module)
