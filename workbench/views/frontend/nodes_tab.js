// A stage's nodes as a table to sort and filter, under the plot of their error.
import { button, fill, h, menu, refill } from "./dom.js";
import * as format from "./format.js";
import { createPlot } from "./plot.js";
import { matching } from "./query.js";
import { createRows, nodesOf } from "./rows.js";

const COLUMNS = {
  position: "#",
  name: "Node",
  op: "Op",
  type: "Type",
  error: "Error",
  range: "Max abs",
  time: "Time",
  memory: "Memory",
  flops: "FLOPs",
  strides: "Strides",
  order: "Dim order",
  module: "Module",
  source: "Source",
};
const collator = new Intl.Collator("en", { numeric: true });

export function createNodesTab(store) {
  let nodes = [];
  let order = { column: "position", sign: 1 };
  const head = h("div.row.head", { role: "row" });
  const rows = createRows(
    store,
    "Nodes",
    (node) => Object.keys(COLUMNS).map((column) => cell(node, column)),
    head,
  );
  const plot = createPlot(store);
  const filter = h("input", {
    type: "search",
    placeholder: "Filter nodes",
    "aria-label": "Filter nodes",
    oninput: () => draw(null),
  });
  const [tally, against] = [h("span.muted"), h("div.tools")];
  const element = h(
    "div.tab.nodes",
    {},
    h("div.bar", {}, filter, tally, against),
    plot.element,
    rows.element,
  );

  function cell(node, column) {
    const value = node[column];
    const measure = format.MEASURES[column];
    let text = value === undefined ? "" : measure ? measure(value) : String(value);
    if (column === "name")
      text = `${node.raises ? "✗" : (format.SIGNS[node.change] ?? " ")} ${text}`;
    const noncontiguous = column === "strides" && node.noncontiguous;
    const title = noncontiguous ? `${text}, not contiguous` : text;
    return h(
      `span.${noncontiguous ? "caution" : `cell-${column}`}`,
      { role: "gridcell", title },
      noncontiguous && "↯ ",
      text,
    );
  }

  function sortBy(column) {
    const first = column in format.MEASURES ? -1 : 1;
    order = { column, sign: order.column === column ? -order.sign : first };
    if (column === "time") store.set({ timed: true });
    draw(null);
  }

  function compare(first, second) {
    const [a, b] = [first[order.column], second[order.column]];
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return order.sign * (typeof a === "number" ? a - b : collator.compare(a, b));
  }

  function heading([column, title]) {
    const direction = order.column === column && (order.sign > 0 ? "ascending" : "descending");
    const arrow = { ascending: " ↑", descending: " ↓" }[direction] ?? "";
    const waits = column === "time" && !store.state.timed; // Sorting by it asks for the run.
    const sorter = button(waits ? "Time it" : title + arrow, () => sortBy(column), {
      "data-key": column,
    });
    return h(`span.cell-${column}`, { role: "columnheader", "aria-sort": direction }, sorter);
  }

  function draw(at) {
    const found = matching(nodes, filter.value).sort(compare);
    refill(head, Object.entries(COLUMNS).map(heading));
    fill(tally, `${format.count(found.length)} of ${format.count(nodes.length)}`);
    rows.show(found, at);
  }

  async function fetchNodes(stage, base) {
    const [plain, error, time, memory, flops, range] = await Promise.all([
      nodesOf(store, stage),
      store.ask("measure", { stage, kind: "error", base }),
      store.state.timed ? store.ask("measure", { stage, kind: "time" }) : {},
      store.ask("measure", { stage, kind: "memory" }),
      store.ask("measure", { stage, kind: "flops" }),
      store.ask("measure", { stage, kind: "range" }),
    ]);
    const of = (values, { name }) => (Object.hasOwn(values, name) ? values[name] : undefined);
    return plain.map((node) => ({
      ...node,
      error: of(error, node),
      time: of(time, node),
      memory: of(memory, node),
      flops: of(flops, node),
      range: of(range, node),
    }));
  }

  const load = store.loader(
    (found) => {
      const { stage, base } = store.state;
      nodes = found;
      plot.show(nodes, store.overview.stages[base ?? stage - 1]?.name);
      draw();
    },
    (error) => {
      nodes = [];
      plot.fail(error.message);
      draw();
    },
    element,
    () => store.state.base,
  );

  function update() {
    const { stage, base } = store.state;
    const stages = store.overview.stages.map(({ name }, index) => [index, name]);
    const from = base ?? Math.max(0, stage - 1); // The Diff tab may have chosen any stage.
    const others = stages.filter(([index]) => index !== stage || index === from);
    const choose = (value) =>
      store.set({ base: Number(value) === stage - 1 ? null : Number(value) });
    refill(
      against,
      stages.length > 1 && [
        "Error against",
        menu("Error against", others, from, choose, !store.live),
      ],
    );
    load([stage, base, store.state.timed], () => fetchNodes(stage, base));
    rows.update();
    plot.update();
  }

  return { element, update };
}
