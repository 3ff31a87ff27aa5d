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
  async function ask(kind, parameters) {
    const place = content.index[keyOf(kind, parameters)];
    if (place === undefined) throw new Error(ABSENT);
    return JSON.parse(content.answers[place]);
  }
  const source = { live: false, ask, publish() {} };
  mount(document.getElementById("workbench"), source, content.overview, content.selection);
  document.getElementById("report").hidden = true;
}
