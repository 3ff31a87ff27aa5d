"""The repairs that a stage's findings suggest. None is known to work yet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.checks.explain.explanation import listed
from workbench.graph.changes import ABSENT, Change, Changes, pattern_of
from workbench.graph.program import CALLS
from workbench.investigate.fixes import surgery
from workbench.investigate.fixes.surgery import Repair
from workbench.investigate.fixes.undo import Undo
from workbench.results.finding import Finding
from workbench.tensors.values import is_plain


@dataclass(frozen=True)
class Candidate:
    description: str
    repairs: tuple[Repair, ...]


@dataclass(frozen=True)
class _Spot:
    """The part of the findings that lies in one graph, under its names there."""

    path: str
    changes: Changes
    sites: tuple[str, ...]
    related: tuple[str, ...]
    removed: tuple[str, ...]

    def inside(self, repair: Repair) -> Repair:
        return surgery.InBody(self.path, repair) if self.path else repair


def candidate_ladders(findings: Sequence[Finding], changes: Changes) -> list[list[Candidate]]:
    """Each ladder goes from a narrow repair to wider ones, and its first proven rung will do."""
    spots = list(_spots(findings, changes))
    makers: list[Callable[[_Spot], Candidate | None]] = [_reshape, _contiguous, _private_copy]
    ladders = [[_everywhere(spots, make)] for make in makers]
    ladders.append([_output_copy(findings)])
    if any(finding.kind == "stale_meta" for finding in findings):
        ladders.append([Candidate("refresh the metadata", (surgery.refresh_metadata,))])
    ladders.append([_everywhere(spots, _reorder)])
    scopes = {tuple(_scope(spot, width) for spot in spots): None for width in range(4)}
    ladders.append([_joined(map(_undo, spots, scope)) for scope in scopes])
    return [found for ladder in ladders if (found := list(filter(None, ladder)))]


def _spots(
    findings: Sequence[Finding], changes: Changes, path: str = "", old_path: str = ""
) -> Iterator[_Spot]:
    def local(field: str, prefix: str, nodes: Iterable[str]) -> tuple[str, ...]:
        full = {f"{prefix}.{name}".lstrip("."): name for name in nodes}
        named = (name for finding in findings for name in getattr(finding, field))
        return tuple(dict.fromkeys(full[name] for name in named if name in full))

    after, before = changes.after.program.nodes, changes.before.program.nodes
    sites, related = local("sites", path, after), local("related", path, after)
    if sites:
        yield _Spot(path, changes, sites, related, local("removed", old_path, before))
    for inner, body in changes.bodies.items():
        old = changes.lineage.bodies[inner][0]
        yield from _spots(findings, body, f"{path}.{inner}".lstrip("."), f"{old_path}.{old}")


def _everywhere(spots: list[_Spot], make: Callable[[_Spot], Candidate | None]) -> Candidate | None:
    return _joined(map(make, spots))


def _joined(candidates: Iterable[Candidate | None]) -> Candidate | None:
    found = list(filter(None, candidates))
    repairs = tuple(repair for candidate in found for repair in candidate.repairs)
    return Candidate(", and ".join(c.description for c in found), repairs) if found else None


def _at(spot: _Spot, names: Iterable[str]) -> str:
    return listed(dict.fromkeys(f"{spot.path}.{name}".lstrip(".") for name in names), most=2)


def _reshape(spot: _Spot) -> Candidate | None:
    nodes = spot.changes.after.program.nodes
    views = tuple(name for name in spot.sites if nodes[name].target in surgery.AS_RESHAPE)
    repair = spot.inside(surgery.UseReshape(views))
    return Candidate(f"use reshape at {_at(spot, views)}", (repair,)) if views else None


def _contiguous(spot: _Spot) -> Candidate | None:
    run = spot.changes.after.run
    edges = tuple(
        (source, site)
        for site in spot.sites
        for source, value in (run.steps[site].inputs.items() if run else ())
        if isinstance(value, Tensor) and is_plain(value)
        if not value.is_contiguous() or value.storage_offset()
    )
    repair = spot.inside(surgery.CopyInputs(edges, torch.contiguous_format))
    description = f"make the input of {_at(spot, (site for _, site in edges))} contiguous"
    return Candidate(description, (repair,)) if edges else None


def _private_copy(spot: _Spot) -> Candidate | None:
    run = spot.changes.after.run
    suspects = dict.fromkeys([*spot.sites, *spot.related]) if run else {}
    edges = tuple((source, name) for name in suspects if run for source in run.steps[name].wrote)
    repair = spot.inside(surgery.CopyInputs(edges, torch.preserve_format))
    description = f"let {_at(spot, (name for _, name in edges))} write to a copy"
    return Candidate(description, (repair,)) if edges else None


def _output_copy(findings: Sequence[Finding]) -> Candidate | None:
    shared = sorted({int(s.key) for f in findings if f.kind == "aliasing" for s in f.slots})
    description = f"return a copy as output {', '.join(map(str, shared))}"
    return Candidate(description, (surgery.CopyOutputs(tuple(shared)),)) if shared else None


def _reorder(spot: _Spot) -> Candidate | None:
    before, after = spot.changes.before.program, spot.changes.after.program
    origins = spot.changes.lineage.origins
    order = sorted(after.nodes, key=lambda name: before.order.get(origins.get(name, ""), -1))
    kept = [name for name in after.nodes if name in spot.changes.lineage.same]
    early = any(
        after.order.get(source, -1) > after.order[site]
        for site in spot.sites
        for source in after.calls[site].inputs
    )
    calls = [name for name in kept if after.nodes[name].op in CALLS]
    if not early and calls == sorted(calls, key=lambda name: before.order[origins[name]]):
        return None
    repair = spot.inside(surgery.Reorder(tuple(order)))
    return Candidate("put the nodes back in their order", (repair,))


def _scope(spot: _Spot, width: int) -> tuple[str, ...]:
    """The edits at the sites; with those beside them; with all like them; with all ahead."""
    changes, program = spot.changes, spot.changes.after.program
    names = {*spot.sites, *spot.related}
    if width >= 1:
        run = changes.after.run
        names |= {source for name in names for source in program.calls[name].inputs}
        names |= {w for name in spot.sites for w in (run.steps[name].writers if run else ())}
        gone = (g for g in changes.rewrites if any(c.node in spot.removed for c in g))
        names |= {c.node for group in gone for c in group if c.change != "removed"}
    if width >= 3:
        for name in reversed(program.nodes):
            names.update(program.calls[name].inputs if name in names else ())
    names &= program.nodes.keys()
    rewrites = [changes.rewrite_of(name) for name in names if changes.is_edited(name)]
    if width >= 2:
        patterns = {_pattern(changes, rewrite) for rewrite in rewrites}
        rewrites = [group for group in changes.rewrites if _pattern(changes, group) in patterns]
    chosen = {c.node for group in rewrites for c in group if c.change != "removed" and c.is_edit}
    # Nothing stands for an inserted helper, so those who read it must go back as well.
    helpers = [name for name in chosen if name not in changes.lineage.counterparts]
    chosen |= {user.name for name in helpers for user in program.nodes[name].users}
    return tuple(sorted(chosen & program.nodes.keys(), key=program.order.__getitem__))


def _pattern(changes: Changes, rewrite: list[Change]) -> object:
    edits = [change for change in rewrite if change.is_edit]
    return pattern_of(edits, changes.after.program, changes.before.program)


def _undo(spot: _Spot, undone: tuple[str, ...]) -> Candidate | None:
    changes = spot.changes
    before, after = changes.before.program, changes.after.program
    effects = tuple(old for old in spot.removed if before.nodes[old].is_impure())
    if not (undone or effects):
        return None
    repair = spot.inside(Undo(before, after, changes.lineage, undone, effects))
    return Candidate(_undo_words(spot, undone, effects), (repair,))


def _undo_words(spot: _Spot, undone: tuple[str, ...], effects: tuple[str, ...]) -> str:
    changes = spot.changes
    edits = [change for name in undone if (change := changes.of(name))]
    fields = [item for change in edits for item in change.fields if item.is_edit]
    kinds = {item.kind for item in fields} | {c.change for c in edits if c.change == "added"}
    olds = (changes.before.program.calls[change.origin].inputs for change in edits if change.origin)
    gone = [*effects, *(old for inputs in olds for old in inputs if old in changes.removed)]
    if kinds <= {"input"} and gone:
        return f"restore the removed {listed(dict.fromkeys(gone), most=2)}"
    if kinds == {"argument"}:
        words = (
            f"the default `{f.name}`" if f.before == ABSENT else f"`{f.name}={f.before}`"
            for f in fields
        )
        return f"restore {' and '.join(list(dict.fromkeys(words))[:2])} at {_at(spot, undone)}"
    if kinds == {"attribute"}:
        return f"restore the contents of {_at(spot, undone)}"
    named = [name for name in undone if name in changes.lineage.counterparts]
    return f"undo the rewrite at {_at(spot, named or undone)} only"
