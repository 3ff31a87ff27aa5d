"""How quickly the workbench responds in a real JupyterLab: python -m benchmarks.interface

The browser times each action until its result is painted, with no cached layout. The peer is what
torch.fx's own drawer and most graph viewers do: one Graphviz layout of the whole graph.
"""

import os
import platform
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from playwright.sync_api import Locator, expect
from torch.fx import GraphModule

from tests.views.browser import Notebook, chromium, jupyterlab, settled, watched_page
from workbench.graph.program import op_name

PEER_SECONDS = 20
SETUP = """
import pathlib, time, workbench as wb
from benchmarks import bert_workload as bert
from benchmarks.interface import whole_layout_seconds
from tests.views.subjects import chain
from workbench.views.model.geometry import _laid_out
"""
TIMED = """async (target) => {
    const start = performance.now();
    if (target.matches(".box")) {
        target.dispatchEvent(new PointerEvent("pointerdown", { bubbles: true }));
        window.dispatchEvent(new PointerEvent("pointerup"));
    } else if (target.matches("body")) jupyterapp.commands.execute("notebook:run-all-cells");
    else target.click();
    do await new Promise(requestAnimationFrame);
    while (!document.querySelector('.aten-workbench-live[data-busy="false"]'));
    await new Promise((painted) => setTimeout(painted));
    return (performance.now() - start) / 1000;
}"""


def whole_layout_seconds(module: GraphModule) -> float:
    """At most `PEER_SECONDS`, after which Graphviz is stopped."""
    import graphviz

    graph = graphviz.Digraph(node_attr={"shape": "box"})
    for node in module.graph.nodes:
        graph.node(node.name, f"{node.name}\\n{op_name(node)}")
        graph.edges((source.name, node.name) for source in node.all_input_nodes)
    started = time.perf_counter()
    try:
        options = {"input": graph.source.encode(), "capture_output": True, "check": True}
        subprocess.run(["dot", "-Tsvg"], timeout=PEER_SECONDS, **options)
    except subprocess.TimeoutExpired:
        return PEER_SECONDS
    return time.perf_counter() - started


def timed(notebook: Notebook, target: Locator) -> float:
    notebook.python("_laid_out.cache_clear()")
    return target.evaluate(TIMED)


def opening(notebook: Notebook, building: str) -> tuple[float, float]:
    """The time from running a cell that displays a finished lowering, and the peer's."""
    notebook.python(f"low = {building}")
    notebook.run("pass")
    notebook.set_cell("low")
    seconds = timed(notebook, notebook.page.locator("body"))
    return seconds, float(notebook.python("print(whole_layout_seconds(low[-1].graph_module))"))


def report(what: str, times: list[float], limit: float, peer: float) -> None:
    worst, stopped = max(times), peer == PEER_SECONDS
    cells = [
        what,
        f"{statistics.median(times):.2f} s",
        f"{worst:.2f} s",
        f"{limit} s" + " (missed)" * (worst > limit),
        f"{'> ' * stopped}{peer:.1f} s",
        f"{'< ' * stopped}{worst / peer:.2f}",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def measure_bert(notebook: Notebook) -> None:
    first, peer = opening(notebook, "wb.debug(*bert.bert(), bert.with_fault(bert.remove_clones))")
    report("BERT-base, first picture", [first], 1, peer)
    workbench = settled(notebook.page.locator(".aten-workbench-live"))
    boxes = workbench.locator(".box.node:not(.selected)")
    clicks = [timed(notebook, boxes.nth(index)) for index in range(boxes.count())]
    report("Click on a node", clicks, 0.3, peer)
    workbench.get_by_role("button", name="Show", exact=True).click()
    stages = settled(workbench).locator("[data-pass]").all()
    report("Stage switch, neighbourhood", [timed(notebook, row) for row in stages], 0.3, peer)
    workbench.get_by_role("button", name="Show", exact=True).click()
    workbench.get_by_role("button", name="Modules").click()
    expect(settled(workbench).locator("[data-view=modules]")).to_be_visible()
    report("Stage switch, one layer open", [timed(notebook, row) for row in stages], 0.3, peer)
    expect(workbench.locator("[data-view=modules]")).to_be_visible()
    layers = [workbench.locator(f'.box[data-id="/encoder.layer.{i}"]') for i in range(1, 5)]
    report("Unfold a layer", [timed(notebook, layer) for layer in layers], 0.3, peer)
    tabs = [workbench.get_by_role("tab", name=name) for name in ("Diff", "Code", "Nodes")]
    report("Open a tab", [timed(notebook, tab) for tab in tabs], 0.3, peer)


def main() -> None:
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}\n")
    print("| Action | Median | Worst | Limit | Whole-graph layout | Worst / layout |")
    print("|---|---|---|---|---|---|")
    with (
        tempfile.TemporaryDirectory() as home,
        jupyterlab(Path(home)) as lab,
        chromium() as browser,
    ):
        page, problems = watched_page(browser)
        notebook = lab.open(page)
        notebook.python(SETUP)
        measure_bert(notebook)
        writing = notebook.python(
            "start = time.perf_counter(); size = low.to_html('report.html').stat().st_size\n"
            "print(f'{size / 1e6:.1f} MB (limit 5), in {time.perf_counter() - start:.0f} s')"
        )
        for with_modules in (True, False):
            seconds, peer = opening(notebook, f"chain(20_000, {with_modules})")
            report(f"20,000 nodes, {'with' if with_modules else 'no'} modules", [seconds], 3, peer)
        print(f"\nHTML file of BERT-base: {writing}")
        if problems:
            raise SystemExit("\n".join(problems))


if __name__ == "__main__":
    main()
