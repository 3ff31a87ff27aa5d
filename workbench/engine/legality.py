"""Running the user's checks on the last graph, and finding the stage that brought each node in."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from torch.fx import Node

from workbench import _torch
from workbench.checks.explain.explanation import finding_at
from workbench.checks.legality import Check
from workbench.engine.faults import placed_in
from workbench.engine.stage import JudgedStage, Stages
from workbench.errors import raise_if_ours, short_path, summarize
from workbench.graph.modules import copy_module
from workbench.graph.program import Program, op_name
from workbench.lineage.lineage import Lineage
from workbench.recording.hooks.pass_calls import pass_name
from workbench.results.finding import Finding
from workbench.results.reasons import Reason
from workbench.results.stage import Fault
from workbench.tensors.storage import Copier

_MOST_PLACES = 4
_NOT_AT_HAND = Reason("checks", "a file does not hold its `checks`, so they were not run again")

Offenders = Mapping[str, str]  # The message for each node, by its full name.


def without_checks(stage: JudgedStage, checks: Sequence[Check]) -> JudgedStage:
    """A stage without the findings of the checks, which only the last one keeps."""
    faults = tuple(fault for fault in stage.faults if fault.finding.kind != "check")
    gaps = tuple(gap for gap in stage.result.unchecked if gap.kind != "checks" or not checks)
    if (faults, gaps) == (stage.faults, stage.result.unchecked):
        return stage
    stage = stage.but(faults=faults, unchecked=gaps)
    return stage if checks else stage.with_gaps(_NOT_AT_HAND)


def with_checks(stages: Stages, checks: Sequence[Check]) -> JudgedStage:
    """The last stage, with a finding for each check and each stage that it blames."""
    last = without_checks(stages[-1], checks)
    for check in checks:
        search = _Search(stages, check)
        found = search.offenders(search.end)
        if isinstance(found, str):
            text = f"the check `{pass_name(check)}` gave no answer: {found}"
            last = last.with_gaps(Reason("checks", text))
        else:
            faults = (Fault(finding, frozenset()) for finding in search.findings(found))
            last = last.but(faults=(*last.faults, *faults))
    return last


class _Search:
    """One check, on the last graph and on as many earlier ones as its nodes go back."""

    def __init__(self, stages: Stages, check: Check) -> None:
        self._stages, self._check = stages, check
        self.end = max(stage.index for stage in stages if not stage.is_compiled)
        self.offenders = functools.cache(self._offenders)

    def _offenders(self, index: int) -> Offenders | str:
        """The nodes that fail the check, or why it gave no answer. It gets copies of the graphs."""
        found: dict[str, str] = {}
        for prefix, body in self._stages[index].program.walk():
            module = copy_module(body.module, Copier())
            try:
                items = list(self._check(module) or ())
            except Exception as error:
                raise_if_ours(error)
                return f"it raises {summarize(error)}"
            for item in items:
                if not (isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], Node)):
                    return f"it yields {item!r:.60}, and not (node, message)"
                if item[0].graph is module.graph:  # A body's nodes have their own turn.
                    name = item[0].name if item[0].name in body.nodes else body.output
                    found.setdefault(f"{prefix}{name}", str(item[1]))
        return found

    def findings(self, found: Offenders) -> list[Finding]:
        # For each guilty stage, what the last graph's nodes were called there.
        blamed: dict[int, dict[str, str]] = defaultdict(dict)
        for name in found:
            index, first = self._origin(name)
            blamed[index][name] = first
        return [self._finding(self._stages[i], blamed[i], found) for i in sorted(blamed)]

    def _origin(self, name: str) -> tuple[int, str]:
        """The first stage since which a node has had its operator and offended, and its name."""
        for index in range(self.end, 0, -1):
            stage, before = self._stages[index], self._stages[index - 1].program
            if not stage.changed:
                continue
            known, operator = self.offenders(index - 1), _operator(stage.program, name)
            # Where a retrace has left no evidence, any node may be the one.
            olds = sorted(_ancestors(stage.lineage, name)) or _full_names(before)
            alike = (old for old in olds if _operator(before, old) == operator)
            earlier = next((old for old in alike if isinstance(known, str) or old in known), None)
            if earlier is None:
                return index, name
            name = earlier
        return 0, name

    def _finding(self, stage: JudgedStage, names: dict[str, str], found: Offenders) -> Finding:
        last, check = self._stages[self.end].program, pass_name(self._check)
        groups: dict[tuple[str, str], list[str | None]] = defaultdict(list)
        for name in names:
            body, local = last.find(name)
            groups[op_name(body.nodes[local]), found[name]].append(body.place(local).source)
        lines = [f"the last graph fails the check `{check}`"]
        for (operator, message), sources in groups.items():
            places = list(dict.fromkeys(map(short_path, filter(None, sources))))
            where = f", at {', '.join(places[:_MOST_PLACES])}" if places else ""
            if len(places) > _MOST_PLACES:
                where += f" and {len(places) - _MOST_PLACES} more"
            lines.append(f"{len(sources)} × {operator}{where}: {message}")
        first, *others = names.values()
        finding = finding_at("check", stage.program, first, lines, sites=others)
        before = self._stages[stage.index - 1].program if stage.index else None
        remedy = "keep the pass from making these nodes, or lower them in a later one"
        remedy = remedy if stage.index else "add a pass that lowers these nodes"
        return placed_in(stage, replace(finding, detail=check, help=remedy), before)


def _operator(program: Program, name: str) -> str:
    """A node's operator, under one name for every overload and dialect."""
    body, local = program.find(name)
    schema = _torch.schema_of(body.nodes[local].target)
    return schema.name if schema else op_name(body.nodes[local])


def _full_names(program: Program) -> list[str]:
    return [prefix + name for prefix, body in program.walk() for name in body.nodes]


def _ancestors(lineage: Lineage, name: str) -> set[str]:
    for path, (old_path, body) in lineage.bodies.items():
        if name.startswith(f"{path}."):
            return {f"{old_path}.{old}" for old in _ancestors(body, name[len(path) + 1 :])}
    return lineage.ancestors(name) | set(filter(None, [lineage.same.get(name)]))
