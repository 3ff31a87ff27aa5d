"""A few nodes of a stage as Graphviz source."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from workbench.graph.program import op_name
from workbench.lineage.changes import Changes
from workbench.lineage.lineage import Lineage
from workbench.results.finding import Finding
from workbench.tensors.values import facts_of, is_plain, show_value

_LEVELS_ABOVE, _MOST_NODES, _MOST_USERS = 3, 18, 4
_INK, _GREY, _RED, _AMBER = "#1f2328", "#6e7781", "#cf222e", "#9a6700"
_STYLES = {
    "failing": {"fillcolor": _RED, "color": "#82071e", "fontcolor": "white", "penwidth": "2"},
    "added": {"fillcolor": "#dafbe1", "color": "#1a7f37"},
    "changed": {"fillcolor": "#fff8c5", "color": _AMBER},
    "removed": {"style": "rounded,dashed", "color": _GREY, "fontcolor": _GREY},
}


@dataclass(frozen=True)
class Neighbourhood:
    """The nodes to draw around a finding's node, with the removed ones that it names."""

    changes: Changes
    names: list[str]
    focus: str
    removed: tuple[str, ...]


def around_finding(changes: Changes, finding: Finding) -> Neighbourhood | None:
    """None if the finding has no node here, as one from another rank or call may not."""
    names = [prefix + name for prefix, body in changes.after.program.walk() for name in body.nodes]
    if finding.node is None or finding.node not in names:
        return None
    *_, focus = finding.node.rpartition(".")
    rest = finding.node
    while rest != focus:  # Descend into the body that holds the node.
        path = next(path for path in changes.after.program.bodies if rest.startswith(f"{path}."))
        side = changes.after.body(path)
        changes = changes.bodies.get(path) or Changes(side, side, Lineage.unchanged(side.program))
        rest = rest[len(path) + 1 :]
    program = changes.after.program
    removed = [name.rpartition(".")[2] for name in finding.removed]
    removed = [name for name in removed if name in changes.removed][:_MOST_USERS]
    names = [focus, *(name.rpartition(".")[2] for name in finding.related)]
    for gone in removed:
        names += [
            changes.lineage.survivors.get(old, "")
            for old in changes.before.program.calls[gone].inputs
        ]
    level = [focus]
    for distance in range(_LEVELS_ABOVE):
        level = [s for name in level if name in program.nodes for s in program.calls[name].inputs]
        names += level
        if distance == 0:
            names += [user.name for user in program.nodes[focus].users][:_MOST_USERS]
    shown = [name for name in dict.fromkeys(names) if name in program.nodes][:_MOST_NODES]
    return Neighbourhood(
        changes, sorted(shown, key=program.order.__getitem__), focus, tuple(removed)
    )


def _escaped(line: str) -> str:
    """Users' text stays text: no DOT escape or entity is honoured."""
    return " ".join(line.split())[:60].replace("\\", "\\\\").replace("&", "&amp;")


def _node_label(*lines: str) -> str:
    import graphviz

    return graphviz.nohtml("\\n".join(map(_escaped, lines)))


def _edge_style(value: Any) -> dict[str, str]:
    lines, style = [] if value is None else [show_value(value)], {}
    if isinstance(value, Tensor):
        facts = facts_of(value)
        if facts.offsets:
            lines.append(f"offsets {facts.offsets}")
        if facts.strides:
            lines.append(f"strides {facts.strides}")
        if is_plain(value) and not value.is_contiguous():
            lines.append("not contiguous")
            style = {"color": _AMBER, "fontcolor": _AMBER, "penwidth": "2"}
    # Without the spaces, Graphviz sets a label right against its edge.
    return style | {"label": "".join(f"  {_escaped(line)}\\l" for line in lines)}


def to_dot(view: Neighbourhood) -> str:
    import graphviz

    changes, program = view.changes, view.changes.after.program
    graph = graphviz.Digraph(
        graph_attr={"bgcolor": "white", "nodesep": "0.45", "ranksep": "0.25", "pad": "0.15"},
        node_attr={
            "shape": "box",
            "style": "rounded,filled",
            "fillcolor": "#f6f8fa",
            "color": "#8c959f",
            "fontcolor": _INK,
            "fontname": "Helvetica",
            "fontsize": "11",
            "margin": "0.16,0.06",
        },
        edge_attr={
            "fontname": "Helvetica",
            "fontsize": "9",
            "color": _GREY,
            "fontcolor": "#57606a",
            "arrowsize": "0.7",
        },
    )
    ids = {name: f"n{index}" for index, name in enumerate(view.names)}
    for name in view.names:
        node, change = program.nodes[name], changes.of(name)
        state = change.change if change and change.is_edit else ""
        title = f"✗ {name}" if name == view.focus else f"{name} ({state})" if state else name
        style = _STYLES.get("failing" if name == view.focus else state, {})
        graph.node(ids[name], _node_label(title, op_name(node)), **style)
        for source in dict.fromkeys(program.calls[name].inputs):
            if source in ids:
                graph.edge(ids[source], ids[name], **_edge_style(changes.after.own_value(source)))
    _add_removed(graph, view, ids)
    return str(graph.source)


def _add_removed(graph: Any, view: Neighbourhood, ids: dict[str, str]) -> None:
    before, survivors = view.changes.before, view.changes.lineage.survivors
    old_ids = {old: ids[new] for old, new in survivors.items() if new in ids}
    old_ids |= {name: f"g{index}" for index, name in enumerate(view.removed)}
    faint = {"style": "dashed", "color": _GREY, "fontcolor": _GREY}
    for name in view.removed:
        node = before.program.nodes[name]
        graph.node(
            old_ids[name], _node_label(f"{name} (removed)", op_name(node)), **_STYLES["removed"]
        )
        for source in node.all_input_nodes:
            if source.name in old_ids and source.name not in view.removed:
                graph.edge(old_ids[source.name], old_ids[name], **faint)
        for user in node.users:
            if user.name in old_ids:
                style = _edge_style(before.value(name)) | faint
                graph.edge(old_ids[name], old_ids[user.name], **style)
