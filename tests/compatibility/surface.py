"""What users can call and read, as plain data.

As a script, this prints `public_api.json` for the release that is on PYTHONPATH.
"""

import argparse
import ast
import contextlib
import importlib
import inspect
import json
import pkgutil
from unittest import mock

import torch

import workbench as wb
from workbench import cli, examples

LIBRARIES = ("examples", "ops", "passes", "plugins", "testing")
# Users get the other classes of `workbench` from its functions, and never build them.
BUILT_BY_USERS = ("Finding", "Probe", "WorkbenchError")
PROTOCOLS = ("__call__", "__contains__", "__enter__", "__exit__", "__getitem__", "__iter__")
PROTOCOLS += ("__len__", "_ipython_display_", "_repr_html_")
# Of these helpers' results, only what the docs name is public.
DOCUMENTED = {
    "dispatch_table()": ("kernels", "schema", "selected"),
    "explain_view()": ("obstacles", "possible"),
    "lossy()": ("__call__",),
    "run_as()": ("__enter__", "__exit__", "remove"),
    "selection": ("node", "stage"),
}


class _Code(str):
    __repr__ = str.__str__


def _default(parameter):
    value = parameter.default
    if value is parameter.empty:
        return value
    if repr(value) == "<factory>":
        return ...
    return _Code(value.__name__) if inspect.isroutine(value) else value


def signature(function):
    """As Python source, without annotations."""
    parameters = inspect.signature(function).parameters.values()
    bare = [p.replace(annotation=p.empty, default=_default(p)) for p in parameters]
    return str(inspect.Signature(bare)).replace("=Ellipsis", "=...")


def built_in_base(kind):
    return next(base.__name__ for base in kind.__mro__ if base.__module__ == "builtins")


def objects():
    """One of each object that users get back."""
    lowering = wb.debug(*examples.tiny_transformer(1), examples.PIPELINE, probe=1)
    fixes = lowering.fixes()
    with wb.run_as("unused", None) as override:
        return {
            "Lowering": lowering,
            "Stage": lowering[-1],
            "Finding": wb.Finding("values", "a cause"),
            "Diff": lowering[-1].diff,
            "fixes()": fixes,
            "Fix": fixes[0],
            "Repro": lowering.reduce(),
            "Probe": lowering.probes.probe.iloc[0],
            "Recording": wb.Recording([]),
            "WorkbenchError": wb.WorkbenchError("a cause"),
            "selection": lowering.selection,
            "dispatch_table()": wb.dispatch_table(torch.ops.aten.sin.default, torch.ones(1)),
            "explain_view()": wb.explain_view(torch.ones(2, 3).t(), (6,)),
            "lossy()": wb.lossy(examples.fold_views),
            "run_as()": override,
        }


def _sin_to_cos(gm):
    for node in gm.graph.find_nodes(op="call_function", target=torch.ops.aten.sin.default):
        node.target = torch.ops.aten.cos.default


def tables(objects):
    """The columns of each DataFrame, after the name of its index."""
    lowering = objects["Lowering"]
    lossy = wb.debug(torch.sin, torch.ones(3), [wb.lossy(_sin_to_cos)], decompose=False)
    frames = {
        "Lowering.summary": lowering.summary,
        "Lowering.probes": lowering.probes,
        "Stage.nodes": lowering[-1].nodes,
        "Stage.worst_nodes": lossy[-1].worst_nodes,
        "Diff.nodes": lowering["remove_clones"].diff.nodes,
        "Diff.edits": lowering["remove_clones"].diff.edits,
        "dispatch_table().kernels": objects["dispatch_table()"].kernels,
    }
    return {name: [frame.index.name, *frame.columns] for name, frame in frames.items()}


def json_fields(objects):
    data = objects["Lowering"].to_dict()
    parts = {"top": data, "verdict": data["verdict"], "environment": data["environment"]}
    parts |= {name: data[name][0] for name in ("findings", "stages", "probes")}
    return {name: sorted(part) for name, part in parts.items()}


def commands():
    """The arguments of each command. The parser is caught as `main` starts to use it."""
    stop = {"autospec": True, "side_effect": SystemExit}
    with (
        mock.patch.object(argparse.ArgumentParser, "parse_known_args", **stop) as parse,
        contextlib.suppress(SystemExit),
    ):
        cli.main(["demo"])
    actions = parse.call_args.args[0]._actions
    [parsers] = [action.choices for action in actions if action.nargs == argparse.PARSER]
    return {name: _arguments(parser) for name, parser in parsers.items()}


def _arguments(parser):
    def usage(action):
        takes = "switch" if action.nargs == 0 else "value"
        return "required" if action.required else f"{takes}, by default {action.default}"

    actions = [action for action in parser._actions if action.dest != "help"]
    return {
        "positional": [usage(action) for action in actions if not action.option_strings],
        "flags": {flag: usage(action) for action in actions for flag in action.option_strings},
    }


def _members(subject, names):
    found = {name: getattr(subject, name) for name in sorted(names)}
    return {name: signature(v) if inspect.isroutine(v) else None for name, v in found.items()}


def _public(names):
    return {name for name in names if not name.startswith("_") or name in PROTOCOLS}


def _object(label, value):
    classes = [kind for kind in type(value).__mro__ if kind.__module__ != "builtins"]
    own = _public([*getattr(value, "__dict__", ()), *(n for kind in classes for n in vars(kind))])
    return _members(value, DOCUMENTED.get(label, own))


def _defined_names(module):
    names = list(getattr(module, "__all__", ()))
    for statement in ast.parse(inspect.getsource(module)).body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            names.append(statement.name)
        elif isinstance(statement, (ast.Assign, ast.AnnAssign)):
            stored = (n for n in ast.walk(statement) if isinstance(n, ast.Name))
            targets = getattr(statement, "targets", None) or [statement.target]
            names += [n.id for n in stored if any(n in ast.walk(t) for t in targets)]
    return _public(names)


def _module(module):
    names = _defined_names(module) | set(LIBRARIES if module is wb else ())
    found = _members(module, names)
    for name in sorted(names):
        kind = getattr(module, name)
        if not isinstance(kind, type):
            continue
        if inspect.isfunction(kind.__init__) and (module is not wb or name in BUILT_BY_USERS):
            found[name] = signature(kind)
        if module is not wb:
            members = _members(kind, _public(vars(kind)))
            found |= {f"{name}.{member}": text for member, text in members.items()}
    return dict(sorted(found.items()))


def _modules():
    yield wb
    for name in LIBRARIES:
        yield (library := getattr(wb, name))
        for found in pkgutil.walk_packages(getattr(library, "__path__", []), f"workbench.{name}."):
            yield importlib.import_module(found.name)


def describe():
    live, modules = objects(), list(_modules())
    bases = {label: built_in_base(type(value)) for label, value in live.items()}
    operators = torch._C._jit_get_all_schemas()
    return {
        "modules": {module.__name__: _module(module) for module in modules},
        "exports": {m.__name__: sorted(m.__all__) for m in modules if hasattr(m, "__all__")},
        "objects": {label: _object(label, value) for label, value in live.items()},
        "bases": {label: base for label, base in bases.items() if base != "object"},
        "operators": sorted(str(s) for s in operators if s.name.startswith("workbench")),
        "tables": tables(live),
        "json": json_fields(live),
        "commands": commands(),
    }


if __name__ == "__main__":
    print(json.dumps(describe(), indent=1))
