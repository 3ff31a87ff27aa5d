"""Small results of the engine as records of the schema, and back. These need no table."""

from collections.abc import Iterable, Sequence
from typing import Any, cast, get_args

from workbench.errors import Raised, TracebackLine
from workbench.files import codec, schema
from workbench.graph.run import Slot
from workbench.lineage.edits import Edit, PassLine
from workbench.lineage.lineage import Lineage
from workbench.recording.step import (
    PassError,
    Policy,
)
from workbench.results.finding import Finding, Kind
from workbench.results.loss import Loss, NodeLoss
from workbench.results.partitions import Assignment, Partitioning
from workbench.results.probe import Probe
from workbench.results.reasons import Reason, ReasonKind
from workbench.results.record import ASPECTS, Agreement, Compared


def require(holds: bool, otherwise: str) -> None:
    """Refuse a damaged file now. The views look its names and positions up much later."""
    if not holds:
        raise ValueError(otherwise)


def write_slot(slot: Slot) -> schema.Slot:
    return slot.kind, slot.key


def write_gaps(reasons: Iterable[Reason]) -> tuple[schema.Gap, ...]:
    return tuple((reason.kind, reason.text) for reason in reasons)


def read_gaps(saved: Iterable[schema.Gap]) -> tuple[Reason, ...]:
    """A kind that this release does not know is still a gap."""
    return tuple(Reason(cast(ReasonKind, kind), text) for kind, text in saved)


def read_compared(saved: schema.Compared) -> Compared:
    require(saved[1] in ASPECTS and saved[3] in get_args(Agreement), "a record has an unknown row")
    return Compared(*cast(Any, saved))


def write_error(raised: Raised) -> schema.Error:
    return schema.Error(
        type=raised.type_name,
        summary=raised.summary,
        outcome=raised.outcome,
        fatal=raised.is_fatal,
        tried=raised.was_tried,
        frames=tuple((f.function, f.path, f.line, f.code) for f in raised.frames),
    )


def read_error(saved: schema.Error) -> Raised:
    return Raised(
        type_name=saved.type,
        summary=saved.summary,
        outcome=saved.outcome,
        is_fatal=saved.fatal,
        was_tried=saved.tried,
        frames=tuple(TracebackLine(*frame) for frame in saved.frames),
    )


def write_failure(error: PassError) -> schema.Failure:
    raised = write_error(error.raised)
    return schema.Failure(error=raised, node=error.node, own=error.is_own, hint=error.hint)


def read_failure(saved: schema.Failure) -> PassError:
    return PassError(read_error(saved.error), node=saved.node, is_own=saved.own, hint=saved.hint)


def write_noise(loss: Loss) -> schema.Noise:
    nodes = tuple((n.node, n.own_snr, n.snr, n.output_snr) for n in loss.nodes)
    return schema.Noise(snr=loss.snr, min_snr=loss.min_snr, nodes=nodes)


def read_noise(saved: schema.Noise) -> Loss:
    return Loss(saved.snr, saved.min_snr, tuple(NodeLoss(*node) for node in saved.nodes))


def write_partitioning(partitioning: Partitioning) -> schema.Partitioning:
    nodes = tuple(codec.converted(each, schema.Assignment) for each in partitioning.nodes)
    return codec.converted(partitioning, schema.Partitioning, nodes=nodes)


def read_partitioning(saved: schema.Partitioning, stages: int) -> Partitioning:
    require(0 <= saved.stage < stages, "a partitioning names a stage that is not there")
    nodes = tuple(codec.converted(each, Assignment) for each in saved.nodes)
    return codec.converted(saved, Partitioning, nodes=nodes)


def write_terms(policy: Policy) -> schema.Terms:
    return schema.Terms(
        builtin=policy.is_builtin,
        repeatable=policy.is_repeatable,
        min_snr=policy.min_snr,
        waived=tuple(sorted(policy.waived)),
    )


def read_terms(saved: schema.Terms) -> Policy:
    return Policy(
        is_builtin=saved.builtin,
        is_repeatable=saved.repeatable,
        min_snr=saved.min_snr,
        waived=frozenset(cast(Any, saved.waived)),
    )


def write_lineage(lineage: Lineage) -> schema.Lineage:
    return schema.Lineage(
        same=lineage.same,
        counterparts=lineage.counterparts,
        origins=lineage.origins,
        bodies={path: (old, write_lineage(body)) for path, (old, body) in lineage.bodies.items()},
        guessed=lineage.guessed,
        edits=tuple(
            schema.Edit(
                kind=edit.kind,
                path=edit.line.path,
                line=edit.line.number,
                code=edit.line.code,
                new=edit.new,
                old=edit.old,
                bypassed=edit.bypassed,
            )
            for edit in lineage.edits
        ),
    )


def read_lineage(saved: schema.Lineage) -> Lineage:
    return Lineage(
        same=saved.same,
        counterparts=saved.counterparts,
        origins=saved.origins,
        bodies={path: (old, read_lineage(body)) for path, (old, body) in saved.bodies.items()},
        guessed=saved.guessed,
        edits=tuple(
            Edit(e.kind, PassLine(e.path, e.line, e.code), e.new, e.old, e.bypassed)
            for e in saved.edits
        ),
    )


def write_finding(finding: Finding, probe: schema.Row | None) -> schema.Finding:
    return codec.converted(
        finding,
        schema.Finding,
        sites=tuple(finding.sites),
        related=tuple(finding.related),
        removed=tuple(finding.removed),
        slots=tuple(sorted(map(write_slot, finding.slots), key=str)),
        ranks=tuple(finding.ranks),
        lasting=finding.is_lasting,
        error=write_error(finding.raised) if finding.raised else None,
        probe=probe,
    )


def read_finding(saved: schema.Finding, probes: Sequence[Probe]) -> Finding:
    require(saved.kind in get_args(Kind), f"there is no finding of kind {saved.kind!r:.40}")
    return codec.converted(
        saved,
        Finding,
        slots=frozenset(Slot(*slot) for slot in saved.slots),
        is_lasting=saved.lasting,
        raised=read_error(saved.error) if saved.error else None,
        probe=None if saved.probe is None else probes[saved.probe],
    )
