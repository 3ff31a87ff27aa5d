// The fixes that a rerun proves for the chosen finding, and its reduced repro.
import { codeCells, editLines } from "./code.js";
import { button, fill, h, message, prose } from "./dom.js";

const NO_JOBS =
  "This finding cannot be fixed or reduced here. In Python, `lowering.fixes(finding)` says why.";
const small = (text) => h("p.muted.small", {}, text);
const problem = (error) => h("p.problem", { role: "alert" }, "✗ ", prose(error.message));

export function createFixTab(store) {
  const page = h("div.remedies", { tabindex: 0 });
  const element = h("div.tab", {}, page);

  /** A part of the tab whose slow job starts only when asked for. */
  function section(job, { title, label, about, waiting }, draw) {
    const body = h("div", { "data-job": job });
    const load = store.loader(
      (answer) => {
        fill(body, answer && draw(answer));
        const below = part.getBoundingClientRect().top - page.getBoundingClientRect().top;
        if (answer) page.scrollTop += below;
      },
      (error) => fill(body, problem(error), start("Try again")),
    );
    const start = (text) => button(text, () => store.request(job, store.state.finding));
    const offer = h("div.offer");
    const part = h("section", {}, h("h3", {}, title), offer, body);
    function update() {
      const { finding, requested } = store.state;
      const attempts = requested[`${job} ${finding}`] ?? 0;
      const isAsked = attempts > 0;
      part.hidden = !store.overview.findings[finding].jobs.includes(job);
      load([finding, attempts], async () => {
        fill(offer, !isAsked && [h("p.muted", {}, about), start(label)]);
        fill(body, isAsked && h("p.muted", { role: "status" }, waiting));
        return isAsked ? store.ask(job, { finding }) : null;
      });
    }
    return { element: part, update };
  }

  function card(fix, position) {
    const use = () => store.act("use", { finding: store.state.finding, fix: position });
    const edit = ({ code, count }) =>
      h("div.lines", {}, editLines(code), count > 1 && small(`same edit ×${count}`));
    return h(
      "li.card",
      {},
      h(
        "div.card-head",
        {},
        h("b", {}, prose(fix.description)),
        fix.applies && h("span.muted.small", {}, fix.counts),
        fix.applies && button("Apply", use, { "aria-label": `Apply fix ${position + 1}` }),
      ),
      fix.edits.map(edit),
      fix.moreEdits > 0 && small(`and ${fix.moreEdits} more edits`),
      h("p.proof", {}, "✓ On a rerun, ", prose(fix.proof), "."),
    );
  }

  function drawFixes({ fixes, rejected }) {
    const reasons = rejected.map(([tried, why]) => h("p", {}, prose(`${tried}: ${why}`)));
    const summary = h("summary", {}, `${rejected.length} tried and rejected`);
    return [
      fixes.length ? h("ol", {}, fixes.map(card)) : h("p", {}, "No fix held."),
      rejected.length > 0 && h("details.muted", { open: !fixes.length }, summary, reasons),
    ];
  }

  function saveForm() {
    const folder = h("input", { type: "search", value: "repro", "aria-label": "Folder" });
    const outcome = h("div", { role: "status" });
    const saved = ({ folder, files, aboutTest }) => [
      h(
        "p.proof",
        {},
        `✓ It fails in a fresh process. Wrote ${files.join(", ")} to `,
        h("code", {}, folder),
      ),
      small(prose(aboutTest)),
    ];
    async function onsubmit(event) {
      event.preventDefault();
      submit.disabled = true;
      fill(outcome, h("p.muted", {}, "Running it in a fresh process…"));
      const { finding } = store.state;
      const asked = store.source.ask("save", { finding, folder: folder.value });
      fill(outcome, await store.track(asked.then(saved, problem)));
      submit.disabled = false;
    }
    const submit = h("button", { type: "submit" }, "Save");
    return [h("form.offer", { onsubmit }, h("span", {}, "Folder"), folder, submit), outcome];
  }

  function drawRepro({ headline, code, symptom }) {
    const line = (text) => h("div.line", {}, codeCells({ code: text }));
    return [
      h(
        "div.card",
        {},
        h("div.card-head", {}, h("b", {}, prose(headline))),
        h("div.lines", {}, code.map(line)),
        h("p.bad", {}, "✗ ", prose(symptom)),
      ),
      saveForm(),
    ];
  }

  const fixes = {
    title: "Fixes",
    label: "Try fixes",
    about: "Derive fixes from the finding, and keep those that a rerun proves.",
    waiting: "Rerunning the pipeline with each candidate…",
  };
  const repro = {
    title: "Repro",
    label: "Cut it down",
    about: "Find the smallest graph that fails in the same way, to save as a bug report.",
    waiting: "Reducing…",
  };
  const sections = [section("reduce", repro, drawRepro), section("fixes", fixes, drawFixes)];

  function update() {
    const { findings, input } = store.overview;
    if (!findings.length) return fill(page, message("There is no finding to fix."));
    if (!findings[store.state.finding].jobs.length) {
      const why = input === null ? NO_JOBS : "Go back to the example to fix or reduce.";
      return fill(page, message(why));
    }
    if (page.firstChild !== sections[0].element) fill(page, ...sections.map((s) => s.element));
    for (const part of sections) part.update();
  }

  return { element, update };
}
