"""Costs in words."""

from workbench.investigate.cost import Cost

_NOTED_GROWTH = 2


def _scaled(value: float, base: int, units: list[str]) -> str:
    power = next((p for p in range(len(units) - 1) if value < 999.5 * base**p), len(units) - 1)
    return f"{value / base**power:.3g} {units[power]}"


def flops_text(flops: int) -> str:
    return _scaled(flops, 1000, ["FLOP", "kFLOP", "MFLOP", "GFLOP", "TFLOP", "PFLOP"])


def bytes_text(size: int) -> str:
    return _scaled(size, 1024, ["B", "KiB", "MiB", "GiB", "TiB"])


def growth_notes(before: Cost, after: Cost) -> list[str]:
    """A note for each figure that a pass more than doubles."""
    notes = []
    for what, old, new, show in (
        ("FLOPs grow", before.flops, after.flops, flops_text),
        ("peak memory grows", before.peak_bytes, after.peak_bytes, bytes_text),
    ):
        if old is not None and new is not None and new > _NOTED_GROWTH * old:
            times = f" {new / old:,.{int(new < 10 * old)}f} times," if old else ""
            notes.append(f"{what}{times} from {show(old)} to {show(new)}")
    return notes
