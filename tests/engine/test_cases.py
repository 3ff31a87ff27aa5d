import importlib
import pkgutil

import pytest

import workbench as wb
from tests import cases


@pytest.mark.parametrize("name", [module.name for module in pkgutil.iter_modules(cases.__path__)])
def test_known_case(name):
    case = importlib.import_module(f"tests.cases.{name}")
    shapes, expected = getattr(case, "DYNAMIC_SHAPES", None), case.EXPECT
    lowering = wb.debug(*case.build(), case.PASSES, dynamic_shapes=shapes)

    if expected["guilty"] is None or expected["needs"]:
        assert lowering.findings == []
    else:
        [finding] = lowering.findings
        assert finding is lowering.verdict
        assert (finding.stage, finding.kind) == (expected["guilty"], expected["kind"])
        assert expected["op"] in finding.op
        assert finding.node in lowering[finding.stage].nodes.index

    afresh = wb.debug(*case.build(), case.PASSES, dynamic_shapes=shapes, reuse=False)
    assert afresh.findings == lowering.findings
    assert list(afresh.summary.status) == list(lowering.summary.status)
