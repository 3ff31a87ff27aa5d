// The module that anywidget loads, after link.js. It holds the line to the kernel, and fetches the
// rest of the front end from there, since anywidget gives up on a module that takes 2 s to start.

const GONE = "The kernel that made this workbench is gone. Run the cells again to bring it back.";
const INTERRUPTED = "The kernel was interrupted before it answered.";

function connect(model) {
  const waiting = new Map();
  const page = Math.random().toString(36).slice(2); // Every page that shows a model hears every reply.
  let count = 0;
  let lose;
  const lost = new Promise((resolve) => (lose = resolve));

  model.on("msg:custom", (message) => {
    const asker = waiting.get(message.id);
    if ("error" in message) asker?.reject(new Error(message.error));
    else asker?.resolve(message.answer);
  });
  const kernel = model.widget_manager?.kernel;
  const isOver = (status) => ["restarting", "autorestarting", "dead"].includes(status);
  kernel?.statusChanged?.connect((_, status) => isOver(status) && lose());
  kernel?.disposed?.connect(() => lose());

  /** `print` gets what the kernel prints meanwhile. */
  function ask(kind, parameters, print) {
    const id = `${page}-${count++}`;
    const answer = new Promise((resolve, reject) => {
      waiting.set(id, { resolve, reject });
      lost.then(() => waiting.has(id) && reject(new Error(GONE)));
      const iopub = {
        // A reply comes before the kernel reports that it is idle, or else not at all.
        status: ({ content }) =>
          content.execution_state === "idle" && setTimeout(reject, 100, new Error(INTERRUPTED)),
        output: ({ content }) => content.text && print?.(content.text),
      };
      try {
        model.send({ id, kind, parameters, revision: model.get("overview").revision }, { iopub });
      } catch {
        lose();
      }
    });
    return answer.finally(() => waiting.delete(id));
  }

  /** After a late start anywidget drops all that the kernel sends, so go round its handler. */
  async function recover() {
    const whole = await model.widget_manager.get_model(model.get("key"));
    const plain = Object.getPrototypeOf(whole.constructor.prototype);
    whole.comm.on_msg(plain._handle_comm_msg.bind(whole));
    return ask("start", { missed: true });
  }

  const sources = ask("start", { missed: false }).catch(recover);
  const app = sources.then((files) => {
    const linked = (globalThis.atenWorkbench ??= new Map());
    const key = JSON.stringify(files);
    if (!linked.has(key)) linked.set(key, import(link(files, "app.js")));
    return linked.get(key);
  });
  return { ask, lost, app: app.catch((error) => console.error(error)) };
}

/** The kernel can rewrite a static view only in the page that ran its cell, not after a reload. */
async function rewriteStaticViews(model, kernel) {
  const [key, edition] = [model.get("key"), model.get("edition")];
  function* staleViews() {
    for (const { outputs } of model.widget_manager?.context?.model?.cells ?? []) {
      for (let index = 0; index < (outputs?.length ?? 0); index++) {
        const html = [outputs.get(index).data["text/html"]].flat().join("");
        const [, shown] = html.match(`^<div class="${key}" data-edition="(\\d+)"`) ?? [];
        if (shown < edition) yield [outputs, index];
      }
    }
  }
  if (staleViews().next().done) return;
  const data = await kernel.ask("static", {}).catch(() => null);
  for (const [outputs, index] of data ? staleViews() : []) {
    outputs.set(index, { output_type: "display_data", data, metadata: {} });
  }
}

async function show(model, el, kernel, signal) {
  // Saved widget state renders with no kernel behind it. The static view stays until one answers.
  const app = await Promise.race([kernel.app, kernel.lost]);
  if (signal.aborted) return;
  let shown = null;
  if (app) {
    const style = document.createElement("style");
    const twin = `.${model.get("key")}`;
    style.textContent = `${twin}, .jp-OutputArea-child:has(${twin}) { display: none !important; }`;
    el.append(style);
    const publish = (selection) => {
      model.set("selection", selection);
      model.save_changes();
    };
    const state = () => [model.get("overview"), model.get("selection")];
    shown = app.mount(el, { live: true, ask: kernel.ask, publish }, ...state());
    model.on("change:overview", () => shown?.setOverview(...state()));
    model.on("change:selection", () => shown?.setSelection(model.get("selection")));
    signal.addEventListener("abort", () => shown?.dispose());
  }
  await kernel.lost;
  shown?.dispose();
  shown = null;
  const notice = document.createElement("p");
  notice.textContent = GONE;
  notice.role = "status";
  notice.dataset.workbench = "gone";
  notice.style = "margin:0;padding:6px 12px;border-left:4px solid #c98a00;font-weight:600";
  notice.style.color = "var(--jp-content-font-color1)";
  el.replaceChildren(notice);
}

export default () => {
  let kernel;
  return {
    initialize({ model }) {
      kernel = connect(model);
      const rewrite = () => rewriteStaticViews(model, kernel);
      kernel.app.then(rewrite);
      model.on("change:edition", rewrite);
    },
    render({ model, el }) {
      const life = new AbortController();
      show(model, el, kernel, life.signal);
      return () => life.abort();
    },
  };
};
