"""Every public member of a lowering or a recording as text, to compare across processes."""

import inspect

import pandas as pd
import torch

import workbench as wb


def text(value):
    if isinstance(value, pd.DataFrame):
        return value.to_csv()
    if isinstance(value, frozenset):
        return repr(sorted(map(repr, value)))
    return value.code if isinstance(value, torch.fx.GraphModule) else repr(value)


def attempt(read, *args):
    try:
        return text(read(*args))
    except wb.WorkbenchError as error:
        return error.cause


def attributes(subject, label):
    """All that is read without a call."""
    of_the_view = "widget", "selection"  # A file opens on its verdict.
    names = (name for name in dir(subject) if not name.startswith("_") and name not in of_the_view)
    plain = (n for n in names if not inspect.isroutine(inspect.getattr_static(subject, n)))
    found = {f"{label}.{name}": attempt(getattr, subject, name) for name in plain}
    return found | {label: repr(subject)}


def members(subject, label="it"):
    found = attributes(subject, label) | {f"{label}.to_dict()": repr(subject.to_dict())}
    if isinstance(subject, wb.Recording):
        for number, lowering in enumerate(subject):
            found |= members(lowering, f"{label}[{number}]")
        return found
    for number, finding in enumerate(subject.findings):
        found |= attributes(finding, f"{label}.findings[{number}]")
        if finding.probe:
            found[f"{label}.on({number})"] = repr(subject.on(finding.probe))
    for stage in subject:
        found |= attributes(stage, own := f"{label}[{stage.name}]")
        nodes = stage.nodes
        for name in nodes.index[nodes.op == "output"]:
            found[f"{own}.value({name})"] = attempt(stage.value, name)
    return found
