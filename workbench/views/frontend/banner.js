// The verdict in words, the other findings, and whatever limits the check.
import { editLines } from "./code.js";
import { button, h, prose, refill } from "./dom.js";

const MARKS = { error: "✗", warning: "!", incomplete: "?", ok: "✓" };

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
      at < 0 ? `${sites.length} sites` : `site ${at + 1} of ${sites.length}`,
      button("›", go(at + 1), { "aria-label": "Next site" }),
    );
  }

  function explanation(finding, index, isHeadline) {
    const title = h("b", {}, `${finding.severity}[${finding.kind}]: `, prose(finding.headline));
    return h(
      "div.cause",
      {},
      !isHeadline && h("p", {}, title),
      finding.cause.map(causeLine),
      h(
        "div.remedy",
        {},
        h("p", {}, finding.help && [h("b", {}, "Help: "), prose(finding.help)]),
        siteStepper(finding, index),
        button("Show", () => store.showFinding(index), { title: "Go to this finding" }),
        store.live && !store.overview.input && remedies(finding, index),
      ),
    );
  }

  function remedies(finding, index) {
    const open = (job) => () => store.request(job, index);
    return [
      finding.hasProbe &&
        button("Run on this input", () => store.act("view", { finding: index }), {
          title: "Show every stage as it runs on the input that brings this out",
        }),
      button("Find fixes", open("fixes"), { title: "Try repairs, and keep those that hold" }),
      button("Reduce", open("reduce"), { title: "Cut down to the smallest graph that fails" }),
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

  function chip(finding, index) {
    const stage = store.overview.stages[finding.stage].name;
    return button(
      `${MARKS[finding.severity]} ${stage}: ${finding.kind}`,
      () => store.showFinding(index),
      {
        class: `chip ${finding.severity}`,
        "data-key": `finding ${index}`,
        "aria-pressed": String(index === store.state.finding),
      },
    );
  }

  function update() {
    const { outcome, headline, findings, notes, setting, revision, input } = store.overview;
    const { finding: index, problem, stage, node } = store.state;
    const key = JSON.stringify([revision, index, problem, stage, node]);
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
        h("span.verdict", {}, `${MARKS[outcome]} ${kind}`),
        h("h2", {}, prose(headline)),
        h("span.setting", {}, setting),
      ),
      input && otherInput(input),
      findings.length > 1 && h("div.chips", {}, findings.map(chip)),
      finding && explanation(finding, index, outcome === "error" && index === 0),
      notes.map((note) => h("p.note", {}, "Note: ", prose(note))),
      problem && h("p.problem", { role: "alert" }, "✗ ", prose(problem)),
    );
  }

  return { element, update };
}
