"""Overrides: how a node runs where its backend reads more into it than eager execution does."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from torch.fx import Node

from workbench.errors import WorkbenchError
from workbench.tensors.values import identity, tensors_in


@dataclass(frozen=True)
class Override:
    """Equal overrides run alike. Without a function, `text` says why the node cannot be run."""

    text: str
    function: Callable[..., Any] | None = None
    key: Hashable = None  # Whatever else decides the result.
    leading: tuple[Any, ...] = field(default=(), compare=False)  # Passed ahead of the arguments.
    meta_key: str | None = None

    @cached_property
    def target(self) -> Callable[..., Any]:
        """A plain function, which generated code can name."""

        def as_the_backend_runs_it(*args: Any, **kwargs: Any) -> Any:
            if self.function is None:
                raise NotImplementedError(self.text)
            return self.function(*self.leading, *args, **kwargs)

        return as_the_backend_runs_it


_RULES: list["Rule"] = []


@dataclass(frozen=True, eq=False)
class Rule:
    """In force until `remove` is called, or until the end of its `with` block."""

    override_of: Callable[[Node], Override | None]

    def remove(self) -> None:
        if self in _RULES:
            _RULES.remove(self)

    def __enter__(self) -> "Rule":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def add_rule(override_of: Callable[[Node], Override | None]) -> Rule:
    """The latest rule that gives an override wins."""
    _RULES.insert(0, Rule(override_of))
    return _RULES[0]


def override_of(node: Node) -> Override | None:
    if node.op == "call_function":
        for rule in _RULES:
            if override := rule.override_of(node):
                return override
    return None


def run_as(subject: Any, function: Callable[..., Any] | None) -> Rule:
    """Say how nodes run in the graphs that are traced or made from now on.

    Args:
        subject: An operator, or a key of `node.meta` that marks the nodes.
        function: For an operator, `function(*args, **kwargs)` runs in its place. For a key, it is
            `function(node.meta[key], node.target, *args, **kwargs)`. None says that such nodes
            cannot be run here.
    """
    if not (isinstance(subject, str) or callable(subject)):
        raise WorkbenchError(
            f"a {type(subject).__name__} does not say which nodes are meant",
            "pass an operator such as torch.ops.lib.op.default, or a key of node.meta",
        )
    if function is not None and not callable(function):
        raise WorkbenchError(
            f"a {type(function).__name__} cannot run a node", "pass a function, or None"
        )
    name = getattr(function, "__name__", type(function).__name__)

    def of_operator(node: Node) -> Override | None:
        if subject is not node.target and subject is not getattr(node.target, "overloadpacket", 0):
            return None
        return Override(name if function else "it is declared to run only on its backend", function)

    def of_marked(node: Node) -> Override | None:
        if (value := node.meta.get(subject)) is None:
            return None
        if function is None:
            return Override(f"its meta[{subject!r}] is declared to run only on its backend")
        # Passes copy metadata, so a value is known by how it prints. A tensor prints only in part.
        key = node.target, repr(value), identity(tensors_in([value, getattr(value, "__dict__", 0)]))
        return Override(f"{name}({value!r:.80})", function, key, (value, node.target), subject)

    return add_rule(of_marked if isinstance(subject, str) else of_operator)
