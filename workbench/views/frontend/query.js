// Matching nodes against what people type: names, operators, shapes, modules and source text.

const SHAPE = /^\([\d,]*\)?$/;
const CHANGES = ["added", "removed", "changed"];
const DTYPES = { bfloat: "bf", float: "f", uint: "u", int: "i", complex: "c" };
const ALIASES = {
  half: "f16",
  float: "f32",
  double: "f64",
  short: "i16",
  int: "i32",
  long: "i64",
  cfloat: "c64",
  cdouble: "c128",
};

/** Without the spaces that Python puts in a shape or a call. */
const tight = (text) => text.toLowerCase().replace(/\s*,\s*/g, ",");

/** The words of a query, each spelled as the table spells it. */
function wordsOf(query) {
  return tight(query)
    .replace(/torch\.size\(\[([\d,]*)\]\)|(?<![\w\])])\[([\d,]+)\]/g, "($1$2)")
    .replace(/(?<=^|\s)(\d+(?:,\d+)+)(?=$|\s)/g, "($1)")
    .replace(/(?<=^|\s)\((\d+)\)/g, "($1,)")
    .replace(/\btorch\.ops\./g, "")
    .replaceAll("::", ".")
    .split(/\s+/)
    .filter(Boolean);
}

/** The table's name for the dtype that a word names, or null. */
function dtypeOf(word) {
  const name = word.replace(/^torch\./, "");
  if (name !== word && Object.hasOwn(ALIASES, name)) return ALIASES[name];
  const short = name.replace(/^(b?float|u?int|complex)(?=\d)/, (kind) => DTYPES[kind]);
  return /^(bool|(bf|[fuic])(8|16|32|64|128)(_e\w+)?)$/.test(short) ? short : null;
}

/** 2 if a word is in the node's own facts, 3 in those of its origins, and 4 in its source line. */
function rankOfWord(word, { name, op, module, type, source, change, line, origins }) {
  const dtype = dtypeOf(word);
  // A module may be called `c64`, so only a dtype's long name is nothing but a dtype.
  const isInText = (text) => !(dtype && dtype !== word) && text.toLowerCase().includes(word);
  if (dtype ? type.split(/\W+/).includes(dtype) : type.includes(word)) return 2;
  if (CHANGES.includes(word)) return change === word ? 2 : Infinity;
  if (isInText(`${name} ${op} ${module} ${source}`)) return 2;
  if (isInText(origins)) return 3;
  const code = tight(line).replace(/\btorch\.ops\./g, "");
  return !dtype && !SHAPE.test(word) && code.includes(word) ? 4 : Infinity;
}

/** The nodes that match every word, each with a `rank`. The best have the lowest. */
export function matching(nodes, query) {
  const words = wordsOf(query);
  const rankOf = (node) => {
    const rank = Math.max(2, ...words.map((word) => rankOfWord(word, node)));
    if (rank > 2) return rank;
    return node.name === words[0] ? 0 : node.name.startsWith(words[0]) ? 1 : 2;
  };
  return nodes.map((node) => ({ ...node, rank: rankOf(node) })).filter(({ rank }) => rank < Infinity);
}
