"""`workbench check`: a lowering as a step of CI."""

import argparse
from collections.abc import Iterable
from typing import Any, get_args

from workbench.api.entry import debug
from workbench.api.objects.lowering import Lowering
from workbench.api.objects.recording import Recording
from workbench.cli.loading import load_model, load_object
from workbench.cli.outputs import require_outputs, save_repro, write_json
from workbench.paths import as_path
from workbench.results.reasons import ReasonKind
from workbench.testing import Judged, objection_to


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Exits with 0 when clean, 1 on a finding, 2 on misuse and 3 when incomplete."
    )
    parser.epilog = "Loading a .pt2 file or a module runs its code: name only those that you trust."
    add = parser.add_argument
    add(
        "model",
        metavar="MODEL",
        help="a .pt2 file, or module:factory, where factory() returns (model, args), "
        "(model, args, options) or an ExportedProgram; a module may also be a path to a .py file",
    )
    add("--passes", metavar="module:PASSES", help="a pass, a list of passes or a manager")
    add_check_arguments(parser)


def add_check_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="where stages run (default: CUDA when present)")
    add("--probe", action="store_true", help="also try other legal inputs")
    add("--gradients", action="store_true", help="also compare gradients")
    add("--isolate", action="store_true", help="survive a pass or kernel that kills its process")
    add("--timeout", type=float, metavar="SECONDS", help="with --isolate, when a call is a hang")
    add("--time", action="store_true", help="also time each stage, and say where a pass loses time")
    add_report_arguments(parser)


def add_report_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--strict", action="store_true", help="also fail on warnings")
    add_allow_argument(parser)
    add("--html", type=as_path, metavar="FILE", help="write the workbench as one file")
    add("--json", type=as_path, metavar="FILE", help="write lowering.to_dict()")
    add("--save", type=as_path, metavar="FILE", help="write a .wb file, for `workbench open`")
    add("--repro", type=as_path, metavar="DIR", help="on an error, save a reduced repro there")


def add_allow_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--allow",
        action="append",
        default=[],
        choices=get_args(ReasonKind),
        metavar="KIND",
        help="a kind of gap in the check to accept; any other exits with 3",
    )


def status_of(result: Judged, parsed: argparse.Namespace) -> int:
    """The exit status. It prints the reason, where the report has not given it."""
    objection = objection_to(result, parsed.allow, getattr(parsed, "strict", False))
    if objection and result.outcome != "error":
        print(f"failed: {objection.text}")
    if objection and objection.kinds:
        print(f"help: to accept that, pass {' '.join(f'--allow {k}' for k in objection.kinds)}")
    return objection.status if objection else 0


def run(parsed: argparse.Namespace) -> int:
    require_outputs(parsed, [parsed.model, parsed.passes])
    # Passes come first: their module may register operators that a .pt2 file needs.
    passes = load_object(parsed.passes) if parsed.passes else ()
    model, args, options = load_model(parsed.model)
    options |= given_flags(parsed, ("device", "probe", "gradients", "isolate", "timeout"))
    return report(debug(model, args, passes, **options), parsed)


def report(lowering: Lowering, parsed: argparse.Namespace) -> int:
    """Print the result, write the files that were asked for, and give the exit status."""
    print_times([("times", lowering)], parsed)
    print(lowering, flush=True)
    status = status_of(lowering, parsed)
    write_files(lowering, lowering, parsed)
    return status


def print_times(titled: Iterable[tuple[str, Lowering]], parsed: argparse.Namespace) -> None:
    """Time the stages if `--time` is given. The report and files that follow have the times too."""
    if not getattr(parsed, "time", False):
        return
    for title, lowering in titled:
        table = lowering.times().to_string(float_format="{:.6f}".format, na_rep="")
        print(f"== {title} ==\n{table}\n")


def write_files(
    result: Lowering | Recording, guilty: Lowering | None, parsed: argparse.Namespace
) -> None:
    """Write the files that the flags ask for. `guilty` is the lowering that `--repro` reduces."""
    if parsed.html:
        print(f"wrote {result.to_html(parsed.html)}")
    if parsed.json:
        print(f"wrote {write_json(parsed.json, result.to_dict())}")
    if parsed.save:
        print(f"wrote {result.save(parsed.save)}")
    if parsed.repro and guilty is not None and guilty.verdict:
        save_repro(guilty.reduce, parsed.repro)


def given_flags(parsed: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Those of the flags that the user gave. A 0 counts, so that `debug` can refuse it."""
    flags = {name: getattr(parsed, name) for name in names}
    return {name: flag for name, flag in flags.items() if flag is not None and flag is not False}
