"""One JupyterLab and one kernel serve all of these tests, and each displays a fresh lowering."""

import re

import pytest
from nbconvert import HTMLExporter
from playwright.sync_api import expect

from tests.views import subjects
from tests.views.browser import jupyterlab, settled, watched_page


@pytest.fixture(scope="module")
def lab(browser, tmp_path_factory):
    with jupyterlab(tmp_path_factory.mktemp("jupyter")) as started:
        yield started


@pytest.fixture(scope="module")
def session(browser, lab):
    page, problems = watched_page(browser)
    notebook = lab.open(page)
    notebook.python("import torch; from tests.views import subjects; torch.set_num_threads(1)")
    yield notebook, problems
    page.close()


@pytest.fixture
def notebook(session):
    notebook, problems = session
    yield notebook
    found, problems[:] = list(problems), []
    assert found == []


@pytest.fixture
def page(browser):
    page, problems = watched_page(browser)
    yield page
    page.close()
    assert problems == []


def show(notebook, subject):
    return notebook.show(f"low = subjects.{subject}(); low")


def press(workbench, name, role="button"):
    workbench.get_by_role(role, name=name, exact=True).click()
    settled(workbench)


def box(within, name):
    return within.locator(f'.box[data-id="{name}"]')


def row(workbench, name):
    return workbench.locator(f'[data-pass="{name}"]')


def middle(locator):
    found = locator.bounding_box()
    return found["x"] + found["width"] / 2, found["y"] + found["height"] / 2


def expect_the_clone_bug(workbench):
    expect(workbench).to_have_attribute("data-stage", "remove_clones")
    expect(workbench.locator(".banner")).to_contain_text("dims 2 and 3 cannot merge")
    failing = workbench.locator(".box.selected[data-fault=error]")
    expect(failing).to_contain_text("✗ view_9")
    expect(failing.locator(".body")).to_have_css("fill", "rgb(201, 32, 44)")
    assert middle(failing) == pytest.approx(middle(workbench.locator(".canvas")), abs=60)
    expect(box(workbench, "-clone")).to_have_attribute("data-change", "removed")
    expect(workbench.locator('.edge.noncontiguous[data-to="view_9"]')).to_contain_text(
        "(192,8,48,1)"
    )
    expect(workbench.locator(".memory-picture")).to_contain_text("step by 1 and also by 41")


def test_it_opens_on_the_failure_and_hides_the_static_view(notebook):
    workbench = show(notebook, "clone_bug")
    expect_the_clone_bug(workbench)
    expect(notebook.page.locator(".aten-workbench")).to_have_count(1)
    expect(notebook.page.locator(".aten-workbench")).to_be_hidden()
    press(workbench, "Next site")
    second = notebook.python("print(low.verdict.sites[1])")
    expect(workbench).to_have_attribute("data-node", second)
    expect(workbench.locator(".banner h2")).to_contain_text(second)
    expect(workbench.locator(".banner")).not_to_contain_text("view_9")


def test_reducing_saving_and_applying_a_fix(notebook, lab):
    workbench = show(notebook, "clone_bug")
    press(workbench, "Reduce")
    repro = workbench.locator("[data-job=reduce]")
    expect(repro).to_contain_text("crash in 1 op after remove_clones")
    workbench.get_by_label("Folder").fill(" ")
    press(workbench, "Save")
    expect(repro.get_by_role("alert")).to_contain_text("the folder has no name")
    assert not (lab.folder / "repro.py").exists()
    (lab.folder / "taken").touch()
    workbench.get_by_label("Folder").fill("taken")
    press(workbench, "Save")
    expect(repro.get_by_role("alert")).to_contain_text("is not a folder")
    workbench.get_by_label("Folder").fill("bug 1")
    press(workbench, "Save")
    expect(repro).to_contain_text("It fails in a fresh process")
    assert "aten.view.default" in (lab.folder / "bug 1" / "repro.py").read_text()

    press(workbench, "Find fixes")
    expect(workbench.locator("[data-job=fixes] .card").first).to_contain_text("use reshape")
    press(workbench, "Apply fix 1")
    expect(workbench).to_have_attribute("data-outcome", "ok")
    assert notebook.python("print(low[3].nodes.op['view_9'])") == "aten.reshape.default"
    expect(row(workbench, "remove_clones")).to_contain_text("patched")
    press(workbench, "Diff", "tab")
    press(workbench, "Pass source")
    expect(workbench.locator(".source")).to_contain_text("def remove_clones(")
    expect(workbench.locator(".source [data-change=added]").first).to_contain_text("aten.reshape")
    press(workbench, "Revert")
    expect_the_clone_bug(workbench)


def test_showing_the_run_on_the_input_that_brings_a_fault_out(notebook):
    workbench = show(notebook, "hidden_by_the_example")
    expect(workbench.locator(".other-input")).to_contain_text("x is negative everywhere")
    expect(row(workbench, "abs_to_relu")).to_contain_text("Δ 1")
    expect(workbench).to_have_attribute("data-node", "abs_1")
    expect(workbench.get_by_role("button", name="Find fixes")).to_be_visible()
    expect(workbench.locator(".banner")).not_to_contain_text("4 other inputs ran")
    press(workbench, "More")
    expect(workbench.locator(".banner")).to_contain_text("4 other inputs ran")
    expect(workbench.locator(".banner .line[data-change=added]")).to_contain_text("aten.relu")
    press(workbench, "Back to the example")
    expect(workbench.locator(".other-input")).to_have_count(0)
    expect(row(workbench, "abs_to_relu")).to_contain_text("Δ 0")


def test_each_of_two_findings_brings_its_headline_and_its_input(notebook):
    workbench = show(notebook, "two_faults")
    for stage, node, other_inputs in [("sin_to_cos", "sin", 0), ("abs_to_relu", "abs_1", 1)] * 2:
        workbench.locator(".chip", has_text=stage).click()
        expect(settled(workbench).locator(".banner h2")).to_contain_text(f"{stage} breaks {node}")
        expect(workbench.locator(".other-input")).to_have_count(other_inputs)
        expect(workbench.locator(".inspector h3")).to_contain_text(node)
        expect(workbench.locator(".error-map")).to_be_visible()


def test_stepping_undoing_and_running_all(notebook):
    workbench = show(notebook, "loaded")
    expect(workbench).to_have_attribute("data-outcome", "incomplete")
    expect(row(workbench, "split_addmm")).to_have_attribute("data-status", "pending")
    press(workbench, "Step")
    expect(workbench).to_have_attribute("data-stage", "split_addmm")
    places = [middle(workbench.get_by_role("button", name=name)) for name in ("Step", "Undo")]
    press(workbench, "Step")
    expect_the_clone_bug(workbench)
    assert [middle(workbench.get_by_role("button", name=n)) for n in ("Step", "Undo")] == places
    press(workbench, "Undo")
    assert notebook.python("print(*low.pending)") == "remove_clones fold_views"
    press(workbench, "Run all")
    expect(row(workbench, "fold_views")).to_have_attribute("data-status", "inherits")


def test_switching_off_and_reordering_reach_python_and_back(notebook):
    workbench = show(notebook, "clone_bug")
    press(workbench, "Run remove_clones", "checkbox")
    expect(workbench).to_have_attribute("data-outcome", "ok")
    expect(workbench.locator(".banner")).to_contain_text("switched off")
    assert notebook.python("print(low.verdict, *low.disabled)") == "None remove_clones"
    notebook.python("low.enable('remove_clones')")
    expect_the_clone_bug(workbench)

    order = workbench.locator(".pass-list .name")
    row(workbench, "fold_views").drag_to(row(workbench, "split_addmm"))
    expect(order).to_have_text(["trace", "decompose", "fold_views", "split_addmm", "remove_clones"])
    row(settled(workbench), "fold_views").click()
    settled(workbench).locator(".pass-list").press("Alt+ArrowDown")
    expect(order.nth(3)).to_have_text("fold_views")
    assert notebook.python("print(low[3].name)") == "fold_views"


def test_the_selection_is_shared_with_python_and_stays_in_place_across_stages(notebook):
    workbench = show(notebook, "clone_bug")
    box(workbench, "permute_3").click()
    expect(workbench.locator(".inspector h3")).to_have_text("permute_3")
    expect(workbench.locator(".inspector .histogram")).to_be_visible()
    expect(workbench.locator("[data-section=Source]")).to_contain_text(
        "context.permute(0, 2, 1, 3)"
    )
    assert notebook.python("print(*low.selection)") == "remove_clones permute_3"

    before = middle(box(workbench, "permute_3"))
    notebook.page.keyboard.press("[")
    expect(workbench).to_have_attribute("data-stage", "split_addmm")
    assert middle(box(settled(workbench), "permute_3")) == pytest.approx(before, abs=1)
    notebook.page.keyboard.press("ArrowDown")
    expect(workbench).to_have_attribute("data-node", "clone")
    expect(workbench.locator(".history")).to_contain_text("remove_clones removed")

    notebook.python("low.select('trace', 'gelu')")
    expect(workbench).to_have_attribute("data-stage", "trace")
    expect(workbench.locator(".box.selected")).to_contain_text("aten.gelu")


def test_the_diff_in_each_form(notebook):
    workbench = show(notebook, "clone_bug")
    press(workbench, "Diff", "tab")
    expect(workbench.locator(".edit[aria-current]")).to_contain_text("same edit ×2")
    box(workbench, "-clone").click()
    expect(workbench.locator(".inspector .badge")).to_have_text("removed")
    assert notebook.python("print(*low.selection)") == "remove_clones None"

    press(workbench, "Side by side")
    before, after = (workbench.locator(f"[data-side={side}]") for side in ("before", "after"))
    expect(box(after, "-clone")).to_have_count(0)
    box(before, "permute_3").click()
    expect(after.locator(".box.selected")).to_have_attribute("data-id", "permute_3")
    box(before, "view_9").click()
    expect(workbench.locator(".inspector header")).to_contain_text("As it was in split_addmm")
    expect(workbench.locator("[data-section=Raises]")).to_have_count(0)
    press(workbench, "Whole graph")
    box(after, "/layers.0").click()
    expect(box(before, "/layers.0.attention")).to_contain_text("−1")

    press(workbench, "Code")
    expect(workbench.locator(".line[data-change=removed]").first).to_contain_text("aten.clone")
    workbench.get_by_label("From stage").select_option(label="decompose")
    expect(workbench.locator(".source")).to_contain_text("aten.mm.default")
    press(workbench, "Pass source")
    expect(workbench.locator(".source pre")).to_have_text(
        [re.compile(r"^\d+def split_addmm"), re.compile(r"^\d+def remove_clones")]
    )
    expect(workbench.locator(".totals")).to_contain_text("2 passes: +8 −2")
    workbench.get_by_label("From stage").select_option(label="split_addmm")
    workbench.get_by_label("To stage").select_option(label="trace")
    expect(settled(workbench).get_by_label("From stage")).to_have_value("2")
    press(workbench, "Nodes", "tab")
    expect(workbench.get_by_label("Error against")).to_have_value("2")
    expect(workbench.locator(".plot")).to_contain_text("split_addmm")


def test_the_guilty_line_the_replay_and_why_not(notebook):
    workbench = show(notebook, "one_case_too_many")
    edit = "node.kwargs = {}"
    expect(workbench.locator(".guilty-line")).to_contain_text(edit)
    workbench.locator(".guilty-line").get_by_role("button").click()
    expect(settled(workbench).locator("[data-mark=guilty]")).to_contain_text(edit)

    press(workbench, "Replay")
    expect(workbench.locator(".player")).to_contain_text("rewrite 1 of 2")
    expect(workbench.locator("[data-mark=edit]").last).to_contain_text(edit)
    press(workbench, "Next rewrite")
    expect(workbench.locator(".player")).to_contain_text("rewrite 2 of 2")
    expect(box(workbench, "sub_2")).to_have_attribute("data-change", "changed")
    press(workbench, "Play")
    expect(workbench.locator(".player")).to_contain_text("rewrite 1 of 2")
    expect(workbench.locator(".player")).to_contain_text("rewrite 2 of 2")

    notebook.python("low.select('sub_to_add', 'sub')")
    expect(workbench).to_have_attribute("data-node", "sub")
    press(workbench, "Why not?")
    answer = workbench.locator('[data-section="Left alone by this pass"]')
    expect(answer).to_contain_text("isinstance(node.args[1], float) is false")
    expect(answer).to_contain_text("node.args[1] is 1")


def test_unfolding_searching_overlays_and_the_camera(notebook):
    workbench = show(notebook, "clone_bug")
    press(workbench, "model")
    expect(box(workbench, "/layers.1")).to_have_attribute("data-fault", "error")
    box(workbench, "/layers.0").dblclick(delay=150)
    expect(box(settled(workbench), "/layers.0.attention")).to_have_count(1)
    workbench.locator('[data-frame="/layers.0"]').click()
    expect(box(workbench, "/layers.0.attention")).to_have_count(0)

    notebook.page.keyboard.press("/")
    notebook.page.keyboard.type("gelu layers.1")
    notebook.page.keyboard.press("Enter")
    expect(workbench.locator(".box.selected")).to_have_attribute("data-id", "gelu_1")
    expect(workbench.locator(".crumbs")).to_have_text("model›layers›1›feed_forward›1")
    workbench.get_by_label("Overlay").select_option("memory")
    gelu = box(workbench, "gelu_1")
    expect(gelu.locator(".measure")).to_have_text("3 KiB")  # 6 tokens of 128 floats.

    (x, y), width = middle(gelu), gelu.bounding_box()["width"]
    notebook.page.mouse.move(x, y)
    notebook.page.mouse.down()
    notebook.page.mouse.move(x + 50, y + 30)
    notebook.page.mouse.up()
    assert middle(gelu) == pytest.approx((x + 50, y + 30), abs=1)
    press(workbench, "Zoom in")
    assert gelu.bounding_box()["width"] > width
    press(workbench, "Fit")
    assert gelu.bounding_box()["width"] < width


def test_the_table_the_plot_and_the_pass_filter(notebook):
    workbench = show(notebook, "wrong_numbers")
    expect(box(workbench, "gelu_1")).to_contain_text("approximate: 'none' → 'tanh'")
    expect(workbench.locator(".error-map")).to_be_visible()
    press(workbench, "Nodes", "tab")
    expect(workbench.locator(".plot")).to_have_attribute("data-enters", "gelu_1")
    press(workbench, "Error")
    worst = notebook.python("print(low[-1].nodes.error.max())")
    shown = workbench.locator(".rows-body .cell-error").first.inner_text()
    assert float(shown) == pytest.approx(float(worst), rel=0.06)
    workbench.get_by_label("Filter nodes").fill("aten.gelu")
    expect(workbench.locator(".rows-body .cell-name")).to_have_text(["~ gelu_1", "gelu"])
    expect(workbench.locator(".rows-body .cell-order")).to_have_text(["(0,1,2)"] * 2)
    press(workbench, "Code", "tab")
    expect(workbench.locator(".row[aria-selected=true]")).to_contain_text("approximate='tanh'")

    workbench.get_by_label("Hide unchanged").check()
    names = workbench.locator(".pass-list .name")
    expect(names).to_have_text(["trace", "decompose", "approximate_gelu"])
    expect(workbench.locator(".pass-list .index")).to_have_text(["0", "1", "3"])
    workbench.get_by_label("Filter passes").fill("gelu")
    expect(names).to_have_text(["approximate_gelu"])


def test_both_themes_and_a_narrow_window(notebook):
    def brightness(style):
        colour = frame.evaluate(f"frame => getComputedStyle(frame).{style}")
        return int(re.search(r"\d+", colour)[0])

    workbench = show(notebook, "clone_bug")
    frame = workbench.locator(".frame")
    for theme, sign in (("Dark", -1), ("Light", 1)):
        notebook.set_theme(theme)
        expect(workbench).to_have_attribute("data-theme", theme.lower())
        assert sign * (brightness("backgroundColor") - brightness("color")) > 180
    notebook.page.set_viewport_size({"width": 900, "height": 1000})
    expect(workbench.locator(".inspector")).to_be_hidden()
    press(workbench, "Inspector")
    expect(workbench.locator(".inspector")).to_be_visible()
    assert workbench.locator(".canvas").bounding_box()["width"] > 450
    assert frame.evaluate("frame => frame.scrollWidth <= frame.clientWidth")
    notebook.page.set_viewport_size({"width": 1440, "height": 1000})


def test_a_layout_that_runs_long_falls_back_to_the_listing(notebook):
    workbench = show(notebook, "clone_bug")
    notebook.python(
        "from workbench.views.model import geometry\n"
        "usual, geometry.SECONDS = geometry.SECONDS, 1e-6; geometry._laid_out.cache_clear()"
    )
    try:
        press(workbench, "Modules")
    finally:
        notebook.python("geometry.SECONDS = usual")
    expect(workbench.locator(".message")).to_contain_text("Graphviz took over")
    expect(workbench.locator(".row[aria-selected=true]")).to_contain_text("view_9 = ")


def test_search_takes_what_python_prints_and_reaches_every_result(notebook):
    workbench = show(notebook, "clone_bug")
    row(workbench, "decompose").click()
    search, found = workbench.get_by_label("Search nodes"), workbench.get_by_role("listbox")
    for query, condition in {
        "(1, 6, 4, 8)": "n['shape'].map(str) == '(1, 6, 4, 8)'",
        "torch.Size([6, 32])": "n['shape'].map(str) == '(6, 32)'",
        "torch.ops.aten.addmm": "n.op == 'aten.addmm.default'",
        "context.permute(0, 2, 1, 3)": "n.source == n.source['clone']",
        "aten::": "n.op.str.startswith('aten.') | (n.op == 'getitem')",  # By its origin.
    }.items():
        names = notebook.python(f"n = low[1].nodes; print(*n.index[{condition}])").split()
        search.fill(query)
        expect(found).to_contain_text(f"{len(names)} nodes match")
    for _ in range(0, len(names), 10):
        search.press("PageDown")
    search.press("Enter")
    expect(workbench).to_have_attribute("data-node", names[-1])


def test_costs_are_plotted_and_times_wait_to_be_asked_for(notebook):
    workbench = show(notebook, "wrong_numbers")
    flops = int(notebook.python("print(int(low.summary.flops[3]))"))
    expect(workbench.locator("[data-section=Result]")).to_contain_text("measure")
    assert notebook.python("print('node_seconds' in vars(low[3]._cost))") == "False"
    press(workbench, "measure")
    expect(workbench.locator("[data-section=Result]")).to_contain_text(re.compile("[µm]s"))
    press(workbench, "model")
    expect(box(workbench, "/layers.0")).to_contain_text(f"{flops / 2000:.0f} kFLOP")
    workbench.get_by_label("Overlay").select_option("flops")
    expect(box(workbench, "/layers.0").locator(".measure")).to_contain_text(f"{flops / 2000:.0f} k")
    press(workbench, "Cost", "tab")
    expect(workbench.locator("[data-figure=flops] h3")).to_contain_text(f"{flops / 1000:.0f} kFLOP")
    expect(workbench.locator("[data-figure=flops] .figure").last).to_have_text(
        f"{flops / 1000:.0f} kFLOP"
    )
    workbench.locator("[data-figure=peak_bytes] [data-stage=decompose]").click()
    expect(workbench.get_by_role("row", name="aten.linear.default")).to_have_text(
        re.compile("80−8")
    )


def test_no_label_is_printed_over_another(notebook):
    overlaps = """(canvas) => {
        const texts = [...canvas.querySelectorAll("svg text")];
        const places = texts.map((text) => text.getBoundingClientRect());
        const meet = (a, b) => Math.min(a.right, b.right) - Math.max(a.left, b.left) > 1
            && Math.min(a.bottom, b.bottom) - Math.max(a.top, b.top) > 0.3 * a.height;
        return texts.flatMap((text, i) => texts.slice(0, i)
            .filter((_, j) => meet(places[i], places[j]))
            .map((other) => [text.textContent, other.textContent]));
    }"""
    workbench = show(notebook, "clone_bug")
    workbench.get_by_label("Overlay").select_option("memory")
    for view in ("Neighbours", "Modules"):
        press(workbench, view)
        assert workbench.locator(".canvas").evaluate(overlaps) == []


def test_a_recording_is_one_workbench_with_a_chooser(notebook):
    workbench = show(notebook, "recording")
    chooser = workbench.get_by_label("Lowering")
    expect(chooser.locator("option")).to_have_text(["✓ clean", "✗ broken"])
    expect(chooser).to_have_value("1")
    expect(workbench).to_have_attribute("data-node", "view")
    chooser.select_option("0")
    expect(box(workbench, "sin")).to_be_visible()
    expect(workbench.locator(".chooser")).to_contain_text("verdict: remove_clones")
    notebook.python("low[1].skip('remove_clones')")
    expect(chooser.locator("option").last).to_have_text("✓ broken")
    assert (
        "ok: no error in 2 lowerings" in notebook.content().cells[0].outputs[-1].data["text/html"]
    )


def test_a_pass_from_a_cell_has_its_source_and_the_cells_name(notebook):
    workbench = notebook.show(
        "import workbench as wb\n"
        "def model(x): return x.sin()\n"
        "class ARatherLongNameForAPassThatSwapsSineForCosine:\n"
        "    def __call__(self, gm): list(gm.graph.nodes)[1].target = torch.ops.aten.cos.default\n"
        "wb.debug(model, torch.ones(2), [ARatherLongNameForAPassThatSwapsSineForCosine()])"
    )
    cell = f"Cell In[{notebook.content().cells[0].execution_count}]"
    expect(workbench.locator("[data-section=Source]")).to_contain_text(f"{cell}:2")
    name = workbench.locator(".pass-list .name").last
    assert name.evaluate("name => name.scrollWidth <= name.clientWidth")
    press(workbench, "Diff", "tab")
    press(workbench, "Pass source")
    expect(workbench.locator(".source")).to_contain_text(f"{cell}, line 3")
    expect(workbench.locator(".source pre")).to_contain_text("def __call__")


def test_a_step_shows_what_it_prints_and_an_interrupt_unlocks_the_controls(notebook):
    workbench = show(notebook, "slow")
    workbench.get_by_role("button", name="Step").click()
    expect(workbench.get_by_label("Printed")).to_have_text("working on 3 nodes")
    expect(row(workbench, "slow_and_loud").locator(".status")).to_have_text("running")
    row(workbench, "trace").click()
    expect(workbench).to_have_attribute("data-stage", "trace")
    expect(workbench.locator("div.body")).to_have_attribute("data-waiting", "")
    expect(workbench.locator(".canvas")).to_have_css("opacity", "0")
    notebook.command("notebook:interrupt-kernel")
    expect(settled(workbench).get_by_role("alert")).to_contain_text("Interrupted")
    press(workbench, "Run slow_and_loud", "checkbox")
    press(workbench, "Step")
    expect(row(workbench, "idle")).to_have_attribute("data-status", "unchanged")


def test_a_job_that_was_interrupted_can_be_started_again(notebook):
    workbench = show(notebook, "small_crash")
    notebook.python(
        "def interrupted(finding):\n    del low.fixes\n    raise KeyboardInterrupt\n"
        "low.fixes = interrupted"
    )
    press(workbench, "Find fixes")
    expect(workbench.get_by_role("alert")).to_contain_text("Interrupted")
    press(workbench, "Find fixes")
    expect(workbench.locator("[data-job=fixes] .card").first).to_contain_text("use reshape")


def test_jupyterlab_keeps_its_keys_to_run_and_save_and_we_keep_ours(notebook, lab):
    workbench = show(notebook, "small_crash")
    box(workbench, "view").click()
    for modifiers in ({"altKey": True}, {"altKey": True, "ctrlKey": True}):  # Option and AltGr.
        event = {"key": "[", "bubbles": True, "composed": True} | modifiers
        settled(workbench).locator(".canvas").dispatch_event("keydown", event)
    expect(workbench).to_have_attribute("data-stage", "trace")
    notebook.page.keyboard.press("5")
    expect(workbench).to_have_attribute("data-tab", "cost")
    notebook.page.keyboard.press("1")
    assert notebook.content().cells[0].cell_type == "code"

    with notebook.page.expect_request(
        lambda request: request.method == "PUT" and ".ipynb" in request.url
    ):
        notebook.page.keyboard.press("Control+s")
    count = notebook.content().cells[0].execution_count
    notebook.page.keyboard.press("Shift+Enter")
    expect(notebook.page.locator(".jp-InputPrompt").first).to_have_text(f"[{count + 1}]:")


def test_a_widget_that_starts_late_recovers(session):
    notebook, problems = session
    notebook.page.evaluate("""() => {
        const usual = URL.createObjectURL;
        URL.createObjectURL = (blob) => {
            URL.createObjectURL = usual;
            const delay = "await new Promise((done) => setTimeout(done, 2500));";
            return usual(new Blob([delay, blob], { type: blob.type }));
        };
    }""")
    notebook.run("low = subjects.small_crash(); low")
    expect(notebook.page.get_by_text("This is the static view")).to_be_visible()
    workbench = settled(notebook.page.locator(".aten-workbench-live"))
    press(workbench, "Undo")
    expect(workbench).to_have_attribute("data-outcome", "incomplete")
    expect(notebook.show("low")).to_have_attribute("data-stage", "decompose")
    assert problems and all("Failed to initialize model" in problem for problem in problems)
    problems.clear()


def expect_markup_as_text(workbench):
    expect(workbench.locator(".banner")).to_contain_text(subjects.HOSTILE)
    expect(workbench.locator(".pass-list .name").last).to_have_text(subjects.HOSTILE)
    expect(workbench.locator(".module text")).to_contain_text(subjects.HOSTILE[:30])
    workbench.locator(".box.node").first.click()
    expect(workbench.locator(".quote")).to_have_text(subjects.HOSTILE)
    press(workbench, "Nodes", "tab")
    expect(workbench.locator(".rows-body .cell-module").nth(1)).to_have_text(subjects.HOSTILE)
    expect(workbench.locator("img, script")).to_have_count(0)


def test_markup_in_names_is_text(notebook):
    expect_markup_as_text(show(notebook, "hostile"))


def test_the_verdict_and_picture_outlive_the_kernel(notebook, lab, page, tmp_path):
    def expect_static_view():
        expect(page.locator(".aten-workbench")).to_contain_text("dims 2 and 3 cannot merge")
        picture = page.get_by_alt_text("The graph around view_9")
        expect(picture).to_be_visible()
        assert picture.evaluate("image => image.decode().then(() => image.naturalWidth)") > 100

    workbench = show(notebook, "loaded")
    notebook.python("low.step()")
    press(workbench, "Step")
    content = notebook.content()
    converted, _ = HTMLExporter(template_name="basic").from_notebook_node(content)
    (tmp_path / "converted.html").write_text(converted, encoding="utf-8")
    page.goto((tmp_path / "converted.html").as_uri())
    expect_static_view()
    reopened = lab.open(page, content, trusted=True)
    expect_static_view()
    expect(page.get_by_text("Error displaying widget")).to_be_attached()
    expect(page.get_by_text("Error displaying widget")).to_be_hidden()
    assert reopened.content().cells[0].outputs[-1].data["text/plain"].startswith("error[crash]")


def test_the_saved_view_follows_after_a_reload_and_a_restart_is_announced(notebook):
    """This test comes after all others that use the kernel."""
    show(notebook, "small_crash")
    notebook.command("docmanager:save")
    notebook.page.reload()
    notebook.wait_for_kernel()
    press(settled(notebook.page.locator(".aten-workbench-live")), "Run remove_clones", "checkbox")
    static = notebook.page.locator(".aten-workbench")
    expect(static).to_contain_text("switched off")
    assert "switched off" in notebook.content().cells[0].outputs[-1].data["text/plain"]

    notebook.page.evaluate("jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    expect(notebook.page.get_by_text("The kernel that made this workbench is gone")).to_be_visible()
    expect(notebook.page.locator(".aten-workbench-live")).to_have_count(0)
    expect(static).to_be_visible()


def open_file(page, lowering, folder):
    page.goto(lowering.to_html(folder / "report.html").as_uri())
    return settled(page.locator(".aten-workbench-live"))


def test_the_html_file_works_alone(page, broken, tmp_path):
    workbench = open_file(page, broken, tmp_path)
    expect_the_clone_bug(workbench)
    expect(workbench.get_by_role("button", name="Step")).to_have_count(0)
    for stage in broken.stages[:-1]:
        row(workbench, stage.name).click()
        expect(workbench).to_have_attribute("data-stage", stage.name)
        expect(settled(workbench).locator(".box.selected")).to_be_visible()
    row(workbench, "fold_views").click()  # It removes the selected node.
    expect(box(workbench, "/layers.1")).to_have_attribute("data-fault", "error")
    press(workbench, "Diff", "tab")
    press(workbench, "Side by side")
    expect(workbench.locator("[data-side=before] [data-change=removed]")).to_contain_text("view")
    press(workbench, "Graph", "tab")
    press(workbench, "Modules")
    box(workbench, "/layers.1").click()
    expect(box(workbench, "/layers.1.attention")).to_have_count(1)
    workbench.get_by_label("Search nodes").fill("gelu_1")
    workbench.get_by_label("Search nodes").press("Enter")
    expect(workbench.locator(".message")).to_contain_text("does not hold that view")
    expect(workbench.locator(".row[aria-selected=true]")).to_contain_text("gelu_1 = ")
    expect(workbench.locator(".inspector .histogram")).to_be_visible()
    press(workbench, "Modules")
    box(workbench, "/layers.0").click()
    expect(box(workbench, "/layers.0.attention")).to_have_count(1)
    page.emulate_media(color_scheme="dark")
    expect(workbench).to_have_attribute("data-theme", "dark")


def test_the_html_file_holds_the_run_on_a_findings_probe(page, tmp_path):
    workbench = open_file(page, subjects.hidden_by_the_example(), tmp_path)
    expect(row(workbench, "abs_to_relu")).to_contain_text("Δ 1")
    workbench.get_by_label("Input").select_option(label="the example")
    expect(row(workbench, "abs_to_relu")).to_contain_text("Δ 0")
    press(workbench, "Run on this input")
    expect(row(workbench, "abs_to_relu")).to_contain_text("Δ 1")
    expect(workbench.locator(".error-map")).to_be_visible()


def test_search_tells_dtypes_and_changes_apart_and_knows_origins(page, tmp_path):
    workbench = open_file(page, subjects.mixed(), tmp_path)
    search, found = workbench.get_by_label("Search nodes"), workbench.get_by_role("listbox")
    for query, names in {
        "add": ["add"],
        "float16 aten": ["_to_copy", "add"],
        "torch.bfloat16 aten": ["_to_copy_1"],
        "torch.bool aten": ["gt"],
        "conv2d": ["convolution"],
    }.items():
        search.fill(query)
        expect(found.locator("b")).to_have_text(names)


def test_replay_takes_one_rewrite_at_a_time_and_keeps_it_in_sight(page, tmp_path):
    workbench = open_file(page, subjects.two_rewrites_with_one_user(), tmp_path)
    press(workbench, "Diff", "tab")
    press(workbench, "Replay")
    for number, name in enumerate(["mul", "mul_1", "mul_2"], 1):
        expect(workbench.locator(".player")).to_contain_text(f"rewrite {number} of 3")
        removed = workbench.locator(".box[data-change=removed]")
        expect(removed).to_have_attribute("data-id", f"-{name}")
        expect(workbench.get_by_label("Legend")).to_contain_text("− removed")
        canvas = workbench.locator(".canvas")
        assert abs(middle(removed)[0] - middle(canvas)[0]) < canvas.bounding_box()["width"] / 3
        if number < 3:
            press(workbench, "Next rewrite")


def test_many_idle_passes_are_hidden_and_a_tall_graph_is_not_shrunk(page, tmp_path):
    workbench = open_file(page, subjects.many_idle(), tmp_path)
    expect(workbench.locator(".pass-list .name")).to_have_text(["trace", "idle#12"])
    expect(workbench.locator(".hidden-count")).to_have_text("11 unchanged passes hidden")
    workbench = open_file(page, subjects.chain(18, with_modules=False), tmp_path)
    assert workbench.locator(".box .title").first.bounding_box()["height"] >= 11


def test_markup_in_the_html_file_is_text(page, tmp_path):
    expect_markup_as_text(open_file(page, subjects.hostile(), tmp_path))
