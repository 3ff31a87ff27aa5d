"""Every shipped notebook goes through Run All in a real JupyterLab, with its default settings."""

import nbformat
import pytest
from playwright.sync_api import expect

from tests.views.browser import ROOT, jupyterlab, settled, watched_page
from tests.views.conftest import browser  # noqa: F401

# For each notebook, what its text says of each workbench (outcome, stage, node), and of the rest.
EXPECTED = {
    "01": (
        [("error", "remove_clones", "view_9"), ("ok", "remove_contiguous_clones", "view_9")],
        ["view size is not compatible", "same edit ×12", "`approximate_one_gelu` breaks `gelu_6`"],
    ),
    "02": ([("ok", "decompose", "")], ["`softmax_over_queries` breaks `_softmax`"]),
    "03": ([], ["`sub_to_add` breaks `sub_1`", "solved"]),
    "04": ([("ok", "mm_to_broadcast", None)], ["error[pass_raised]", "to 8.19 MiB"]),
    "05": ([("error", "remove_dim_order_clones", None)], ["equal: True"]),
    "06": ([("error", "lower_resize_with_pytorch_half_pixel", None)], ["ok: no error"]),
    "07": ([("error", "to_jagged_with_even_offsets", None)], ["same memory: True"]),
    "08": ([("error", "fuse_swish_without_kernel", None)], ["ok: no error"]),
    "09": ([("error", "remove_clones", None)], ["in 1 op", "with `remove_clones` patched"]),
    "10": ([("error", "FuseActivationPass", None)], ["the example hides this"]),
    "11": ([("error", None, None)], ["agrees with eager: True"]),
    "12": (
        [("error", "remainder_to_clamp", "remainder")],
        ["call 5 of 6 writes row [0, 3]", "ok: no error"],
    ),
    "13": ([("error", "expand_tanh_backward", "tanh_default_1")], ["which makes ties"]),
    "14": ([("error", "add_bias_before_sum", None)], ["off by the bias: True", "no wait_tensor"]),
    "15": (
        [("error", None, None)] * 13,
        ["not yet: the pass breaks this graph", "hint 1 of", "solved: the job is done"],
    ),
    "16": ([("ok", None, None)], ["`step` fell back to eager", "1 graph, 0 breaks, 0 recompiles"]),
    "17": ([("ok", "partition", None)], ["4 of 5 operators in 1 partition, with 8.6% of the"]),
    "18": ([("error", "to_dtype", "pow_1")], ["a later node hides", "keep `1` in float32"]),
    "19": ([], ["the nodes take", "aten.relu.default, unchanged"]),
}


@pytest.fixture(scope="module")
def session(browser, tmp_path_factory):  # noqa: F811
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("OMP_NUM_THREADS", "1")
        with jupyterlab(tmp_path_factory.mktemp("jupyter")) as lab:
            page, problems = watched_page(browser)
            yield lab.open(page), problems


def text_of(output):
    return output.get("text") or output.get("data", {}).get("text/plain", "")


# Ranks come first: they start far sooner in a kernel that has run no backward.
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"), key=lambda p: ("ranks" not in p.stem, p.stem))


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda p: p.stem)
def test_after_run_all_each_workbench_shows_what_the_text_describes(session, path):
    (notebook, problems), (workbenches, phrases) = session, EXPECTED[path.name[:2]]
    notebook.python("%reset -f")  # A kernel for each would spend its time on imports.
    notebook.set_cells(nbformat.read(path, as_version=4).cells)
    notebook.run_all()

    outputs = [cell.get("outputs", []) for cell in notebook.content().cells]
    printed = "\n".join(text_of(output) for cell in outputs for output in cell)
    assert [phrase for phrase in phrases if phrase not in printed] == []
    assert "warning[" not in printed
    if path.name.startswith("14"):  # One bug is one finding.
        assert printed.count("error[values]") == 1
    widgets = [
        index
        for index, cell in enumerate(outputs)
        for output in cell
        if "application/vnd.jupyter.widget-view+json" in output.get("data", {})
    ]
    for index, (outcome, stage, node) in zip(widgets, workbenches, strict=True):
        workbench = settled(notebook.cell(index).locator(".aten-workbench-live"))
        expect(workbench).to_have_attribute("data-outcome", outcome)
        stage = stage or workbench.get_attribute("data-stage")  # Inductor's are its own to name.
        expect(workbench).to_have_attribute("data-stage", stage)
        if node is not None:
            expect(workbench).to_have_attribute("data-node", node)
        expect(workbench.locator(".box.selected[data-fault=error]")).to_have_count(
            int(outcome == "error")
        )
        lines = text_of(outputs[index][-1]).splitlines()
        if path.name.startswith("15"):  # A grade leads with its verdict.
            expect(workbench.locator(".chooser")).to_contain_text(lines[0])
        else:
            assert lines[-1].startswith(f"verdict: `{stage}`" if outcome == "error" else "ok")
    if path.name.startswith("01"):  # The fixed pass still removes something.
        assert notebook.python("print(len(fixed['remove_contiguous_clones'].diff.removed))") == "12"
    if path.name.startswith("16"):  # A graph in the source leads to its lowering.
        workbench.get_by_role("tab", name="Source").click()
        expect(workbench.locator(".wb-source")).to_contain_text("graph break: Data-dependent")
        workbench.locator("[data-position='1']").first.click()
        expect(workbench.get_by_label("Lowering")).to_have_value("1")
    assert problems == []
