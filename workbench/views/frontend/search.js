// Finding a node of the shown stage by name, op, module, shape or source, also in folded modules.
import { fill, h, onKeys, scrollWithin } from "./dom.js";
import { matching } from "./query.js";
import { nodesOf } from "./rows.js";

const PAGE = 50; // Results are put in the list as it is scrolled.

export function createSearch(store) {
  let found = [];
  let [at, listed] = [0, PAGE];
  const results = h("div.results", {
    role: "listbox",
    hidden: true,
    onmousedown: (event) => event.preventDefault(), // A blur would close the list.
    onscroll() {
      const isNearEnd = results.scrollHeight - results.scrollTop < 2 * results.clientHeight;
      if (!isNearEnd || listed >= found.length) return;
      listed += PAGE;
      draw();
    },
  });
  const input = h("input", {
    type: "search",
    placeholder: "Search nodes  /",
    "aria-label": "Search nodes",
    oninput: search,
    onfocus: search,
    onblur: close,
    onkeydown: onKeys({
      ArrowDown: () => highlight(at + 1),
      ArrowUp: () => highlight(at - 1),
      PageDown: () => highlight(at + 10),
      PageUp: () => highlight(at - 10),
      Enter: () => searching.then(() => choose(found[at])),
      Escape: close,
    }),
  });
  let searching = Promise.resolve();

  function search() {
    const all = nodesOf(store, store.state.stage).catch(() => []);
    searching = store.track(
      all.then((nodes) => {
        const query = input.value.trim();
        found = query ? matching(nodes, query).sort((a, b) => a.rank - b.rank) : [];
        listed = PAGE;
        results.hidden = !query || !input.matches(":focus");
        highlight(0);
      }),
    );
  }

  function highlight(index) {
    at = Math.max(0, Math.min(found.length - 1, index));
    listed = Math.max(listed, at + PAGE / 2);
    draw();
    scrollWithin(results, results.querySelector("[aria-selected=true]"));
  }

  function draw() {
    const option = (node, position) =>
      h(
        "div",
        { role: "option", "aria-selected": String(position === at), onclick: () => choose(node) },
        h("b", {}, node.name),
        h("span", {}, node.op),
        h("span.muted", {}, node.type, " ", node.module),
      );
    const tally = found.length === 1 ? "1 node matches." : `${found.length} nodes match.`;
    fill(
      results,
      h("p.muted", {}, found.length ? tally : "No node matches."),
      found.slice(0, listed).map(option),
    );
  }

  function choose(node) {
    if (!node) return;
    close();
    store.show(node.name, store.state.tab === "diff" ? { tab: "graph" } : {});
  }

  function close() {
    results.hidden = true;
  }

  return { element: h("div.search", {}, input, results), focus: () => input.focus() };
}
