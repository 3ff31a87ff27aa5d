// The entry for the HTML file: questions are looked up among the answers that it carries.
import { mount } from "./app.js";

const ABSENT = "This file does not hold that view. Display the lowering in a notebook to see it.";

function keyOf(kind, parameters) {
  return JSON.stringify([kind, Object.entries(parameters).sort(([a], [b]) => (a < b ? -1 : 1))]);
}

async function unpack(base64) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(stream).json();
}

export async function start() {
  const content = await unpack(document.getElementById("answers").textContent);
  let run = content.others[content.opening] ?? content; // The example's is the latter.
  async function ask(kind, parameters) {
    if (kind === "view") {
      run = content.others[parameters.input] ?? content;
      return shown.setOverview({ ...run.overview, revision: parameters.input }, run.selection);
    }
    const place = run.index[keyOf(kind, parameters)];
    if (place === undefined && parameters.kind === "time") return {}; // Only some stages are timed.
    if (place === undefined) throw new Error(ABSENT);
    return JSON.parse(content.answers[place]);
  }
  const source = { live: false, ask, publish() {} };
  const overview = { ...run.overview, revision: content.opening ?? undefined };
  const shown = mount(document.getElementById("workbench"), source, overview, run.selection);
  document.getElementById("report").hidden = true;
}
