"""What a pass that is declared lossy has cost, in decibels of signal over noise."""

from dataclasses import dataclass


@dataclass(frozen=True)
class NodeLoss:
    """The noise at one node."""

    node: str
    own_snr: float  # With its inputs held to their old values: the noise that it brings in.
    snr: float  # As the stage runs, with the noise that it inherits.
    output_snr: float | None = None  # Of a failing result, with this node's noise alone.


@dataclass(frozen=True)
class Loss:
    """The noise of a lossy stage, against its bound."""

    snr: float | None  # Of the worst output. None if no output holds real numbers.
    min_snr: float
    nodes: tuple[NodeLoss, ...]  # The worst first.

    def __str__(self) -> str:
        if self.snr is None:
            return "no output has a signal-to-noise ratio"
        return f"the outputs keep {self.snr:.1f} dB, against a bound of {self.min_snr:g} dB"
