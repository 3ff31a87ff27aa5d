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

/** A sentence of a cause. It may end in a call, or in a traceback's line of code. */
export function codeIn(sentence) {
  const ending = /^(.*?)(\b[\w.]+ = [\w.]+\(.*\))$/.exec(sentence);
  const [, words, code] = /^(in \S+, [^`]+?:\d+: )(.+)$/.exec(sentence) ?? ending ?? [];
  const isQuoted = words?.split("`").length % 2 === 0;
  return code && !isQuoted ? [prose(words), h("code", {}, coloured(code))] : prose(sentence);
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

function sourceLine(number, pieces, mark) {
  return h(
    "div.line",
    { "data-mark": mark, "data-line": number },
    h("span.number", {}, String(number)),
    h("span", {}, pieces),
  );
}

function splitLines(tokens) {
  const lines = [[]];
  for (const [kind, text] of tokens) {
    for (const [index, part] of text.split("\n").entries()) {
      if (index) lines.push([]);
      lines.at(-1).push(token(kind, part));
    }
  }
  return lines.slice(0, -1);
}

export const sourceLines = (tokens) =>
  splitLines(tokens).map((pieces, index) => sourceLine(index + 1, pieces));

/** A line of a pass by itself, under its file's name. */
export function excerpt({ file, number, code, mark }) {
  return h("section", {}, h("h4", {}, file), h("pre", {}, sourceLine(number, coloured(code), mark)));
}

/** `marks` are lines, each with a `mark`. Those that lie in a helper follow the source. */
export function passSource({ name, missing, place, file, start, tokens, patch }, marks = []) {
  const lines = splitLines(tokens ?? []);
  const isAt = (index) => (line) => line.file === file && line.number === start + index;
  const rows = lines.map((pieces, i) => sourceLine((start ?? 1) + i, pieces, marks.find(isAt(i))?.mark));
  const isFirst = (line) => marks.find((m) => m.file === line.file && m.number === line.number) === line;
  const elsewhere = marks.filter((line) => isFirst(line) && !lines.some((_, i) => isAt(i)(line)));
  return [
    h(
      "section",
      {},
      h("h4", {}, h("b", {}, name), place && ` · ${place}`),
      missing ? message(missing) : h("pre", {}, rows),
    ),
    elsewhere.map(excerpt),
    patch &&
      h(
        "section",
        {},
        h("h4", {}, h("b.caution", {}, "patched"), " · ", prose(patch.description)),
        editLines(patch.code),
      ),
  ];
}
