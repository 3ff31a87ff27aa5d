// Everything about the selected node, or about the stage when no node is selected.
import { button, fill, h, message, prose, refill } from "./dom.js";
import * as format from "./format.js";
import { GONE } from "./store.js";
import { errorMap, pairs, statistics } from "./values.js";

const KEYS = [
  ["[ ]", "previous and next stage"],
  ["1 – 4", "switch tab"],
  ["/", "search"],
  ["arrows", "walk the graph"],
  ["Enter", "unfold, or show neighbours"],
  ["+ − f", "zoom and fit (also Ctrl+wheel)"],
];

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

export function createInspector(store) {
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

  function result(node, against) {
    const alike = JSON.stringify(node.before) === JSON.stringify(node.after);
    return [
      !node.ran &&
        !node.raises &&
        h("p.caution", {}, "This node did not run, so nothing about it was checked."),
      node.afterCrash &&
        h(
          "p.caution",
          {},
          "An earlier node raises. This one ran on that node's value from the stage before.",
        ),
      pairs([
        node.before && !alike && ["before", tensor(node.before)],
        node.after && [node.before && !alike ? "after" : "type", tensor(node.after)],
        node.same !== null && ["values", `${node.same ? "same as in" : "differ from"} ${against}`],
        node.device && ["device", node.device],
        node.seconds !== null && [
          "cost",
          `${format.seconds(node.seconds)}, ${format.bytes(node.bytes)} new`,
        ],
      ]),
    ];
  }

  function drawNode(node, stage, removed) {
    const against = store.overview.stages[(removed ? null : store.base) ?? stage - 1]?.name;
    const change = removed ? "removed" : node.change;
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
        removed && h("p.muted", {}, `As it was in ${store.overview.stages[stage].name}.`),
      ),
      node.memory ? section("Why this view is impossible", memoryPicture(node.memory)) : null,
      section("Raises", node.raises && h("p.bad", {}, node.raises)),
      !removed &&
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
      !removed && noise(),
      section("Where it differs", node.errorMap && errorMap(node.errorMap)),
      node.arguments.length > 0 && section("Arguments", pairs(node.arguments.map(argument))),
      (node.after || node.before || !node.ran) && section("Result", result(node, against)),
      section(
        "Values",
        node.statistics && statistics(node.statistics),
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
          store.state.stage > 0 && ["pass", format.seconds(passSeconds)],
          ["check", format.seconds(checkSeconds)],
        ]),
        notes.map((note) => h("p.caution", {}, prose(note))),
      ),
      noise(),
      section("Keys", h("div.keys", {}, pairs(KEYS))),
    ];
  }

  const load = store.loader(
    (content) => {
      refill(element, h("div.sections", {}, content));
      element.scrollTop = 0;
    },
    (error) => fill(element, message(error.message)),
  );

  function update() {
    const { selected } = store;
    const removed = store.state.node?.startsWith(GONE);
    const base = removed ? null : store.base;
    load([store.state.stage, store.state.node, store.base], async () =>
      selected
        ? drawNode(await store.ask("node", { ...selected, base }), selected.stage, removed)
        : drawStage(),
    );
  }

  return { element, update };
}
