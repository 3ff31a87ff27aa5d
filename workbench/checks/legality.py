"""A team's own checks of a graph, and two ready ones. A check yields `(node, message)`."""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import Any

from torch.fx import GraphModule, Node
from torch.fx.passes.operator_support import OperatorSupportBase

from workbench import _torch
from workbench.errors import WorkbenchError, raise_if_ours, summarize
from workbench.graph.program import CALLS
from workbench.recording.tracebacks import nodes_in_traceback

Check = Callable[[GraphModule], Iterable[tuple[Node, str]] | None]
_MOST_ROUNDS = 200


class _Ready:
    """A ready check. A repro and a pickle get it as the public call that made it."""

    def __init__(self, name: str, check: Check, made_by: tuple[Any, ...]) -> None:
        self.__name__, self.check, self.made_by = name, check, made_by

    def __call__(self, module: GraphModule) -> Iterable[tuple[Node, str]] | None:
        return self.check(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.made_by


def parse_checks(given: object) -> tuple[Check, ...]:
    checks: Any = () if given is None else [given] if callable(given) else given
    if not isinstance(checks, (list, tuple)) or not all(map(callable, checks)):
        raise WorkbenchError(
            f"`checks` is {given!r:.60}",
            "pass a list of functions that take a GraphModule and yield (node, message)",
        )
    return tuple(checks)


def supported_operators(
    supported: Collection[Callable[..., object]] | OperatorSupportBase,
) -> Check:
    """A check that a graph calls only these operators.

    Args:
        supported: Overloads such as `aten.add.Tensor`, and packets such as `aten.add`, which stand
            for all their overloads. A dialect's operator counts as the one that it wraps, and
            Python's own, such as `getitem`, are always allowed. Or an `OperatorSupport` of
            `torch.fx`, which is asked about every call.
    """
    asks = getattr(supported, "is_node_supported", None)
    given = supported if isinstance(supported, (list, tuple, set, frozenset, dict)) else None
    is_listing = given is not None and all(map(callable, given))
    if isinstance(supported, type) or not (asks or is_listing):
        raise WorkbenchError(
            f"{supported!r:.60} does not say which operators are supported",
            "pass a set such as {torch.ops.aten.add.Tensor}, or an instance of OperatorSupport",
        )
    listed = {_torch.operator_of(each) or each for each in given or ()}

    def is_listed(node: Node) -> bool:
        target = _torch.operator_of(node.target) or node.target
        is_pythons = getattr(target, "__module__", "") in ("_operator", "builtins", "math")
        names = {target, getattr(target, "overloadpacket", target)}
        return node.op == "call_module" or is_pythons or not listed.isdisjoint(names)

    def check(module: GraphModule) -> Iterator[tuple[Node, str]]:
        modules = dict(module.named_modules())
        for node in module.graph.nodes:
            if node.op in CALLS and not (asks(modules, node) if asks else is_listed(node)):
                yield node, "it is not supported"

    return _Ready("supported_operators", check, (supported_operators, (supported,)))


def verified_by(verifier: object) -> Check:
    """A check that a dialect's verifier accepts a graph.

    Args:
        verifier: A `Verifier` of `torch.export`, such as `EXIREdgeDialectVerifier()`, or any
            function of a GraphModule that raises. A verifier stops at its first complaint, so it
            is asked again with that node made an input, until it has no more.
    """
    verify = getattr(verifier, "_check_graph_module", verifier)
    if isinstance(verifier, type) or not callable(verify):
        raise WorkbenchError(
            f"{verifier!r:.60} is not a verifier", "pass an instance of one, or a function"
        )

    def check(module: GraphModule) -> Iterator[tuple[Node, str]]:
        graph = module.graph
        for _ in range(_MOST_ROUNDS):
            try:
                verify(module)
                return
            except Exception as error:
                raise_if_ours(error)
                error.__traceback__ = error.__traceback__ and error.__traceback__.tb_next
                nodes, text = nodes_in_traceback(error, any_local=True), summarize(error)
            node = next((n for n in nodes if n.graph is graph and n.op in CALLS), None)
            yield node or graph.output_node(), text
            if node is None:
                return
            with graph.inserting_before():
                stand_in = graph.placeholder(f"{node.name}_input")
            node.replace_all_uses_with(stand_in, propagate_meta=True)
            graph.erase_node(node)

    name = getattr(verifier, "__name__", type(verifier).__name__)
    return _Ready(name, check, (verified_by, (verifier,)))
