"""A compiled stage keeps its generated code, and says which kernel computes each node."""

import pytest
import torch
from playwright.sync_api import expect
from torch import nn

import workbench as wb
from tests.views.conftest import browser  # noqa: F401

pytestmark = pytest.mark.filterwarnings("ignore")


def two_loops(x, weight):
    return (x.sin() * 1234.5 @ weight).relu() + 1


@pytest.fixture(scope="module")
def recording():
    torch.compiler.reset()
    with wb.watch() as recording:
        torch.compile(two_loops)(torch.randn(4, 8), torch.randn(8, 8))
    return recording


def test_each_node_has_its_kernel_when_nothing_is_wrong(recording):
    stage = recording[0][-1]
    kernel = stage.nodes.kernel
    assert recording.outcome == "ok"
    assert kernel["sin"] == kernel["mul"] != kernel["relu"] == kernel["add"]
    assert "sin(" in stage.generated[kernel["sin"]] and "1234.5" in stage.generated[kernel["sin"]]
    assert "extern_kernels.mm(" in stage.generated[kernel["mm"]]
    assert f"{kernel['relu']}(" in stage.generated["wrapper"]
    assert "1234.5" not in stage.generated["wrapper"]
    assert recording[0][0].generated == {} and recording[0][0].nodes.kernel.isna().all()


def test_a_file_keeps_the_code_unless_it_is_without_weights(recording, tmp_path):
    stage = recording[0][-1]
    whole = wb.load(recording.save(tmp_path / "whole.wb"))[0][-1]
    bare = wb.load(recording.save(tmp_path / "bare.wb", weights=False))[0][-1]
    assert whole.generated == stage.generated
    assert whole.nodes.kernel.equals(stage.nodes.kernel)
    assert bare.nodes.kernel.equals(stage.nodes.kernel)
    assert all(source.startswith("(left out") for source in bare.generated.values())


def test_the_code_tab_follows_the_node_and_the_reverse(recording, browser, tmp_path):  # noqa: F811
    kernel, page = recording[0][-1].nodes.kernel, browser.new_page()
    page.goto(recording[0].to_html(tmp_path / "page.html").as_uri())
    page.get_by_role("tab", name="Code").click()
    page.locator(".row[data-name=relu]").click()
    expect(page.get_by_label("Kernel")).to_have_value(kernel["relu"])
    expect(page.locator(".row:has(.in-kernel)")).to_have_count(2)
    page.get_by_label("Kernel").select_option(kernel["sin"])
    expect(page.locator(".row[aria-selected=true]")).to_have_attribute("data-name", "mul")
    expect(page.locator(".generated .token-number", has_text="1234.5").first).to_be_attached()
    page.get_by_role("tab", name="Graph").click()
    page.get_by_role("button", name="Modules").click()
    page.get_by_label("Overlay").select_option("kernel")
    expect(page.locator(".box[data-id=sin] .measure")).to_have_text(kernel["sin"])


def test_an_onnx_export_shows_its_graph():
    with wb.watch() as recording:
        model = nn.Sequential(nn.Linear(4, 4), nn.ReLU()).eval()
        torch.onnx.export(model, (torch.randn(2, 4),), verbose=False)
    stage = recording[0][-1]
    assert "Relu" in stage.generated[stage.nodes.kernel["relu"]]
    assert "Gemm" in stage.generated["graph"]


def test_a_drivers_own_code_is_kept_and_bad_input_is_refused():
    with wb.watch() as recording:
        graph = wb.follow(torch.export.export(nn.ReLU(), (torch.randn(3),)))
        with pytest.raises(wb.WorkbenchError, match="Kernel"):
            graph.compiled("npu", torch.relu, generated={"k": "max r0, 0"})
        code = wb.plugins.Kernel("k", "max r0, 0", nodes=("relu",))
        graph.compiled("npu", torch.relu, generated=[code])(torch.randn(3))
    assert recording[0][-1].generated == {"k": "max r0, 0"}
    assert recording[0][-1].nodes.kernel["relu"] == "k"
