"""From the JSON of version 1 to that of version 2. It knows no class, and so never changes.

Version 1 had a table `records`, with a row for each object that the engine then held. Its tables
of modules, tensors, storages and symbols, and its JSON for values, are those of version 2.
"""

import itertools
from collections.abc import Callable, Hashable
from typing import Any

Json = Any
_KEPT_TABLES = ("weights", "modules", "tensors", "storages", "symbols")
_WAIVERS = {"layout": "strides", "stale_meta": "metadata"}
# Rows are copied to each place that names them. Real files grow a few times by that.
_MOST_GROWTH = 50


def from_version_1(data: dict[str, Json]) -> dict[str, Json]:
    new = _Migration(data).file() | {name: data[name] for name in _KEPT_TABLES}
    if any(each["traces"][0].get("compiler") == "executorch" for each in new["lowerings"]):
        new["modules"] = list(map(_with_memory_calls_named, new["modules"]))
    return new


def _with_memory_calls_named(module: Json) -> Json:
    """Version 1 had no name for the calls that ExecuTorch's memory planning adds."""
    nodes = [
        node | {"target": f"python:executorch.exir.memory.{node['shown']}"}
        if node["target"] is None and node["shown"] in ("alloc", "view", "free")
        else node
        for node in module.get("nodes", ())
    ]
    return module | {"nodes": nodes}


def _take(row: Json, *names: str, **renamed: str) -> dict[str, Json]:
    """Some fields of a row. A keyword is the new name of a field, and its value the old one."""
    pairs = {**dict(zip(names, names, strict=True)), **renamed}
    return {new: row[old] for new, old in pairs.items() if old in row}


def _slot(row: Json) -> Json:
    return [row["kind"], row["key"]]


def _gaps(row: Json) -> Json:
    return [[gap["kind"], gap["text"]] for gap in row["unchecked"]]


def _share_untaken_branches(example: Json, probes: list[Json]) -> None:
    """Version 1 noted the bodies that each probe entered. Now each has the gap if it is one."""
    entered = {path for probe in probes for path in probe.pop("entered", ())}
    for gap in (gap for gap in example["gaps"] if gap[0] == "branch_not_taken"):
        if not entered.issuperset(gap[1].split("`")[1::2]):
            for probe in probes:
                probe["gaps"] = [*probe.get("gaps", ()), gap]


def _same_start(a: list[int], b: list[int]) -> int:
    return [*(x == y for x, y in zip(a, b, strict=False)), False].index(False)


class _Migration:
    """The migration of one file. A method takes the number of a row in `records`."""

    def __init__(self, data: dict[str, Json]) -> None:
        self._data, self._records = data, data["records"]
        self._sizes = [len(str(row)) for row in self._records]
        self._budget = 2**20 + _MOST_GROWTH * sum(self._sizes)
        self._tables: dict[str, list[Json]] = {
            name: [] for name in ("graphs", "places", "findings", "probes")
        }
        self._rows: dict[Hashable, int] = {}
        self._shared = [self._relative(s) if isinstance(s, str) else s for s in data["shared"]]
        self._phases: dict[int, dict[str, Json]] = {}  # Of each graph's nodes.

    def _get(self, number: int) -> Json:
        self._budget -= self._sizes[number]
        if self._budget < 0:
            raise ValueError("its records name each other far too often")
        return self._records[number]

    def _row(self, table: str, key: Hashable, make: Callable[[Any], Json]) -> int:
        if (table, key) not in self._rows:
            self._tables[table].append(make(key))
            self._rows[table, key] = len(self._tables[table]) - 1
        return self._rows[table, key]

    def _relative(self, text: str) -> str:
        """Paths in torch and in Python's own library, whose folders the file has noted."""
        folders = self._data["folders"]
        text = text.replace(f'File "{folders["torch"]}', 'File "torch/')
        return text if "-packages" in text else text.replace(f'File "{folders["os"]}', 'File "')

    def file(self) -> dict[str, Json]:
        row = self._get(self._data["root"])
        lowerings = list(map(self._lowering, row["lowerings"]))
        titles, kind = row["titles"], "lowering"
        if titles is not None:
            is_ranks = titles and titles == [f"rank {rank}" for rank in range(len(titles))]
            kind = "ranks" if is_ranks else "recording"
            lowerings = [each | {"title": t} for each, t in zip(lowerings, titles, strict=True)]
        own = {"kind": kind, "lowerings": lowerings, "gaps": _gaps(row), "shared": self._shared}
        return own | _take(row, "notes", "environment") | self._tables

    # Stages and passes

    def _lowering(self, number: int) -> Json:
        row = self._get(number)
        shown = self._get(row["checked"])
        steps = self._steps(shown)
        kept = max(_same_start(shown["_covered"], steps), 1)
        others = [(other, self._steps(other)[:kept]) for other in map(self._get, shown["others"])]
        traces = [(shown, steps), *others]
        return {
            "traces": [self._trace(*trace) for trace in traces],
            "passes": list(map(self._pass, row["plan"])),
            "calls": self._calls(shown["calls"], [steps for _, steps in traces]),
            "costs": list(map(self._get, row.get("costs", ()))),
        }

    def _steps(self, checked: Json) -> list[int]:
        return [self._get(stage)["step"] for stage in self._get(checked["pipeline"])["stages"]]

    def _pass(self, number: int) -> Json:
        entry = self._get(number)
        source = self._get(entry["source"])
        listing = source["listing"]
        new = _take(entry, "enabled", done="is_done")
        new |= {"name": source["name"], "terms": self._terms(source["policy"])}
        if "tokens" in listing:
            path, _, line = listing["place"].rpartition(", line ")
            code = "".join(token["tuple"][1] for token in listing["tokens"])
            new |= {"path": path, "line": int(line), "code": code}
        if "patch" in listing:
            patch = dict(listing["patch"]["dict"])
            new |= {"patch": patch["description"], "patch_code": "\n".join(patch["code"])}
        return new

    def _terms(self, number: int) -> Json:
        row = self._get(number)
        new = _take(row, "min_snr", builtin="is_builtin", repeatable="is_repeatable")
        return new | {"waived": [_WAIVERS.get(kind, kind) for kind in row["excused"]]}

    def _trace(self, checked: Json, steps: list[int]) -> Json:
        pipeline = self._get(checked["pipeline"])
        scenario = self._get(pipeline["scenario"])
        example = self._scenario(
            checked["pipeline"], len(steps), self._get(pipeline["judge"])["eager"]
        )
        example["inputs"] = list(map(self._get, scenario["calls"]))
        self._add_gradients(example["checks"], checked["gradients"], steps, is_example=True)
        programs = [self._get(step)["program"] for step in steps]
        new = {
            "stages": list(map(self._stage, pipeline["stages"], [None, *programs[:-1]])),
            "conditions": self._conditions(pipeline, scenario)
            | {"gradients": checked["gradients"] is not None},
            "example": example,
            "probes": self._probe_set(checked["probes"], steps, example["checks"]),
            "covered": _same_start(checked["_covered"], steps),
        }
        if (invocation := self._get(steps[0]).get("invocation")) is not None:
            new |= _take(self._get(invocation), "compiler", "options")
        return new

    def _conditions(self, pipeline: Json, scenario: Json) -> Json:
        new = _take(scenario, "device_is_asked_for", "grad", "is_example", random="random_start")
        new |= {name: scenario[name]["device"] for name in ("home", "device")}
        new |= {"autocast": dict(scenario["autocast"]), "reuse": pipeline["reuse"]}
        if isinstance(new["random"], dict):
            state = self._get(new["random"]["RandomState"])
            new["random"] = [{"tuple": state["of_torch"]}, state["of_python"], state["of_numpy"]]
        if (tolerance := self._get(pipeline["judge"])["tolerance"]) is not None:
            new["tolerance"] = [self._get(tolerance)[name] for name in ("rtol", "atol")]
        return new

    def _stage(self, number: int, graph_before: int | None) -> Json:
        stage = self._get(number)
        step = self._get(stage["step"])
        kind = "graph" if step["gave_graph"] else "no_graph"
        lineage = self._lineage(step["lineage"])
        self._note_phases(step["program"], graph_before, lineage["origins"])
        new: Json = _take(step, "name", "changed", "reported_change", "notes", "seconds") | {
            "kind": "trace" if graph_before is None else kind,
            "graph": self._row("graphs", step["program"], self._graph),
            "lineage": lineage,
            "terms": self._terms(step["policy"]),
            "signature_error": self._error(step["signature_error"]),
            "gaps": _gaps(step),
            "warnings": [self._row("findings", each, self._finding) for each in step["warnings"]],
        }
        if step["compiler"] is not None:
            new["kind"] = "compiled"
        if stage["lineage"] != step["lineage"]:
            new["matched"] = self._lineage(stage["lineage"])
        if step["error"] is not None:
            error = self._get(step["error"])
            new["failure"] = _take(error, "node", "hint", own="is_own")
            new["failure"]["error"] = self._error(error["raised"])
        return new

    def _lineage(self, number: int) -> Json:
        row = self._get(number)
        return _take(row, "same", "counterparts", "origins", "guessed") | {
            "bodies": {path: [old, self._lineage(b)] for path, (old, b) in row["bodies"].items()},
            "edits": [
                _take(edit, "kind", "new", "old", "bypassed")
                | _take(self._get(edit["line"]), "path", "code", line="number")
                for edit in map(self._get, row.get("edits", ()))
            ],
        }

    # Graphs

    def _note_phases(self, graph: int, before: int | None, origins: Json) -> None:
        """Version 1 has a training step's phases only in the metadata of the traced nodes."""
        if graph in self._phases:
            return
        inherited = {} if before is None else self._phases[before]
        phases = self._phases[graph] = {}
        for node in self._data["modules"][self._get(graph)["module"]].get("nodes", ()):
            custom = self._shared[node["meta"]["custom"]] if "custom" in node["meta"] else None
            pairs = custom.get("dict", ()) if isinstance(custom, dict) else ()
            own = next((tuple(item["tuple"]) for key, item in pairs if key == "training"), None)
            inputs = (arg.get("node") for arg in node["args"][::-1] if isinstance(arg, dict))
            nearby = next((phases[name] for name in inputs if name in phases), None)
            if phase := inherited.get(origins.get(node["name"])) or own or nearby:
                phases[node["name"]] = phase

    def _graph(self, number: int) -> Json:
        row, phases = self._get(number), self._phases[number]
        places = {
            name: self._row("places", (*place, *phases.get(name, ("", None))), self._place)
            for name, place in row["places"].items()
        }
        exported = self._exported(row["exported"]) if "exported" in row else None
        return {"module": row["module"], "places": places, "exported": exported}

    def _place(self, key: tuple[int, int, str, int | None]) -> Json:
        trace, module, phase, link = key
        texts = {"stack_trace": self._shared[trace], "module": self._shared[module]}
        return texts | {"phase": phase, "link": link}

    def _exported(self, row: Json) -> Json:
        signature, calls, state, constants = row["parts"]
        new = _take(row, "module", "dialect", "example", "ranges")
        for name, old in (("inputs", "input_specs"), ("outputs", "output_specs")):
            new[name] = [
                self._argument(spec["arg"]) | _take(spec, "kind", "target", "persistent")
                for spec in map(self._get, self._get(signature)[old])
            ]
        calls = list(map(self._module_call, calls))
        return new | {"calls": calls, "state": state, "constants": constants}

    def _argument(self, tagged: Json) -> Json:
        [(kind, number)] = tagged.items()
        new = _take(self._get(number), "name", "value", class_name="class_fqn")
        if isinstance(new.get("value"), dict):
            new["value"] = new["value"]["float"]
        return new | {"type": kind.removesuffix("Argument")}

    def _module_call(self, number: int) -> Json:
        entry = self._get(number)
        if entry["signature"] is None:
            return {"path": entry["fqn"]}
        row = self._get(entry["signature"])
        new = {name: list(map(self._argument, row[name])) for name in ("inputs", "outputs")}
        trees = [row["in_spec"], row["out_spec"]]
        return {**new, "path": entry["fqn"], "trees": trees, "names": row["forward_arg_names"]}

    # Inputs, and what the stages gave on them

    def _scenario(self, number: int | None, count: int, eager: Json) -> Json:
        """`eager` is the number of a row, or such a row."""
        eager = eager if isinstance(eager, dict) else self._get(eager)
        new: Json = {"eager": {"notes": eager["notes"], "gaps": _gaps(eager)}, "checks": []}
        if eager["run"] is not None:
            new["eager"] |= _take(self._get(eager["run"]), "structure")
            new["eager"]["results"] = self._results(eager["run"])
        if number is None:
            return new
        pipeline = self._get(number)
        if (baseline := self._get(pipeline["judge"])["baseline"]) != eager["run"]:
            new["baseline"] = self._results(baseline)
        received = dict(self._get(pipeline["scenario"]).get("received", ()))
        starts, runs = dict(pipeline["starts"]), dict[int, int]()
        against = "eager" if eager["run"] is not None else "the given graph"
        for stage, run in list(zip(pipeline["stages"], pipeline["runs"], strict=True))[:count]:
            step = self._records[self._get(stage)["step"]]
            check, graph = self._check(stage, against), step["program"]
            against = step["name"] if check["ran"] else against
            check["run"] = None if run is None else runs.setdefault(run, len(runs))
            check["start"] = self._get(starts[graph]) if graph in starts else None
            new["checks"].append(check | {"received": received.get(graph)})
        return new | {"runs": list(map(self._run, runs))}

    def _check(self, number: int, against: str) -> Json:
        stage = self._get(number)
        result = self._get(stage["result"])
        new = _take(result, "ran", "changed", "notes", "stale", "drift", lossy="is_lossy")
        new |= _take(result, "pass_seconds", "check_seconds") | _take(stage, "confirmed")
        if result["ran"]:  # Version 1 kept one word for all that it compared.
            answer = "equal" if result["exact"] else "differs" if result["faults"] else "close"
            new["compared"] = [["all results", "values", against, answer, ""]]
        if result["loss"] is not None:
            loss = self._get(result["loss"])
            nodes = map(self._get, loss["nodes"])
            rows = [[n["node"], n["own_snr"], n["snr"], n["output_snr"]] for n in nodes]
            new["noise"] = _take(loss, "snr", "min_snr") | {"nodes": rows}
        return new | {"faults": self._faults(result), "gaps": _gaps(result)}

    def _run(self, number: int) -> Json:
        row = self._get(number)
        results = None if row["compiled"] is None else self._results(row["compiled"])
        return _take(row, "crashes", forms="outline") | {"results": results}

    def _results(self, number: int) -> Json:
        results = self._get(number)["results"]
        return [self._get(result) | {"slot": _slot(slot)} for slot, result in results]

    def _current(self, results: list[int], steps: list[int]) -> list[Json]:
        """The results that are of these steps. After an interrupt, some are not."""
        rows = list(map(self._get, results))
        return rows[: _same_start([row["step"] for row in rows], steps)]

    def _add_gradients(
        self, checks: list[Json], number: int | None, steps: list[int], is_example: bool
    ) -> None:
        """Version 1 kept them apart from the forward results, and stopped at compiled code."""
        if number is None:
            return
        rows = self._current(self._get(number)["results"], steps)
        for check, row in zip(checks, rows, strict=False):
            faults = self._faults(row)
            findings = (self._tables["findings"][fault["finding"]] for fault in faults)
            own = (is_example or finding["severity"] == "error" for finding in findings)
            check["faults"] += itertools.compress(faults, own)
            check["gaps"] += _gaps(row) if is_example else []
            check["runs_backward"] = row["runs"]
            if row["compared"] and is_example and "compared" in check:
                answer = "differs" if faults else "close"
                check["compared"].append(
                    ["every gradient", "gradients", check["compared"][0][2], answer, ""]
                )
        for check in checks[len(rows) :] if is_example and rows else ():
            check["faults"] += self._faults(rows[-1])
            check["gaps"].append(["gradients", "its gradients were not compared"])

    def _probe_set(self, number: int | None, steps: list[int], example: list[Json]) -> Json:
        if number is None:
            return None
        row = self._get(number)
        admitted = self._get(row["admitted"])
        tried = [self._probe_run(run, steps) for run in row["runs"]]
        for index, check in enumerate(example):
            _share_untaken_branches(
                check, [c for each in tried for c in each["checks"][index:][:1]]
            )
        return _take(admitted, "untried", "unreached") | {
            "tried": tried,
            "refused": [[self._row("probes", p, self._get), why] for p, why in admitted["refused"]],
            "default_decompositions": row["trusts_table"],
        }

    def _probe_run(self, number: int, steps: list[int]) -> Json:
        row = self._get(number)
        results = self._current(row["results"], steps)
        refused = [_take(result, "refusal") for result in results if result["refusal"]]
        eager = {"run": row["eager"], "notes": [], "unchecked": []}
        new = self._scenario(row["_judged"], len(results) - len(refused), eager)
        for check, result in zip(new["checks"], results, strict=False):
            grave = [gap for gap in _gaps(result) if gap[0] == "memory"]
            remarks = [*(gap[1] for gap in _gaps(result) if gap not in grave), *result["remarks"]]
            check |= {"faults": self._faults(result), "gaps": grave, "remarks": remarks}
            check |= {"compared": [], "entered": result["bodies"]}
        self._add_gradients(new["checks"], row["gradients"], steps, is_example=False)
        return new | {
            "probe": self._row("probes", row["probe"], self._get),
            "checks": [*new["checks"], *refused],
        }

    def _calls(self, number: int | None, traces: list[list[int]]) -> Json:
        if number is None:
            return None
        row, firsts, made = self._get(number), [steps[0] for steps in traces], []
        for run in map(self._get, row["runs"]):
            call = self._get(run["call"])
            trace = firsts.index(call["trace"])
            results = self._current(run["results"], traces[trace])
            scenario = self._scenario(run["_judged"], len(results), call["eager"])
            for check, result in zip(scenario["checks"], results, strict=True):
                check["faults"] = self._faults(self._get(result["result"]))
                check["carried"] = [[_slot(slot), value] for slot, value in result["carried"]]
                check["added"] = result["added"]
            # Version 1 did not run compiled code on calls.
            checks, steps = scenario["checks"], traces[trace]
            if len(checks) == len(steps) - 1 and self._records[steps[-1]]["compiler"] is not None:
                text = "compiled code was run on one call of each graph, and not on the rest"
                checks.append({"faults": checks[-1]["faults"], "gaps": [["calls", text]]})
            scenario["probe"] = self._row("probes", call["probe"], self._get)
            scenario["inputs"] = [self._get(call["inputs"])]
            sources = [[_slot(slot), at, _slot(old)] for slot, (at, old) in call["sources"]]
            made.append({"trace": trace, "scenario": scenario, "sources": sources})
        given = None if row["given"] is None else firsts.index(row["given"])
        return {"made": made, "given": given, "gaps": _gaps(row)}

    # Findings

    def _faults(self, row: Json) -> Json:
        return [
            fault | {"finding": self._row("findings", fault["finding"], self._finding)}
            for fault in map(self._get, row["faults"])
        ]

    def _finding(self, number: int) -> Json:
        """Its other fields have kept their names."""
        row = self._get(number)
        return row | {
            "slots": list(map(_slot, row["slots"])),
            "error": self._error(row["raised"]),
            "probe": None if row["probe"] is None else self._row("probes", row["probe"], self._get),
        }

    def _error(self, number: int | None) -> Json:
        if number is None:
            return None
        row = self._get(number)
        new = _take(
            row, "summary", "outcome", type="type_name", fatal="is_fatal", tried="was_tried"
        )
        frames = [[f["function"], f["path"], f["line"], f["code"]] for f in row["frames"]]
        return new | {"frames": frames}
