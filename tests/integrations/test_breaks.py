"""Graph breaks and recompiles, against `torch._dynamo.explain` and Dynamo's own counters."""

import inspect
import json
import logging

import pytest
import torch

import workbench as wb

X = torch.ones(3)


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()
    yield
    torch._dynamo.reset()


def line_of(function, words):
    lines, start = inspect.getsourcelines(function)
    return f"{__file__}:{start + next(i for i, line in enumerate(lines) if words in line)}"


def helper(x):
    x = x.cos()
    print("<b>")
    return x + 1


def in_pieces(x):
    x = helper(x.sin())
    if x.sum() > 0:
        x = x * 2
    return x.tanh()


def test_breaks_are_those_of_explain_and_survive_a_file(tmp_path):
    explained = torch._dynamo.explain(in_pieces)(X)
    places = (reason.user_stack[-1] for reason in explained.break_reasons)
    expected = list(dict.fromkeys(f"{place.filename}:{place.lineno}" for place in places))
    torch._dynamo.reset()
    logger = logging.getLogger("torch._dynamo")
    settings = logger.level, list(logger.handlers)
    with wb.watch() as recording:
        assert (logger.level, logger.handlers) == settings
        torch.compile(in_pieces, backend="eager")(X)

    breaks = recording.breaks
    assert list(breaks.source) == expected == [line_of(helper, "print"), line_of(in_pieces, "if ")]
    assert list(breaks.function) == ["helper", "in_pieces"] and set(breaks.effect) == {"graph"}
    assert "print" in breaks.reason[0] and "branching" in breaks.reason[1]
    assert (len(recording), recording.outcome) == (explained.graph_count, "ok")
    line = line_of(helper, "print").rpartition(":")[2]
    assert recording.titles[2] == f"graph 3 of helper at test_breaks.py:{line}"
    assert f"graph break in `helper` at test_breaks.py:{line}" in repr(recording)

    loaded = wb.load(recording.save(tmp_path / "run.wb"))
    assert (
        loaded.breaks.equals(breaks) and loaded._overview().source == recording._overview().source
    )
    assert "&lt;b&gt;" in loaded._overview().source
    assert json.loads(json.dumps(loaded.to_dict()))["breaks"][0]["function"] == "helper"


def test_a_break_in_a_loop_leaves_the_function_to_eager():
    def loops(x):
        for _ in range(2):
            x = helper(x)
        return x

    with wb.watch() as recording:
        torch.compile(loops, backend="eager")(X)
    effects = recording.breaks.groupby("function").effect.agg(set).to_dict()
    assert effects == {"loops": {"eager"}, "helper": {"graph"}}
    assert repr(recording).endswith("`loops` fell back to eager")


def test_a_break_that_raises_is_no_fallback_and_belongs_to_the_innermost_watch():
    with wb.watch() as outer, wb.watch() as inner, pytest.raises(Exception, match="print"):
        torch.compile(helper, backend="eager", fullgraph=True)(X)
    assert list(inner.breaks.effect) == ["raises"] and outer.breaks.empty
    assert "own_error" not in {gap.kind for gap in (*inner.gaps, *outer.gaps)}


def test_recompiles_have_the_guard_and_both_values_and_can_be_diffed(tmp_path):
    class Settings:
        def __init__(self):
            self.word = "first"

    def scales(x, n, settings):
        return x * n if settings.word == "first" else x + n

    compiled, settings = torch.compile(scales, backend="eager", dynamic=False), Settings()
    with wb.watch() as recording, torch._dynamo.config.patch(recompile_limit=4):
        compiled(X, 2, settings)
        compiled(X, 713, settings)
        compiled(torch.ones(5), 713, settings)
        settings.word = "second"
        compiled(torch.ones(5), 713, settings)
        compiled(torch.ones(5).double(), 713, settings)

    rows = recording.recompiles
    values = [("2", "713"), ("3", "5"), ("'first'", "'second'"), ("Float", "Double")]
    assert list(zip(rows.old, rows.new, strict=True)) == values
    assert list(rows.effect) == ["graph"] * 3 + ["eager"] and rows.guard[0] == "n == 2"
    assert set(rows.source) == {line_of(scales, "def ")} and set(rows.function) == {"scales"}
    assert "fell back to eager: it hit Dynamo's recompile_limit of 4" in repr(recording)
    assert recording.diff(rows.previous[0], rows.lowering[0]).nodes.after.tolist() == ["713"]
    with pytest.raises(wb.WorkbenchError, match="positions"):
        recording.diff(rows.previous[3], rows.lowering[3])

    joined = wb.Recording([("other", recording[0].fork())])
    joined += recording
    assert joined[joined.recompiles.lowering[0]] is recording[1]
    withheld = wb.load(recording.save(tmp_path / "shapes.wb", weights=False)).recompiles
    assert len(withheld) == 4 and "713" not in withheld.to_csv()
