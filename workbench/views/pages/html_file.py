"""The workbench as one file: the same front end, with its answers worked out beforehand."""

import base64
import gzip
import json
import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from html import escape
from pathlib import Path
from typing import Any

import torch

from workbench import paths
from workbench.execution.conditions import working_conditions
from workbench.results.probe import Probe
from workbench.views import assets, text
from workbench.views.model import geometry
from workbench.views.model.measures import KINDS
from workbench.views.model.overview import overview
from workbench.views.model.queries import Answer, Queries
from workbench.views.snapshot import LoweringSnapshot

Query = tuple[str, dict[str, Any]]
_MOST_SITES, _MOST_EDITS, _MOST_UNFOLDED, _MOST_INPUTS = 12, 24, 32, 4
_MOST_TOLD_SITES = 48
_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode
_key_json = json.JSONEncoder(separators=(",", ":"), ensure_ascii=False).encode
_KIND = "a page of the workbench"
# Every page starts so, which tells it from the user's own.
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
<meta http-equiv="Content-Security-Policy"
  content="default-src 'none'; script-src 'unsafe-inline' blob:; style-src 'unsafe-inline'">
"""
_PAGE = """\
<title>{title}</title>
<body style="margin:0">
<pre id="report" style="margin:16px;white-space:pre-wrap">{report}</pre>
<div id="workbench"></div>
<script type="text/plain" id="answers">{answers}</script>
<script type="module">{script}</script>
</html>
"""


def write(
    snapshot: LoweringSnapshot,
    snapshot_on: Callable[[Probe], LoweringSnapshot],
    path: str | os.PathLike[str],
) -> Path:
    target = require_writable(path)
    probes = dict.fromkeys(f.probe for f in snapshot.findings if f.probe in snapshot.inputs)
    inputs = tuple(filter(None, probes))[:_MOST_INPUTS]
    places: dict[str, int] = {}
    content = _packed(replace(snapshot, inputs=inputs), places)
    others = [_packed(replace(snapshot_on(probe), inputs=inputs), places) for probe in inputs]
    answers = [_shared(answer) for answer in places]
    opening = replace(snapshot, inputs=inputs).position_of(snapshot.opening_input)
    data = _json(content | {"others": others, "answers": answers, "opening": opening}).encode()
    page = _PAGE.format(
        title=escape(paths.shared_data(content["overview"]["headline"]).replace("`", "")),
        report=escape(paths.shared_data(text.report(snapshot))),
        answers=base64.b64encode(gzip.compress(data, 6, mtime=0)).decode(),
        script=assets.file_script(),
    )
    return write_page(target, page)


def require_writable(path: object) -> Path:
    return paths.require_writable(path, _is_page, _KIND)


def write_page(target: Path, page: str) -> Path:
    """`page` is what follows `_HEAD`."""
    with paths.atomic_write(target, _is_page, _KIND) as file:
        file.write(text.printable(_HEAD + page).encode())
    return target


def _is_page(path: Path) -> bool:
    with path.open(encoding="utf-8", errors="replace") as file:
        return file.read(len(_HEAD)) == _HEAD


def _packed(snapshot: LoweringSnapshot, places: dict[str, int]) -> dict[str, Any]:
    """One run of the stages. `places` numbers the answers, so that equal ones are stored once."""
    with working_conditions(), torch.no_grad():
        index = _index(Queries(snapshot, shareable=True), places)
    opening = {"overview": overview(snapshot), "selection": snapshot.opening._asdict()}
    return paths.shared_data(opening) | {"index": index}


def _index(queries: Queries, places: dict[str, int]) -> dict[str, int]:
    """The place of the answer to each query, by the query's key."""

    def place(answer: Answer) -> int:
        return places.setdefault(_json(answer), len(places))

    snapshot = queries.snapshot
    idle = {i for i in range(2, len(snapshot.stages)) if _repeats_the_last(snapshot, i)}
    answered_by: dict[str, str] = {}  # A key itself, or that of an earlier stage's query.
    found: dict[str, int] = {}
    scenes: dict[str, Answer] = {}  # They are laid out together, at the end.
    latest: dict[str, tuple[Answer, int]] = {}  # By node. Comparing is quicker than encoding.
    for kind, parameters in _all_queries(queries):
        if (key := _key(kind, parameters)) in answered_by:
            continue
        answered_by[key] = key
        repeats = kind != "source" and parameters["stage"] in idle
        last = _key(kind, parameters | {"stage": parameters["stage"] - 1}) if repeats else ""
        if last in answered_by:
            answered_by[key] = answered_by[last]
        elif kind == "scene":
            scenes[key] = queries.unplaced_scene(**parameters)
        elif kind == "node":
            name, answer = parameters["name"], queries.node(**parameters)
            if name not in latest or latest[name][0] != answer:
                latest[name] = answer, place(answer)
            found[key] = latest[name][1]
        else:
            found[key] = place(queries.ask(kind, parameters))
    found.update(zip(scenes, map(place, geometry.placed(list(scenes.values()))), strict=True))
    return {key: found[first] for key, first in answered_by.items()}


def _repeats_the_last(snapshot: LoweringSnapshot, stage: int) -> bool:
    """Whether this pass and the one before both left the graph and its run as they were."""
    earliest, *later = snapshot.stages[stage - 2 : stage + 1]
    has_finding = any(finding.stage_index in (stage - 1, stage) for finding in snapshot.findings)
    is_partitioner = snapshot.partitioning is not None and snapshot.partitioning.stage == stage
    is_idle = all(not (s.changed or s.is_compiled) and s.run is earliest.run for s in later)
    return is_idle and not (has_finding or is_partitioner)


def _shared(answer: str) -> str:
    """An answer with its paths made fit to share. Few hold any."""
    has_path = "/" in answer or "\\\\" in answer
    return _json(paths.shared_data(json.loads(answer))) if has_path else answer


def _key(kind: str, parameters: dict[str, Any]) -> str:
    """As `keyOf` in file.js."""
    return _key_json([kind, sorted(parameters.items())])


def _all_queries(queries: Queries) -> Iterator[Query]:
    findings = queries.snapshot.findings
    for stage in range(len(queries.snapshot.stages)):
        at = {"stage": stage}
        yield from ((kind, at) for kind in ("scene", "table", "edits", "source", "operators"))
        yield "generated", at
        kernels = queries.snapshot.stages[stage].step.generated
        yield from (("kernel", at | {"name": kernel.name}) for kernel in kernels)
        yield from (("measure", at | {"kind": kind}) for kind in KINDS if kind != "time")
        yield from (("node", at | {"name": name}) for name in queries.graph(stage).vertices)
        edits = queries.edits(stage)["edits"]
        for side in ("both", "before", "after") if edits else ():
            yield "scene", at | {"side": side}
            for site in (edit["sites"][0] for edit in edits[:_MOST_EDITS]):
                for shown in (site, *site.get("steps", ())):
                    yield "scene", at | {"side": side, "edit": shown["nodes"]}
    for stage in {len(queries.snapshot.stages) - 1, *(f.stage_index for f in findings)}:
        yield "measure", {"stage": stage, "kind": "time"}  # Each takes a run of its own.
        groups = queries.tree(stage).groups
        nearest = sorted(groups, key=lambda name: len(queries.tree(stage).path_to(name)))
        for name in nearest[1 : _MOST_UNFOLDED + 1]:
            yield "scene", {"stage": stage, "inside": name}
    for index, finding in enumerate(findings):
        sites = queries.snapshot.sites(finding)
        for site in sites[:_MOST_SITES]:
            yield "scene", {"stage": finding.stage_index, "around": site}
        for site in sites[1:_MOST_TOLD_SITES]:
            yield "site", {"stage": finding.stage_index, "finding": index, "name": site}
        if finding.node in sites:
            trail = queries.node(finding.stage_index, sites[0])["trail"]
            yield from (("scene", {"stage": i, "around": n}) for i, n in enumerate(trail) if n)
