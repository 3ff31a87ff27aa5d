// FLOPs and peak memory across the stages, and one stage's operators before and after its pass.
import { breakable, fill, h, message, prose, svg } from "./dom.js";
import * as format from "./format.js";

const FIGURES = [
  ["flops", "FLOPs", format.flops],
  ["peak_bytes", "Peak memory", format.bytes],
];
const HEIGHT = 64;

export function createCostTab(store) {
  const [plots, operators] = [h("div"), h("section")];
  const element = h("div.tab", {}, h("div.costs", { tabindex: 0 }, plots, operators));

  function plot([key, title, show]) {
    const { stages } = store.overview;
    const { stage: now } = store.state;
    const text = (stage) => (stage[key] === null ? "unknown" : show(stage[key]));
    const top = Math.max(1, ...stages.map((stage) => stage[key]));
    const bar = (stage, index) => {
      const height = stage[key] === null ? 0 : Math.max(1.5, (HEIGHT * stage[key]) / top);
      const before = stages[index - 1]?.[key] ?? Infinity;
      return svg(
        "g",
        {
          "data-stage": stage.name,
          "data-doubles": stage[key] > 2 * before,
          "aria-current": index === now && "true",
          onclick: () => store.goTo(index),
        },
        svg("title", {}, `${stage.name}: ${text(stage)}`),
        svg("rect", { class: "slot", x: index, width: 1, height: HEIGHT }),
        svg("rect", { class: "value", x: index + 0.15, y: HEIGHT - height, width: 0.7, height }),
      );
    };
    const change = now > 0 ? [text(stages[now - 1]), " → ", text(stages[now])] : text(stages[0]);
    const box = { viewBox: `0 0 ${stages.length} ${HEIGHT}`, preserveAspectRatio: "none" };
    const labels = stages.length <= 6 ? stages : [stages[0], stages.at(-1)];
    return h(
      "section",
      { "data-figure": key },
      h(
        "h3",
        {},
        title,
        h("span.code", {}, change),
        h("span.muted.small", {}, `most: ${show(top)}`),
      ),
      svg("svg", { ...box, height: HEIGHT, role: "img", "aria-label": title }, stages.map(bar)),
      h(
        stages.length <= 6 ? "div.ends.each" : "div.ends",
        {},
        labels.map(({ name }) => h("span", {}, breakable(name))),
      ),
    );
  }

  function drawOperators({ rows }) {
    const { stage } = store.state;
    const total = (column) => rows.reduce((sum, row) => sum + row[column], 0);
    const line = ([op, before, after, by]) =>
      h(
        "tr",
        { "data-change": by > 0 ? "added" : by < 0 && "removed" },
        h("td", {}, op),
        stage > 0 && h("td", {}, format.count(before)),
        h("td", {}, format.count(after)),
        stage > 0 && h("td", {}, by !== 0 && `${by > 0 ? "+" : "−"}${Math.abs(by)}`),
      );
    const heads = stage > 0 ? ["", "before", "after", "change"] : ["", "calls"];
    fill(
      operators,
      h("h3", {}, prose(`Operators in \`${store.stage.name}\``)),
      h(
        "table",
        {},
        h(
          "tr",
          {},
          heads.map((head) => h("th", {}, head)),
        ),
        [["all", total(1), total(2), total(3)], ...rows].map(line),
      ),
    );
  }

  const load = store.loader(drawOperators, (error) => fill(operators, message(error.message)));

  function update() {
    const { stage } = store.state;
    load(stage, () => {
      fill(plots, FIGURES.map(plot));
      return store.ask("operators", { stage });
    });
  }

  return { element, update };
}
