// A stage's nodes as a list of any length. Only the rows in sight are in the page.
import { fill, h, onKeys } from "./dom.js";

const [HEIGHT, SPARE] = [22, 8];

export async function nodesOf(store, stage) {
  const table = await store.ask("table", { stage });
  table.nodes ??= table.rows.map((row, position) => ({
    position,
    ...Object.fromEntries(table.columns.map((column, index) => [column, row[index]])),
  }));
  return table.nodes;
}

export function createRows(store, label, cellsOf, head = null) {
  let nodes = [];
  let marked = null;
  const body = h("div.rows-body");
  const keys = onKeys({ ArrowUp: () => step(-1), ArrowDown: () => step(1) });
  const element = h(
    "div.rows",
    { tabindex: 0, role: "grid", "aria-label": label, onscroll: draw, onkeydown: keys },
    head,
    body,
  );
  new ResizeObserver(draw).observe(element);

  const indexOf = (name) => nodes.findIndex((node) => node.name === name);

  function step(by) {
    const node = nodes[indexOf(store.state.node) + by];
    if (node) store.show(node.name);
  }

  function draw() {
    const first = Math.max(0, Math.floor(element.scrollTop / HEIGHT) - SPARE);
    const count = Math.ceil(element.clientHeight / HEIGHT) + 2 * SPARE;
    const rowOf = (node) =>
      h(
        "div.row",
        {
          role: "row",
          "data-name": node.name,
          "data-change": node.change,
          "data-raises": node.raises,
          "aria-selected": String(node.name === store.state.node),
          onclick: () => store.show(node.name),
        },
        cellsOf(node),
      );
    body.style.height = `${nodes.length * HEIGHT}px`;
    body.style.paddingTop = `${first * HEIGHT}px`;
    fill(body, nodes.slice(first, first + count).map(rowOf));
  }

  function scrollTo(name) {
    const top = indexOf(name) * HEIGHT;
    const room = element.clientHeight - HEIGHT - (head?.offsetHeight ?? 0);
    if (top >= 0 && (top < element.scrollTop || top > element.scrollTop + room))
      element.scrollTop = top - room / 2;
    draw();
  }

  return {
    element,
    redraw: draw,
    show(next, at = store.state.node) {
      nodes = next;
      draw();
      if (at === null) element.scrollTop = 0;
      scrollTo(at);
    },
    /** A list that was out of the page has lost its place, so it also goes back to the selection. */
    update() {
      if (marked !== store.state.node || !element.scrollTop) scrollTo(store.state.node);
      marked = store.state.node;
    },
  };
}
