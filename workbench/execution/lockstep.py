"""Keeping ranks in step, though each decides by itself which graphs to run again.

Every whole run of a graph issues the same collectives, since none is ever reused. So ranks only
have to agree on the runs. One that wants a run announces it, and the others take part: with a run
of their own, if they want the same, and else with a plain one. Before each collective they compare
what they are about to call, so that a mismatch raises instead of hanging.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn

from workbench import _torch, operator_facts
from workbench.errors import NotTried, called_by_foreign_code, deliberate
from workbench.execution.call_signature import CollectiveCall, can_start, describe_deadlock
from workbench.execution.hazards import CALL_OBSERVERS, Site
from workbench.execution.peers import Peers, has_fake_group, peers, show_ranks
from workbench.graph.collectives import WAITS, collective_name, communicates
from workbench.graph.program import Program
from workbench.tensors.values import map_tensors, tensors_in

T = TypeVar("T")
Handler = Callable[[Any, Any, dict[str, Any]], Any]  # Of an operator, its args and its kwargs.

_POINT_TO_POINT = ("isend", "irecv", "batch_p2p_ops")


class CollectiveMismatch(Exception):
    """The error raised in place of a collective that would wait for ever."""


class JointRun(NamedTuple):
    """A run that all ranks take part in."""

    stage: int
    kind: str  # "run", "plain", "eager" or "compiled".
    purpose: str = ""  # Runs that alter values are paired only with their like.


def _alone(*_: Any) -> Any:
    raise NotTried("needs the other ranks")


_HANDLER = ContextVar[Handler]("handler", default=_alone)
_LOCKSTEP = ContextVar["Lockstep | None"]("lockstep", default=None)


@contextlib.contextmanager
def _holding(variable: ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


class _Intercepting(_torch.TorchDispatchMode):
    """A mode that gives each collective to the present handler."""

    supports_higher_order_operators = True

    @called_by_foreign_code
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _torch.has_distributed_types(types):
            return NotImplemented
        if isinstance(func, _torch.HigherOrderOperator):
            args = [self._inside(arg) if isinstance(arg, nn.Module) else arg for arg in args]
        if collective_name(func) in (None, *WAITS) or _torch.is_faking():
            return func(*args, **kwargs or {})
        return _HANDLER.get()(func, args, kwargs or {})

    def _inside(self, body: nn.Module) -> Callable[..., Any]:
        """The mode is off while an operator runs, and a body may have collectives too."""

        def call(*args: Any) -> Any:
            with self:
                return body(*args)

        return call


class _Observer:
    """An observer that puts the mode around each call in which a collective may hide."""

    def __init__(self) -> None:
        self._open: list[contextlib.ExitStack] = []

    def enter(self, site: Site, given: Any) -> None:
        self._open.append(contextlib.ExitStack())
        if site.kind == "node" and not site.what.startswith(("aten.", "prims.", "getitem")):
            self._open[-1].enter_context(_Intercepting())

    def leave(self) -> None:
        self._open.pop().close()

    def give_up(self, reason: str) -> None:
        """The isolated child's own observer ends the process."""


@contextlib.contextmanager
def _nodes_intercepted() -> Iterator[None]:
    if any(isinstance(observer, _Observer) for observer in CALL_OBSERVERS):
        yield
        return
    CALL_OBSERVERS.append(observer := _Observer())
    try:
        yield
    finally:
        CALL_OBSERVERS.remove(observer)


class Lockstep:
    """A stretch of work that all ranks begin and end together, such as judging one stage.

    `serve` makes a plain run for the others, and returns whether that reached its end.
    """

    def __init__(
        self, ranks: Peers, programs: Mapping[int, Program], serve: Callable[[JointRun], bool]
    ) -> None:
        self.programs = dict(programs)
        self._peers, self._serve = ranks, serve
        self._serving: JointRun | None = None
        self._in_job = self._is_broken = False

    @contextlib.contextmanager
    def entered(self) -> Iterator[None]:
        with _holding(_LOCKSTEP, self), _nodes_intercepted():
            yield

    def finish(self, message: T) -> list[T] | None:
        """Serve the others until they are done too. Returns every rank's message."""
        self._take_turns(None)
        return self._peers.exchange(message)

    def _take_turns(self, wanted: JointRun | None) -> None:
        while wishes := [job for job in self._peers.exchange(wanted) or () if job]:
            if min(wishes) == wanted:
                return
            self._serving, self._is_broken = min(wishes), False
            reached_end = False
            try:
                reached_end = self._serve(self._serving)
            finally:
                self._serving = None
                self._leave(reached_end)

    def take_part(
        self, job: JointRun, work: Callable[[], T], received: list[Any] | None = None
    ) -> T:
        """`received` is given the result of each collective."""

        def handle(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
            result = self._collective(job, func, args, kwargs)
            if received is not None:
                received.append(result)
            return result

        is_own, reached_end = self._serving is None, False
        if is_own:
            self._take_turns(job)
            self._is_broken = False
        self._in_job = True
        try:
            with _holding(_HANDLER, handle):
                result = work()
            reached_end = not getattr(result, "crashes", ())
            return result
        finally:
            self._in_job = False
            if is_own:
                self._leave(reached_end)

    def stage_of(self, program: Program) -> int | None:
        """None for a graph that the others lack, and for a run that another one sets off."""
        found = (index for index, known in reversed(self.programs.items()) if known is program)
        return None if self._in_job else next(found, None)

    def _leave(self, reached_end: bool) -> None:
        while any(isinstance(m, CollectiveCall) for m in self._peers.exchange(reached_end) or ()):
            pass

    def _collective(self, job: JointRun, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = collective_name(func) or ""
        given = _torch.arguments_by_name(func, args, kwargs)
        if name in _POINT_TO_POINT or "group_name" not in given:
            if job.kind == "eager":
                return func(*args, **kwargs)
            raise NotTried("is no functional collective over a whole group")
        self._agree_on(CollectiveCall.of(name, given))
        result = func(*args, **kwargs)
        for tensor in tensors_in(result):  # The workbench reads every value at once.
            _torch.wait(tensor)
        return result

    def _agree_on(self, signature: CollectiveCall) -> None:
        while not self._is_broken and (messages := self._peers.exchange(signature)):
            posted = [m if isinstance(m, CollectiveCall) else None for m in messages]
            if can_start(signature, posted):
                return
            if not any(other and can_start(other, posted) for other in posted):
                self._is_broken = True
                if failed := [rank for rank, message in enumerate(messages) if message is False]:
                    raise NotTried(f"needs {show_ranks(failed)}, which did not get this far")
                raise deliberate(
                    CollectiveMismatch(f"the ranks would hang ({describe_deadlock(posted)})")
                )
        raise NotTried("needs the other ranks, which are out of step")


def works_together(*programs: Program) -> Peers | None:
    """The ranks that work on these graphs, unless this one does so alone."""
    ranks = peers()
    return ranks if ranks and (ranks.always or any(map(communicates, programs))) else None


def run_nodes(
    program: Program,
    purpose: str,
    work: Callable[[], T],
    received: MutableMapping[Program, list[Any]],
) -> T:
    """Make a run with the others. Outside a lockstep, collectives give what they gave before."""
    lockstep = _LOCKSTEP.get()
    if lockstep and (stage := lockstep.stage_of(program)) is not None:
        results = None if program in received else received.setdefault(program, [])
        return lockstep.take_part(JointRun(stage, "run", purpose), work, results)
    if has_fake_group() or not communicates(program):
        return work()
    with _nodes_intercepted(), _holding(_HANDLER, _replaying(received.get(program, []))):
        return work()


def run_whole(kind: str, program: Program | None, work: Callable[[], T]) -> T:
    """Call a model, generated code or compiled code with the others."""
    lockstep = _LOCKSTEP.get()
    stage = lockstep.stage_of(program) if lockstep and program else 0

    def intercepted() -> T:
        with _Intercepting():
            return work()

    if lockstep and stage is not None:
        return lockstep.take_part(JointRun(stage, kind), intercepted)
    is_safe = program is None or has_fake_group() or not communicates(program)
    return work() if is_safe else intercepted()


def without_peers() -> contextlib.AbstractContextManager[None]:
    """For work in the middle of a run that the other ranks do not do."""
    return _holding(_HANDLER, _alone)


def _replaying(results: list[Any]) -> Handler:
    remaining = iter(results)

    def handle(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        result = next(remaining, None)
        if result is None:
            return _alone()
        if not operator_facts.declared_writes(func):
            return map_tensors(Tensor.clone, result)
        target = kwargs.get("out", args[0])
        for written, numbers in zip(tensors_in(target), tensors_in(result), strict=True):
            written.copy_(numbers)
        return target

    return handle
