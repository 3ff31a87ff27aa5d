// What changes between two stages: a list of folded edits, and each as a graph, two graphs or code.
import { createCanvas } from "./canvas.js";
import { editLines, passSource } from "./code.js";
import { button, fill, h, menu, message, refill, scrollWithin, toggles } from "./dom.js";
import * as format from "./format.js";
import { createPlayer } from "./player.js";

const MODES = {
  both: "One graph",
  split: "Side by side",
  code: "Code",
  source: "Pass source",
  play: "Replay",
};
const [WHOLE, MOST_EDITS] = [-1, 200];

/** The stages whose passes lie between two. Of a stage against itself, its own. */
function passesBetween(stage, base) {
  const [first, last] = [base ?? stage, stage].toSorted((a, b) => a - b);
  return first === last ? [stage] : Array.from({ length: last - first }, (_, i) => first + 1 + i);
}

export function createDiffTab(store) {
  let view = { pair: null, edit: null, site: 0, opened: null };
  let opened = [];
  let toggled = null;
  const actions = {
    pick: (box) => box.kind !== "group" && store.select(box.id),
    open: (box) => box.kind === "group" && regroup(box.id, [...opened, box.id]),
    fold: (id) =>
      regroup(
        id,
        opened.filter((other) => other !== id),
      ),
  };
  const canvases = {
    both: createCanvas("Both stages", actions),
    before: createCanvas("Before", {
      ...actions,
      pick: (box) => box.kind !== "group" && store.select(box.id, { old: box.oldName }),
    }),
    after: createCanvas("After", actions),
  };
  const [bar, list, body] = [h("div.bar"), h("div.edits", { tabindex: -1 }), h("div.body")];
  const totals = h("p.totals");
  const player = createPlayer(change, () => element.isConnected && store.state.diffAs === "play");
  const content = h("div.tab", {}, totals, list, player.element, body);
  const element = h("div.tab", {}, bar, content);

  function change(patch) {
    view = { ...view, ...patch };
    update();
  }

  function regroup(id, next) {
    toggled = id;
    change({ opened: next });
  }

  function drawBar() {
    const { stage, base } = store.state;
    const stages = store.overview.stages.map(({ name }, index) => [index, name]);
    const from = base ?? Math.max(0, stage - 1);
    const baseFor = (first, second) => (first === second - 1 ? null : first);
    refill(
      bar,
      h(
        "div.tools.pair",
        {},
        menu(
          "From stage",
          stages,
          from,
          (value) => store.set({ base: baseFor(Number(value), stage) }),
          !store.live,
        ),
        "→",
        menu("To stage", stages, stage, (value) =>
          store.goTo(Number(value), { base: store.live ? baseFor(from, Number(value)) : null }),
        ),
      ),
      toggles("Show the diff as", MODES, store.state.diffAs, (diffAs) => store.set({ diffAs })),
    );
  }

  function editRow(edit, index) {
    const chosen = index === view.edit;
    const { length } = edit.sites;
    const go = (by) => () => change({ site: (view.site + by + length) % length });
    const label = h("span.code", {}, edit.text);
    const times = edit.count > 1 && h("span.times", {}, `same edit ×${edit.count}`);
    const choose = () => change({ edit: index, site: 0 });
    return h(
      "div.edit",
      { "aria-current": chosen && "true" },
      h(
        "button",
        { "data-key": `edit ${index}`, title: edit.text, onclick: choose },
        label,
        !edit.direct && h("span.muted", {}, "follows"),
        times,
      ),
      chosen &&
        length > 1 &&
        store.live &&
        h(
          "span.stepper",
          {},
          button("‹", go(-1), { "aria-label": "Previous place" }),
          h("span", {}, `${view.site + 1} of ${length}`),
          button("›", go(1), { "aria-label": "Next place" }),
        ),
    );
  }

  function drawList(edits) {
    const whole = button("Whole graph", () => change({ edit: WHOLE }));
    const hidden = edits.length - MOST_EDITS;
    refill(
      list,
      h("div.edit", { "aria-current": view.edit === WHOLE && "true" }, whole),
      edits.slice(0, MOST_EDITS).map(editRow),
      hidden > 0 &&
        message(`… and ${hidden} more edits, which \`lowering.diff(a, b).edits\` lists.`),
    );
    scrollWithin(list, list.querySelector("[aria-current]"));
  }

  function codeOf(edits, site) {
    const block = (edit) => {
      const shown = edit === edits[view.edit] ? site : edit.sites[0];
      const head = `${shown.name}${edit.count > 1 ? `, same edit ×${edit.count}` : ""}`;
      return h(
        "section",
        { "aria-current": shown === site && "true" },
        h("h4", {}, head),
        editLines(shown.code),
      );
    };
    return h("div.source", { tabindex: 0 }, edits.slice(0, MOST_EDITS).map(block));
  }

  /** What lies `beside` the pictures takes its room before they are framed. */
  function drawScenes(scenes, site, beside = null) {
    const { stage, base } = store.state;
    const names = {
      before: store.overview.stages[base ?? stage - 1]?.name,
      after: store.stage.name,
    };
    const sides = Object.keys(scenes);
    const pane = (side) =>
      h(
        "div.pane",
        { "data-side": side },
        names[side] && h("h4", {}, `${side}: ${names[side]}`),
        canvases[side].element,
      );
    if (!toggled || !canvases[sides[0]].element.isConnected) fill(body, sides.map(pane), beside);
    for (const side of sides) {
      const focus = site?.nodes.findLast((id) => scenes[side].boxes.some((box) => box.id === id));
      canvases[side].show(scenes[side], { keep: [toggled, toggled], focus, along: site?.nodes });
    }
    opened = [...new Set(sides.flatMap((side) => scenes[side].opened ?? []))];
    toggled = null;
  }

  function drawTotals(counts) {
    const { stage, base } = store.state;
    const [from, to] = [store.overview.stages[base ?? Math.max(0, stage - 1)], store.stage];
    const pair = (key, show, unit = "") =>
      from[key] !== null && to[key] !== null && `${unit}${show(from[key])} → ${show(to[key])}`;
    const { length } = passesBetween(stage, base);
    const parts = [
      length > 1 ? `${length} passes: ${counts}` : counts,
      `${pair("nodes", format.count)} nodes`,
      pair("flops", format.flops),
      pair("peak_bytes", format.bytes, "peak "),
    ];
    fill(totals, parts.filter(Boolean).join(" · "));
  }

  /** The lines of a stage's findings, and then those that made any of these rewrites. */
  function marksOf(stage, sites) {
    const guilty = store.overview.findings.filter((found) => found.stage === stage && found.line);
    return [
      ...guilty.map(({ line }) => ({ ...line, mark: "guilty" })),
      ...sites.flatMap(({ lines }) => lines).map((line) => ({ ...line, mark: "edit" })),
    ];
  }

  function drawSources(sources, marks, ...above) {
    const listings = sources.map((source) => passSource(source, marks(source.stage)));
    return h("div.source", { tabindex: 0 }, above, listings);
  }

  function revealMark(listing) {
    const marked = (mark) => listing.querySelector(`[data-mark="${mark}"]`);
    scrollWithin(listing, marked("guilty") ?? marked("edit"));
  }

  function drawReplay({ edits, site, sources, scenes }) {
    const lines = site.lines.map((line) => ({ ...line, mark: "edit" }));
    const code = h("section", {}, h("h4", {}, site.name), editLines(site.code));
    player.show(edits, view);
    const hasPicture = !scenes.both.failed;
    const listing = drawSources(sources, () => lines, !hasPicture && code);
    if (hasPicture) drawScenes(scenes, site, listing);
    else fill(body, listing);
    revealMark(listing);
  }

  function draw({ edits, counts, site, sources, scenes }) {
    const { diffAs } = store.state;
    drawTotals(counts);
    list.hidden = ["source", "play"].includes(diffAs) || !edits.length;
    player.element.hidden = diffAs !== "play" || !edits.length;
    if (diffAs === "source") {
      const sites = sources.length === 1 ? edits.flatMap((edit) => edit.sites) : [];
      const listing = drawSources(sources, (stage) => marksOf(stage, sites));
      fill(body, listing);
      return revealMark(listing);
    }
    if (!edits.length)
      return fill(
        body,
        message(
          store.state.stage || store.state.base
            ? "These stages have the same graph."
            : "This is the first stage. Choose a later one to see what its pass did.",
        ),
      );
    if (diffAs === "play") return drawReplay({ edits, site, sources, scenes });
    drawList(edits);
    const failed = Object.values(scenes ?? {}).find((scene) => scene.failed)?.failed;
    if (scenes && !failed) return drawScenes(scenes, site);
    const code = codeOf(edits, site);
    if (failed) code.prepend(message(`${failed} Here is the code instead.`));
    fill(body, code);
    if (!failed) scrollWithin(code, code.querySelector("[aria-current]"));
  }

  /** Start on the edit that holds the selected node, or else on the first. */
  function startingPoint(edits) {
    const holds = (site) => site.nodes.includes(store.state.node);
    const edit = edits.findIndex(({ sites }) => sites.some(holds));
    return edit < 0
      ? { edit: 0, site: 0 }
      : { edit, site: store.live ? edits[edit].sites.findIndex(holds) : 0 };
  }

  async function fetchDiff(stage, base) {
    const [mine, mode] = [view, store.state.diffAs];
    const sides = { both: ["both"], play: ["both"], split: ["before", "after"] }[mode];
    const { edits, counts } = await store.ask("edits", { stage, base });
    const named = async (index) => ({
      stage: index,
      name: store.overview.stages[index].name,
      ...(await store.ask("source", { stage: index })),
    });
    const wanted = ["source", "play"].includes(mode) ? passesBetween(stage, base) : [];
    const sources = await Promise.all(wanted.map(named));
    if (mode === "play" && !mine.isPlaying) Object.assign(mine, player.first(edits));
    mine.isPlaying = mode === "play";
    if (mine.edit === null) Object.assign(mine, startingPoint(edits));
    const whole = edits[mine.edit]?.sites[mine.site];
    const site = (mine.isPlaying && whole?.steps?.[mine.step]) || whole;
    if (!sides || !edits.length) return { edits, counts, site, sources };
    const part = site ? { edit: site.nodes } : { opened: mine.opened };
    const sceneOf = (side) =>
      store
        .ask("scene", { stage, base, side, ...part })
        .catch((error) => ({ failed: error.message }));
    const scenes = await Promise.all(sides.map(async (side) => [side, await sceneOf(side)]));
    return { edits, counts, site, sources, scenes: Object.fromEntries(scenes) };
  }

  const load = store.loader(
    draw,
    (error) => fill(body, message(error.message)),
    content,
    () => store.state.base,
  );
  let asked = { view: null, count: 0 };

  function update() {
    const { stage, base, node } = store.state;
    const pair = JSON.stringify([store.overview.revision, stage, base]);
    if (pair !== view.pair) view = { pair, edit: null, site: 0, opened: null };
    if (view !== asked.view) asked = { view, count: asked.count + 1 };
    drawBar();
    load([asked.count, store.state.diffAs], () => fetchDiff(stage, base));
    for (const canvas of Object.values(canvases)) canvas.select(node);
  }

  return { element, update };
}
