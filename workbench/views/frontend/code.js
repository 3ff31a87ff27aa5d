// Code with its parts coloured: a node's line, an edit's lines and a pass's source.
import { h, message, prose } from "./dom.js";
import { SIGNS } from "./format.js";

const PARTS =
  /(#.*$)|('[^']*')|([\w.]+(?=\())|((?<![\w.])-?\d[\d.e+-]*|\b(?:True|False|None)\b)|(^return\b)/g;
const KINDS = ["comment", "string", "call", "number", "keyword"];
const CHANGES = { "+": "added", "-": "removed", "~": "changed" };

const token = (kind, text) => (kind ? h(`span.token-${kind}`, {}, text) : text);

function coloured(line) {
  const pieces = [];
  let end = 0;
  for (const found of line.matchAll(PARTS)) {
    pieces.push(
      line.slice(end, found.index),
      token(KINDS[found.slice(1).findIndex(Boolean)], found[0]),
    );
    end = found.index + found[0].length;
  }
  return [...pieces, line.slice(end)];
}

export function codeCells({ code, change, raises, type }) {
  return [
    h("span.sign", {}, raises ? "✗" : SIGNS[change]),
    h("span.code", {}, coloured(code), type && token("comment", `  # ${type}`)),
  ];
}

export function editLines(lines) {
  return lines.map((line) => {
    const change = CHANGES[line[0]];
    return h(
      "div.line",
      { "data-change": change },
      h("span.sign", {}, SIGNS[change]),
      h("span", {}, coloured(line.slice(2))),
    );
  });
}

export function passSource({ name, missing, place, tokens, patch }) {
  const pieces = tokens?.map(([kind, text]) => token(kind, text));
  return [
    h(
      "section",
      {},
      h("h4", {}, h("b", {}, name), place && ` · ${place}`),
      missing ? message(missing) : h("pre", {}, pieces),
    ),
    patch &&
      h(
        "section",
        {},
        h("h4", {}, h("b.caution", {}, "patched"), " · ", prose(patch.description)),
        editLines(patch.code),
      ),
  ];
}
