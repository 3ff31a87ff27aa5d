"""The `workbench` command."""

import argparse
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from workbench import examples
from workbench.api.entry import debug
from workbench.cli import check, fuzz, run, sharing
from workbench.errors import WorkbenchError
from workbench.paths import as_path, atomic_write

_PACKAGE = Path(__file__).parent.parent


def demo() -> int:
    model, args = examples.tiny_transformer()
    print(debug(model, args, examples.PIPELINE))
    return 0


def copy_notebooks(folder: Path) -> list[Path]:
    """Copy the notebooks that the folder lacks, and return where each one is."""
    # A wheel carries them inside the package. In a checkout they lie beside it.
    home = next((p for p in (_PACKAGE, _PACKAGE.parent) if (p / "notebooks").is_dir()), _PACKAGE)
    shipped = sorted((home / "notebooks").glob("*.ipynb"))
    if not shipped:
        raise WorkbenchError("this installation has no notebooks", "install aten-workbench again")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for notebook in shipped:
            if not os.path.lexists(folder / notebook.name):
                with atomic_write(folder / notebook.name, lambda _: False, "ours") as file:
                    file.write(notebook.read_bytes())
    except OSError as error:
        raise WorkbenchError(
            f"cannot copy the notebooks to {folder}: {error.strerror}",
            "name a folder that you can write to: workbench lab FOLDER",
        ) from error
    return [folder / notebook.name for notebook in shipped]


def lab(folder: Path, jupyter_options: Sequence[str]) -> int:
    first = copy_notebooks(as_path(folder).resolve())[0]
    command = [sys.executable, "-m", "jupyterlab", str(first), *jupyter_options]
    if os.name == "posix":
        # Containers and GPU boxes often have no other user, and Jupyter would refuse to start.
        command += ["--allow-root"] if os.geteuid() == 0 else []
        os.chdir(first.parent)
        os.execv(sys.executable, command)  # Jupyter takes over, so Ctrl-C works as usual.
    return subprocess.call(command, cwd=first.parent)


def _first_option(arguments: Sequence[str]) -> int:
    """The position from which the arguments of `lab` are JupyterLab's."""
    for position, word in enumerate(arguments):
        if word.startswith("-") and word not in ("-h", "--help"):
            return position
    return len(arguments)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="workbench", description="Find the pass and the node that break a PyTorch model."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("demo", help="diagnose a lowering bug in a small built-in transformer")
    check.add_arguments(
        commands.add_parser("check", help="check a lowering, and exit with 1 if it has an error")
    )
    run.add_arguments(
        commands.add_parser("run", help="run a program, and check every compiler that it calls")
    )
    fuzz.add_arguments(commands.add_parser("fuzz", help="search for graphs that break a pass"))
    sharing.add_open_arguments(commands.add_parser("open", help="show a .wb file in a browser"))
    sharing.add_diff_arguments(
        commands.add_parser("diff", help="name the first node at which two programs diverge")
    )
    lab_parser = commands.add_parser(
        "lab",
        help="copy the notebooks to a folder and open them in JupyterLab",
        epilog="Other options, such as --no-browser or --port=8890, go to JupyterLab.",
    )
    lab_parser.add_argument(
        "folder",
        nargs="?",
        type=Path,
        default=Path("workbench-notebooks"),
        help="where the notebooks go; files already there are kept (default: %(default)s)",
    )
    arguments = list(sys.argv[1:] if argv is None else argv)
    # Split by hand, or the value in `--port 8890` would be taken for the folder.
    split = _first_option(arguments) if arguments[:1] == ["lab"] else len(arguments)
    try:
        parsed = parser.parse_args(arguments[:split])
        if parsed.command == "demo":
            return demo()
        if parsed.command == "check":
            return check.run(parsed)
        if parsed.command == "run":
            return run.run(parsed, arguments[1:])
        if parsed.command == "fuzz":
            return fuzz.run(parsed)
        if parsed.command == "open":
            return sharing.run_open(parsed)
        if parsed.command == "diff":
            return sharing.run_diff(parsed)
        return lab(parsed.folder, [word for word in arguments[split:] if word != "--"])
    except WorkbenchError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
