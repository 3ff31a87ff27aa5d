// A scene as SVG elements. The kernel has chosen the text and Graphviz the places.
import { h, svg } from "./dom.js";
import { FLOAT16_MAX, MEASURES, OUTCOMES, SIGNS } from "./format.js";

const LINE = 13;

export function drawScene({ frames, edges, boxes }) {
  const outermostFirst = frames.toSorted((a, b) => b.w * b.h - a.w * a.h);
  return [
    outermostFirst.map(drawFrame),
    edges.map(drawEdge),
    frames.map(drawTitle),
    boxes.map(drawBox),
  ];
}

/** What the marks in a scene mean. It lists only those that are there. */
export function drawLegend({ boxes, edges }) {
  const has = (key, value) => boxes.some((box) => box[key] === value);
  const hasGroupOf = (sign) => boxes.some((box) => box.kind === "group" && box.lines[1].includes(sign));
  return [
    has("fault", "error") && h("span.bad", {}, `${OUTCOMES.error} error`),
    has("fault", "warning") && h("span.caution", {}, `${OUTCOMES.warning} warning`),
    Object.entries(SIGNS).map(
      ([change, sign]) =>
        (has("change", change) || hasGroupOf(sign)) && h(`span.${change}`, {}, `${sign} ${change}`),
    ),
    edges.some((edge) => edge.gone) && h("span.muted", {}, "╌ edge removed"),
    edges.some((edge) => edge.noncontiguous) && h("span.caution", {}, "━ not contiguous"),
  ];
}

function drawFrame({ x, y, w, h }) {
  return svg("g", { class: "module" }, svg("rect", { x, y, width: w, height: h, rx: 8 }));
}

/** Over the edges, which may cross it. */
function drawTitle({ id, title, x, y, w }) {
  return svg(
    "g",
    { class: "module", transform: `translate(${x} ${y})` },
    svg(
      "g",
      { "data-frame": id },
      svg("title", {}, "Fold"),
      svg("rect", { width: w, height: 24, rx: 8 }),
      svg("text", { x: 10, y: 16 }, `▾ ${title}`),
    ),
  );
}

function arrowhead([x, y], [tipX, tipY]) {
  const [across, along] = [(tipY - y) * 0.5, (x - tipX) * 0.5];
  return svg("polygon", {
    points: `${tipX},${tipY} ${x + across},${y + along} ${x - across},${y - along}`,
  });
}

function drawEdge({ from, to, points, tip, lines, at, w, h, gone, noncontiguous }) {
  if (!points?.length) return null;
  const label = (lines ?? []).map((line, row) =>
    svg("text", { x: at[0] - w / 2 + 7, y: at[1] - h / 2 + 9 + row * 12 }, line),
  );
  return svg(
    "g",
    {
      class: `edge${gone ? " gone" : ""}${noncontiguous ? " noncontiguous" : ""}`,
      "data-from": from,
      "data-to": to,
    },
    svg("path", { d: `M${points[0]}C${points.slice(1).join(" ")}` }),
    tip && arrowhead(points.at(-1), tip),
    label,
  );
}

function drawBox({ id, kind, lines, x, y, w, h, fault, change }) {
  const radius = kind === "port" || kind === "stub" ? Math.min(h / 2, 14) : 5;
  const top = (h - lines.length * LINE) / 2 + 10;
  return svg(
    "g",
    {
      class: `box ${kind}`,
      transform: `translate(${x - w / 2} ${y - h / 2})`,
      "data-id": id,
      "data-fault": fault,
      "data-change": change,
    },
    svg("rect", { class: "halo", x: -4, y: -4, width: w + 8, height: h + 8, rx: radius + 3 }),
    kind === "group" && svg("rect", { class: "body", x: 3, y: 3, width: w, height: h, rx: radius }),
    svg("rect", { class: "body", width: w, height: h, rx: radius }),
    lines.map((line, row) =>
      svg("text", { class: row ? "detail" : "title", x: w / 2, y: top + row * LINE }, line),
    ),
  );
}

/** Colour the boxes that have a name by that name, as those of one kernel. */
function drawGroups(root, values) {
  const names = [...new Set(Object.values(values))];
  for (const box of root.querySelectorAll(".box")) {
    const name = Object.hasOwn(values, box.dataset.id) && values[box.dataset.id];
    if (!name) continue;
    const { width, height } = box.querySelector(".body").getBBox();
    const number = names.indexOf(name);
    // Red and amber are for what falls back, wholly or in part. The other hues keep clear of them.
    const own = { "✗": "var(--red)", "◐": "var(--amber)" }[name[0]];
    const style = `fill: ${own ?? `hsl(${80 + ((120 + number * 137.5) % 222.5)} 75% 50%)`}`;
    const shade = svg("rect", { class: "heat", width, height, rx: 5, opacity: 0.35, style });
    box.querySelector("text").before(shade);
    const label = name.length > 30 ? `${name.slice(0, 18)}…${name.slice(-11)}` : name;
    box.append(svg("text", { class: "measure", x: -6, y: 3 }, label));
  }
}

/** Shade each box by its value, and write the value beside it. Errors span decades, so use logs. */
export function drawOverlay(root, boxes, kind, values) {
  if (!MEASURES[kind]) return drawGroups(root, values);
  const level =
    {
      error: (value) => Math.max(0.1, 9 + Math.log10(Math.min(value, 10))),
      range: (value) => Math.log10(1 + Math.min(value, FLOAT16_MAX)),
    }[kind] ?? Number;
  const isShown = ({ id }) => Object.hasOwn(values, id) && (kind !== "flops" || values[id] > 0);
  const shown = boxes.filter(isShown);
  const top = kind === "range" ? level(Infinity) : Math.max(...shown.map(({ id }) => level(values[id])));
  const elements = new Map([...root.querySelectorAll(".box")].map((box) => [box.dataset.id, box]));
  for (const { id, w, h } of shown) {
    const value = values[id];
    const opacity = value ? 0.08 + (0.5 * level(value)) / top : 0;
    const box = elements.get(id);
    const style = kind === "range" && value > FLOAT16_MAX && "fill: var(--red)";
    box
      .querySelector("text")
      .before(svg("rect", { class: "heat", width: w, height: h, rx: 5, opacity, style }));
    box.append(svg("text", { class: "measure", x: -6, y: 3 }, MEASURES[kind](value)));
  }
}
