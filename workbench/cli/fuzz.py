"""`workbench fuzz`: the search for graphs that break a pass, as a step of CI."""

import argparse
from typing import Any

from workbench.api.entry import debug
from workbench.api.loading import load
from workbench.cli.check import add_allow_argument, given_flags, status_of
from workbench.cli.loading import import_module, load_model, load_object
from workbench.cli.outputs import require_outputs, save_repro, write_json
from workbench.fuzzing.entry import fuzz
from workbench.investigate.repro.folder import require_room
from workbench.paths import as_path

_OF_SEARCH = ("seconds", "trials", "seed", "max_counterexamples", "corpus")
_OF_JUDGE = ("device", "gradients", "timeout")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = (
        "Exits with 0 when nothing is found, 1 on a counterexample, 2 on misuse, and 3 when "
        "incomplete, as when a pass never fires."
    )
    add = parser.add_argument
    add("passes", metavar="module:PASSES", help="a pass, a list of passes or a manager")
    add(
        "--seeds",
        nargs="+",
        action="extend",
        default=[],
        metavar="MODEL",
        help="graphs on which the passes fire: a .pt2 or .wb file, or module:factory",
    )
    add("--prepare", metavar="module:PASSES", help="passes that run first, and are not under test")
    add("--seconds", type=float, help="the time to search (default: 60)")
    add("--trials", type=int, help="the graphs to try, in place of a time; the run then repeats")
    add("--seed", type=int, help="the seed of the search (default: 0)")
    add("--max-counterexamples", type=int, metavar="N", help="stop when so many are found")
    add("--corpus", metavar="DIR", help="keep graphs there, and try old failures first")
    add("--device", help="where graphs run (default: cpu)")
    add("--gradients", action="store_true", help="also compare gradients")
    add("--timeout", type=float, metavar="SECONDS", help="when a call is a hang (default: 10)")
    add_allow_argument(parser)
    add("--json", type=as_path, metavar="FILE", help="write result.to_dict()")
    add(
        "--repro", type=as_path, metavar="DIR", help="save the counterexamples in DIR/1, DIR/2, ..."
    )


def run(parsed: argparse.Namespace) -> int:
    require_outputs(parsed, [parsed.passes, parsed.prepare, *parsed.seeds])
    if parsed.repro:
        require_room(parsed.repro / "1")
    passes = load_object(parsed.passes)
    prepare = load_object(parsed.prepare) if parsed.prepare else ()
    seeds = [_seed(each, parsed.passes) for each in parsed.seeds]
    result = fuzz(passes, seeds, prepare=prepare, **given_flags(parsed, _OF_SEARCH + _OF_JUDGE))
    print(result, flush=True)
    status = status_of(result, parsed)
    if parsed.json:
        print(f"wrote {write_json(parsed.json, result.to_dict())}")
    for number, repro in enumerate(result.counterexamples if parsed.repro else (), 1):
        save_repro(lambda: repro, parsed.repro / str(number))  # noqa: B023
    return status


def _seed(reference: str, passes: str) -> Any:
    if reference.endswith(".wb"):
        return load(reference, imports=[import_module(passes.rpartition(":")[0])])
    model, args, options = load_model(reference)
    return debug(model, args, **options) if options else (model, args)
