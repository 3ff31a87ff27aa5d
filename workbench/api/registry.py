"""The compilers that the workbench knows: its own, and those of installed plugins."""

import functools
import warnings
from collections.abc import Callable, Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field
from importlib import metadata
from typing import Self

from torch.fx import Node

from workbench.api.objects.lowering import Lowering
from workbench.errors import WorkbenchError, summarize
from workbench.graph.dialects import NAMES, DialectNames
from workbench.graph.overrides import DIALECT_RULES, Override, rule_for
from workbench.investigate.repro.compiler_case import COMPILERS, CompilerCall
from workbench.recording.backend import parse_waived
from workbench.results.reasons import Reason

GROUP = "aten_workbench.integrations"
_INTEGRATIONS: dict[str, "Integration"] = {}


@dataclass(frozen=True, eq=False)
class Integration:
    """All that is particular to one compiler, so that its users need no glue in a watch.

    A package offers one as an entry point in the group `aten_workbench.integrations`. Without a
    package, call `register`.

    Args:
        name: The title of its lowerings.
        hooks: By the name of a module, a function that is given a `Hooks` in each watch, as soon
            as that module is imported.
        waive: Aspects that its graphs and its code do not keep, as in `backend`.
        run_as: By operator or key of `node.meta`, how its nodes run, as in `run_as`.
        dialect: A subclass of `plugins.Dialect`, for meaning that holds only in its lowerings.
        names: Its own operators and passes, for files and for lists of passes.
        repro: How a repro calls the compiler.
    """

    name: str
    hooks: Mapping[str, Callable[..., object]] = field(default_factory=dict)
    _: KW_ONLY
    waive: Collection[str] = ()
    run_as: Mapping[object, Callable[..., object] | None] = field(default_factory=dict)
    dialect: Callable[[], object] | None = None
    names: DialectNames | None = None
    repro: CompilerCall | None = None
    # The rest is for the workbench's own integrations, and may change.
    # For a compiler that works while the program runs: makes the `CompilerWatcher` of a watch.
    watcher: Callable[..., object] | None = None
    # From the arguments of `debug`, the lowering, if `passes` is a manager that must run itself.
    debug_manager: Callable[[Mapping[str, object]], Lowering | None] = lambda _: None
    to_dialect: object = None  # The pass that makes an ATen graph fit for this compiler's passes.
    override: Callable[[Node], Override | None] | None = None  # Where `run_as` cannot say it.

    def __post_init__(self) -> None:
        if not (isinstance(self.name, str) and self.name):
            raise WorkbenchError(f"{self.name!r:.60} is not a name", "pass a string")
        if not isinstance(self.hooks, Mapping) or not all(
            isinstance(module, str) and callable(install) for module, install in self.hooks.items()
        ):
            raise WorkbenchError(
                f"`hooks` is {self.hooks!r:.60}", 'pass a dict such as {"npu.driver": install}'
            )
        parse_waived(self.waive)

    def register(self) -> Self:
        """Make it known until `remove` is called, or until its `with` block ends."""
        if _INTEGRATIONS.get(self.name, self) is not self:
            raise WorkbenchError(
                f"there is an integration named `{self.name}` already", "choose another name"
            )
        rules = [*(rule_for(*each) for each in self.run_as.items()), self.override]
        _INTEGRATIONS[self.name] = self
        DIALECT_RULES[self.name] = list(filter(None, rules))
        if self.names:
            NAMES[self.name] = self.names
        if self.repro:
            COMPILERS[self.name] = self.repro
        return self

    def remove(self) -> None:
        """Undo `register`."""
        if _INTEGRATIONS.get(self.name) is self:
            for table in (_INTEGRATIONS, DIALECT_RULES, NAMES, COMPILERS):
                table.pop(self.name, None)

    def __enter__(self) -> Self:
        return self.register()

    def __exit__(self, *_: object) -> None:
        self.remove()


def integrations() -> dict[str, Integration]:
    """By name. Plugins import the workbench, so they load on first use and not with it."""
    load_plugins()
    return dict(_INTEGRATIONS)


@functools.cache
def load_plugins() -> tuple[Reason, ...]:
    """Register every entry point. Returns a gap for each that is broken, and warns of it."""
    gaps = []
    for point in metadata.entry_points(group=GROUP):
        try:
            found = point.load()
        except Exception as error:  # The plugin's, even where it has misused a function of ours.
            why = f"importing it raises {summarize(error)}"
        else:
            why = _try_to_register(found)
        if why:
            text = f"the integration `{point.name}` ({point.value}) is not in use: {why}"
            gaps.append(Reason("unseen", text))
            with warnings.catch_warnings():  # A filter must not turn it into the program's end.
                warnings.simplefilter("always")
                warnings.warn(text, stacklevel=1)
    return tuple(gaps)


def _try_to_register(found: object) -> str:
    """Returns why it cannot be done, if it cannot."""
    if not isinstance(found, Integration):
        return f"it is a {type(found).__name__}, not a wb.Integration"
    try:
        found.register()
    except WorkbenchError as error:
        return error.cause
    return ""
