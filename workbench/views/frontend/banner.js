// The selected finding in words, the other findings, and whatever limits the check.
import { codeIn, editLines } from "./code.js";
import { button, h, prose, refill } from "./dom.js";
import { OUTCOMES } from "./format.js";

const SHORT = 3; // Lines of a cause, or notes, that show before "More".
const isCode = (line) => /^\s/.test(line);

function causeLine(line) {
  if (/^\s*[-+] /.test(line)) return editLines([line.trimStart()]);
  return isCode(line) ? h("pre", {}, line) : h("p", {}, codeIn(line));
}

/** The first sentences. One that only leads into code waits with its code. */
function shortAnswer(cause) {
  const sentences = cause.filter((line, i) => !isCode(line) && !isCode(cause[i + 1] ?? ""));
  return cause.length <= SHORT + 1 || !sentences.length ? cause : sentences.slice(0, SHORT);
}

export function createBanner(store) {
  const element = h("header.banner", { "aria-live": "polite" });
  let drawn = null;
  let atSite = null; // The words for a site after the first, once the kernel has given them.

  function siteStepper({ sites }, index) {
    if (sites.length < 2) return null;
    const at = sites.indexOf(store.site);
    const go = (to) => () => store.showFinding(index, sites.at(to % sites.length));
    return h(
      "span.stepper",
      {},
      button("‹", go(at - 1), { "aria-label": "Previous site" }),
      h("span", {}, `site ${at + 1} of ${sites.length}`),
      button("›", go(at + 1), { "aria-label": "Next site" }),
    );
  }

  function guiltyLine({ stage, line }) {
    const open = () => store.goTo(stage, { tab: "diff", diffAs: "source", base: null });
    const place = button(`${line.file}:${line.number}`, open, { class: "link" });
    return h("p.guilty-line", {}, "in the pass, at ", place, ": ", h("code", {}, line.code));
  }

  function more() {
    const { expanded } = store.state;
    return button(expanded ? "Less" : "More", () => store.set({ expanded: !expanded }), {
      "data-key": "more",
      "aria-expanded": String(expanded),
    });
  }

  function explanation(finding, index, isHeadline, hasMore) {
    const title = h("b", {}, `${finding.severity}[${finding.kind}]: `, prose(finding.headline));
    return h(
      "div.cause",
      {},
      !isHeadline && h("p", {}, title),
      (store.state.expanded ? finding.cause : shortAnswer(finding.cause)).map(causeLine),
      finding.line && guiltyLine(finding),
      h(
        "div.remedy",
        {},
        h("p", {}, finding.help && [h("b", {}, "Help: "), prose(finding.help)]),
        hasMore && more(),
        siteStepper(finding, index),
        button("Show", () => store.showFinding(index, store.site), { title: "Go to this finding" }),
        remedies(finding, index),
      ),
    );
  }

  function remedies({ input, jobs }, index) {
    const job = (name, label, title) =>
      jobs.includes(name) && button(label, () => store.request(name, index), { title });
    return [
      input !== null &&
        input !== store.overview.input &&
        button("Run on this input", () => store.showFinding(index, store.site), {
          title: "Show every stage as it runs on the input that brings this out",
        }),
      job("fixes", "Find fixes", "Try fixes, and keep those that hold"),
      job("reduce", "Reduce", "Cut down to the smallest graph that fails"),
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
      store.canEdit(name) &&
        button("Revert", () => store.act("revert", { name }), {
          "data-key": `revert ${index}`,
          title: "Run the pass as you wrote it",
        }),
    );
  }

  function chip(finding, index) {
    const stage = store.overview.stages[finding.stage].name;
    const shares = store.overview.findings.filter((other) => other.stage === finding.stage);
    const where = shares.length > 1 && finding.node ? ` at ${finding.node}` : "";
    return button(
      `${OUTCOMES[finding.severity]} ${stage}: ${finding.kind}${where}`,
      () => store.showFinding(index),
      {
        class: `chip ${finding.severity}`,
        "data-key": `finding ${index}`,
        "aria-pressed": String(index === store.state.finding),
      },
    );
  }

  function draw() {
    const { outcome, headline, findings, notes, setting, revision, input, inputs, stages } =
      store.overview;
    const { finding: index, problem, printed, expanded } = store.state;
    const key = JSON.stringify([revision, index, problem, printed, expanded, store.site, atSite]);
    if (key === drawn) return;
    drawn = key;
    const finding = findings[index] && { ...findings[index], ...atSite };
    // With no error, the headline is the outcome, and a warning is told under it.
    const leads = outcome === "error" && finding;
    const tone = leads ? finding.severity : outcome;
    // Beside an error the notes can wait. Without one, they say what the outcome is worth.
    const shownNotes = expanded || !leads ? notes : [];
    const hasMore =
      finding &&
      ((leads && notes.length > 0) || shortAnswer(finding.cause).length < finding.cause.length);
    Object.assign(element.dataset, { outcome: tone, expanded });
    refill(
      element,
      h(
        "div.headline",
        {},
        h("span.verdict", {}, `${OUTCOMES[tone]} ${leads ? finding.kind : outcome}`),
        h("h2", {}, prose(leads ? finding.headline : headline)),
        h("span.setting", {}, setting),
      ),
      problem && h("p.problem", { role: "alert" }, "✗ ", prose(problem)),
      printed && h("pre.printed", { "aria-label": "Printed", tabindex: 0 }, printed),
      input !== null && otherInput(inputs[input]),
      stages.filter(({ patched }) => patched).map(patch),
      findings.length > 1 && h("div.chips", {}, findings.map(chip)),
      finding && explanation(finding, index, leads, hasMore),
      shownNotes.map((note) => h("p.note", {}, "Note: ", prose(note))),
    );
  }

  function tell(words) {
    atSite = words;
    draw();
  }

  /** Words that name no other site, for as long as there are none of this one. */
  const standIn = (line) => ({ headline: `the same fault at \`${store.site}\``, cause: [line], help: "" });
  const load = store.loader(tell, (error) => tell(standIn(error.message)));

  function update() {
    const { finding: index } = store.state;
    const { site } = store;
    const finding = store.overview.findings[index];
    load([index, site], async () => {
      const isLater = site !== null && site !== finding.sites[0];
      atSite = isLater ? standIn("Waiting for the kernel…") : null;
      return isLater ? store.ask("site", { stage: finding.stage, finding: index, name: site }) : null;
    });
    draw();
  }

  return { element, update };
}
