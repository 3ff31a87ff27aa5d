"""Watching graphs outside torch.compile: exports, and whatever passes are then called on them."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from torch.export import ExportedProgram
from torch.fx import Transformer
from torch.fx.passes.infra.partitioner import CapabilityBasedPartitioner

from workbench.api.objects.lowering import Lowering
from workbench.api.options import Options
from workbench.investigate.partitions.log import PartitionLog
from workbench.recording.hooks.copies import Copies
from workbench.recording.hooks.pass_calls import PassCall, PassCalls
from workbench.recording.intercept import own_errors_reported
from workbench.watching.activity import Activity
from workbench.watching.export_judging import judged_histories
from workbench.watching.graph_sources import GraphSources
from workbench.watching.histories import Histories
from workbench.watching.judging import Remark
from workbench.watching.pass_stages import call_pass

_WATCHERS: list["ExportWatcher"] = []


def current_watcher() -> "ExportWatcher | None":
    """The watcher that records what this thread does, if any."""
    return next((watcher for watcher in reversed(_WATCHERS) if watcher.activity.is_on), None)


class ExportWatcher:
    """The watcher of exported and traced graphs."""

    def __init__(self, copies: Copies, is_on: Callable[[], bool], partitions: PartitionLog) -> None:
        self.copies, self.activity = copies, Activity(is_on)
        self.histories = Histories(copies, self.activity)
        self.partitions = partitions
        self.remarks: list[Remark] = []
        self.kept: list[Any] = []  # What the user's objects refer to weakly, until the block ends.

    def install(self, stack: contextlib.ExitStack, pass_calls: PassCalls) -> None:
        self.activity.stack, self.pass_calls = stack, pass_calls
        self._sources = GraphSources(self.copies, self.activity, self.histories)
        pass_calls.hook_function(ExportedProgram.run_decompositions)
        self.activity.intercept(Transformer.transform, self._transform)
        self.activity.intercept(CapabilityBasedPartitioner.propose_partitions, self._partition)
        stack.callback(self._close)
        _WATCHERS.append(self)
        stack.callback(_WATCHERS.remove, self)

    def _transform(self, run: Any, transformer: Transformer) -> Any:
        """Make a stage of a `Transformer`, which is a pass that holds its graph."""
        call, module = partial(run, transformer), transformer.module
        if self.histories.history_at(module) is None:
            return call()
        return self.call_pass(PassCall(transformer, type(transformer).__name__, module, call))  # type: ignore[arg-type]

    def _partition(self, run: Any, partitioner: CapabilityBasedPartitioner) -> Any:
        try:
            return run(partitioner)
        except Exception as error:
            subject, name = partitioner.graph_module, "propose_partitions"
            if history := not self.activity.is_busy and self.histories.history_of(subject, name):
                history.fail(name, error)
            raise

    def _close(self) -> None:
        with own_errors_reported():
            self.histories.close()
        self.kept.clear()

    def call_pass(self, call: PassCall) -> Any:
        return call_pass(self.activity, self.histories, call)

    @property
    def calls(self) -> tuple[int, int]:
        """How many calls of compiled code were checked, and how many were made."""
        models = [history.last for history in self.histories.all if history.last]
        return sum(each.checked for each in models), sum(each.count for each in models)

    def lowerings(self, options: Options) -> Iterator[tuple[str, Lowering] | Remark]:
        yield from judged_histories(self.histories.all, options)
        yield from (eager.failure(stop, options) for stop, eager in self._sources.failed.values())
        yield from self.remarks
        yield from self.histories.gaps()
