// A stage as lines of code. A compiled stage has its generated code beside them.
import { codeCells, sourceLines } from "./code.js";
import { fill, h, menu, message, refill } from "./dom.js";
import { createRows, nodesOf } from "./rows.js";

export function createCodeTab(store) {
  let kernels = [];
  let chosen = null; // The name of the kernel that is shown.
  let followed = null; // The node whose kernel was last looked up.
  const kernel = () => kernels.find(({ name }) => name === chosen);
  const isInKernel = (node) => kernel()?.nodes.includes(node.name);
  const rows = createRows(store, "Code", (node) => [
    isInKernel(node) && h("span.in-kernel", { title: `Computed in ${chosen}` }),
    codeCells(node),
  ]);
  const [bar, text] = [h("div.bar"), h("pre", { tabindex: 0, "aria-label": "Generated code" })];
  const pane = h("div.generated.source", {}, bar, text);
  const body = h("div.body");
  const element = h("div.tab", {}, body);

  function choose(name) {
    chosen = name;
    const { nodes } = kernel();
    if (nodes.length && !nodes.includes(store.state.node)) store.show((followed = nodes.at(-1)));
    drawKernel();
  }

  function drawKernel() {
    const { stage, node } = store.state;
    if (!kernels.length) return;
    const own = kernels.find(({ nodes }) => nodes.includes(node));
    if (node !== followed && own && !kernel()?.nodes.includes(node)) chosen = own.name;
    [chosen, followed] = [kernel() ? chosen : kernels[0].name, node];
    const names = kernels.map(({ name }) => [name, name]);
    const count = kernel().nodes.length;
    const about = node && !own ? `No kernel computes ${node}.` : count > 1 && `${count} nodes fused`;
    refill(bar, menu("Kernel", names, chosen, choose), about && h("span.about", {}, about));
    loadSource([stage, chosen], () => store.ask("kernel", { stage, name: chosen }));
    rows.redraw();
  }

  const loadSource = store.loader(
    ({ tokens }) => {
      fill(text, sourceLines(tokens));
      text.scrollTo(0, 0);
    },
    (error) => fill(text, message(error.message)),
    text,
  );
  const load = store.loader(
    ([nodes, generated]) => {
      [kernels, followed] = [generated.kernels, null];
      if (!rows.element.parentNode) fill(body, rows.element);
      if (kernels.length) body.append(pane);
      else pane.remove();
      rows.show(nodes);
      drawKernel();
    },
    (error) => fill(body, message(error.message)),
    element,
  );

  function update() {
    const { stage, node } = store.state;
    load(stage, () => {
      kernels = [];
      return Promise.all([nodesOf(store, stage), store.ask("generated", { stage })]);
    });
    if (node !== followed) drawKernel();
    rows.update();
  }

  return { element, update };
}
