"""The patches that a stage's findings suggest. None is known to work yet."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from workbench.errors import listed
from workbench.graph.program import CALLS
from workbench.investigate.fixes import surgery
from workbench.investigate.fixes.surgery import Patch
from workbench.investigate.fixes.undo import Undo
from workbench.lineage.changes import ABSENT, Change, Changes, pattern_of
from workbench.results.finding import Finding
from workbench.tensors.values import is_plain


@dataclass(frozen=True)
class Candidate:
    """A possible fix: its patches, and what they do in words."""

    description: str
    patches: tuple[Patch, ...]


@dataclass(frozen=True)
class _GraphSites:
    """The part of the findings that lies in one graph, under its names there."""

    path: str
    changes: Changes
    sites: tuple[str, ...]
    related: tuple[str, ...]
    removed: tuple[str, ...]

    def inside(self, patch: Patch) -> Patch:
        return surgery.InBody(self.path, patch) if self.path else patch


def candidate_chains(findings: Sequence[Finding], changes: Changes) -> list[list[Candidate]]:
    """Each chain goes from a narrow patch to wider ones, and the first that is proven will do."""
    parts = list(_sites_by_graph(findings, changes))
    makers: list[Callable[[_GraphSites], Candidate | None]] = [_reshape, _contiguous, _private_copy]
    chains = [[_joined(map(make, parts))] for make in makers]
    chains.append([_output_copy(findings)])
    if any(finding.kind == "stale_meta" for finding in findings):
        chains.append([Candidate("refresh the metadata", (surgery.refresh_metadata,))])
    chains.append([_joined(map(_reorder, parts))])
    scopes = {tuple(_scope(part, width) for part in parts): None for width in range(4)}
    chains.append([_joined(map(_undo, parts, scope)) for scope in scopes])
    return [found for chain in chains if (found := list(filter(None, chain)))]


def _sites_by_graph(
    findings: Sequence[Finding], changes: Changes, path: str = "", old_path: str = ""
) -> Iterator[_GraphSites]:
    def local(field: str, prefix: str, nodes: Iterable[str]) -> tuple[str, ...]:
        full = {f"{prefix}.{name}".lstrip("."): name for name in nodes}
        named = (name for finding in findings for name in getattr(finding, field))
        return tuple(dict.fromkeys(full[name] for name in named if name in full))

    after, before = changes.after.program.nodes, changes.before.program.nodes
    sites, related = local("sites", path, after), local("related", path, after)
    if sites:
        yield _GraphSites(path, changes, sites, related, local("removed", old_path, before))
    for inner, body in changes.bodies.items():
        old = changes.lineage.bodies[inner][0]
        yield from _sites_by_graph(
            findings, body, f"{path}.{inner}".lstrip("."), f"{old_path}.{old}"
        )


def _joined(candidates: Iterable[Candidate | None]) -> Candidate | None:
    found = list(filter(None, candidates))
    patches = tuple(patch for candidate in found for patch in candidate.patches)
    return Candidate(", and ".join(c.description for c in found), patches) if found else None


def _at(part: _GraphSites, names: Iterable[str]) -> str:
    return listed(dict.fromkeys(f"{part.path}.{name}".lstrip(".") for name in names), most=2)


def _reshape(part: _GraphSites) -> Candidate | None:
    nodes = part.changes.after.program.nodes
    views = tuple(name for name in part.sites if nodes[name].target in surgery.AS_RESHAPE)
    patch = part.inside(surgery.UseReshape(views))
    return Candidate(f"use reshape at {_at(part, views)}", (patch,)) if views else None


def _contiguous(part: _GraphSites) -> Candidate | None:
    run = part.changes.after.run
    edges = tuple(
        (source, site)
        for site in part.sites
        for source, value in (run.steps[site].inputs.items() if run else ())
        if isinstance(value, Tensor) and is_plain(value)
        if not value.is_contiguous() or value.storage_offset()
    )
    patch = part.inside(surgery.CopyInputs(edges, torch.contiguous_format))
    description = f"make the input of {_at(part, (site for _, site in edges))} contiguous"
    return Candidate(description, (patch,)) if edges else None


def _private_copy(part: _GraphSites) -> Candidate | None:
    run = part.changes.after.run
    suspects = dict.fromkeys([*part.sites, *part.related]) if run else {}
    edges = tuple((source, name) for name in suspects if run for source in run.steps[name].wrote)
    patch = part.inside(surgery.CopyInputs(edges, torch.preserve_format))
    description = f"let {_at(part, (name for _, name in edges))} write to a copy"
    return Candidate(description, (patch,)) if edges else None


def _output_copy(findings: Sequence[Finding]) -> Candidate | None:
    shared = sorted({int(s.key) for f in findings if f.kind == "aliasing" for s in f.slots})
    description = f"return a copy as output {', '.join(map(str, shared))}"
    return Candidate(description, (surgery.CopyOutputs(tuple(shared)),)) if shared else None


def _reorder(part: _GraphSites) -> Candidate | None:
    before, after = part.changes.before.program, part.changes.after.program
    origins = part.changes.lineage.origins
    order = sorted(after.nodes, key=lambda name: before.order.get(origins.get(name, ""), -1))
    kept = [name for name in after.nodes if name in part.changes.lineage.same]
    early = any(
        after.order.get(source, -1) > after.order[site]
        for site in part.sites
        for source in after.calls[site].inputs
    )
    calls = [name for name in kept if after.nodes[name].op in CALLS]
    if not early and calls == sorted(calls, key=lambda name: before.order[origins[name]]):
        return None
    patch = part.inside(surgery.Reorder(tuple(order)))
    return Candidate("put the nodes back in their order", (patch,))


def _scope(part: _GraphSites, width: int) -> tuple[str, ...]:
    """The edited nodes to undo.

    Width 0 has those at the sites, 1 adds their neighbours, 2 all like rewrites, and 3 all
    that the sites depend on.
    """
    changes, program = part.changes, part.changes.after.program
    names = {*part.sites, *part.related}
    if width >= 1:
        run = changes.after.run
        names |= {source for name in names for source in program.calls[name].inputs}
        names |= {w for name in part.sites for w in (run.steps[name].writers if run else ())}
        gone = (g for g in changes.rewrites if any(c.node in part.removed for c in g))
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


def _undo(part: _GraphSites, undone: tuple[str, ...]) -> Candidate | None:
    changes = part.changes
    before, after = changes.before.program, changes.after.program
    effects = tuple(old for old in part.removed if before.nodes[old].is_impure())
    if not (undone or effects):
        return None
    patch = part.inside(Undo(before, after, changes.lineage, undone, effects))
    return Candidate(_undo_words(part, undone, effects), (patch,))


def _undo_words(part: _GraphSites, undone: tuple[str, ...], effects: tuple[str, ...]) -> str:
    changes = part.changes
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
        return f"restore {' and '.join(list(dict.fromkeys(words))[:2])} at {_at(part, undone)}"
    if kinds == {"attribute"}:
        return f"restore the contents of {_at(part, undone)}"
    named = [name for name in undone if name in changes.lineage.counterparts]
    return f"undo the rewrite at {_at(part, named or undone)} only"
