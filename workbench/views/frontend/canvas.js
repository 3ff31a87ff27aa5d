// A surface for one scene: pan, zoom, pick, and walk by keys.
import { button, fill, h, onKeys, svg } from "./dom.js";
import { drawLegend, drawOverlay, drawScene } from "./drawing.js";

const [LEAST_SCALE, READABLE_SCALE, MOST_SCALE, MARGIN, DRAG] = [0.02, 0.85, 3, 22, 4];

/** `actions` has `pick(box)`, and may have `open(box)` and `fold(id)`. */
export function createCanvas(label, actions) {
  let scene = { boxes: [], edges: [], frames: [], w: 1, h: 1 };
  let camera = { x: 0, y: 0, scale: 1 };
  let selected = null;
  let clicks = 0; // 2 on the second press of a double click.
  let picked = null; // The node that the first press selected.
  let framing = null; // Redone when the size changes, until the user moves the picture.
  const world = svg("g");
  const legend = h("div.legend", { "aria-label": "Legend" });
  const surface = svg(
    "svg",
    { onpointerdown, onmousedown: (event) => (clicks = event.detail) },
    world,
  );
  const keys = onKeys({
    ArrowUp: () => walk((from) => linked(from, "to", "from")),
    ArrowDown: () => walk((from) => linked(from, "from", "to")),
    ArrowLeft: () => walk((from) => beside(from, -1)),
    ArrowRight: () => walk((from) => beside(from, 1)),
    Enter: () => boxOf(selected) && actions.open?.(boxOf(selected)),
    Backspace: () => boxOf(selected)?.frame && actions.fold?.(boxOf(selected).frame),
    "+": () => zoom(1.25),
    "=": () => zoom(1.25),
    "-": () => zoom(0.8),
    f: () => frame(() => fit(LEAST_SCALE)),
  });
  const element = h(
    "div.canvas",
    {
      tabindex: 0,
      role: "application",
      "aria-label": label,
      onkeydown: (e) => e.target === element && keys(e),
    },
    surface,
    legend,
    h(
      "div.zoom.toggles",
      {},
      button("−", () => zoom(0.8), { "aria-label": "Zoom out" }),
      button("+", () => zoom(1.25), { "aria-label": "Zoom in" }),
      button("Fit", () => frame(() => fit(LEAST_SCALE))),
    ),
  );
  element.addEventListener("wheel", onwheel, { passive: false });
  new ResizeObserver(() => element.clientWidth && framing?.()).observe(element);

  const boxOf = (id) => scene.boxes.find((box) => box.id === id);
  const boxAt = (target) => boxOf(target.closest("[data-id]")?.dataset.id);

  function look(next) {
    camera = { ...camera, ...next };
    world.setAttribute("transform", `translate(${camera.x} ${camera.y}) scale(${camera.scale})`);
  }

  function move(next) {
    framing = null;
    look(next);
  }

  function frame(how) {
    framing = how;
    how();
  }

  function fittingScale(least) {
    const across = (element.clientWidth - 2 * MARGIN) / scene.w;
    return Math.max(least, Math.min(1, across, (element.clientHeight - 2 * MARGIN) / scene.h));
  }

  /** All of the scene, or its start if all would be smaller than `least`. */
  function fit(least) {
    const scale = fittingScale(least);
    const [width, height] = [element.clientWidth, element.clientHeight];
    const start = scene.boxes.filter((box) => box.y < height / scale).map((box) => box.x);
    const fits = scene.w * scale <= width || !start.length;
    const middle = fits ? scene.w / 2 : start.toSorted((a, b) => a - b)[start.length >> 1];
    look({
      scale,
      x: width / 2 - middle * scale,
      y: Math.max(MARGIN, (height - scene.h * scale) / 2),
    });
  }

  /** All of the scene if that can be read, and else its start, as large as its width allows. */
  function overview() {
    const across = Math.min(1, (element.clientWidth - 2 * MARGIN) / scene.w);
    fit(fittingScale(0) < READABLE_SCALE ? Math.max(READABLE_SCALE, across) : READABLE_SCALE);
  }

  /** The middle of some boxes if they fit in the canvas together, and else the `main` one. */
  function middleOf(main, ids) {
    const boxes = ids.map(boxOf).filter(Boolean);
    const scale = fittingScale(READABLE_SCALE);
    const along = (at, size, room) => {
      const low = Math.min(...boxes.map((box) => box[at] - box[size] / 2));
      const high = Math.max(...boxes.map((box) => box[at] + box[size] / 2));
      return boxes.length && (high - low) * scale <= room ? (low + high) / 2 : main[at];
    };
    return { x: along("x", "w", element.clientWidth), y: along("y", "h", element.clientHeight) };
  }

  /** As near the middle as it can be without giving up part of the scene for empty space. */
  function centre(box) {
    const scale = fittingScale(READABLE_SCALE);
    const place = (room, at, size) => {
      const ends = [MARGIN, room - size * scale - MARGIN];
      return Math.min(Math.max(room / 2 - at * scale, Math.min(...ends)), Math.max(...ends));
    };
    look({
      scale,
      x: place(element.clientWidth, box.x, scene.w),
      y: place(element.clientHeight, box.y, scene.h),
    });
  }

  function zoom(factor, x = element.clientWidth / 2, y = element.clientHeight / 2) {
    const scale = Math.min(MOST_SCALE, Math.max(LEAST_SCALE, camera.scale * factor));
    const ratio = scale / camera.scale;
    move({ scale, x: x - (x - camera.x) * ratio, y: y - (y - camera.y) * ratio });
  }

  // A plain wheel scrolls the notebook until the picture has been clicked.
  function onwheel(event) {
    const zooms = event.ctrlKey || event.metaKey;
    if (!zooms && !element.matches(":focus-within")) return;
    event.preventDefault();
    const { left, top } = element.getBoundingClientRect();
    const turn = Math.max(-30, Math.min(30, event.deltaY));
    if (zooms) zoom(Math.exp(-turn / 150), event.clientX - left, event.clientY - top);
    else move({ x: camera.x - event.deltaX, y: camera.y - event.deltaY });
  }

  function onpointerdown(down) {
    if (down.button !== 0) return;
    const start = camera;
    const drag = new AbortController();
    const listen = (type, listener) =>
      window.addEventListener(type, listener, { signal: drag.signal });
    let moved = false;
    listen("pointermove", (event) => {
      const [x, y] = [event.clientX - down.clientX, event.clientY - down.clientY];
      moved ||= Math.hypot(x, y) > DRAG;
      if (moved) move({ x: start.x + x, y: start.y + y });
    });
    const [box, folded] = [boxAt(down.target), down.target.closest("[data-frame]")?.dataset.frame];
    listen("pointercancel", () => drag.abort());
    listen("pointerup", () => {
      drag.abort();
      element.focus({ preventScroll: true });
      if (moved) return;
      // A group is unfolded by the first click, and the second would land on what replaced it.
      if (clicks > 1) return picked && picked === box?.id && actions.open?.(box);
      picked = box?.kind === "group" ? null : box?.id;
      if (folded) actions.fold?.(folded);
      else if (box?.kind === "group") actions.open?.(box);
      else if (box) actions.pick(boxOf(box.stands) ?? box);
    });
  }

  function linked(box, here, there) {
    const others = scene.edges
      .filter((edge) => edge[here] === box.id)
      .map((edge) => boxOf(edge[there]));
    return nearest(
      box,
      others.map((other) => boxOf(other.stands) ?? other),
    );
  }

  function beside(box, direction) {
    const isBeside = (other) => other.kind !== "stub" && (other.x - box.x) * direction > box.w / 2;
    return nearest(box, scene.boxes.filter(isBeside));
  }

  function nearest(box, others) {
    const distance = (other) => Math.abs(other.x - box.x) + 4 * Math.abs(other.y - box.y);
    return others.toSorted((a, b) => distance(a) - distance(b))[0];
  }

  function walk(next) {
    const box = boxOf(selected) ? next(boxOf(selected)) : scene.boxes[0];
    if (!box) return;
    actions.pick(box);
    select(box.id);
    const { x, y } = pointOf(box.id);
    const [width, height] = [element.clientWidth, element.clientHeight];
    if (x < box.w / 2 || x > width - box.w / 2 || y < 0 || y > height - box.h) {
      move({ x: camera.x + width / 2 - x, y: camera.y + height / 2 - y });
    }
  }

  /** The middle of the top side of a box or frame, in the scene. */
  function topOf(id) {
    const [box, open] = [boxOf(id), scene.frames.find((found) => found.id === id)];
    return box ? { x: box.x, y: box.y - box.h / 2 } : open && { x: open.x + open.w / 2, y: open.y };
  }

  function pointOf(id) {
    const top = topOf(id);
    return top && { x: camera.x + top.x * camera.scale, y: camera.y + top.y * camera.scale };
  }

  function select(id) {
    selected = id;
    for (const box of world.querySelectorAll(".box"))
      box.classList.toggle("selected", box.dataset.id === id);
    for (const edge of world.querySelectorAll(".edge")) {
      edge.classList.toggle("selected", edge.dataset.from === id || edge.dataset.to === id);
    }
  }

  return {
    element,
    select,
    has: (id) => Boolean(boxOf(id)),

    /** `keep` has an id in the old scene and one in the new, which is to stay where that one was. */
    show(next, { keep = [], focus = null, along = [], overlay = null } = {}) {
      const point = element.clientWidth ? pointOf(keep[0]) : null;
      // An overview may have been shrunk to fit. What is unfolded in it should be readable.
      if (framing && point && next.boxes.length > scene.boxes.length)
        camera = { ...camera, scale: Math.max(camera.scale, READABLE_SCALE) };
      scene = next;
      fill(world, drawScene(scene));
      fill(legend, drawLegend(scene));
      if (overlay) drawOverlay(world, scene.boxes, overlay.kind, overlay.values);
      select(selected);
      const top = point && topOf(keep[1]);
      const box = boxOf(focus) ?? topOf(focus);
      if (top) move({ x: point.x - top.x * camera.scale, y: point.y - top.y * camera.scale });
      else frame(box ? () => centre(middleOf(box, along)) : overview);
    },
  };
}
