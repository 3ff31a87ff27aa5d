// Building elements. A string is always text here, never markup.

function build(element, properties, children) {
  for (const [name, value] of Object.entries(properties ?? {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null && value !== undefined && value !== false) {
      element.setAttribute(name, value === true ? "" : value);
    }
  }
  return fill(element, children);
}

/** `h("div.a.b", attributes, ...children)`. Children that are null, false or "" are left out. */
export function h(selector, properties, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = build(document.createElement(tag), properties, children);
  element.classList.add(...classes);
  return element;
}

export function svg(tag, properties, ...children) {
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), properties, children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

/** Like `fill`, and the keyboard stays on the control with the same `data-key`. */
export function refill(element, ...children) {
  const active = element.getRootNode().activeElement;
  const key = element.contains(active) ? active.dataset.key : undefined;
  fill(element, children);
  if (key === undefined) return;
  const twin = [...element.querySelectorAll("[data-key]")].find((e) => e.dataset.key === key);
  (twin && !twin.disabled ? twin : element.closest("[tabindex]"))?.focus({ preventScroll: true });
}

export function button(label, onclick, properties = {}) {
  return h("button", { type: "button", "data-key": label, onclick, ...properties }, label);
}

export function toggles(label, options, chosen, choose) {
  const buttons = Object.entries(options).map(([value, text]) =>
    button(text, () => choose(value), { "aria-pressed": String(value === chosen) }),
  );
  return h("div.toggles", { role: "group", "aria-label": label }, buttons);
}

/** `options` are pairs of a value and its text. */
export function menu(label, options, chosen, choose, disabled = false) {
  const items = options.map(([value, text]) =>
    h("option", { value, selected: String(value) === String(chosen) }, text),
  );
  const onchange = (event) => choose(event.target.value);
  return h("select", { "aria-label": label, "data-key": label, onchange, disabled }, items);
}

/** A diagnostic's sentence, with its `quoted` names set as code. */
export function prose(sentence) {
  return sentence.split("`").map((part, index) => (index % 2 ? h("code", {}, part) : part));
}

/** A long name, with places to break it after `_` and `.`, and before a capital. */
export function breakable(name) {
  return name.split(/(?<=[_.])|(?<=[a-z])(?=[A-Z])/).map((part, i) => [i > 0 && h("wbr"), part]);
}

export function message(text) {
  return h("p.message", { role: "status" }, prose(text));
}

/** Scroll a list alone. `scrollIntoView` would move the notebook too. */
export function scrollWithin(list, item) {
  if (!item) return;
  const [outer, inner] = [list.getBoundingClientRect(), item.getBoundingClientRect()];
  if (inner.top < outer.top) list.scrollTop += inner.top - outer.top;
  else if (inner.bottom > outer.bottom) list.scrollTop += inner.bottom - outer.bottom;
}

/** A keydown listener that runs the handler named after the key, and keeps the key from others. */
export function onKeys(handlers) {
  return (event) => {
    // Many keyboards need Alt, or AltGr, which is Ctrl+Alt, to type `[` or `/`.
    const isCharacter = event.key.length === 1;
    const held = isCharacter ? "" : (event.altKey ? "Alt+" : "") + (event.shiftKey ? "Shift+" : "");
    const handler = handlers[held + event.key];
    if (!handler || event.metaKey || (event.ctrlKey && !(isCharacter && event.altKey))) return;
    event.preventDefault();
    event.stopPropagation();
    handler(event);
  };
}
