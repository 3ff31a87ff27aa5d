// One stage's graph: by module or around a node, with breadcrumbs and overlays.
import { createCanvas } from "./canvas.js";
import { codeCells } from "./code.js";
import { button, fill, h, menu, message, refill, toggles } from "./dom.js";
import { createRows, nodesOf } from "./rows.js";
import { GONE } from "./store.js";

const [USUAL_REACH, MOST_REACH] = [2, 8];
const OVERLAYS = [
  ["", "No overlay"],
  ["error", "Error"],
  ["time", "Time"],
  ["memory", "Memory"],
  ["flops", "FLOPs"],
  ["range", "Range"],
  ["kernel", "Fusion"],
  ["partition", "Partitions"],
];
const UNTIMED = "This file holds the times of the last stage, and of those with a finding.";
const LEGENDS = {
  error:
    "Largest difference from the stage before, over the largest value. No figure: not compared.",
  time: "Best time in up to three runs of this stage alone, with no value reused.",
  kernel: "Nodes of one colour run in one kernel. Only a compiled stage has kernels.",
  range: "Largest magnitude, masks apart. Red is not finite, or is beyond float16's 65504.",
  memory: "Storage that each node allocates.",
  flops: "As torch.utils.flop_counter counts them: products, convolutions and attention.",
};

const troubled = (scene) => scene.boxes.find((box) => box.fault === "error")?.id;

export function createGraphTab(store) {
  let drawn = null; // The state of the picture on the canvas.
  let toggled = null; // The group last folded or unfolded, which should stay in place.
  let listedFrom = null;
  let module = "";
  const canvas = createCanvas("Graph", {
    pick: (box) => box.kind !== "group" && store.select(box.id),
    open: (box) =>
      box.kind === "group" ? unfold(box) : !box.id.startsWith(GONE) && centreOn(box.id),
    fold,
  });
  const listing = createRows(store, "Listing", codeCells);
  const [tools, crumbs, note, body] = [
    h("div.tools"),
    h("nav.crumbs", { "aria-label": "Module" }),
    h("div"),
    h("div.body"),
  ];
  const element = h("div.tab", {}, h("div.bar", {}, crumbs, tools), body, note);

  function unfold(box) {
    listedFrom = box.first;
    regroup(box.id, [...drawn.opened, box.id]);
  }

  function fold(id) {
    const outer = drawn.scene.frames.find((frame) => frame.id === id).frame;
    regroup(id, store.live ? drawn.opened.filter((other) => other !== id) : outer && [outer]);
  }

  function regroup(id, opened) {
    toggled = id;
    store.set({ opened, reveal: null, lostCentre: false });
  }

  function centreOn(name) {
    store.show(name, { around: name });
  }

  function showModules(patch) {
    store.set({ around: null, lostCentre: false, centred: store.state.centred + 1, ...patch });
  }

  function showModule(path) {
    const parts = path.split(".");
    toggled = `/${path}`;
    showModules({
      opened: parts.map((_, end) => `/${parts.slice(0, end + 1).join(".")}`),
      reveal: null,
    });
  }

  function drawCrumbs() {
    const parts = module ? module.split(".") : [];
    const crumb = (part, end) => {
      const path = parts.slice(0, end + 1).join(".");
      return [
        "›",
        button(part.split("@")[0], () => showModule(path), {
          "data-key": `/${path}`,
          disabled: !store.live,
        }),
      ];
    };
    const overview = () => showModules({ opened: null, reveal: null });
    refill(crumbs, button("model", overview, { title: "Show the overview" }), parts.map(crumb));
    crumbs.scrollLeft = crumbs.scrollWidth;
  }

  function drawTools() {
    const { around, reach, overlay, node } = store.state;
    const own = node?.startsWith(GONE) ? null : node;
    const whole = store.live ? {} : { opened: null }; // The one picture that a file always has.
    const choose = (view) =>
      view === "around" ? centreOn(own ?? around) : showModules({ reveal: own, ...whole });
    const views = toggles(
      "View",
      { modules: "Modules", around: "Neighbours" },
      around ? "around" : "modules",
      choose,
    );
    views.lastChild.disabled = !(own ?? around);
    const reaches = Array.from({ length: MOST_REACH }, (_, i) => [i + 1, `${i + 1} deep`]);
    refill(
      tools,
      store.live &&
        menu("Depth", reaches, reach, (value) => store.set({ reach: Number(value) }), !around),
      views,
      menu("Overlay", OVERLAYS, overlay, (value) =>
        store.set({ overlay: value, timed: store.state.timed || value === "time" }),
      ),
    );
  }

  function place(child, words) {
    if (body.firstChild !== child) fill(body, child);
    fill(note, words && message(words));
  }

  function legend({ overlay, stage }) {
    if (overlay !== "partition") return LEGENDS[overlay];
    const { partitioning: cut, stages } = store.overview;
    if (!cut) return "No partitioner has cut these graphs.";
    if (stage < cut.stage) return `The partitions show from \`${stages[cut.stage].name}\` on.`;
    return `${cut.text}. Red falls back: select it for the reason.`;
  }

  function draw({ scene, nodes, overlay, state }) {
    element.dataset.view = nodes ? "listing" : state.around ? "around" : "modules";
    if (nodes) {
      place(listing.element, `${scene.failed} Here is the listing instead.`);
      listing.show(nodes, state.around ?? listedFrom ?? state.node);
      return;
    }
    const isUntimed = !store.live && overlay?.kind === "time" && !Object.keys(overlay.values).length;
    place(canvas.element, scene.note ?? (isUntimed ? UNTIMED : legend(state)));
    const stays = drawn?.centred === state.centred;
    const onlyShaded = stays && drawn.scene === scene;
    const keep = onlyShaded
      ? [scene.boxes[0].id, scene.boxes[0].id]
      : toggled
        ? [toggled, toggled]
        : [drawn?.node, state.node];
    canvas.show(scene, {
      keep: stays ? keep : [],
      focus: state.around ?? (store.live ? state.reveal : null) ?? toggled ?? troubled(scene),
      overlay,
    });
    canvas.select(toggled ?? store.state.node);
    drawn = { ...state, scene, opened: scene.opened };
    [toggled, listedFrom] = [null, null];
  }

  async function fetchPicture(state) {
    const { stage, around, reach, opened, reveal, overlay: kind } = state;
    // A file holds one path unfolded at a time.
    const whole = store.live ? { opened, reveal } : { inside: opened?.at(-1) };
    const view = around ? { around, reach: reach === USUAL_REACH ? null : reach } : whole;
    const [scene, values] = await Promise.all([
      store.ask("scene", { stage, ...view }).catch((error) => ({ failed: error.message })),
      kind && store.ask("measure", { stage, kind }),
    ]);
    return {
      scene,
      state,
      overlay: kind && { kind, values },
      nodes: scene.failed && (await nodesOf(store, stage)),
    };
  }

  const loadPicture = store.loader(draw, (error) => place(message(error.message)), body);
  const loadModule = store.loader((found) => {
    module = found?.group ?? "";
    drawCrumbs();
  }, drawCrumbs, crumbs);

  function update() {
    const { stage, node, around, reach, opened, reveal, overlay, centred } = store.state;
    const { selected } = store;
    drawTools();
    loadModule(selected, async () => selected && store.ask("node", selected));
    loadPicture([stage, around, reach, opened, reveal, overlay, centred], () =>
      fetchPicture({ ...store.state }),
    );
    if (drawn?.stage === stage) {
      drawn.node = node ?? drawn.node;
      canvas.select(node);
    }
    if (listing.element.parentNode) listing.update();
  }

  return { element, update };
}
