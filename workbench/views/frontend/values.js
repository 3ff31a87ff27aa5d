// Pictures of a tensor's numbers: their spread, and where they differ from the earlier ones.
import { h, svg } from "./dom.js";
import * as format from "./format.js";

export function pairs(entries) {
  return h(
    "dl",
    {},
    entries.filter(Boolean).map(([term, ...value]) => [h("dt", {}, term), h("dd", {}, value)]),
  );
}

export function statistics(figures) {
  const { index, complex, count, nan, inf, min, max, mean, std, histogram = [] } = figures;
  const tallest = Math.max(...histogram);
  const bar = (value, index) => {
    const height = value ? Math.max(1, (40 * value) / tallest) : 0;
    return svg(
      "rect",
      { x: index + 0.06, y: 40 - height, width: 0.88, height },
      svg("title", {}, format.count(value)),
    );
  };
  const box = {
    class: "histogram",
    viewBox: `0 0 ${histogram.length} 40`,
    preserveAspectRatio: "none",
  };
  const ends = [min, max].map((end) => h("span", {}, end));
  return [
    index && h("div.code.element", {}, `element ${index}`),
    complex && h("p.muted.small", {}, "Real and imaginary parts together."),
    nan + inf > 0 && min !== undefined && h("p.muted.small", {}, "Of the finite elements."),
    histogram.length > 0 && [
      svg("svg", { ...box, role: "img", "aria-label": "Histogram" }, histogram.map(bar)),
      h("div.ends", {}, ends),
    ],
    pairs([
      min !== undefined && (histogram.length ? ["mean", `${mean}, std ${std}`] : ["all", min]),
      [
        "count",
        format.count(count),
        nan > 0 && h("b.bad", {}, `, ${format.count(nan)} NaN`),
        inf > 0 && h("b", {}, `, ${format.count(inf)} infinite`),
      ],
    ]),
  ];
}

export function errorMap({ largest, where, old, new: now, count, total, shape, grid, dims }) {
  const cells = grid.flatMap((row, y) =>
    [...row].map(
      (digit, x) =>
        digit > 0 &&
        svg("rect", { x, y, width: 1, height: 1, opacity: 0.15 + 0.75 * (digit / 9) ** 2 }),
    ),
  );
  const box = {
    class: "error-map",
    viewBox: `0 0 ${grid[0].length} ${grid.length}`,
    preserveAspectRatio: "none",
    height: Math.max(14, 7 * grid.length),
    role: "img",
    "aria-label": "Where the values differ",
  };
  const extent = ([first, last, many], dim) =>
    many < shape[dim] && [
      `dim ${dim}`,
      first === last
        ? `only index ${first}`
        : `${many} of ${shape[dim]} indices, from ${first} to ${last}`,
    ];
  return [
    svg("svg", box, cells),
    h(
      "p.muted.small",
      {},
      "Across: the last dim. Down: all others. Stronger colour is larger error.",
    ),
    pairs([
      ["differ", `${format.count(count)} of ${format.count(total)}`],
      ["worst", `${format.error(largest)} at [${where.join(", ")}]`],
      ["there", `${old} → ${now}`],
      ...dims.map(extent),
    ]),
  ];
}
