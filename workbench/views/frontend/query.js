// Matching nodes against what people type: names, operators, shapes, modules and source text.

const SHAPE = /^\([\d,]*\)?$/;
const DTYPES = { bfloat: "bf", float: "f", uint: "u", int: "i", complex: "c" };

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

function shortDtype(word) {
  return word.replace(/^(?:torch\.)?(b?float|u?int|complex)(?=\d)/, (_, kind) => DTYPES[kind]);
}

/** The nodes that match every word, with a `rank`: those that need their source line come last. */
export function matching(nodes, query) {
  const words = wordsOf(query);
  const rankOf = ({ name, op, module, type, source, change, line }) => {
    const own = `${name} ${op} ${module} ${type} ${source} ${change}`.toLowerCase();
    const inOwn = (word) => own.includes(word) || type.includes(shortDtype(word));
    if (words.every(inOwn)) return name === words[0] ? 0 : name.startsWith(words[0]) ? 1 : 2;
    const code = tight(line).replace(/\btorch\.ops\./g, "");
    const inCode = (word) => !SHAPE.test(word) && code.includes(word);
    return words.every((word) => inOwn(word) || inCode(word)) ? 3 : null;
  };
  return nodes.map((node) => ({ ...node, rank: rankOf(node) })).filter(({ rank }) => rank !== null);
}
