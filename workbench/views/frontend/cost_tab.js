// FLOPs, peak memory and time across the stages, and one stage's operators before and after its pass.
import { breakable, fill, h, message, prose } from "./dom.js";
import * as format from "./format.js";

const FIGURES = [
  ["flops", "FLOPs", format.flops],
  ["peak_bytes", "Peak memory", format.bytes],
  ["seconds", "Time", format.seconds],
];
const MOST_STAGES = 8; // Of more, only those that change a figure get a bar.

export function createCostTab(store) {
  const [plots, operators] = [h("div"), h("section")];
  const element = h("div.tab", {}, h("div.costs", { tabindex: 0 }, plots, operators));

  function plot([key, title, show]) {
    const { stages } = store.overview;
    const { stage: now } = store.state;
    const text = (stage) => (stage[key] === null ? "unknown" : show(stage[key]));
    const top = Math.max(Number.MIN_VALUE, ...stages.map((stage) => stage[key]));
    const bar = (stage, index) => {
      const before = stages[index - 1]?.[key];
      if (stages.length > MOST_STAGES && index !== now && stage[key] === before) return null;
      const properties = {
        "data-stage": stage.name,
        "data-doubles": stage[key] > 2 * (before ?? Infinity),
        "aria-current": index === now && "true",
        onclick: () => store.goTo(index),
      };
      return h(
        "div.cost-bar",
        properties,
        h("span", {}, breakable(`${index} ${stage.name}`)),
        h("div", {}, h("div.value", { style: `width: ${(100 * stage[key]) / top}%` })),
        h("span.figure", {}, text(stage)),
      );
    };
    const change = now > 0 ? [text(stages[now - 1]), " → ", text(stages[now])] : text(stages[0]);
    return h(
      "section",
      { "data-figure": key },
      h("h3", {}, title, h("span.code", {}, change)),
      stages.map(bar),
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

  const load = store.loader(
    drawOperators,
    (error) => fill(operators, message(error.message)),
    operators,
  );

  const isKnown = ([key]) => key !== "seconds" || store.overview.stages.some((each) => each[key]);

  function update() {
    const { stage } = store.state;
    load(stage, () => {
      fill(plots, FIGURES.filter(isKnown).map(plot));
      return store.ask("operators", { stage });
    });
  }

  return { element, update };
}
