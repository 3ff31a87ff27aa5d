"""Coordinates from Graphviz. It is told sizes alone, so no user's text ever reaches DOT."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

from workbench.views import layout

Item = dict[str, Any]
SECONDS = 5
_TITLE_HEIGHT = 18
_BATCH = 40  # Scenes for one process of Graphviz, which takes longer to start than to lay one out.
_DEFAULTS = """graph [mclimit=0.5 nodesep=0.3 nslimit=8 ranksep=0.3]
node [fixedsize=true label="" shape=box]
edge [arrowsize=0.6]"""


def placed(scenes: Sequence[Item]) -> Iterator[Item]:
    """Each scene with its size and the coordinates of its items, or else why it has `failed`."""
    sources = ["\n".join(_dot_lines(scene)) for scene in scenes]
    distinct, layouts = list(dict.fromkeys(sources)), dict[str, Item]()
    for start in range(0, len(distinct) - 1, _BATCH):
        layouts |= _laid_out_together(distinct[start : start + _BATCH])
    for scene, source in zip(scenes, sources, strict=True):
        try:
            yield _with_coordinates(scene, layouts.get(source) or _laid_out(source))
        except layout.LayoutError as error:
            yield {"failed": str(error)}


def _with_coordinates(scene: Item, laid: Item) -> Item:
    """Graphviz's y points up, and a browser's down."""
    boxes, edges, frames = scene["boxes"], scene["edges"], scene["frames"]
    _, _, width, height = _numbers(laid["bb"])
    objects = {item["name"]: item for item in laid.get("objects", ())}

    def point(pair: str) -> list[float]:
        x, y = _numbers(pair)
        return [round(x, 1), round(height - y, 1)]

    for index, box in enumerate(boxes):
        box["x"], box["y"] = point(objects[f"n{index}"]["pos"])
    for index, frame in enumerate(frames):
        left, bottom, right, top = _numbers(objects[f"cluster{index}"]["bb"])
        frame.update(x=left, y=height - top, w=right - left, h=top - bottom)
    for found in laid.get("edges", ()):
        edge, pairs = edges[int(found["id"])], found.get("pos", "").split(";")[0].split()
        edge["tip"] = next((point(pair[2:]) for pair in pairs if pair.startswith("e,")), None)
        edge["points"] = [point(pair) for pair in pairs if pair[0] not in "es"]
        if "lp" in found:
            edge["at"] = point(found["lp"])
    return scene | {"w": width, "h": height}


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


@lru_cache(maxsize=128)
def _laid_out(source: str) -> Item:
    return json.loads(layout.render(source, "json0", SECONDS))


def _laid_out_together(sources: Sequence[str]) -> dict[str, Item]:
    """The layout of each source. Empty if any fails, so that each can be tried alone."""
    try:
        output = layout.render("\n".join(sources), "json0", SECONDS)
    except layout.LayoutError:
        return {}
    documents = re.split(r"\n(?=\{)", output)
    if len(documents) != len(sources):  # pygraphviz reads only the first graph.
        return {}
    return dict(zip(sources, map(json.loads, documents), strict=True))


def _blank(width: float, height: float) -> str:
    """A label that takes up room, and for which Graphviz loads no font."""
    cell = f'<td fixedsize="true" width="{round(width)}" height="{round(height)}"></td>'
    return f'<<table border="0" cellpadding="0" cellspacing="0"><tr>{cell}</tr></table>>'


def _dot_lines(scene: Item) -> Iterator[str]:
    boxes_in, frames_in = defaultdict(list), defaultdict(list)
    for index, box in enumerate(scene["boxes"]):
        boxes_in[box.get("frame")].append((index, box))
    for index, frame in enumerate(scene["frames"]):
        frames_in[frame["frame"]].append((index, frame))

    def content(frame_id: str | None) -> Iterator[str]:
        for index, box in boxes_in[frame_id]:
            yield f"n{index} [height={box['h'] / 72:.3f} width={box['w'] / 72:.3f}]"
        for index, frame in frames_in[frame_id]:
            yield f"subgraph cluster{index} {{"
            yield f"label={_blank(frame['w'], _TITLE_HEIGHT)} labeljust=l margin=12"
            yield from content(frame["id"])
            yield "}"

    yield from ("digraph {", _DEFAULTS, *content(None))
    names = {box["id"]: f"n{index}" for index, box in enumerate(scene["boxes"])}
    for index, edge in enumerate(scene["edges"]):
        label = f"label={_blank(edge['w'], edge['h'])} " if edge.get("lines") else ""
        yield f"{names[edge['from']]} -> {names[edge['to']]} [{label}id={index}]"
    yield "}"
