"""Coordinates from Graphviz. It is told sizes alone, so no user's text ever reaches DOT."""

import json
from collections import defaultdict
from functools import lru_cache
from typing import Any

from workbench.views import layout

Item = dict[str, Any]
SECONDS = 5
_TITLE_HEIGHT = 18


def place(boxes: list[Item], edges: list[Item], frames: list[Item]) -> tuple[float, float]:
    """Add coordinates to each item, with y pointing down. Returns the size of the whole."""
    laid = _laid_out(_to_dot(boxes, edges, frames))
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
    return width, height


def _numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


@lru_cache(maxsize=128)
def _laid_out(source: str) -> Item:
    return json.loads(layout.render(source, "json0", SECONDS))


def _blank(width: float, height: float) -> str:
    """A label that takes up room, and for which Graphviz loads no font."""
    cell = f'<td fixedsize="true" width="{round(width)}" height="{round(height)}"></td>'
    return f'<<table border="0" cellpadding="0" cellspacing="0"><tr>{cell}</tr></table>>'


def _to_dot(boxes: list[Item], edges: list[Item], frames: list[Item]) -> str:
    import graphviz

    graph = graphviz.Digraph(
        graph_attr={"nodesep": "0.3", "ranksep": "0.3", "nslimit": "8", "mclimit": "0.5"},
        node_attr={"shape": "box", "fixedsize": "true", "label": ""},
        edge_attr={"arrowsize": "0.6"},
    )
    boxes_in, frames_in = defaultdict(list), defaultdict(list)
    for index, box in enumerate(boxes):
        boxes_in[box.get("frame")].append(index)
    for index, frame in enumerate(frames):
        frames_in[frame["frame"]].append(index)

    def fill(target: Any, frame_id: str | None) -> None:
        for index in boxes_in[frame_id]:
            width, height = (f"{boxes[index][size] / 72:.3f}" for size in "wh")
            target.node(f"n{index}", width=width, height=height)
        for index in frames_in[frame_id]:
            with target.subgraph(name=f"cluster{index}") as cluster:
                cluster.attr(
                    label=_blank(frames[index]["w"], _TITLE_HEIGHT), margin="12", labeljust="l"
                )
                fill(cluster, frames[index]["id"])

    fill(graph, None)
    names = {box["id"]: f"n{index}" for index, box in enumerate(boxes)}
    for index, edge in enumerate(edges):
        label = _blank(edge["w"], edge["h"]) if edge.get("lines") else None
        graph.edge(names[edge["from"]], names[edge["to"]], label, id=str(index))
    return str(graph.source)
