"""How a saved repro finds the user's modules, so that each checkout tests its own."""

import os
from pathlib import Path


def path_statements(root: Path, folder: Path, is_script: bool) -> list[str]:
    """`root` holds the user's package, and `folder` the repro. What is importable already wins."""
    checkouts = (
        p for p in (root, *root.parents) if (p / ".git").exists() or (p / "pyproject.toml").exists()
    )
    if folder.is_relative_to(next(checkouts, root)):
        way = Path(os.path.relpath(root, folder)).as_posix()
        return [f"sys.path.append(str((Path(__file__).parent / {way!r}).resolve()))"]
    if is_script:  # Not when a test runs it, which must never reach into another checkout.
        return [f'if __name__ == "__main__":\n    sys.path.append({str(root)!r})']
    if root.is_relative_to(Path.cwd()):
        way = root.relative_to(Path.cwd()).as_posix()
        return [f"sys.path.append(str(Path({way!r}).resolve()))  # From the working directory."]
    return []
