"""`test_repro.py`: a test that fails until the pass is fixed."""

from workbench.investigate.reduce.trial import Failure
from workbench.investigate.repro.python_source import PythonSource
from workbench.investigate.repro.script import Script, dynamic_shapes_code
from workbench.results.finding import Finding

TEST_FUNCTION = "test_regression"
_HEAD = '''\
"""{summary}"""

import runpy
import sys
from pathlib import Path

import torch
'''
_LIVE = """
import workbench as wb

aten = torch.ops.aten{statements}


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    tensors = repro["load_tensors"]()
    lowering = wb.testing.assert_lowering(
        repro["{graph}"](tensors["{graph}"]),
        tuple(tensors["example"]),
        [{passes}],
{options}
    )
{more}"""
_FROZEN = """

def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
    found = repro["symptom"]()
    assert not found, found
"""


def live_test(failure: Failure, original: Finding, script: Script, source: PythonSource) -> str:
    """Runs the user's passes on the reduced graph. Raises NoSource."""
    steps = [step for _, step in failure.passes]
    passes = ", ".join(
        source.expression(step.as_given) for step in steps if not step.policy.is_builtin
    )
    options = {"decompose": repr(any(step.policy.is_builtin for step in steps))}
    options["device"] = repr(str(failure.pipeline.judge.runner.device))
    if (shapes := dynamic_shapes_code(failure.subgraph.program)) != "None":
        options["dynamic_shapes"] = shapes
    if tolerance := failure.pipeline.judge.tolerance:
        options["tolerance"] = source.expression((tolerance.rtol, tolerance.atol))
    if original.probe:
        options["probe"] = "True" if original.probe.calls > 1 else '[tuple(tensors["args"])]'
    if original.kind == "gradient":
        options["gradients"] = "True"
    summary = "Fails until the pass is fixed."
    if source.copies_code:
        summary += " It cannot be imported, so this is a copy: import yours in its place."
    is_warning = failure.finding.severity == "warning"
    text = _HEAD.format(summary=summary) + _LIVE.format(
        statements=source.statements and f"\n\n{source.statements}",
        graph=script.first_graph,
        passes=passes,
        options="\n".join(f"        {key}={value}," for key, value in options.items()),
        more="    assert not lowering.findings, lowering\n" * is_warning,
    )
    return text if is_warning else text.replace("lowering = wb.testing", "wb.testing")


def frozen_test() -> str:
    summary = "Fails until `After` in repro.py is fixed. It does not call the pass itself."
    head = _HEAD.format(summary=summary).replace("import sys\n", "").replace("\nimport torch\n", "")
    return head + _FROZEN
