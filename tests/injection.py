"""Making each function of the workbench raise in turn, to see where the error ends up.

`python -m tests.injection` tries every function, and with `--third` a fixed third of them. `--all`
repeats each injection under every broad handler above it.
"""

import itertools
import os
import sys
import zlib
from functools import partial
from types import FunctionType
from unittest import mock

import torch
from torch import nn
from torch.fx.passes.pass_manager import PassManager

import workbench as wb
from tests.rewrites import aten, retarget

X = torch.linspace(0.5, 2, 6).view(2, 3)
FOREIGN = tuple(f"workbench.{name}" for name in ("passes", "ops", "examples", "puzzles"))
HANDLING = {"Exception", "raise_if_ours", "suppress"}


class Injected(RuntimeError, TypeError, ValueError, LookupError):
    """Of all the types that a narrower handler might catch."""


def _fail():
    raise INJECTED  # noqa: F821


def _is_ours(frame):
    name = str(frame.f_globals.get("__name__"))
    return name.startswith("workbench.") and not name.startswith(FOREIGN)


def _handler_above(frame):
    """The nearest caller of ours that catches broadly."""
    while frame := frame.f_back:
        if not HANDLING.isdisjoint(frame.f_code.co_names) and _is_ours(frame):
            return frame.f_code
    return None


def sweep(scenario, is_due):
    """Run a scenario, and say which injected errors did not reach its caller.

    Where `is_due` accepts the frame of a call, the process forks and the child raises there. So
    the scenario runs once, however many functions it enters.
    """
    lost, parent, earlier = [], os.getpid(), sys.gettrace()

    def on_call(frame, event, argument):
        code = frame.f_code
        if code.co_name.startswith("<") or not (_is_ours(frame) and is_due(frame)):
            return
        if not (child := os.fork()):
            sys.unraisablehook = lambda _: os._exit(0)  # A finalizer has no caller.
            frame.f_globals["INJECTED"] = Injected
            FunctionType(_fail.__code__, frame.f_globals)()  # A frame of that very module.
        if status := os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]):
            how = {1: "was swallowed", 2: "became another error"}.get(status, status)
            lost.append(f"{frame.f_globals['__name__']}.{code.co_qualname}: {how}")

    status = 2
    sys.settrace(on_call)
    try:
        scenario()
        status = 1
    except Injected:
        status = 0
    finally:
        sys.settrace(earlier)
        if os.getpid() != parent:
            os._exit(status)
    return lost


def sweep_all(under_each_handler=False, one_in=1):
    """How many errors were injected, and which were lost. Calls under a broad handler go first."""
    tried, lost = set(), []

    def is_due(needs_handler, frame):
        if zlib.crc32(frame.f_code.co_qualname.encode()) % one_in:
            return False
        if not under_each_handler and (frame.f_code, None) in tried:
            return False
        handler = _handler_above(frame)
        key = frame.f_code, handler if under_each_handler else None
        if key in tried or (needs_handler and not handler):
            return False
        tried.add(key)
        return True

    for scenario in SCENARIOS.values():
        scenario()  # So that nothing is imported under the trace.
    # Watches go last, and so are left with the functions that only they enter.
    for is_watch, needs_handler in itertools.product((False, True), (True, False)):
        for name, scenario in (
            each for each in SCENARIOS.items() if ("watched" in each[0]) == is_watch
        ):
            lost += [f"{name}: {each}" for each in sweep(scenario, partial(is_due, needs_handler))]
    return len(tried), lost


def unchanged(gm):
    return gm


def raises(gm):
    gm.graph.erase_node(next(iter(gm.graph.nodes)))


def of_program(ep):
    return ep


def adds_node(gm):
    with gm.graph.inserting_before(gm.graph.output_node()):
        gm.graph.call_function(aten.zeros.default, ([1],))


def adds_hook(gm):
    gm.register_forward_hook(lambda module, args, result: result)


sin_to_cos = retarget(aten.sin.default, aten.cos.default, "sin_to_cos")
abs_to_relu = retarget(aten.abs.default, aten.relu.default, "abs_to_relu")
sin_to_mm = retarget(aten.sin.default, aten.mm.default, "sin_to_mm")


def wrong_backend(gm, examples):
    return lambda *inputs: [2 * t for t in torch.utils._pytree.tree_leaves(gm(*inputs))]


@torch.library.custom_op("injection::twice", mutates_args=())
def twice(x: torch.Tensor) -> torch.Tensor:
    return x * 2


twice.register_fake(torch.empty_like)


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("count", torch.zeros(()))

    def forward(self, x):
        return x.sin() + self.count.add_(1)


def branches_on_data(x):
    return x.sin() if x.sum() > 0 else x


def swallows_errors(x):
    try:
        return x.sin() if x.sum() > 0 else x
    except RuntimeError as error:
        if "data-dependent" in str(error):
            raise
        return x.sin()


def debug(model, *passes, **options):
    options = {"decompose": False, "progress": False, "device": "cpu"} | options
    return lambda: wb.debug(model, (X,), list(passes), **options)


def watched(work):
    """A watch keeps our errors from the program, and must then have them among its gaps."""

    def scenario():
        torch.compiler.reset()
        # The sweep's own forks would take the replies of a sandbox.
        with mock.patch("platform.machine", str), wb.watch(progress=False) as recording:
            work()
        if any(gap.kind == "own_error" and "Injected" in gap.text for gap in recording.gaps):
            assert recording.outcome != "ok"
            raise Injected

    return scenario


def export_and_lower():
    program = torch.export.export(Counter(), (X,))
    PassManager([sin_to_cos])(program.module())


SCENARIOS = {
    "a correct pass": debug(lambda x: twice(x), unchanged, adds_node, adds_hook),
    "a faulty pass": debug(torch.sin, sin_to_cos),
    "a raising pass": debug(torch.sin, raises, sin_to_mm),
    "a program's pass": debug(torch.sin, sin_to_cos, of_program),
    "decompose": debug(nn.Linear(3, 2), unchanged, decompose=True),
    "probes": debug(torch.abs, abs_to_relu, probe=3),
    "gradients": debug(
        lambda x: x * x.abs(), retarget(aten.abs.default, aten.detach.default), gradients=True
    ),
    "calls": debug(Counter(), unchanged, calls=[(X,), (X + 1,)]),
    "a backend": debug(torch.sin, wb.backend(wrong_backend)),
    "a backend's gradients": debug(torch.sin, wb.backend(lambda gm, _: gm), gradients=True),
    "a recorded model": debug(branches_on_data, unchanged, decompose=True),
    "a model that swallows errors": debug(swallows_errors),
    "a watched export": watched(export_and_lower),
    "a watched compile": watched(
        lambda: torch.compile(lambda x: x.sin(), backend=wrong_backend)(X)
    ),
}


if __name__ == "__main__":
    count, lost = sweep_all("--all" in sys.argv, 3 if "--third" in sys.argv else 1)
    print(f"{count} errors injected", *lost, sep="\n")
    sys.exit(bool(lost))
