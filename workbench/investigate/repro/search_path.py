"""How a saved repro finds the user's modules, so that each checkout tests its own."""

import os
from pathlib import Path


def path_statements(root: Path, folder: Path, is_script: bool) -> list[str]:
    """`root` holds the user's package, and `folder` the repro. What is importable already wins."""
    checkouts = (
        p for p in (root, *root.parents) if (p / ".git").exists() or (p / "pyproject.toml").exists()
    )
    home = Path(os.path.realpath(os.path.expanduser("~")))
    is_at_home = bool(home.name) and root.is_relative_to(home)

    def may_start_at(start: Path) -> bool:
        """Whether the way from there does not spell out the home folder."""
        return not is_at_home or start.is_relative_to(home)

    if folder.is_relative_to(next(checkouts, root)) and may_start_at(folder):
        way = Path(os.path.relpath(root, folder)).as_posix()
        return [f"sys.path.append(str((Path(__file__).parent / {way!r}).resolve()))"]
    if is_script:  # Not when a test runs it, which must never reach into another checkout.
        way = f"~/{root.relative_to(home).as_posix()}" if is_at_home else str(root)
        return [f'if __name__ == "__main__":\n    sys.path.append(str(Path({way!r}).expanduser()))']
    if root.is_relative_to(Path.cwd()) and may_start_at(Path.cwd()):
        way = root.relative_to(Path.cwd()).as_posix()
        return [f"sys.path.append(str(Path({way!r}).resolve()))  # From the working directory."]
    return []
