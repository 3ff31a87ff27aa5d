"""Why part of a stage was not checked."""

from typing import Literal, NamedTuple

ReasonKind = Literal[
    "no_data",  # Tensors on the meta device.
    "not_compared",  # A check gave no answer, so its stage has no proof.
    "no_result",  # The graph returns nothing and writes nothing.
    "not_runnable",  # The graph is malformed, or a node has no way to run.
    "not_convertible",  # The graph cannot be put in the form that a pass takes.
    "broken_input",  # An earlier fault kept the pass or its outputs from being judged.
    "untried",  # A call was left out.
    "memory",
    "branch_not_taken",
    "random",  # Other random numbers, so no comparison by element.
    "varies",  # Results change from one seeded run to the next.
    "rounding_flips",
    "blurred",  # Rounded constants hide whether a changed formula matters.
    "no_float64",
    "no_snr",
    "fake_kernel",
    "search_limit",
    "plain_run",  # A plain call does not repeat the checked run.
    "drift",  # The last stage is further from eager than rounding explains.
    "opaque",  # Compiled code, a delegate or a collective does work that was not run or seen.
    "unfinished",  # No watched compiler took a graph to its end.
    "unseen",  # A watch did not see some calls or edits.
    "raised",  # The watched block ended with an exception.
    "never_fired",  # The fuzzer found no graph that a pass changes.
    "own_error",  # The workbench itself failed.
    "interrupted",
    "checks",  # One of the user's own gave no answer.
    "probes",
    "gradients",
    "calls",
    "ranks",
]


class Reason(NamedTuple):
    """One gap in a stage's check. Any makes the outcome `incomplete`. Code reads only `kind`."""

    kind: ReasonKind
    text: str

    def __str__(self) -> str:
        return self.text


ROUNDING_FLIPS = Reason("rounding_flips", "rounding flips some results, so they cannot be compared")
