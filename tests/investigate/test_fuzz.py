"""From a pass alone to the graph that breaks it."""

import copy
import importlib
import json
import os
import random
import signal
import tempfile
import time
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.fx import replace_pattern

import workbench as wb
from tests.investigate.long_patterns import FUSIONS
from tests.rewrites import aten, calls, emit
from workbench.cli import main
from workbench.fuzzing.cases.case import Case, OpCall, Ref
from workbench.fuzzing.cases.clues import Clues
from workbench.fuzzing.cases.graphs import as_source
from workbench.fuzzing.cases.inputs import Input
from workbench.fuzzing.cases.mutations import Mutator
from workbench.fuzzing.cases.search import Search
from workbench.fuzzing.corpus import Corpus
from workbench.views.pages import display

FIRST = {"trials": 1500, "max_counterexamples": 1}


def drops_alpha(gm):
    for node in calls(gm, aten.sub.Tensor):
        node.kwargs = {}


def canonical_dims(gm):
    for node in calls(gm, aten._softmax.default):
        if node.args[1] < 0 < node.meta["val"].dim():
            node.update_arg(1, node.args[1] + node.meta["val"].dim())
        elif node.meta["val"].dim() > 40:
            raise AssertionError  # never reached


def idle(gm):
    for node in calls(gm, aten.relu.default):
        if node.meta["val"].numel() > 10**9:
            node.target = aten.abs.default


def assert_plain_torch_agrees(repro, pass_):
    gm = copy.deepcopy(repro._before.module)
    expected = gm(*repro.args)
    pass_(gm)
    gm.recompile()
    with pytest.raises((AssertionError, RuntimeError)):
        torch.testing.assert_close(gm(*repro.args), expected, equal_nan=True)


def stop_when(monkeypatch, is_done):
    """End the search early, since the trials after that prove nothing more."""
    monkeypatch.setattr(Search, "is_stuck", property(is_done))


def kinds_in(search):
    return {cause.symptom.kind for cause in search.causes}


def fuzzed_on(passes, cases):
    """The result of trying these cases and no others."""
    with tempfile.TemporaryDirectory() as folder:
        Corpus(Path(folder)).add("failures", cases)
        return wb.fuzz(passes, corpus=folder, trials=len(cases))


def test_a_forgotten_argument_is_found_and_reduced():
    result = wb.fuzz(drops_alpha, **FIRST)
    [repro] = result.counterexamples
    assert (result.outcome, repro.finding.kind, repro.op_count) == ("error", "values", 1)
    assert "alpha=" in repro.code
    assert_plain_torch_agrees(repro, drops_alpha)


@pytest.mark.parametrize(
    "name",
    [
        *("addmm_split_drops_beta", "buffer_write_back_pruned", "empty_dim_list_skips_sum"),
        *("log_of_softmax_underflows", "noop_scale_returns_input", "mean_bakes_example_length"),
    ],
)
def test_the_guilty_pass_of_a_known_case_is_enough(name, monkeypatch):
    case = importlib.import_module(f"tests.cases.{name}")
    [guilty] = (each for each in case.PASSES if each.__name__ == case.EXPECT["guilty"])
    stop_when(monkeypatch, lambda search: case.EXPECT["kind"] in kinds_in(search))
    kinds = [repro.finding.kind for repro in wb.fuzz(guilty, trials=150).counterexamples]
    assert case.EXPECT["kind"] in kinds


def test_a_sound_pass_is_ok_and_its_unreached_line_is_named():
    result = wb.testing.assert_sound(canonical_dims, trials=60)
    row = result.summary.loc["canonical_dims"]
    assert (result.outcome, row.trials, row.counterexamples) == ("ok", 60, 0)
    assert 10 < row.fired == result.fired < 60
    assert row.unreached == [f"{__file__}:{canonical_dims.__code__.co_firstlineno + 5}"]


def test_a_pass_that_never_fired_is_not_called_sound():
    assert wb.fuzz([canonical_dims, idle], trials=40).outcome == "incomplete"
    with pytest.raises(AssertionError, match="`idle` never fired"):
        wb.testing.assert_sound(idle, trials=20)


def test_a_pass_whose_graphs_never_ran_is_not_called_sound():
    def sound(gm):
        for node in calls(gm, aten.neg.default):
            node.target = aten.negative.default

    def unknown(gm):
        for node in calls(gm, aten.tanh.default):
            node.target = torch.ops.unrunnable.tanh.default

    cases = [
        Case({0: Input((size,)), 1: OpCall(f"aten.{name}.default", {"self": Ref(0)})})
        for size, name in enumerate(("neg", "neg", "neg", "tanh"), 2)
    ]
    with torch.library._scoped_library("unrunnable", "DEF") as library:
        library.define("tanh(Tensor x) -> Tensor")
        result = fuzzed_on([sound, unknown], cases)
    assert (result.fired, result.unchecked, result.outcome) == (4, 1, "incomplete")
    assert "`unknown`" in result.headline


def test_a_pass_that_only_reorders_is_judged():
    def writes_first(gm):
        for write in calls(gm, aten.relu_.default):
            write.prev.prepend(write)

    read, write = (OpCall(f"aten.{name}.default", {"self": Ref(0)}) for name in ("neg", "relu_"))
    result = fuzzed_on(writes_first, [Case({0: Input((8,)), 1: read, 2: write})])
    assert (result.fired, result.outcome) == (1, "error")


def test_a_seed_repeats_and_the_users_generator_stays():
    state = torch.get_rng_state(), random.getstate()
    a, b, c = (wb.fuzz(drops_alpha, trials=12, seed=seed) for seed in (3, 3, 4))
    assert a.counterexamples
    assert repr(a) == repr(b) != repr(c)
    assert torch.equal(state[0], torch.get_rng_state())
    assert state[1] == random.getstate()


def test_a_pattern_is_read_from_replace_pattern():
    def fuse(gm):
        replace_pattern(
            gm,
            lambda x: aten.log.default(aten.exp.default(aten.neg.default(aten.sin.default(x)))),
            lambda x: aten.sin.default(x),
        )

    [repro] = wb.fuzz(fuse, trials=40, max_counterexamples=1).counterexamples
    assert "aten.log.default" in repro.code
    assert_plain_torch_agrees(repro, fuse)


@pytest.mark.parametrize(
    "name",
    [
        *(name for name in FUSIONS if name != "RoPE, register_replacement"),
        "compose_bmm",
        "fold_batch_norm",
    ],
)
def test_a_long_pattern_is_built_without_a_seed(name, monkeypatch):
    stop_when(monkeypatch, lambda search: search.fired)
    pass_ = FUSIONS[name]() if name in FUSIONS else getattr(wb.passes, name)
    result = wb.fuzz(pass_, trials=300)
    assert (result.fired, result.outcome) == (1, "ok")


def test_a_constant_that_is_returned_is_tried():
    def folds_to_one_tensor(gm):
        for node in gm.graph.output_node().all_input_nodes:
            if node.op == "call_function" and not node.all_input_nodes:
                gm.register_buffer(node.name, node.target(*node.args, **node.kwargs))
                node.op, node.target, node.args, node.kwargs = "get_attr", node.name, (), {}

    [repro] = wb.fuzz(folds_to_one_tensor, **FIRST).counterexamples
    assert repro.finding.kind == "aliasing"


def test_a_multiple_of_a_dynamic_size_is_computed_in_the_graph():
    flat = OpCall("aten.view.default", {"self": Ref(0), "size": [15]})
    program, _ = as_source(Case({0: Input((5, 3)), 1: flat}, dynamic=5))
    assert calls(program, aten.sym_size.int)
    assert program.module()(torch.randn(7, 3))[0].shape == (21,)


def test_a_corpus_replays_old_failures_first_and_survives_damage(tmp_path):
    found = wb.fuzz(drops_alpha, corpus=tmp_path, **FIRST)
    assert found.trials > 1
    (tmp_path / "cases" / "cut.json").write_text('{"version": 1, "nodes": [[0, "os.system", {}]]}')
    again = wb.fuzz(drops_alpha, corpus=tmp_path, trials=1, seed=5)
    assert (again.trials, again.findings[0].kind) == (1, "values")
    assert "cut.json is damaged" in again.notes[0]
    with pytest.raises(wb.WorkbenchError, match="cannot write"):
        wb.fuzz(drops_alpha, corpus=tmp_path / "cases" / "cut.json")


def test_cases_come_back_from_a_corpus_as_they_were(tmp_path):
    mutators = [Mutator(random.Random(seed), Clues()) for seed in range(40)]
    cases = {repr(c): c for m in mutators if (c := m.fresh()) and (c := m.mutated(c))}
    Corpus(tmp_path).add("cases", list(cases.values()))
    read, unusable = Corpus(tmp_path).read("cases")
    assert (set(map(repr, read)), unusable) == (set(cases), [])


def test_a_seed_model_leads_to_what_the_code_does_not_name():
    def by_spelling(gm):
        for node in gm.graph.nodes:
            if "".join(reversed(str(node.target))) == "tluafed.knirhsdrah.neta":
                node.args = node.args[:1]

    seed = wb.trace(lambda x: nn.functional.hardshrink(x) + 1, torch.randn(3), decompose=False)
    assert not wb.fuzz(by_spelling, trials=60).counterexamples
    [repro] = wb.fuzz(by_spelling, [seed], **FIRST).counterexamples
    assert "hardshrink" in repro.code


def test_a_custom_operator_is_called_from_its_schema():
    @torch.library.custom_op("fuzzed::shift", mutates_args=())
    def shift(x: torch.Tensor, by: float = 0.0) -> torch.Tensor:
        return x + by

    shift.register_fake(lambda x, by=0.0: x + by)
    op = torch.ops.fuzzed.shift.default

    def forgets(gm):
        for node in calls(gm, op):
            node.args = node.args[:1]

    assert_plain_torch_agrees(wb.fuzz(forgets, **FIRST).counterexamples[0], forgets)


def test_prepare_runs_first_and_is_not_under_test():
    def negates_wrongly(gm):
        for node in calls(gm, aten.neg.default):
            node.replace_all_uses_with(emit(node, aten.abs.default, node.args[0]))

    result = wb.fuzz(canonical_dims, prepare=negates_wrongly, trials=60)
    assert (result.outcome, list(result.summary.index)) == ("ok", ["canonical_dims"])


def test_finite_skips_the_graphs_that_only_an_infinity_or_nan_breaks():
    def no_nans(gm):
        for node in calls(gm, aten.isnan.default):
            node.replace_all_uses_with(emit(node, aten.lt.Tensor, node.args[0], node.args[0]))

    # The seed holds the NaN, which a search this short would draw only by luck.
    seed = lambda x: x.isnan(), torch.tensor([torch.nan, 1.0])
    options = {"seeds": [seed], "trials": 40, "max_counterexamples": 1, "probe": False}
    [repro] = wb.fuzz(no_nans, **options).counterexamples
    assert repro.args[0].isnan().any()
    others = wb.fuzz(no_nans, finite=True, **options)
    assert others.fired > 10
    assert "values" not in [repro.finding.kind for repro in others.counterexamples]


def raises_or_drops_alpha(gm):
    for node in calls(gm, aten.sub.Tensor):
        node.args[1].meta["val"]
        node.kwargs = {}


def test_wrong_results_come_before_passes_that_raise(monkeypatch):
    both = {"values", "pass_raised"}
    stop_when(monkeypatch, lambda search: search.trials >= 40 and both <= kinds_in(search))
    kinds = [finding.kind for finding in wb.fuzz(raises_or_drops_alpha, trials=200).findings]
    assert (kinds[0], kinds[-1], kinds.count("pass_raised")) == ("values", "pass_raised", 1)


@pytest.mark.parametrize(
    ("fatal", "words"), [(lambda: time.sleep(60), "hangs"), (os.abort, "SIGABRT")]
)
def test_a_hang_or_a_crash_is_a_counterexample(fatal, words):
    def dies(gm):
        for node in calls(gm, aten.sub.Tensor):
            if node.kwargs:
                fatal()

    [repro] = wb.fuzz(dies, timeout=1, **FIRST).counterexamples
    assert words in repro.finding.cause
    assert "alpha=" in repro.code
    assert words in wb.debug(repro).verdict.cause


def after_a_find(monkeypatch, disturb):
    step = Search.step

    def disturbed(search, goes_on):
        step(search, goes_on)
        if search.causes:
            disturb()

    monkeypatch.setattr(Search, "step", disturbed)


def test_an_interrupt_keeps_what_was_found(monkeypatch):
    after_a_find(monkeypatch, lambda: signal.default_int_handler(signal.SIGINT, None))
    result = wb.fuzz(drops_alpha, trials=600)
    assert (result.interrupted, result.counterexamples[0].finding.kind) == (True, "values")


@pytest.mark.parametrize(("interrupts", "repros"), [(1, 1), (99, 0)])
def test_an_interrupt_after_the_search_keeps_what_was_found(interrupts, repros):
    home, left = os.getpid(), [interrupts]

    def interrupted(gm):
        if os.getpid() == home and left[0]:  # Repros are made here, and the search in a child.
            left[0] -= 1
            raise KeyboardInterrupt
        drops_alpha(gm)

    result = wb.fuzz(interrupted, **FIRST)
    assert (result.interrupted, result.outcome) == (True, "error")
    assert (len(result.counterexamples), len(result.unreduced)) == (repros, 1 - repros)
    assert "pass 1 `interrupted` breaks" in repr(result)


def test_an_error_of_the_workbench_reaches_the_caller_with_what_was_found(monkeypatch):
    after_a_find(monkeypatch, lambda: 1 / 0)
    with pytest.raises(ZeroDivisionError) as caught:
        wb.fuzz(drops_alpha, trials=60)
    assert "error[values]: pass 1 `drops_alpha`" in caught.value.__notes__[0]


def test_no_values_are_quoted_for_a_graph_that_raises():
    def drops_times_one(gm):
        for node in calls(gm, aten.mul.Tensor):
            if node.args[1] == 1:
                node.replace_all_uses_with(node.args[0])
                gm.graph.erase_node(node)

    graph = torch.fx.Graph()
    x, y = graph.placeholder("x"), graph.placeholder("y")
    copied = graph.call_function(aten.mul.Tensor, (x, 1))
    graph.call_function(aten.mul_.Tensor, (copied, y))
    graph.output([copied])
    args = torch.randn(3).expand(2, 3), torch.randn(2, 3)
    lowering = wb.debug(torch.fx.GraphModule({}, graph), args, [drops_times_one], decompose=False)
    assert [finding.kind for finding in lowering.findings] == ["crash"]


def test_generated_graphs_run_and_their_metadata_is_true():
    seen = set()
    for seed in range(60):
        mutator = Mutator(random.Random(seed), Clues())
        case = mutator.fresh()
        for _ in range(4 if case else 0):
            case = mutator.mutated(case) or case
        if case and case.dynamic is None:
            lowering = wb.trace(*as_source(case))
            assert (lowering.verdict, lowering._history[0].result.stale) == (None, {})
            seen |= {call.op for call in case.calls.values()}
    assert len(seen) > 40


def test_a_repro_opens_as_a_lowering_and_takes_other_passes():
    [repro] = wb.fuzz(drops_alpha, **FIRST).counterexamples
    assert wb.debug(repro).verdict.headline == repro.finding.headline
    assert wb.debug(repro, passes=[canonical_dims]).findings == []
    assert wb.debug(repro, passes=[canonical_dims, drops_alpha]).verdict.stage == "drops_alpha"
    with pytest.raises(wb.WorkbenchError, match="takes no `probe`"):
        wb.debug(repro, probe=True)


def test_a_result_displays_its_verdict_and_a_chooser(monkeypatch):
    shown, result = [], wb.fuzz(raises_or_drops_alpha, trials=200, max_counterexamples=2)
    monkeypatch.setattr(display, "show_recording", shown.append)
    result._ipython_display_()
    chooser = display.widget_of(shown[0]).overview["chooser"]
    assert [row[0] for row in chooser["rows"]] == [r.headline for r in result.counterexamples]
    assert (len(chooser["rows"]), chooser["closing"][-1]) == (2, result.headline)
    html = display.static_view(shown[0])["text/html"]
    assert html.index(result.headline) < html.index("error[")

    wb.fuzz(idle, trials=5)._ipython_display_()
    assert "<b>incomplete: no counterexample" in display.static_view(shown[1])["text/html"]


def test_the_bar_counts_what_the_search_was_given(capsys):
    wb.fuzz(idle, seconds=0.5, progress=True)
    assert "/0.5 s" in capsys.readouterr().err
    wb.fuzz(idle, trials=3, progress=True)
    assert "/3 " in capsys.readouterr().err


def test_a_graph_without_calls_is_still_a_repro():
    def copies_outputs(gm):
        output = gm.graph.output_node()
        output.args = ((emit(output, aten.clone.default, output.args[0][0]),),)

    repro = wb.debug(lambda x: x, torch.randn(2), [copies_outputs]).reduce()
    assert repro.finding.kind == "aliasing"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"seconds": 0}, "pass a time"),
        ({"trials": 1.5}, "pass a count"),
        ({"seed": nn.ReLU()}, "go in `seeds`"),
        ({"gradient": True}, "did you mean `gradients`"),
        ({"passes": []}, "no pass to fuzz"),
        ({"prepare": lambda gm: 1 / 0, "trials": 5}, "no graph got as far"),
    ],
)
def test_misuse(options, words, monkeypatch):
    monkeypatch.setattr("workbench.fuzzing.cases.search._MOST_MISSES", 10)
    with pytest.raises(wb.WorkbenchError, match=words):
        wb.fuzz(**{"passes": drops_alpha} | options)


@pytest.mark.usefixtures("quick_save")
def test_the_command(tmp_path, capsys):
    files = ["--json", str(tmp_path / "out.json"), "--repro", str(tmp_path / "bugs")]
    assert main(["fuzz", f"{__name__}:drops_alpha", "--max-counterexamples=1", *files]) == 1
    assert "error[values]" in capsys.readouterr().out
    assert json.loads((tmp_path / "out.json").read_text())["counterexamples"][0]["kind"] == "values"
    assert (tmp_path / "bugs" / "1" / "repro.py").exists()
    assert main(["fuzz", f"{__name__}:canonical_dims", "--trials=30"]) == 0
    assert main(["fuzz", f"{__name__}:idle", "--trials=10"]) == 3
    assert main(["fuzz", f"{__name__}:absent"]) == 2
