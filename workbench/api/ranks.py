"""`debug_ranks`: a model on several ranks, from one process."""

import datetime
import os
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path
from typing import Any, Unpack

import torch
import torch.distributed as dist

from workbench.api.annotations import Args, Model
from workbench.api.entry import debug, prepare_for_children
from workbench.api.isolation.child import Request
from workbench.api.isolation.process import ChildDied, ChildProcess
from workbench.api.isolation.proxy import must_spawn, require_isolation_options
from workbench.api.isolation.shared_call import RunningCall
from workbench.api.isolation.watchdog import FatalCalls
from workbench.api.keywords import TraceKeywords, keywords_of
from workbench.api.objects.recording import RankLowerings
from workbench.api.objects.transfer import from_child
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.execution.hazards import Site, guarded
from workbench.execution.peers import WAITING, peers
from workbench.recording.capture.sequence import Call
from workbench.recording.passes.conventions import Passes
from workbench.views.progress import Progress

MOST_RANKS = 16
_MOST_STARTS = 8
_BUILD = Site("whole", "`build`")


@keywords_of(debug)
def debug_ranks(
    build: Callable[[int], tuple[Model, Args | Call]],
    passes: Passes = (),
    *,
    world_size: int = 2,
    timeout: float = 60,
    **keywords: Unpack[TraceKeywords],
) -> RankLowerings:
    """Run `debug` on each of several local gloo ranks. Their processes end before this returns.

    Args:
        build: Called in each process with its rank, once the default group is set up. Returns
            `(model, args)`, where `args` may also be a `Call`.
        passes: As in `debug`. Every rank applies them to its own graph.
        world_size: The number of ranks.
        timeout: The seconds after which one pass or node counts as hanging.
    """
    options: dict[str, Any] = dict(keywords)
    _require_usable(build, world_size, timeout, options)
    options["passes"] = passes
    progress = prepare_for_children(options)
    work = partial(_work, build, options, world_size, timeout)
    spawn = dist.is_initialized() or must_spawn(options.get("device"), gradients=True)
    fatal = [FatalCalls() for _ in range(world_size)]
    for _ in range(_MOST_STARTS):
        with tempfile.TemporaryDirectory() as folder, Progress(progress, 0) as bar:
            if _run(partial(work, Path(folder)), fatal, spawn, timeout, bar):
                files = (Path(folder, f"{rank}.wb") for rank in range(world_size))
                return RankLowerings((f"rank {n}", from_child(f)) for n, f in enumerate(files))
    raise WorkbenchError(
        f"ranks died {_MOST_STARTS} times in a row", "debug fewer passes at a time"
    )


def _require_usable(build: Any, world_size: Any, timeout: Any, options: dict[str, Any]) -> None:
    if not callable(build) or isinstance(build, torch.nn.Module):
        raise WorkbenchError(
            f"`build` is a {type(build).__name__}",
            "pass a function that is given a rank, and returns (model, args)",
        )
    if type(world_size) is not int or not 1 <= world_size <= MOST_RANKS:
        raise WorkbenchError(
            f"`world_size` is {world_size!r:.60}",
            f"pass 1 to {MOST_RANKS}; for more ranks, call wb.debug under torchrun",
        )
    if unknown := options.keys() - TraceKeywords.__optional_keys__:
        raise WorkbenchError(f"debug_ranks has no option `{min(unknown)}`", "leave it out")
    if os.name != "posix" or not dist.is_available():
        raise WorkbenchError("debug_ranks needs torch.distributed, on Linux or macOS")
    require_isolation_options(True, timeout or 0)


def _run(
    work: Callable[[int], None], fatal: list[FatalCalls], spawn: bool, timeout: float, bar: Progress
) -> bool:
    """Start a child for each rank, and return whether all finished.

    A call that kills one is noted in `fatal`, so that the next child raises in its place.
    """
    children: list[ChildProcess] = []

    def show(rank: int, call: RunningCall) -> None:
        if not rank:
            bar.begin(str(call.site))

    def follow(rank: int) -> None:
        try:
            reply = children[rank].wait(timeout, partial(show, rank))
        except ChildDied as death:
            if death.running is None or death.running.site in (_BUILD, WAITING):
                where = f"in {death.running.site}" if death.running else "outside any pass or node"
                raise WorkbenchError(
                    f"{where}, rank {rank} {death.how}", "make build(rank) work on every rank first"
                ) from None
            fatal[rank].deaths[death.running.key] = death.how
            raise
        if isinstance(reply.error, WorkbenchError):
            raise WorkbenchError(f"on rank {rank}, {reply.error.cause}", reply.error.remedy)
        if reply.error is not None:
            raise reply.error

    with ThreadPoolExecutor(len(fatal)) as threads:
        try:
            for rank, known in enumerate(fatal):  # All before any thread, which a fork would lose.
                request = Request(0, None, work, (rank,), grad=torch.is_grad_enabled())
                children.append(ChildProcess([request], known, spawn))
            followed = [threads.submit(follow, rank) for rank in range(len(fatal))]
            done = wait(followed, return_when=FIRST_EXCEPTION).done
            errors = [
                error for future in followed if future in done and (error := future.exception())
            ]
        finally:
            for child in children:
                child.end()
    if errors and not any(isinstance(error, ChildDied) for error in errors):
        raise errors[0]
    return not errors


def _work(
    build: Callable[[int], Any],
    options: dict[str, Any],
    world_size: int,
    timeout: float,
    folder: Path,
    rank: int,
) -> None:
    """The life of one rank. Its parent notices a death or hang well before the group would."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if sys.platform == "linux" else "lo0"
    torch.set_num_threads(max(1, torch.get_num_threads() // world_size))
    dist.init_process_group(
        "gloo",
        store=dist.FileStore(str(folder / "store"), world_size),
        rank=rank,
        world_size=world_size,
        timeout=datetime.timedelta(seconds=max(20 * timeout, 60)),
    )
    ranks = peers()
    assert ranks is not None
    ranks.always = True
    try:
        built = guarded(_BUILD, (), partial(build, rank))
    except Exception as error:
        raise_if_ours(error)
        raise WorkbenchError(f"`build` raises {summarize(error)}", "make it work first") from error
    if not (isinstance(built, tuple) and len(built) == 2):
        raise WorkbenchError(f"`build` returns a {type(built).__name__}", "return (model, args)")
    model, args = built
    if isinstance(args, Call):
        options, args = options | {"kwargs": args.kwargs}, args.args
    debug(model, args, **options).save(folder / f"{rank}.wb")
    ranks.exchange(None)  # No rank leaves while another may still need it.
