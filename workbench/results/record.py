"""The record of what was compared. `ok` and `exact` are derived from it, and from nothing else."""

from collections.abc import Iterable, Sequence
from typing import Literal, NamedTuple, get_args

Aspect = Literal[
    "errors", "structure", "values", "writes", "zero_signs", "strides", "aliasing", "gradients"
]
ASPECTS: tuple[Aspect, ...] = get_args(Aspect)

Agreement = Literal[
    "equal",
    "close",  # Within a few epsilons, the user's tolerance, or a lossy pass's bound.
    "rounding",  # Further apart than that, and a float64 run has shown that rounding is why.
    "differs",
    "waived",  # Left out on purpose, as declared ahead.
    "unchecked",  # It could not be compared.
]

EAGER = "eager"  # What a row is held against, where that is no stage.
_OF_NUMBERS = ("values", "writes", "zero_signs")


class Compared(NamedTuple):
    """One row of the record: a slot, held against a reference in one aspect."""

    slot: str
    aspect: Aspect
    against: str
    result: Agreement
    scenario: str = ""  # The probe, call, rank or device. Empty for the example.


Record = tuple[Compared, ...]


def all_waived(why: str) -> Record:
    """The record of a first graph that has nothing to be held against."""
    return tuple(Compared("the call", aspect, why, "waived") for aspect in ASPECTS)


def is_exact(record: Sequence[Compared]) -> bool:
    """Whether numbers were compared, and all were equal."""
    results = {row.result for row in record if row.aspect in _OF_NUMBERS} - {"waived"}
    return results == {"equal"}


def was_compared(record: Iterable[Compared], aspect: Aspect = "values") -> bool:
    return any(row.aspect == aspect and row.result not in ("waived", "unchecked") for row in record)


def missing_aspects(record: Sequence[Compared]) -> list[Aspect]:
    present = {row.aspect for row in record}
    return [aspect for aspect in ASPECTS if aspect not in present]


def open_rows(record: Iterable[Compared]) -> list[Compared]:
    """The rows that need a finding or a gap to account for them."""
    return [row for row in record if row.result in ("differs", "unchecked")]
