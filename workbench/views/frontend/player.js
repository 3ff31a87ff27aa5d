// The controls that play a pass one rewrite at a time, in the order in which it made them.
import { button, h, refill } from "./dom.js";

const PAUSE = 900; // Milliseconds on each rewrite.

/** A rewrite whose line was not seen comes last, in the graph's order. */
function inOrder(edits) {
  const all = edits.flatMap(({ sites, direct }, edit) =>
    sites.flatMap((whole, site) =>
      (whole.steps ?? [whole]).map(({ order }, step) => ({
        place: { edit, site, step },
        order: order ?? Number.MAX_VALUE,
        direct,
      })),
    ),
  );
  const made = all.some(({ direct }) => direct) ? all.filter(({ direct }) => direct) : all;
  return made.toSorted((a, b) => a.order - b.order).map(({ place }) => place);
}

export function createPlayer(choose, isShown) {
  const element = h("div.bar.player", { hidden: true });
  let timer = null;

  function show(edits, view) {
    const rewrites = inOrder(edits);
    const at = rewrites.findIndex((place) => Object.keys(place).every((k) => place[k] === view[k]));
    const last = rewrites.length - 1;
    const isRunning = timer !== null && at < last;
    const stop = () => (timer = void clearTimeout(timer) ?? null);
    const go = (to) => {
      stop();
      choose(rewrites[to]);
    };
    const next = (to) => (isShown() ? choose(rewrites[to]) : stop());
    const start = () => (timer = setTimeout(next, 0, at < last ? at + 1 : 0));
    stop();
    if (isRunning) timer = setTimeout(next, PAUSE, at + 1);
    refill(
      element,
      button(isRunning ? "Pause" : "Play", isRunning ? () => go(at) : start, { "data-key": "play" }),
      h(
        "span.stepper",
        {},
        button("‹", () => go(at - 1), { "aria-label": "Previous rewrite", disabled: at < 1 }),
        h("span", {}, `rewrite ${at + 1} of ${rewrites.length}`),
        button("›", () => go(at + 1), { "aria-label": "Next rewrite", disabled: at === last }),
      ),
      h("input", {
        type: "range",
        min: 0,
        max: last,
        value: at,
        "aria-label": "Rewrite",
        "data-key": "rewrite",
        onchange: (event) => go(Number(event.target.value)),
      }),
    );
  }

  return { element, show, first: (edits) => inOrder(edits)[0] };
}
