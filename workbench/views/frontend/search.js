// Finding a node of the shown stage by name, op, module or shape, even inside a folded module.
import { fill, h, onKeys } from "./dom.js";
import { matching, nodesOf } from "./rows.js";

const MOST_RESULTS = 10;

export function createSearch(store) {
  let found = [];
  let at = 0;
  const results = h("div.results", { role: "listbox", hidden: true });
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
      Enter: () => searching.then(() => choose(found[at])),
      Escape: close,
    }),
  });
  let searching = Promise.resolve();

  function search() {
    const listed = nodesOf(store, store.state.stage).catch(() => []);
    searching = store.track(
      listed.then((nodes) => {
        const query = input.value.trim();
        const rank = ({ name }) => (name === query ? 0 : name.startsWith(query) ? 1 : 2);
        found = query ? matching(nodes, query).sort((a, b) => rank(a) - rank(b)) : [];
        results.hidden = !query || !input.matches(":focus");
        highlight(0);
      }),
    );
  }

  function highlight(index) {
    const shown = found.slice(0, MOST_RESULTS);
    at = Math.max(0, Math.min(shown.length - 1, index));
    const option = (node, position) => {
      // A click would come after the blur that closes the list.
      const onmousedown = (event) => {
        event.preventDefault();
        choose(node);
      };
      const properties = { role: "option", "aria-selected": String(position === at), onmousedown };
      return h(
        "div",
        properties,
        h("b", {}, node.name),
        h("span", {}, node.op),
        h("span.muted", {}, node.module),
      );
    };
    const rest = found.length - shown.length;
    fill(
      results,
      shown.map(option),
      rest > 0 && h("p.muted", {}, `and ${rest} more`),
      !found.length && h("p.muted", {}, "No node matches."),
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
