"""Taking snapshots that share unchanged weights, and lending copies that a pass may ruin."""

from collections import OrderedDict
from collections.abc import Callable, Iterator
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule, Node

from workbench import _torch
from workbench.errors import raise_if_ours
from workbench.graph import codegen
from workbench.graph.modules import copy_module, graph_modules
from workbench.graph.program import Program, state_of
from workbench.graph.settings import is_settings
from workbench.tensors.storage import Block, Copier, Pool, same_bytes, whole_storage
from workbench.tensors.values import identity, is_plain, map_tensors, storage_id, view_form


def copy_exported(
    exported: ExportedProgram,
    copy_tensor: Callable[[Tensor], Tensor],
    into: GraphModule | None = None,
) -> ExportedProgram:
    module = copy_module(exported.graph_module, copy_tensor, into)
    return _torch.copy_exported(exported, module, partial(map_tensors, copy_tensor))


def snapshot(
    module: GraphModule,
    keep: Callable[[Tensor], Tensor],
    exported: ExportedProgram | None = None,
) -> Program:
    """Copy a graph, passing each tensor through `keep`."""
    program = Program(copy_module(module, keep), exported and copy_exported(exported, keep))
    _torch.drop_input_checks(program.module)
    if len(program.nodes) != len(program.module.graph.nodes):
        program = Program(program.module, program.exported)
    if program.exported:
        for _, graph_module in graph_modules(program.exported.graph_module):
            codegen.defer(graph_module)
    for _, graph_module in graph_modules(program.module):
        if codegen.surely_generates(graph_module):
            codegen.defer(graph_module)
            continue
        try:
            graph_module.recompile()
        except Exception as error:
            raise_if_ours(error)
            program.codegen_error = error
    return program


def _is_twin(lent: Tensor, original: Tensor) -> bool:
    if not (is_plain(original) and is_plain(lent)):
        return False
    return view_form(lent) == view_form(original) and lent.requires_grad == original.requires_grad


def _same_tensor(lent: Tensor, original: Tensor) -> bool:
    return _is_twin(lent, original) and (
        _torch.same_memory(lent, original)
        or same_bytes(whole_storage(lent), whole_storage(original))
    )


def _same_arguments(lent: Any, original: Any) -> bool:
    if lent is original:
        return True
    if isinstance(original, Node):
        return isinstance(lent, Node) and lent.name == original.name
    if isinstance(original, (tuple, list)):
        kind = list if isinstance(original, list) else tuple
        alike = isinstance(lent, kind) and len(lent) == len(original)
        return alike and all(map(_same_arguments, lent, original))
    if isinstance(original, dict):
        alike = isinstance(lent, dict) and list(lent) == list(original)
        return alike and all(map(_same_arguments, lent.values(), original.values()))
    return not isinstance(lent, Node) and identity(lent) == identity(original)


def _blocks_of(program: Program) -> Iterator[Block]:
    weights = {storage_id(t): t for t in program.tensors.values() if is_plain(t)}
    yield from map(Block, weights.values())


class CopyOnWriteWeights:
    """Copy-on-write weights for a pass, and the way back to the originals afterwards."""

    def __init__(self, program: Program, lend: Copier | None = None) -> None:
        """`lend` has made a copy of this program already, if it is given."""
        self.lend = lend or Copier()
        self._kept: dict[int, Tensor | None] = {}
        self._pool = Pool(_blocks_of(program))
        self._lent: dict[int, tuple[Tensor, Tensor]] | None = None
        self._copy_back = Copier(self._storage_to_keep)
        self._is_stale = False

    def take_back(self, tensor: Tensor) -> Tensor:
        """What a snapshot keeps for a tensor of the pass's graph."""
        original = self.lend.original_of(tensor)
        if original is not None and _is_twin(tensor, original):
            flat = self.lend.storages[storage_id(original)][1]
            if storage_id(tensor) == storage_id(flat) and self._keeps_original(flat):
                return original
        self._is_stale = True
        return self._copy_back(tensor)

    def can_go_on(self) -> bool:
        """Whether the lent tensors stand for the ones taken back, and cost no memory."""
        pairs = self.lend.storages.values()
        shared = all(_torch.is_small(pair[0]) or _torch.same_memory(*pair) for pair in pairs)
        return shared and not self._is_stale

    def _keeps_original(self, lent: Tensor) -> bool:
        """Decided once for each storage, so that aliases stay together."""
        if storage_id(lent) not in self._kept:
            self._kept[storage_id(lent)] = self._find_original(lent)
        return self._kept[storage_id(lent)] is not None

    def _find_original(self, data: Tensor) -> Tensor | None:
        if self._lent is None:
            self._lent = {storage_id(pair[1]): pair for pair in self.lend.storages.values()}
        if pair := self._lent.get(storage_id(data)):
            original = pair[0]
            if storage_id(original) not in self._pool.claimed and same_bytes(original, data):
                self._pool.claimed.add(storage_id(original))
                return original
        return None

    def is_untouched(self, lent: Any, original: Any) -> bool:
        """Whether a lent module, or any part of one, is just as it was. If in doubt, it is not."""
        if lent is original:
            return True
        if type(original) in (dict, OrderedDict) and type(lent) is type(original):
            if not original:
                return not lent
            values = lent.values(), original.values()
            return list(lent) == list(original) and (
                all(map(is_, *values)) or all(map(self.is_untouched, *values))
            )
        if isinstance(original, Node):
            return isinstance(lent, Node) and lent.name == original.name
        if isinstance(original, Tensor):
            copy = self.lend.copy_of(original)
            return copy is not None and lent is copy and _same_tensor(copy, original)
        if type(lent) is not type(original) and not isinstance(original, GraphModule):
            return False
        if isinstance(original, GraphModule) and not (
            isinstance(lent, GraphModule) and self._same_graph(lent.graph, original.graph)
        ):
            return False
        if isinstance(original, nn.Module):
            lent, original = vars(lent), vars(original)
            keys = (lent.keys() | original.keys()) - _torch.GENERATED_ATTRIBUTES
            return all(self.is_untouched(lent.get(key), original.get(key)) for key in keys)
        if isinstance(original, (list, tuple)):
            return len(lent) == len(original) and all(map(self.is_untouched, lent, original))
        if is_settings(original):
            return state_of(lent) == state_of(original)
        return isinstance(original, (set, str, int)) and lent == original

    def _same_graph(self, lent: Graph, original: Graph) -> bool:
        if len(lent.nodes) != len(original.nodes):
            return False
        if _torch.call_specs(lent) != _torch.call_specs(original):
            return False
        if _torch.code_transformer(lent) is not _torch.code_transformer(original):
            return False
        return all(
            (a.name, a.op, a.target) == (b.name, b.op, b.target)
            and _same_arguments(a.args, b.args)
            and _same_arguments(a.kwargs, b.kwargs)
            and all(
                source.graph is lent and not _torch.is_erased(source)
                for source in a.all_input_nodes
            )
            and self.is_untouched(a.meta, b.meta)
            for a, b in zip(lent.nodes, original.nodes, strict=True)
        )

    def _storage_to_keep(self, data: Tensor) -> Tensor:
        if self._keeps_original(data):
            return self._kept[storage_id(data)]  # type: ignore[return-value]
        block = Block(data)  # A pass that deep-copies its input still leaves most weights alone.
        known = self._pool.claim(block)
        return data.clone() if known is block else known.data
