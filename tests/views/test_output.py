import io
import subprocess
import sys
from xml.etree import ElementTree

import pytest
import torch
from torch import nn

import workbench as wb
from tests.rewrites import remove_clones
from workbench.examples import PIPELINE, tiny_transformer
from workbench.views import dot, layout

HOSTILE = '<script>alert("x")</script> \\N \\" &amp; {a|b}'


@pytest.fixture(scope="module")
def lowering():
    return wb.debug(*tiny_transformer(layers=2), PIPELINE, device="cpu")


def picture_of(lowering):
    verdict = lowering.verdict
    source = dot.to_dot(dot.around_finding(lowering[verdict.stage].diff.changes, verdict))
    try:
        return ElementTree.fromstring(layout.to_svg(source))
    except layout.LayoutError as error:
        pytest.skip(str(error))


def test_the_diagnostic(lowering):
    lines = str(lowering).splitlines()
    assert lines[:4] == [
        "error[crash]: pass 3 `remove_clones` breaks `view_9` (aten.view.default), "
        "and 1 more like it",
        "  `view_9` asks for shape (1, 6, 32) from `permute_3`: "
        "shape (1, 6, 4, 8), strides (192, 8, 48, 1)",
        "  dims 2 and 3 cannot merge: that needs stride[2] == 8, and it is 48",
        "  before this pass, `clone` made the tensor contiguous; the pass removed it",
    ]
    assert lines.pop(4).startswith("  edited at clone_bug.py:")
    assert lines.pop(4) == "    node.replace_all_uses_with(node.args[0])"
    assert lines[4].startswith("  at transformer.py:")
    assert lines[4].endswith(", in layers.0.attention")
    assert ".contiguous().view(" in lines[5]
    assert lines[6:8] == [
        "  sites: view_9, view_25",
        "  help: keep `clone`, or use aten.reshape at `view_9`",
    ]
    assert lowering[lowering.verdict.stage_index].name == "remove_clones"


def test_the_tables(lowering):
    summary, nodes = lowering.summary.set_index("stage"), lowering["remove_clones"].nodes
    assert summary.removed["remove_clones"] == 2
    assert summary.drift["trace"] == 0
    assert summary.drift[["remove_clones", "fold_views"]].isna().all()

    permute, view = nodes.loc["permute_3"], nodes.loc["view_9"]
    assert (permute["shape"], permute.strides) == ((1, 6, 4, 8), (192, 8, 48, 1))
    assert (permute["dtype"], permute.device, permute.error) == ("float32", "cpu", 0)
    assert (view.change, view["shape"]) == ("changed", None)
    assert view.exception.startswith("RuntimeError")
    with pytest.raises(wb.WorkbenchError, match="it raises RuntimeError"):
        lowering["remove_clones"].value("view_9")


def test_the_picture(lowering):
    groups = {
        " ".join(text.text.strip() for text in group.iterfind("{*}text")): group
        for group in picture_of(lowering).iterfind(".//{*}g")
    }
    failing = next(group for label, group in groups.items() if label.startswith("✗ view_9"))
    ghost = next(group for label, group in groups.items() if label.startswith("clone (removed)"))
    assert failing.find("{*}path").get("fill") == "#cf222e"
    assert ghost.find("{*}path").get("stroke-dasharray")
    assert any("strides (192, 8, 48, 1) not contiguous" in label for label in groups)


def test_names_stay_text():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer(HOSTILE.replace('"', "'").replace("\\", ""), torch.ones(3, 4))

        def forward(self, x):
            return (x + next(self.buffers())).t().contiguous().view(-1)

    def hostile(gm):
        return remove_clones(gm)

    hostile.__name__ = HOSTILE
    lowering = wb.debug(Model(), torch.ones(3, 4), [hostile])
    assert lowering.verdict.stage == HOSTILE
    for html in (lowering._repr_html_(), lowering[-1].diff._repr_html_()):
        assert "<script>alert" not in html
        assert "&lt;script&gt;" in html
    texts = [text.text for text in picture_of(lowering).iterfind(".//{*}text")]
    assert "<script>alert('x')</script> N ' &amp; {a|b}" in texts


def test_the_progress_bar_names_the_stage(monkeypatch):
    monkeypatch.setattr(sys, "stderr", io.StringIO())
    wb.debug(*tiny_transformer(layers=1), PIPELINE)
    assert sys.stderr.getvalue() == ""
    wb.debug(*tiny_transformer(layers=4), PIPELINE, progress=True)
    assert "trace" in sys.stderr.getvalue() or "decompose" in sys.stderr.getvalue()


def test_the_engine_needs_only_torch_and_pandas():
    script = """
import sys
for name in "IPython ipywidgets anywidget traitlets graphviz pygraphviz pygments tqdm".split():
    sys.modules[name] = None
import workbench as wb
from workbench.examples import PIPELINE, tiny_transformer
lowering = wb.debug(*tiny_transformer(1), PIPELINE, progress=True)
print(lowering.summary.status.tolist()[3], lowering.verdict.node in lowering[3].nodes.index)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout == "failed True\n", done.stderr


def test_a_backslash_in_the_value_on_an_edge_stays_text():
    label = dot._edge_style("a\nb")["label"]
    svg = layout.to_svg(f'digraph {{ a -> b [label="{label}"] }}')
    assert "a\\nb" in svg
