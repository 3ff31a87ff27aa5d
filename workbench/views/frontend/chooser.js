// The choice among the lowerings of a recording, and among the inputs of one lowering.
import { h, menu, prose, refill } from "./dom.js";
import { OUTCOMES } from "./format.js";

export function createChooser(store) {
  const element = h("div.bar.chooser");
  let drawn = null;

  function lowerings({ rows, chosen, closing, outcome }) {
    const options = rows.map(([title, own], i) => [i, `${OUTCOMES[own]} ${title}`]);
    const choose = (value) => store.act("choose", { position: Number(value) });
    const [whole, ...notes] = closing.toReversed().map(prose);
    const summary = h("summary", {}, whole, ` · ${notes.length} note${notes.length > 1 ? "s" : ""}`);
    const lines = notes.map((note) => h("p.note", {}, note));
    const properties = { "data-outcome": outcome, open: outcome === "incomplete" };
    return [
      menu("Lowering", options, chosen, choose),
      notes.length
        ? h("details.whole", properties, summary, lines)
        : h("span.whole", { "data-outcome": outcome }, whole),
    ];
  }

  function inputMenu(inputs, input) {
    const options = [["", "the example"], ...inputs.entries()];
    const choose = (value) => store.act("view", value ? { input: Number(value) } : {});
    return h("label.tools", {}, "Input", menu("Input", options, input ?? "", choose));
  }

  function update() {
    const { chooser, inputs, input } = store.overview;
    const key = JSON.stringify([store.overview.revision, store.state.running]);
    if (key === drawn) return;
    drawn = key;
    element.hidden = !chooser && !inputs.length;
    refill(element, chooser && lowerings(chooser), inputs.length > 0 && inputMenu(inputs, input));
  }

  return { element, update };
}
