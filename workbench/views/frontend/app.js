// The frame: the banner, the pass list, the tabs and the inspector.
import { createBanner } from "./banner.js";
import { createChooser } from "./chooser.js";
import { createCodeTab } from "./code_tab.js";
import { createCostTab } from "./cost_tab.js";
import { createDiffTab } from "./diff_tab.js";
import { button, fill, h, onKeys, refill } from "./dom.js";
import { createFixTab } from "./fix_tab.js";
import { createGraphTab } from "./graph_tab.js";
import { createInspector } from "./inspector.js";
import { createNodesTab } from "./nodes_tab.js";
import { createPasses } from "./passes.js";
import { createSearch } from "./search.js";
import { createSourceTab } from "./source_tab.js";
import { Store } from "./store.js";
import costStyle from "./cost.css";
import fixStyle from "./fix.css";
import frameStyle from "./frame.css";
import graphStyle from "./graph.css";
import panelStyle from "./panels.css";

const TITLES = {
  graph: "Graph",
  diff: "Diff",
  code: "Code",
  nodes: "Nodes",
  cost: "Cost",
  fix: "Fix",
  source: "Source",
};

export function mount(parent, source, overview, selection) {
  const host = h("div.aten-workbench-live", { "data-workbench": "live" });
  const store = new Store(source, overview, (busy) => (host.dataset.busy = busy));
  const tabs = {
    graph: createGraphTab(store),
    diff: createDiffTab(store),
    code: createCodeTab(store),
    nodes: createNodesTab(store),
    cost: createCostTab(store),
    ...(source.live && { fix: createFixTab(store) }),
    ...(overview.chooser?.source && { source: createSourceTab(store) }),
  };
  const [chooser, banner, passes, search, inspector] = [
    createChooser(store),
    createBanner(store),
    createPasses(store),
    createSearch(store),
    createInspector(store, Object.keys(tabs).length),
  ];
  const tabList = h("div.tabs", { role: "tablist" });
  const page = h("div.page", { role: "tabpanel" });
  const shortcuts = onKeys({
    "[": () => passes.moveBy(-1),
    "]": () => passes.moveBy(1),
    "/": () => search.focus(),
    ...Object.fromEntries(Object.keys(tabs).map((tab, i) => [i + 1, () => store.set({ tab })])),
  });
  const onkeydown = (event) =>
    event.target.matches("input[type=search], select") || shortcuts(event);
  const unfold = button("Inspector", () => store.set({ inspects: !store.state.inspects }), {
    class: "unfold",
  });
  const centre = h("main", {}, h("div.bar.top", {}, tabList, search.element, unfold), page);
  const frame = h(
    source.live ? "div.frame" : "div.frame.whole-page",
    { tabindex: -1, onkeydown },
    chooser.element,
    h("div.panels", {}, passes.element, banner.element, centre, inspector.element),
  );
  fill(
    host.attachShadow({ mode: "open" }),
    h("style", {}, frameStyle, graphStyle, panelStyle, fixStyle, costStyle),
    frame,
  );
  parent.append(host);

  store.subscribe(() => {
    const { tab, node } = store.state;
    Object.assign(host.dataset, { stage: store.stage.name, node: node ?? "", tab });
    host.dataset.outcome = store.overview.outcome;
    unfold.setAttribute("aria-pressed", store.state.inspects);
    frame.toggleAttribute("data-inspects", store.state.inspects);
    const tabButton = (name) =>
      button(TITLES[name], () => store.set({ tab: name }), {
        role: "tab",
        "aria-selected": String(name === tab),
      });
    refill(tabList, Object.keys(tabs).map(tabButton));
    if (page.firstChild !== tabs[tab].element) {
      const hadFocus = page.contains(host.shadowRoot.activeElement);
      fill(page, tabs[tab].element);
      if (hadFocus) frame.focus({ preventScroll: true });
    }
    for (const panel of [chooser, banner, passes, tabs[tab], inspector]) panel.update();
  });
  store.open(selection);

  const life = new AbortController();
  followTheme(host, life.signal);
  shareKeys(host, life.signal);
  return {
    setOverview: (next, selected) => store.setOverview(next, selected),
    setSelection: (next) => store.setSelection(next),
    dispose: () => life.abort(),
  };
}

/** JupyterLab would take `1` or `d d` for its own commands. It keeps those that run and save. */
function shareKeys(host, signal) {
  function decide(event) {
    const [target] = event.composedPath();
    const isCommand = (event.ctrlKey || event.metaKey) && !event.altKey; // Ctrl+Alt is AltGr.
    const runs = event.key === "Enter" && (isCommand || event.shiftKey || event.altKey);
    const edits = target.matches?.("input[type=search]") && event.key !== "s";
    if (runs || (isCommand && !edits)) host.removeAttribute("data-lm-suppress-shortcuts");
    else host.setAttribute("data-lm-suppress-shortcuts", "true");
  }
  window.addEventListener("keydown", decide, { capture: true, signal });
}

/** Follow JupyterLab's or VS Code's theme, and elsewhere the system's. */
function followTheme(host, signal) {
  const system = matchMedia("(prefers-color-scheme: dark)");
  function apply() {
    const { jpThemeLight, vscodeThemeKind } = document.body.dataset;
    const named = jpThemeLight ? jpThemeLight === "false" : vscodeThemeKind?.includes("dark");
    host.dataset.theme = (named ?? system.matches) ? "dark" : "light";
  }
  const observer = new MutationObserver(apply);
  observer.observe(document.body, { attributes: true });
  system.addEventListener("change", apply, { signal });
  signal.addEventListener("abort", () => observer.disconnect());
  apply();
}
