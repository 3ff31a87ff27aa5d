"""Every known case, from its verdict with probes and gradients to a fix and a repro."""

import importlib
import pkgutil
import subprocess
import sys

import pytest

import workbench as wb
from tests import cases

RUN_EACH = """
import runpy, sys
sys.modules["workbench"] = sys.modules["tests"] = None
for path in sys.argv[1:]:
    try:
        runpy.run_path(path, run_name="__main__")
    except SystemExit as end:
        print("exit", end.code)
"""


@pytest.mark.usefixtures("quick_save")
def test_each_case_gets_its_verdict_a_fine_fix_and_a_repro_that_needs_torch_alone(tmp_path):
    scripts = []
    for name in [module.name for module in pkgutil.iter_modules(cases.__path__)]:
        case = importlib.import_module(f"tests.cases.{name}")
        expected = case.EXPECT
        # Other faulty cases are judged on their example in tests/engine/test_cases.py.
        is_deep = bool(expected["needs"] or not expected["guilty"])
        options = {"probe": is_deep, "gradients": is_deep}
        shapes = getattr(case, "DYNAMIC_SHAPES", None)
        lowering = wb.debug(*case.build(), case.PASSES, dynamic_shapes=shapes, **options)
        if expected["guilty"] is None:
            assert repr(lowering).splitlines()[-1].startswith("ok:"), name
            continue
        [finding] = lowering.findings
        assert (finding.stage, finding.kind) == (expected["guilty"], expected["kind"]), name
        assert expected["op"] in finding.op, name
        assert (finding.probe is not None) == (expected["needs"] == "other_inputs"), name

        repro = lowering.reduce()
        assert (repro.finding.kind, repro.finding.op) == (finding.kind, finding.op) or (
            repro.op_count == 0
        ), name
        assert repro.op_count <= 4, name
        folder = repro.save(tmp_path / name)
        assert "It runs the pass itself" in (folder / "README.md").read_text(), name
        scripts.append(folder / "repro.py")

        fixes = lowering.fixes()
        assert (fixes[0].scope, fixes[-1].scope) == ("sites", "skip"), name
        assert lowering.use(fixes[0]).findings == [], name

    done = subprocess.run(
        [sys.executable, "-c", RUN_EACH, *scripts], capture_output=True, text=True
    )
    assert done.stdout.count("reproduced: ") == done.stdout.count("exit 1") == len(scripts) == 18
