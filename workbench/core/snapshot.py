"""Taking snapshots that share unchanged weights, and lending copies that a pass may ruin."""

from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from operator import is_
from typing import Any

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.fx import Graph, GraphModule

from workbench import _torch
from workbench.core.modules import copy_module, graph_modules
from workbench.core.program import Program, call_of
from workbench.core.storage import Block, Copier, Pool, same_bytes, whole_storage
from workbench.core.values import facts_of, is_plain, map_tensors, storage_id


def copy_exported(
    exported: ExportedProgram, copy_tensor: Callable[[Tensor], Tensor]
) -> ExportedProgram:
    module = copy_module(exported.graph_module, copy_tensor)
    return _torch.copy_exported(exported, module, partial(map_tensors, copy_tensor))


def snapshot(
    module: GraphModule,
    keep: Callable[[Tensor], Tensor],
    exported: ExportedProgram | None = None,
    like: Program | None = None,
) -> Program:
    """Copy a graph. `like` is a program whose generated code will do if the graphs are equal."""
    program = Program(copy_module(module, keep), exported and copy_exported(exported, keep))
    _torch.drop_input_checks(program.module)
    if len(program.nodes) != len(program.module.graph.nodes):
        program = Program(program.module, program.exported)
    for path, graph_module in graph_modules(program.module):
        if not path and like and not like.codegen_error and _same_code(program, like):
            _torch.adopt_graph(graph_module, graph_module.graph, code_of=like.module)
            continue
        try:
            graph_module.recompile()
        except Exception as error:
            program.codegen_error = error
    return program


def _same_code(a: Program, b: Program) -> bool:
    specs = [_torch.call_specs(program.module.graph) for program in (a, b)]
    return specs[0] == specs[1] and a.module.code == b.module.code and a.same_graph(b)


def _same_tensor(lent: Tensor, original: Tensor) -> bool:
    return (
        is_plain(original)
        and facts_of(lent) == facts_of(original)
        and (lent.storage_offset(), lent.requires_grad)
        == (original.storage_offset(), original.requires_grad)
        and (
            _torch.same_memory(lent, original)
            or same_bytes(whole_storage(lent), whole_storage(original))
        )
    )


class Loan:
    """Copy-on-write weights for a pass, and the way back to the originals afterwards."""

    def __init__(self, program: Program) -> None:
        self.lend = Copier()
        weights = {storage_id(t): t for t in program.tensors.values() if is_plain(t)}
        self._pool = Pool(map(Block, weights.values()))
        self._lent: dict[int, tuple[Tensor, Tensor]] | None = None
        self.take_back = Copier(self._storage_to_keep)

    def is_untouched(self, lent: Any, original: Any) -> bool:
        """Whether a lent module, or any part of one, is just as it was. If in doubt, it is not."""
        if lent is original:
            return True
        if type(original) in (dict, OrderedDict) and type(lent) is type(original):
            values = lent.values(), original.values()
            return list(lent) == list(original) and (
                all(map(is_, *values)) or all(map(self.is_untouched, *values))
            )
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
        return isinstance(original, (set, str, int)) and lent == original

    def _same_graph(self, lent: Graph, original: Graph) -> bool:
        if len(lent.nodes) != len(original.nodes) or _torch.call_specs(lent) != _torch.call_specs(
            original
        ):
            return False
        return all(
            (a.name, a.op, a.target) == (b.name, b.op, b.target)
            and call_of(a) == call_of(b)
            and all(
                source.graph is lent and not _torch.is_erased(source)
                for source in a.all_input_nodes
            )
            and self.is_untouched(a.meta, b.meta)
            for a, b in zip(lent.nodes, original.nodes, strict=True)
        )

    def _storage_to_keep(self, data: Tensor) -> Tensor:
        if self._lent is None:
            self._lent = {storage_id(pair[1]): pair for pair in self.lend.storages.values()}
        if pair := self._lent.get(storage_id(data)):
            original = pair[0]
            if storage_id(original) not in self._pool.claimed and same_bytes(original, data):
                self._pool.claimed.add(storage_id(original))
                return original
        block = Block(data)  # A pass that deep-copies its input still leaves most weights alone.
        known = self._pool.claim(block)
        return data.clone() if known is block else known.data
