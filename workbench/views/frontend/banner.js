// The verdict in words, the other findings, and whatever limits the check.
import { editLines } from "./code.js";
import { button, h, prose, refill } from "./dom.js";
import { OUTCOMES } from "./format.js";

function causeLine(line) {
  return /^\s*[-+] /.test(line) ? editLines([line.trimStart()]) : h("p", {}, prose(line));
}

export function createBanner(store) {
  const element = h("header.banner", { "aria-live": "polite" });
  let drawn = null;

  function siteStepper(finding, index) {
    const { sites } = finding;
    if (sites.length < 2) return null;
    const at = store.state.stage === finding.stage ? sites.indexOf(store.state.node) : -1;
    const go = (to) => () => store.showFinding(index, sites.at(to % sites.length));
    return h(
      "span.stepper",
      {},
      button("‹", go(Math.max(at, 0) - 1), { "aria-label": "Previous site" }),
      h("span", {}, at < 0 ? `${sites.length} sites` : `site ${at + 1} of ${sites.length}`),
      button("›", go(at + 1), { "aria-label": "Next site" }),
    );
  }

  function guiltyLine({ stage, line }) {
    const open = () => store.goTo(stage, { tab: "diff", diffAs: "source", base: null });
    const place = button(`${line.file}:${line.number}`, open, { class: "link" });
    return h("p.guilty-line", {}, "in the pass, at ", place, ": ", h("code", {}, line.code));
  }

  function explanation(finding, index, isHeadline) {
    const title = h("b", {}, `${finding.severity}[${finding.kind}]: `, prose(finding.headline));
    return h(
      "div.cause",
      {},
      !isHeadline && h("p", {}, title),
      finding.cause.map(causeLine),
      finding.line && guiltyLine(finding),
      h(
        "div.remedy",
        {},
        h("p", {}, finding.help && [h("b", {}, "Help: "), prose(finding.help)]),
        siteStepper(finding, index),
        button("Show", () => store.showFinding(index), { title: "Go to this finding" }),
        store.overview.input === null && remedies(finding, index),
      ),
    );
  }

  function remedies(finding, index) {
    const open = (job) => () => store.request(job, index);
    return [
      finding.input !== null &&
        button("Run on this input", () => store.act("view", { input: finding.input }), {
          title: "Show every stage as it runs on the input that brings this out",
        }),
      store.live && [
        button("Find fixes", open("fixes"), { title: "Try fixes, and keep those that hold" }),
        button("Reduce", open("reduce"), { title: "Cut down to the smallest graph that fails" }),
      ],
    ];
  }

  function otherInput(description) {
    return h(
      "div.other-input",
      {},
      h("p", {}, h("b", {}, "On another input: "), prose(description)),
      button("Back to the example", () => store.act("view")),
    );
  }

  function patch({ name, patched }, index) {
    return h(
      "div.patch",
      {},
      h("p", {}, h("b", {}, prose(`\`${name}\` is patched: `)), prose(patched)),
      store.live &&
        button("Revert", () => store.act("revert", { name }), {
          "data-key": `revert ${index}`,
          title: "Run the pass as you wrote it",
        }),
    );
  }

  function chip(finding, index) {
    const stage = store.overview.stages[finding.stage].name;
    return button(
      `${OUTCOMES[finding.severity]} ${stage}: ${finding.kind}`,
      () => store.showFinding(index),
      {
        class: `chip ${finding.severity}`,
        "data-key": `finding ${index}`,
        "aria-pressed": String(index === store.state.finding),
      },
    );
  }

  function update() {
    const { outcome, headline, findings, notes, setting, revision, input, inputs, stages } =
      store.overview;
    const { finding: index, problem, printed, stage, node } = store.state;
    const key = JSON.stringify([revision, index, problem, printed, stage, node]);
    if (key === drawn) return;
    drawn = key;
    const finding = findings[index];
    element.dataset.outcome = outcome;
    const kind = outcome === "error" ? findings[0].kind : outcome;
    refill(
      element,
      h(
        "div.headline",
        {},
        h("span.verdict", {}, `${OUTCOMES[outcome]} ${kind}`),
        h("h2", {}, prose(headline)),
        h("span.setting", {}, setting),
      ),
      problem && h("p.problem", { role: "alert" }, "✗ ", prose(problem)),
      printed && h("pre.printed", { "aria-label": "Printed", tabindex: 0 }, printed),
      input !== null && otherInput(inputs[input]),
      stages.filter(({ patched }) => patched).map(patch),
      findings.length > 1 && h("div.chips", {}, findings.map(chip)),
      finding && explanation(finding, index, outcome === "error" && index === 0),
      notes.map((note) => h("p.note", {}, "Note: ", prose(note))),
    );
  }

  return { element, update };
}
