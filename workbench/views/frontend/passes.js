// The pass list, and the controls that run and rearrange the pipeline.
import { breakable, button, fill, h, onKeys, refill, scrollWithin } from "./dom.js";
import * as format from "./format.js";

// A stage that was not fully checked is never passed off as unchanged.
const isQuiet = (stage) =>
  stage?.sameGraph && !stage.patched && ["unchanged", "inherits"].includes(stage.status);

const MOST_IDLE = 8; // More passes than this that changed nothing are hidden at first.
const ACTIVITIES = { view: "Running on that input…", choose: "Loading…" };

export function createPasses(store) {
  let dragged = null;
  let drawn = null;
  let hasChosen = false; // Whether the user has said if unchanged passes are to show.
  const filter = h("input", {
    type: "search",
    placeholder: "Filter passes",
    "aria-label": "Filter passes",
    oninput: draw,
  });
  const hidesUnchanged = h("input", {
    type: "checkbox",
    onchange() {
      hasChosen = true;
      draw();
    },
  });
  const activity = h("p.activity", { role: "status" });
  const hiddenCount = h("p.hidden-count");
  const list = h("ol.pass-list", {
    tabindex: 0,
    "aria-label": "Passes",
    onkeydown: onKeys({
      ArrowUp: () => moveBy(-1),
      ArrowDown: () => moveBy(1),
      Home: () => moveBy(-Infinity),
      End: () => moveBy(Infinity),
      "Alt+ArrowUp": (event) => reorder(event, -1),
      "Alt+ArrowDown": (event) => reorder(event, 1),
    }),
  });
  const controls = h("div.bar.controls");
  const hideLabel = h(
    "label",
    { title: "Hide passes that changed nothing" },
    hidesUnchanged,
    "Hide unchanged",
  );
  const top = h("div.bar.top", {}, filter, hideLabel);
  const element = h("nav.passes", {}, top, controls, activity, list, hiddenCount);

  function isIdle({ stage }) {
    const { stages, findings } = store.overview;
    return isQuiet(stages[stage]) && !findings.some((found) => found.stage === stage);
  }

  /** A pass that is selected, or asked for by name, shows even if it changed nothing. */
  function isHidden(row) {
    return hidesUnchanged.checked && !filter.value && row.stage !== store.state.stage && isIdle(row);
  }

  function visibleRows() {
    const { passes, stages } = store.overview;
    const rows = passes.map((pass, position) => ({ ...pass, position }));
    return [{ name: stages[0].name, enabled: true, stage: 0, position: null }, ...rows]
      .filter(({ name }) => name.toLowerCase().includes(filter.value.toLowerCase()))
      .filter((row) => !isHidden(row));
  }

  const pendingPasses = () =>
    store.overview.passes.filter((pass) => pass.enabled && pass.stage === null);

  /** The passes that the kernel is running. It reports again only when all are done. */
  function runningPasses() {
    const count = { step: 1, resume: Infinity }[store.state.running] ?? 0;
    return pendingPasses().slice(0, count).map(({ name }) => name);
  }

  function activityText() {
    const [first, ...others] = runningPasses();
    if (!first) return ACTIVITIES[store.state.running] ?? "Running the passes again…";
    return others.length ? `Running ${others.length + 1} passes…` : `Running ${first}…`;
  }

  function moveBy(steps) {
    const now = store.state.stage;
    const stages = visibleRows().flatMap(({ stage }) => stage ?? []);
    const ahead =
      steps > 0 ? stages.filter((s) => s > now) : stages.filter((s) => s < now).reverse();
    if (ahead.length) store.goTo(Number.isFinite(steps) ? ahead[0] : ahead.at(-1));
  }

  /** Moves the pass whose switch has the keyboard, or else the selected one. */
  function reorder(event, steps) {
    const { passes } = store.overview;
    const name = event.target.closest("[data-pass]")?.dataset.pass ?? store.stage.name;
    const from = passes.findIndex((pass) => pass.name === name);
    if (store.live && passes[from]?.editable && passes[from + steps])
      store.act("move", { name, position: from + steps });
  }

  function dragging({ name, position, editable }) {
    if (!store.live || !editable) return {};
    return {
      draggable: "true",
      ondragstart(event) {
        dragged = name;
        event.dataTransfer.setData("application/x-workbench-pass", name);
      },
      ondragend: () => (dragged = null),
      ondragover(event) {
        if (dragged === null) return;
        event.preventDefault();
        event.currentTarget.classList.add("drop");
      },
      ondragleave: (event) => event.currentTarget.classList.remove("drop"),
      ondrop(event) {
        event.preventDefault();
        event.currentTarget.classList.remove("drop");
        if (dragged !== null) store.act("move", { name: dragged, position });
      },
    };
  }

  function figures(stage, index) {
    const counts = Object.entries(format.SIGNS).map(
      ([change, sign]) => stage[change] > 0 && h(`span.${change}`, {}, sign + stage[change]),
    );
    const edits = counts.some(Boolean) ? counts : "no change";
    const size = index ? edits : `${format.count(stage.nodes)} nodes`;
    const drift = stage.drift === null ? "Δ ?" : `Δ ${format.error(stage.drift)}`;
    const driftMeaning =
      stage.drift === null ? "could not be compared with eager" : "drift from eager";
    return h(
      "span.figures",
      {},
      h("span.counts", {}, size),
      h("span", { title: driftMeaning }, drift),
      h("span.time", {}, format.seconds(stage.passSeconds + stage.checkSeconds)),
    );
  }

  function tooltip(stage) {
    const times = `pass ${format.seconds(stage.passSeconds)}, check ${format.seconds(stage.checkSeconds)}`;
    return [
      `${stage.name}: ${store.overview.statuses[stage.status].meaning}`,
      `${stage.nodes} nodes; ${times}`,
      ...stage.notes,
    ].join("\n");
  }

  function rowOf(row) {
    const stage = store.overview.stages[row.stage];
    const status = stage?.status ?? (row.enabled ? "pending" : "disabled");
    const { mark, colour } = store.overview.statuses[status];
    const running = runningPasses();
    const word = running.includes(row.name) ? (running.length > 1 ? "in this run" : "running") : status;
    const toggle = h("input", {
      type: "checkbox",
      checked: row.enabled,
      "aria-label": `Run ${row.name}`,
      title: "Switch this pass on or off",
      "data-key": `switch ${row.name}`,
      onclick(event) {
        event.stopPropagation();
        event.preventDefault(); // The box changes when the kernel says so.
        store.act(row.enabled ? "disable" : "enable", { name: row.name });
      },
    });
    return h(
      "li",
      {
        "data-pass": row.name,
        "data-status": status,
        style: `--tone: var(--${colour})`,
        "aria-current": row.stage === store.state.stage && "true",
        title: stage && tooltip(stage),
        onclick: () => stage && store.goTo(row.stage),
        ...dragging(row),
      },
      h("span.index", {}, row.stage !== null && String(row.stage)),
      h("span.mark", { "aria-hidden": "true" }, mark),
      h(
        "span.label",
        {},
        h("span.name", {}, breakable(row.name)),
        h("span.status", {}, stage?.patched && h("b.caution", {}, "patched, "), word),
      ),
      store.live && row.editable ? toggle : h("span.no-switch"),
      stage && !isQuiet(stage) && figures(stage, row.stage),
    );
  }

  function draw() {
    const { passes, stages } = store.overview;
    const { running } = store.state;
    const cannotRun = Boolean(running) || !pendingPasses().length;
    const cannotUndo = Boolean(running) || !store.canEdit(stages.at(-1).name);
    const idle = passes.filter(isIdle);
    if (!hasChosen)
      hidesUnchanged.checked = idle.length > MOST_IDLE || idle.some((pass) => !pass.editable);
    const { length: hidden } = passes.filter(isHidden);
    fill(hiddenCount, hidden > 0 && `${hidden} unchanged ${hidden > 1 ? "passes" : "pass"} hidden`);
    fill(activity, running && activityText());
    refill(list, visibleRows().map(rowOf));
    scrollWithin(list, list.querySelector("[aria-current]"));
    element.setAttribute("aria-busy", Boolean(running));
    refill(
      controls,
      button("↑", () => moveBy(-1), { "aria-label": "Previous stage", title: "Previous stage  [" }),
      button("↓", () => moveBy(1), { "aria-label": "Next stage", title: "Next stage  ]" }),
      store.live && passes.some((pass) => pass.editable || pass.stage === null) && [
        button("Step", () => store.act("step"), { disabled: cannotRun }),
        button("Run all", () => store.act("resume"), { disabled: cannotRun }),
        button("Undo", () => store.act("undo", { keep: true }), { disabled: cannotUndo }),
      ],
    );
  }

  function update() {
    const key = JSON.stringify([store.overview.revision, store.state.stage, store.state.running]);
    if (key !== drawn) draw();
    drawn = key;
  }

  new ResizeObserver(() => scrollWithin(list, list.querySelector("[aria-current]"))).observe(list);
  return { element, update, moveBy };
}
