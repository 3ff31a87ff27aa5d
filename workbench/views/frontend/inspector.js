// Everything about the selected node, or about the stage when no node is selected.
import { button, fill, h, message, prose, refill } from "./dom.js";
import * as format from "./format.js";
import { GONE } from "./store.js";
import { errorMap, pairs, statistics } from "./values.js";

const NOT_RUN = "This node did not run, so nothing about it was checked.";
const COMPILED =
  "This node is part of compiled code, whose inner values cannot be seen. " +
  "The stage before has the values that it should give.";

function keyHelp(tabs, isLive) {
  return [
    ["[ ]", "previous and next stage"],
    [`1 – ${tabs}`, "switch tab"],
    ["/", "search"],
    ["arrows", "walk the graph, or the list in focus"],
    ["Enter", "unfold, or show neighbours"],
    ["Backspace", "fold the module around"],
    ["+ − f", "zoom and fit (also Ctrl+wheel)"],
    isLive && ["Alt+↑ ↓", "move the pass, in the pass list"],
  ];
}

function section(title, ...content) {
  const parts = content.flat(Infinity).filter(Boolean);
  return parts.length > 0 && h("section", { "data-section": title }, h("h4", {}, title), parts);
}

function tensor(facts) {
  if (!facts) return null;
  const { type, strides, dimOrder, offsets, noncontiguous } = facts;
  return [
    h("div", {}, type),
    strides && h("div.muted", {}, `strides ${strides}`),
    dimOrder && h("div.muted", {}, `dim order ${dimOrder}`),
    offsets && h("div.muted", {}, `offsets ${offsets}`),
    noncontiguous && h("div.caution", {}, "not contiguous"),
  ];
}

function kernels({ rows, outcome }) {
  const row = ([key, text, selected]) => [
    key,
    selected ? h("b", {}, `${text} ← selected`) : h("span.muted", {}, text),
  ];
  return [pairs(rows.map(row)), outcome && h("p.muted.small", {}, outcome)];
}

function memoryPicture(html) {
  const holder = h("div");
  holder.innerHTML = html; // Made by the workbench from sizes and strides. It holds no user's text.
  return holder;
}

export function createInspector(store, tabs) {
  const element = h("aside.inspector", { tabindex: 0, "aria-label": "Inspector" });

  function link(name, stage) {
    return button(name, () => store.show(name, { stage, base: null }), { class: "link" });
  }

  function event({ stage, name, change, text }) {
    const go = () => (name ? store.show(name, { stage, base: null }) : store.goTo(stage));
    const sign = change === "raises" ? "✗" : (format.SIGNS[change] ?? "·");
    const where = button(store.overview.stages[stage].name, go, { class: "link" });
    return h(
      "li",
      { "data-change": change },
      h("span.sign", {}, sign),
      h("div", {}, where, " ", prose(text)),
    );
  }

  function noise() {
    const { loss } = store.stage;
    const bar = ({ node, module, share, text, over }) =>
      h(
        "div.noise",
        { title: module },
        link(node, store.state.stage),
        h("span", {}, over && "✗ ", text),
        h("div.level", { style: `width: ${100 * share}%`, "data-over": over }),
      );
    return loss && section("Noisiest nodes", h("p.muted", {}, loss.text), loss.bars.map(bar));
  }

  function time(seconds) {
    if (store.state.timed) return seconds === undefined ? "unknown" : format.seconds(seconds);
    const title = "Run this stage alone, with no value reused";
    return button("measure", () => store.set({ timed: true }), { class: "link", title });
  }

  function result(node, against) {
    const alike = JSON.stringify(node.before) === JSON.stringify(node.after);
    const other = node.against && node.against !== node.name ? ` (${node.against})` : "";
    return [
      !node.ran && !node.raises && h("p.caution", {}, node.isCompiled ? COMPILED : NOT_RUN),
      node.isStep &&
        h("p.muted", {}, "This is one step of a rewrite. No earlier node has its values."),
      node.afterCrash &&
        h(
          "p.caution",
          {},
          "An earlier node raises. This one ran on that node's value from the stage before.",
        ),
      pairs([
        node.before && !alike && ["before", tensor(node.before)],
        node.after && [node.before && !alike ? "after" : "type", tensor(node.after)],
        node.same !== null && ["values", `${node.same ? "same as in" : "differ from"} ${against}${other}`],
        node.device && ["device", node.device],
        node.bytes !== null && ["allocates", format.bytes(node.bytes)],
        node.flops > 0 && ["computes", format.flops(node.flops)],
        node.flops !== null && node.ran && ["time", time(node.seconds)],
      ]),
    ];
  }

  function whyNot({ name, why }, stage) {
    if (!why) {
      const ask = () => store.set({ asked: `${stage} ${name}` });
      return button("Why not?", ask, { title: "Find the test of the pass that turned it down" });
    }
    return [
      why.cause.map((line) => h("p", {}, prose(line))),
      why.place && h("div.code", {}, why.place),
      why.code && h("pre.quote", {}, why.code),
    ];
  }

  /** An `earlier` node is shown as it was in the stage compared with, and without any change. */
  function drawNode(node, stage, earlier) {
    const against = store.overview.stages[(earlier ? null : store.base) ?? stage - 1]?.name;
    const isRemoved = store.state.node?.startsWith(GONE);
    const change = earlier ? isRemoved && "removed" : node.change;
    const argument = ({ name, text, node: source, facts, default: unset }) => [
      name,
      source ? link(source, stage) : [text, unset && h("span.muted", {}, " (default)")],
      tensor(facts),
    ];
    const title = h(
      "h3",
      {},
      node.name,
      change && h("span.badge", { "data-change": change }, change),
    );
    return [
      h(
        "header",
        {},
        title,
        h("div.code.muted", {}, node.op),
        node.phase && h("p", {}, node.phase, node.forward && [" of ", link(node.forward, stage)]),
        earlier && h("p.muted", {}, `As it was in ${store.overview.stages[stage].name}.`),
      ),
      node.memory ? section("Why this view is impossible", memoryPicture(node.memory)) : null,
      section("Falls back", node.fallback && h("p", {}, prose(node.fallback))),
      section("Raises", node.raises && h("p.bad", {}, node.raises)),
      !earlier &&
        node.fields.length > 0 &&
        section(
          "Changed",
          pairs(
            node.fields.map(([name, before, after]) => [
              name,
              h("del", {}, before),
              " → ",
              h("ins", {}, after),
            ]),
          ),
        ),
      store.live &&
        store.overview.stages[stage].canBeAsked &&
        !earlier &&
        !node.isEdited &&
        store.base === null &&
        section("Left alone by this pass", whyNot(node, stage)),
      !earlier && noise(),
      section("Where it differs", node.errorMap && errorMap(node.errorMap)),
      node.arguments.length > 0 && section("Arguments", pairs(node.arguments.map(argument))),
      (node.after || node.before || !node.ran) && section("Result", result(node, against)),
      section(
        "Values",
        node.statistics.map(statistics),
        node.moreTensors > 0 && h("p.muted", {}, `and ${node.moreTensors} more tensors`),
        node.withheld &&
          h("p.muted", {}, "Left out of this file, since they may tell of the weights."),
      ),
      section(
        "Source",
        node.source && h("div.code", {}, node.source),
        node.code && h("pre.quote", {}, node.code),
        node.module && h("div.code.muted", {}, node.module),
      ),
      section("History", h("ol.history", {}, node.history.map(event))),
      node.users.length > 0 &&
        section(
          "Users",
          h(
            "div.links",
            {},
            node.users.map((name) => link(name, stage)),
          ),
        ),
      section("Schema", node.schema && h("div.code.muted", {}, node.schema)),
      section("Runs as", node.override && h("div.code", {}, node.override)),
      section("Kernels", node.kernels && kernels(node.kernels)),
    ];
  }

  function drawStage() {
    const { name, status, nodes, drift, passSeconds, checkSeconds, notes } = store.stage;
    const { flops, peak_bytes: peak } = store.stage;
    return [
      h("header", {}, h("h3", {}, name), h("div.muted", {}, "Select a node to inspect it.")),
      section(
        "Stage",
        pairs([
          ["status", status],
          ["nodes", format.count(nodes)],
          [
            "drift",
            drift === null ? "not compared with eager" : `${format.error(drift)} from eager`,
          ],
          flops !== null && ["FLOPs", format.flops(flops)],
          peak !== null && ["peak memory", format.bytes(peak)],
          store.state.stage > 0 && ["pass", format.seconds(passSeconds)],
          ["check", format.seconds(checkSeconds)],
        ]),
        notes.map((note) => h("p.caution", {}, prose(note))),
      ),
      noise(),
      section("Keys", h("div.keys", {}, pairs(keyHelp(tabs, store.live)))),
    ];
  }

  const load = store.loader(
    (content) => {
      refill(element, h("div.sections", {}, content));
      element.scrollTop = 0;
    },
    (error) => fill(element, message(error.message)),
    element,
    () => [store.selected, store.base],
  );

  async function fetchNode({ stage, name }, earlier) {
    const isAsked = store.state.asked === `${stage} ${name}`;
    const [node, times, why] = await Promise.all([
      store.ask("node", { stage, name, base: earlier ? null : store.base }),
      store.state.timed ? store.ask("measure", { stage, kind: "time" }) : {},
      isAsked && store.ask("why_not", { stage, name }).catch((e) => ({ cause: [e.message] })),
    ]);
    const seconds = Object.hasOwn(times, name) ? times[name] : undefined;
    return drawNode({ ...node, seconds, why }, stage, earlier);
  }

  function update() {
    const { selected } = store;
    const { stage, node, old, timed, asked } = store.state;
    const earlier = Boolean(old) || node?.startsWith(GONE);
    load([stage, node, old, timed, asked, store.base], async () =>
      selected ? fetchNode(selected, earlier) : drawStage(),
    );
  }

  return { element, update };
}
