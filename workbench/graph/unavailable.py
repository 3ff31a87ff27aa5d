"""What a graph from a file has in place of code that cannot be run here."""

import re
from typing import Any

from torch import nn

from workbench.errors import NotTried

NO_CODE = "is code of the program that was saved, which a file does not hold"


class Unavailable:
    """A function of a saved graph that cannot be called here. A node with it goes untried."""

    def __init__(self, shown: str, why: str, saved_name: str | None = None) -> None:
        self.why, self.saved_name = why, saved_name
        self.__name__ = re.sub(r"[^\w.]", "_", shown) or "function"

    def __call__(self, *_: Any, **__: Any) -> Any:
        raise NotTried(self.why)

    def __str__(self) -> str:
        return self.__name__

    def __repr__(self) -> str:
        return repr(self.__name__)  # Among a node's arguments, FX writes this as code.


class UnavailableModule(nn.Module):
    """A module of a class that a file cannot make. It holds the tensors, and cannot be called."""

    def __init__(self, shown: str) -> None:
        super().__init__()
        self.function = Unavailable(shown, NO_CODE)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function()
