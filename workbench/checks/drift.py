"""Holding the last stage against eager, since differences that each stage excuses add up."""

from workbench.checks.compare.comparison import compare
from workbench.checks.compare.rounding import with_rounding_settled
from workbench.execution.runner import Runner
from workbench.graph.program import Program
from workbench.graph.run import Run
from workbench.results.reasons import Reason
from workbench.tensors.comparison import Tolerance

_LARGE = 0.01  # Of the outputs' magnitude. A reader would not take this much for rounding.


def unexplained_drift(
    first: Program, first_run: Run, run: Run, runner: Runner, tolerance: Tolerance | None
) -> list[Reason]:
    """A gap if the last run is further from the first than rounding or the tolerance explains.

    The first graph stands for eager, as only a graph can be run in float64.
    """
    both = compare(first_run, run, tolerance, aspects=("values", "writes"))
    if tolerance is None:
        both = both.settled((symptom, "close") for symptom in both.errors if symptom.is_slight)
    placed = runner.placement.program(first)
    both, unchecked = with_rounding_settled(both, placed, first_run, runner.scenario)
    limit = "what rounding explains" if tolerance is None else "the bound that each has"
    text = f"each stage is close to the one before, and together they go beyond {limit}"
    return [Reason("drift", f"{text}: {s.describe()}") for s in both.errors[:1]] or unchecked


def drift_note(distance: float | None, tolerance: Tolerance | None, is_lossy: bool) -> list[str]:
    """Why a large distance from eager is no finding."""
    if distance is None or distance < _LARGE:
        return []
    if is_lossy:
        why = "the lossy passes' bounds allow"
    elif tolerance:
        why = "`tolerance` allows"
    else:
        why = "rounding explains: the model's own steps move the result that much"
    return [f"the outputs are {distance:.0%} from eager's, which {why}"]
