// A stage as lines of code.
import { codeCells } from "./code.js";
import { fill, h, message } from "./dom.js";
import { createRows, nodesOf } from "./rows.js";

export function createCodeTab(store) {
  const rows = createRows(store, "Code", codeCells);
  const element = h("div.tab");
  const load = store.loader(
    (nodes) => {
      if (!rows.element.parentNode) fill(element, rows.element);
      rows.show(nodes);
    },
    (error) => fill(element, message(error.message)),
    element,
  );

  function update() {
    const { stage } = store.state;
    load(stage, () => nodesOf(store, stage));
    rows.update();
  }

  return { element, update };
}
