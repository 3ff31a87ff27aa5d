// The user's functions under torch.compile, with their graphs, breaks and recompiles marked.
import { h } from "./dom.js";

export function createSourceTab(store) {
  function onclick(event) {
    const chip = event.target.closest("[data-position]");
    if (!chip) return;
    event.preventDefault();
    store.set({ tab: "graph" });
    store.act("choose", { position: Number(chip.dataset.position) });
  }
  const body = h("div", { tabindex: 0, onclick, style: "flex: 1; min-height: 0; overflow: auto" });
  body.innerHTML = store.overview.chooser.source; // Python has escaped all text in it.
  return { element: h("div.tab", {}, body), update() {} };
}
