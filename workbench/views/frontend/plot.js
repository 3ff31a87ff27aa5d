// Error along the graph, on a log scale, with a mark where it enters.
import { fill, h, message, svg } from "./dom.js";
import * as format from "./format.js";

const JUMP = 100;
const [HEIGHT, LEFT, RIGHT, TOP, FLOOR] = [118, 46, 12, 22, 98];

/** The first node that differs, unless a later one dwarfs all before it: those were rounding. */
function entryOf(differing) {
  let [entry, steepest, worst] = [differing[0], JUMP, differing[0]?.error];
  for (const node of differing) {
    if (node.error / worst > steepest) [entry, steepest] = [node, node.error / worst];
    worst = Math.max(worst, node.error);
  }
  return entry;
}

export function createPlot(store) {
  let shown = {};
  const element = h("div.plot");
  new ResizeObserver(draw).observe(element);

  function draw() {
    const { nodes, against, problem } = shown;
    if (!nodes) return fill(element, problem && message(problem));
    const compared = nodes.filter((node) => node.error !== undefined);
    const differing = compared.filter((node) => node.error > 0);
    const first = entryOf(differing);
    element.dataset.enters = first?.name ?? "";
    if (!differing.length) {
      const rest = nodes.length - compared.length;
      const words = `No difference from ${against} in the ${format.count(compared.length)} nodes compared; ${format.count(rest)} could not be.`;
      return fill(
        element,
        h(
          "p.muted",
          {},
          compared.length ? words : "No node has an earlier value to be compared with.",
        ),
      );
    }
    const width = element.clientWidth;
    const powers = differing
      .filter((node) => node.error < format.INFINITE)
      .map((node) => Math.log10(node.error));
    const high = Math.ceil(powers.reduce((a, b) => Math.max(a, b), powers[0] ?? 0));
    const low = Math.floor(powers.reduce((a, b) => Math.min(a, b), high - 1));
    const x = (node) => LEFT + ((width - LEFT - RIGHT) * (node.position + 0.5)) / nodes.length;
    const level = (power) =>
      TOP + ((FLOOR - 12 - TOP) * (high - Math.min(power, high))) / (high - low);
    const y = (node) => (node.error ? level(Math.log10(node.error)) : FLOOR);
    const rule = (at, label) => [
      svg("line", { class: "rule", x1: LEFT, x2: width - RIGHT, y1: at, y2: at }),
      svg("text", { x: LEFT - 6, y: at + 3, "text-anchor": "end" }, label),
    ];
    const selected = nodes.find((node) => node.name === store.state.node);
    const onRight = x(first) > width / 2;
    const onclick = (event) => {
      const at = event.clientX - element.getBoundingClientRect().left;
      store.show(
        compared.reduce((a, b) => (Math.abs(x(b) - at) < Math.abs(x(a) - at) ? b : a)).name,
      );
    };
    const entry = `${first === differing[0] ? "enters" : "jumps"} at ${first.name} (${format.error(first.error)})`;
    fill(
      element,
      svg(
        "svg",
        { width, height: HEIGHT, role: "img", "aria-label": `Error ${entry}`, onclick },
        [rule(level(high), `1e${high}`), rule(level(low), `1e${low}`), rule(FLOOR, "0")],
        selected &&
          svg("line", { class: "cursor", x1: x(selected), x2: x(selected), y1: TOP, y2: FLOOR }),
        svg("path", {
          class: "dots",
          d: compared.map((node) => `M${x(node).toFixed(1)} ${y(node).toFixed(1)}h0`).join(""),
        }),
        svg("line", { class: "entry", x1: x(first), x2: x(first), y1: 6, y2: FLOOR }),
        svg(
          "text",
          {
            class: "entry",
            x: x(first) + (onRight ? -6 : 6),
            y: 14,
            "text-anchor": onRight ? "end" : "start",
          },
          entry,
        ),
        svg(
          "text",
          { x: width - RIGHT, y: HEIGHT - 6, "text-anchor": "end" },
          `relative error against ${against}, in execution order →`,
        ),
      ),
    );
  }

  return {
    element,
    update: draw,
    fail(problem) {
      shown = { problem };
      draw();
    },
    show(nodes, against) {
      shown = { nodes, against };
      draw();
    },
  };
}
