"""Settings that avoid a fault of torch.compile, each proven by making the call again."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from workbench.api.objects.fix import Fix, Fixes
from workbench.api.objects.lowering import Lowering
from workbench.errors import WorkbenchError
from workbench.execution.conditions import working_conditions
from workbench.integrations.inductor.graph_records import GraphCall
from workbench.integrations.inductor.lowerings import GraphSteps
from workbench.integrations.inductor.watcher import CompileWatcher
from workbench.investigate.fixes.finder import FoundFixes, ProvenFix
from workbench.investigate.repro.repro import Repro
from workbench.lineage.changes import Changes, Side
from workbench.lineage.lineage import Lineage
from workbench.recording.step import invocation_of
from workbench.results.finding import Finding
from workbench.views.progress import Progress
from workbench.watching.judging import errors_of

CACHES = {"enable_autograd_cache": "AOTAutograd's cache", "fx_graph_cache": "the FX graph cache"}
# Inductor's options for code generation, from the least costly in speed to the most.
_OF_CODE: tuple[dict[str, Any], ...] = (
    {"emulate_precision_casts": True},
    {"inplace_buffers": False, "allow_buffer_reuse": False},
    {"layout_optimization": False},
    {"constant_and_index_propagation": False},
    {"cpp.simdlen": 1},
    {"max_fusion_size": 1},
    {"realize_opcount_threshold": 0, "realize_reads_threshold": 0, "max_fusion_size": 1},
    {"fallback_by_default": True},
)
_OF_PARTITION: tuple[dict[str, Any], ...] = (
    {"ban_recompute_not_in_allowlist": True, "recompute_views": False},
    {"custom_partitioner_fn": None},
)


def _candidates(
    finding: Finding, config: Mapping[str, Any], cache: str | None
) -> Iterator[dict[str, Any]]:
    """Settings to try. `config` has the user's own, and `cache` names the one that was hit."""
    stage = finding.stage.partition("@")[0].partition("#")[0]
    label, _, name = stage.partition(".")
    writes = finding.kind == "mutation" or "_." in (finding.op or "")
    if stage == "inductor" and writes:
        yield {"disabled_passes": "reinplace_inplaceable_ops"}
    if stage == "cache":
        yield from ({key: False} for key in CACHES if key == cache)
    elif "custom" in label:
        yield {label: None}
    elif name:
        disabled = ",".join(filter(None, [config.get("disabled_passes"), name]))
        yield from ({"disabled_passes": disabled}, {"pattern_matcher": False})
    elif stage == "partition":
        yield from _OF_PARTITION
    elif stage != "trace":
        yield from (_OF_CODE if stage == "inductor" else _OF_CODE[-1:])
    if stage == "inductor":
        yield from ({key: None} for key in config if key.endswith("TESTING_ONLY"))


class SettingFix(Fix):
    """A setting under which the call was compiled and made again, and showed no error."""

    options: dict[str, Any]


@dataclass(frozen=True)
class Origin:
    """The call that a lowering shows, and the means to make it again."""

    watcher: CompileWatcher
    call: GraphCall


class CompiledLowering(Lowering):
    """The lowering of one graph of a `torch.compile`. Its fixes are settings of the compiler."""

    origin: Origin | None = None

    def _can_fix(self, finding: Finding) -> bool:
        return self.origin is not None or super()._can_fix(finding)

    def fixes(self, finding: Finding | None = None) -> Fixes:
        """The first setting that a new compile proves. By default, for the verdict."""
        with self._lock, working_conditions(), Progress(self._progress, 0) as progress:
            chosen, found = self._checked.choose(finding), FoundFixes()
            if chosen is None or self.origin is None:
                return super().fixes(finding)
            invocation = invocation_of(self._checked.pipeline.steps)
            config = invocation.options.get("options", {}) if invocation else {}
            fixes = Fixes(found, chosen, [])
            for setting in _candidates(chosen, config, self.origin.call.graph.cache):
                progress.begin(words := _words(self.origin, setting))
                if isinstance(fix := self._attempt(chosen, setting, words), Fix):
                    fixes.append(fix)
                    break
                fixes.rejected.append((words, fix))
                progress.end()
            if not (fixes or fixes.rejected):
                fixes.rejected.append(("change a setting", "none reaches into Dynamo's tracing"))
            return fixes

    def _attempt(self, finding: Finding, setting: dict[str, Any], words: str) -> Fix | str:
        assert self.origin is not None
        watcher, options = self.origin.watcher, replace(self.origin.watcher.options, progress=False)
        if not all(watcher.knows(key) for key in setting):
            return "this torch has no such setting"
        again = watcher.recompile(self.origin.call, setting, options.gradients)
        steps = GraphSteps(watcher.api, watcher.adapter, options, again, narrows=False)
        parts = list(steps.parts().parts.values())
        if errors := [error for part in parts for error in errors_of(part)]:
            stays = any(error.stage == finding.stage for error in errors)
            return "the finding stays" if stays else f"then {errors[0].headline}"
        if not parts or not parts[0].stages[-1].result.ran:
            return "the call could then not be checked"
        program = self._checked.pipeline.steps[finding.stage_index].program
        changes = Changes(Side(program), Side(program), Lineage.unchanged(program))
        gaps = tuple(s.name for part in parts for s in part.stages if s.result.unchecked)
        drift = parts[0].stages[-1].result.drift
        fix = SettingFix(
            ProvenFix(words, "skip", (), (), changes, (), drift, gaps, None), finding, []
        )
        fix.options = setting
        return fix

    def reduce(self, finding: Finding | None = None) -> Repro:
        """As for any lowering. Its saved report also has the setting that `fixes` finds."""
        repro = super().reduce(finding)
        repro._workaround = lambda: "".join(fix.description for fix in self.fixes(finding)[:1])
        return repro

    def use(self, fix: Fix) -> Lowering:
        if isinstance(fix, SettingFix):
            raise WorkbenchError(
                "this fix is a setting of your own compile", f"{fix.description}, and watch again"
            )
        return super().use(fix)


def _words(origin: Origin, setting: Mapping[str, Any]) -> str:
    if origin.watcher.is_inductor_option(next(iter(setting))):
        return f"pass options={dict(setting)!r} to torch.compile"
    return ", ".join(f"set torch._functorch.config.{k} = {v!r}" for k, v in setting.items())
