// The entry for anywidget: questions go to the kernel.
import { mount } from "./app.js";

function render({ model, el }) {
  const waiting = new Map();
  const view = Math.random().toString(36).slice(2); // Every view of a model hears every reply.
  let count = 0;
  let shown = null;

  function ask(kind, parameters) {
    const id = `${view}-${count++}`;
    return new Promise((resolve, reject) => {
      waiting.set(id, { resolve, reject });
      model.send({ id, kind, parameters, revision: model.get("overview").revision });
    });
  }

  function publish(selection) {
    model.set("selection", selection);
    model.save_changes();
  }

  model.on("msg:custom", (message) => {
    const asker = waiting.get(message.id);
    waiting.delete(message.id);
    if ("error" in message) asker?.reject(new Error(message.error));
    else asker?.resolve(message.answer);
  });
  model.on("change:overview", () => shown?.setOverview(model.get("overview")));
  model.on("change:selection", () => shown?.setSelection(model.get("selection")));

  // Saved widget state renders with no kernel behind it. The static view stays until one answers.
  function takeOver() {
    const style = document.createElement("style");
    const twin = `.${model.get("static_class")}`;
    style.textContent = `${twin}, .jp-OutputArea-child:has(${twin}) { display: none !important; }`;
    el.append(style);
    shown = mount(el, { live: true, ask, publish }, model.get("overview"), model.get("selection"));
  }
  ask("source", { stage: 0 }).then(takeOver, takeOver);

  return () => {
    waiting.clear();
    shown?.dispose();
  };
}

export default { render };
