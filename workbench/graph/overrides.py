"""Overrides: how a node runs where its backend reads more into it than eager execution does."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import chain
from typing import Any

from torch.fx import Node

from workbench.errors import WorkbenchError, deliberate
from workbench.tensors.values import identity, tensors_in


@dataclass(frozen=True)
class Override:
    """What runs in a node's place. Without a function, `text` says why nothing can."""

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
                raise deliberate(NotImplementedError(self.text))
            return self.function(*self.leading, *args, **kwargs)

        return as_the_backend_runs_it


_RULES: list["Rule"] = []
DIALECT_RULES: dict[str, list[Callable[[Node], Override | None]]] = {}  # By integration.


@dataclass(frozen=True, eq=False)
class Rule:
    """A user's override, in force until `remove` is called or its `with` block ends."""

    override_of: Callable[[Node], Override | None]

    def remove(self) -> None:
        if self in _RULES:
            _RULES.remove(self)

    def __enter__(self) -> "Rule":
        return self

    def __exit__(self, *_: object) -> None:
        self.remove()


def override_of(node: Node) -> Override | None:
    """The latest of the user's rules wins, and any of them over a dialect's."""
    if node.op != "call_function":
        return None
    rules = (*(rule.override_of for rule in _RULES), *chain(*DIALECT_RULES.values()))
    return next(filter(None, (rule(node) for rule in rules)), None)


def _name_of(function: Any) -> str:
    return str(getattr(function, "__name__", type(function).__name__))


def _of_operator(subject: Any, function: Callable[..., Any] | None, node: Node) -> Override | None:
    if subject is not node.target and subject is not getattr(node.target, "overloadpacket", 0):
        return None
    text = _name_of(function) if function else "it is declared to run only on its backend"
    return Override(text, function)


def _of_marked(subject: str, function: Callable[..., Any] | None, node: Node) -> Override | None:
    if (value := node.meta.get(subject)) is None:
        return None
    if function is None:
        return Override(f"its meta[{subject!r}] is declared to run only on its backend")
    # Passes copy metadata, so a value is known by how it prints. A tensor prints only in part.
    key = node.target, repr(value), identity(tensors_in([value, getattr(value, "__dict__", 0)]))
    text = f"{_name_of(function)}({value!r:.80})"
    return Override(text, function, key, (value, node.target), subject)


def run_as(subject: Callable[..., object] | str, function: Callable[..., object] | None) -> Rule:
    """Say how nodes run in the graphs that are traced or made from now on.

    Args:
        subject: An operator, or a key of `node.meta` that marks the nodes.
        function: For an operator, `function(*args, **kwargs)` runs in its place. For a key, it is
            `function(node.meta[key], node.target, *args, **kwargs)`. None says that such nodes
            cannot be run here.
    """
    _RULES.insert(0, Rule(rule_for(subject, function)))
    return _RULES[0]


def rule_for(subject: Any, function: Any) -> Callable[[Node], Override | None]:
    if not (isinstance(subject, str) or callable(subject)):
        raise WorkbenchError(
            f"a {type(subject).__name__} does not say which nodes are meant",
            "pass an operator such as torch.ops.lib.op.default, or a key of node.meta",
        )
    if function is not None and not callable(function):
        raise WorkbenchError(
            f"a {type(function).__name__} cannot run a node", "pass a function, or None"
        )
    find: Any = _of_marked if isinstance(subject, str) else _of_operator
    return partial(find, subject, function)
