"""`test_repro.py`: a test that fails until the pass or the compiler is fixed."""

import textwrap

from workbench.investigate.reduce.trial import Failure
from workbench.investigate.repro.python_source import PythonSource
from workbench.investigate.repro.script import Script, autocast_blocks, dynamic_shapes_code
from workbench.results.finding import Finding

TEST_FUNCTION = "test_regression"
RESERVED = {"wb", "runpy", "repro", "tensors", "pytest_generate_tests", TEST_FUNCTION}
_TEMPLATE = '''\
"""{summary}"""

import runpy
import sys
from pathlib import Path
{head}

def pytest_generate_tests(metafunc):
    sys.modules.pop(__name__, None)  # So that pytest can go on to another test_repro.py.


def test_regression():
    repro = runpy.run_path(str(Path(__file__).with_name("repro.py")))
{body}
'''
_LIVE = """\
{result}wb.testing.assert_lowering(
    repro["{graph}"](tensors["{graph}"]),
    {args},
    [{passes}],
{options}
)"""
_COPY = " It cannot be imported, so this is a copy: import yours in its place."


def _summary(text: str, source: PythonSource) -> str:
    return text + _COPY if source.copies_code else text


def _test(summary: str, head: str, *body: str) -> str:
    lines = textwrap.indent("\n".join(filter(None, body)), "    ")
    return _TEMPLATE.format(summary=summary, head=head, body=lines)


def _head(source: PythonSource, imports: str = "") -> str:
    statements = source.statements and f"\n{source.statements}\n"
    return f"\nimport torch\n{imports}\naten = torch.ops.aten\n{statements}"


def live_test(failure: Failure, original: Finding, script: Script, source: PythonSource) -> str:
    """Runs the user's passes on the reduced graph. Raises NoSource."""
    steps, subgraph = [step for _, step in failure.passes], failure.subgraph
    passes = ", ".join(
        source.expression(step.as_given) for step in steps if not step.policy.is_builtin
    )
    options = {"decompose": repr(any(step.policy.is_builtin for step in steps))}
    options["device"] = repr(str(failure.pipeline.judge.runner.device))
    if (shapes := dynamic_shapes_code(subgraph.program)) != "None":
        options["dynamic_shapes"] = shapes
    if tolerance := failure.pipeline.judge.tolerance:
        options["tolerance"] = source.expression((tolerance.rtol, tolerance.atol))
    if subgraph.earlier:
        options["calls"] = '[*map(tuple, tensors["earlier"]), tuple(tensors["args"])]'
    elif original.probe:
        options["probe"] = '[tuple(tensors["args"])]'
    if original.kind == "gradient":
        options["gradients"] = "True"
    if original.kind == "check":
        options["checks"] = source.expression(failure.failed_checks)
    is_warning = failure.finding.severity == "warning"
    call = _LIVE.format(
        result="lowering = " if is_warning else "",
        graph=script.first_graph,
        args="None" if subgraph.earlier else 'tuple(tensors["example"])',
        passes=passes,
        options="\n".join(f"    {key}={value}," for key, value in options.items()),
    )
    if blocks := autocast_blocks(failure.pipeline.scenario):
        call = f"with {', '.join(blocks)}:\n{textwrap.indent(call, '    ')}"
    return _test(
        _summary("Fails until the pass is fixed.", source),
        _head(source, "\nimport workbench as wb\n"),
        'tensors = repro["load_tensors"]()',
        call,
        "assert not lowering.findings, lowering" if is_warning else "",
    )


def compiler_test(script: Script, source: PythonSource) -> str:
    """Calls the compiler, with the user's own passes or backend in place of the script's copies."""
    options = source.expression(script.options)
    summary = _summary("Fails until the compiler, or your pass in it, is fixed.", source)
    call = f'found = repro["symptom"]({options})'
    return _test(summary, _head(source), call, "assert not found, found")


def frozen_test(summary: str) -> str:
    return _test(summary, "", 'found = repro["symptom"]()', "assert not found, found")
