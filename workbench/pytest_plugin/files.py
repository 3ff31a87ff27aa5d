"""The `.wb` files that `--wb-save` writes."""

import hashlib
import re
from pathlib import Path

from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.errors import WorkbenchError


def file_name(title: str, identity: str) -> str:
    """A safe name from `title`. A hash of `identity` keeps similar titles apart."""
    readable = re.sub(r"[^\w.-]+", "_", title, flags=re.ASCII)[:120]
    return f"{readable}-{hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]}.wb"


def save(result: Recording | Lowering, path: Path) -> str:
    """Try to save a failure, and return a line for the report that says how that went."""
    try:
        return f"saved as {result.save(path)}"
    except WorkbenchError as error:
        return f"not saved: {error}"
