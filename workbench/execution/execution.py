"""One run of one program, a node at a time."""

import time
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Node

from workbench import _torch
from workbench.errors import NotTried, Raised, raise_if_ours
from workbench.execution import randomness
from workbench.execution.calls import body_scenario, bound_call, record_body_calls
from workbench.execution.copy_on_write import CopyOnWrite
from workbench.execution.interpreter import Interpreter
from workbench.execution.live_values import LiveValues
from workbench.execution.scenario import Scenario, current_autocast
from workbench.graph.effects import Effects, effects_of, inputs_named, needs_data, poison
from workbench.graph.inputs import Inputs
from workbench.graph.modules import copy_module, named_tensors
from workbench.graph.program import CALLS, Program
from workbench.graph.run import BodyCall, NodeRun, Result, Run, Slot, output_labels, structure_of
from workbench.lineage.lineage import Lineage
from workbench.tensors.nested import components
from workbench.tensors.storage import Block, Copier, Pool, rebase
from workbench.tensors.values import is_plain, map_tensors, storage_id, tensors_in


class Execution(Interpreter):
    """An interpreter that records every node's value, and leaves weights and inputs as they are.

    A pure node whose operator and inputs are those of a node in `previous` takes that node's value.
    A computed value whose bytes `previous` also holds takes over that storage, so that the nodes
    after it find their inputs unchanged.
    """

    def __init__(
        self,
        program: Program,
        inputs: Inputs,
        scenario: Scenario,
        previous: Sequence[Run] = (),
        state: Mapping[str, Tensor] | None = None,
    ) -> None:
        super().__init__(program)
        self.steps = dict[str, NodeRun]()
        self._inputs, self._scenario, self._device = inputs, scenario, scenario.device
        self._generators = randomness.generators([scenario.device])
        self._memory, self._autocast = LiveValues(), current_autocast()
        self._unwritten = set[int]()  # Storages that a node which failed was to write.
        self._known: dict[Hashable, list[NodeRun]] = defaultdict(list)
        # Jagged tensors of different runs cannot be combined, though their offsets be equal.
        earlier = _distinct_steps([run for run in previous if not run.has_jagged])
        for step in reversed(earlier):
            if step.reusable:
                self._known[step.call].append(step)
        self._pool = Pool(block for step in earlier for block in step.blocks)
        self._initial: dict[Slot, Any] = {Slot("input", i): v for i, v in enumerate(inputs.values)}
        for path, tensor in (program.tensors | dict(state or {})).items():
            self._initial[Slot("attribute", path)] = tensor
        for slot, value in self._initial.items():
            self._memory.store(slot, _detached(value))
            self._pool.claimed.update(self._memory.storages[slot])

    def evaluate(self, name: str) -> None:
        node, inputs = self.program.nodes[name], self.program.calls[name].inputs
        if node.op in CALLS:
            step = self._call(node) if all(map(self._is_known, inputs)) else NodeRun()
            if not step.has_value:
                for target in inputs_named(node, effects_of(node).writes):
                    self._unwritten.update(self._memory.storages.get(target, ()))
        else:
            step = self._read(node)
        self.steps[name] = step
        if step.has_value:
            self._memory.store(name, step.value, step.whereabouts)
            step.whereabouts = self._memory.whereabouts(name) if step.reusable else None

    def _is_known(self, key: str | Slot) -> bool:
        memory = self._memory
        return key in memory.values and self._unwritten.isdisjoint(memory.storages[key])

    def release(self, name: str) -> None:
        self._memory.release(name)

    def borrow(self, name: str, previous: Run, lineage: Lineage) -> None:
        """If the node that just ran gave nothing, go on with its counterpart's value."""
        if self.steps[name].has_value or name == self.program.output:
            return
        olds = (previous.steps[old] for old in lineage.counterparts.get(name, ()))
        if old := next((old for old in olds if old.has_value), None):
            self.substitute(name, old.value, borrowed=True)

    def substitute(self, name: str, value: Any, borrowed: bool = False) -> None:
        """Go on as if the node that just ran had given this value, in storage of its own."""
        shared = any(storage_id(t) in self._pool.claimed for t in tensors_in(value))
        value = map_tensors(Copier(), value) if shared else value
        blocks = tuple(map(Block, tensors_in(value)))
        self._pool.claimed.update(block.id for block in blocks)
        self._memory.store(name, value)
        self.steps[name] = replace(
            self.steps[name],
            value=value,
            has_value=True,
            reusable=False,
            blocks=blocks,
            borrowed=borrowed,
        )

    def overwrite(self, name: str, pairs: list[tuple[Tensor, Tensor]]) -> None:
        """Put other numbers in the tensors of the node that just ran. Strides and aliases stay."""
        cow = CopyOnWrite([target for target, _ in pairs], [])
        writers = {storage_id(t): self._memory.writers.get(storage_id(t), ()) for t, _ in pairs}
        for target, numbers in pairs:
            covered = cow.cover(target)
            for dim, stride in enumerate(target.stride() if is_plain(target) else ()):
                if stride == 0 and target.shape[dim] > 1:  # Expanded: one write serves them all.
                    covered, numbers = covered.narrow(dim, 0, 1), numbers.narrow(dim, 0, 1)
            nested = covered.is_nested or numbers.is_nested
            parts = [components(t) if nested else [t] for t in (covered, numbers)]
            for part, source in zip(*parts, strict=True):
                part.copy_(source)
        cow.commit(name, self._memory, self._pool)
        for storage, block in cow.written.items():
            self._memory.writers[block.id] = writers[storage]
        self.steps[name] = replace(
            self.steps[name], value=self._memory.values[name], reusable=False
        )

    def _read(self, node: Node) -> NodeRun:
        if node.op == "output":
            live = [n.name for n in node.all_input_nodes if n.name in self._memory.values]
            return self._step_reading(live)
        if node.op == "placeholder":
            slot = Slot("input", self.program.placeholders.index(node.name))
        else:
            slot = Slot("attribute", str(node.target))
        if slot in self._memory.values:
            memory = self._memory
            return NodeRun(memory.values[slot], True, whereabouts=memory.whereabouts(slot))
        value = self.program.attributes[node.name]
        return NodeRun(value.clone_state() if isinstance(value, torch.Generator) else value, True)

    def _step_reading(self, inputs: list[str] | tuple[str, ...]) -> NodeRun:
        memory = self._memory
        step = NodeRun(inputs={name: memory.values[name] for name in inputs})
        if memory.writers:
            step.writers = tuple(
                dict.fromkeys(w for i in inputs for w in memory.writers_seen_by(i))
            )
        return step

    def _call(self, node: Node) -> NodeRun:
        memory, call = self._memory, self.program.calls[node.name]
        step = self._step_reading(call.inputs)
        if node.op != "call_module" and isinstance(node.target, Hashable):
            given = [memory.identities[i] for i in call.inputs]
            step.call = node.target, call.literals, self._autocast, *given
        if known := self._known.get(step.call):
            old = known.pop()
            if not any(block.id in self._pool.claimed for block in old.blocks):
                self._pool.claimed.update(block.id for block in old.blocks)
                step.value, step.blocks, step.seconds = old.value, old.blocks, old.seconds
                step.has_value = step.reusable = True
                step.whereabouts, step.computed_by = old.whereabouts, old.computed_by
                return step
        self._compute(node, step, effects_of(node))
        return step

    def _compute(self, node: Node, step: NodeRun, effects: Effects) -> None:
        body_calls: dict[str, list[BodyCall]] = {}
        cow = self._copy_on_write(node, step, effects)
        values, module = step.inputs, None
        if cow:
            values = {name: map_tensors(cow.cover, value) for name, value in values.items()}
            for name, modules in self._modules(node, step).items():
                values[name] = self._private_copy(*modules, cow, body_calls)
            module = values.get(node.name)
        before = randomness.state_of(self._generators) if effects.may_draw else None
        call, started = bound_call(node, values.__getitem__, module), time.perf_counter()
        try:
            value = call()
        except Exception as error:
            raise_if_ours(error)
            is_excused = self._device.type == "meta" and needs_data(node, error)
            step.error = Raised.of(NotTried("cannot run without data") if is_excused else error)
        step.seconds = time.perf_counter() - started
        if effects.opaque:  # Such a node may enter or leave an autocast block.
            self._autocast = current_autocast()
        if effects.may_draw and randomness.state_of(self._generators) != before:
            step.drew_from = before
        for path, calls in body_calls.items():
            step.bodies[path] = [self._run_body(path, each) for each in calls]
        if step.error is not None:
            return
        if effects.uninitialised:
            poison(value)
        if cow:
            held = {name: self._memory.storages[name] for name in step.inputs}
            cow.commit(node.name, self._memory, self._pool)
            value = map_tensors(cow.settle, value)
            step.wrote = tuple(name for name in held if cow.written.keys() & held[name])
            step.written = tuple(self._memory.values[name] for name in step.wrote)
            step.blocks = tuple(cow.written.values())
        step.value, step.has_value = self._intern(value, step), True
        wrote = bool(cow and cow.written)
        step.reusable = not (effects.opaque or wrote or step.drew_from is not None)
        if step.reusable:
            given = torch.fx.map_arg((node.args, node.kwargs), lambda n: step.inputs[n.name])
            step.computed_by = node.target, *given

    def _modules(self, node: Node, step: NodeRun) -> dict[str, tuple[str, nn.Module]]:
        """The modules that a node calls or is given, with their paths."""
        held = {**step.inputs, node.name: self.program.attributes.get(node.name)}
        return {
            name: (str(self.program.nodes[name].target), value)
            for name, value in held.items()
            if isinstance(value, nn.Module)
        }

    def _state_of(self, path: str, module: nn.Module) -> dict[int, Tensor]:
        slots = {Slot("attribute", f"{path}.{n}"): t for n, t in named_tensors(module).items()}
        return {id(tensor): self._memory.values.get(slot, tensor) for slot, tensor in slots.items()}

    def _copy_on_write(self, node: Node, step: NodeRun, effects: Effects) -> CopyOnWrite | None:
        if not (effects.opaque or effects.writes or effects.may_write):
            return None
        certain = [step.inputs[name] for name in inputs_named(node, effects.writes)]
        if effects.opaque:
            states = [self._state_of(*found) for found in self._modules(node, step).values()]
            possible = [*step.inputs.values(), *states]
        else:
            possible = [step.inputs[name] for name in inputs_named(node, effects.may_write)]
        return CopyOnWrite(tensors_in(certain), tensors_in(possible))

    def _private_copy(
        self, path: str, module: nn.Module, cow: CopyOnWrite, body_calls: dict[str, list[BodyCall]]
    ) -> nn.Module:
        state = self._state_of(path, module)
        copy = copy_module(module, lambda tensor: cow.cover(state.get(id(tensor), tensor)))
        if path in self.program.bodies:
            names = self.program.bodies[path].placeholders
            record_body_calls(copy, names, self._device, body_calls.setdefault(path, []))
        return copy

    def _run_body(self, path: str, call: BodyCall) -> Run:
        scenario = body_scenario(call, self._scenario)
        with scenario.entered():
            run = Execution(self.program.bodies[path], call.inputs, scenario).run().finish()
        return replace(run, body_call=call)

    def _intern(self, value: Any, step: NodeRun) -> Any:
        """Move a new value onto the storages of an earlier run that hold the same bytes."""
        homes: dict[int, Block] = {}
        for tensor in tensors_in(value):
            if (storage := storage_id(tensor)) not in self._pool.claimed and storage not in homes:
                homes[storage] = self._pool.claim(Block(tensor))
        step.blocks += tuple(homes.values())
        moved = {storage: block for storage, block in homes.items() if block.id != storage}

        def rehouse(tensor: Tensor) -> Tensor:
            block = moved.get(storage_id(tensor))
            return rebase(tensor, block.tensor) if block else tensor

        return map_tensors(rehouse, value) if moved else value

    def finish(self) -> Run:
        memory, results, blocked = self._memory, {}, set()
        flat, returned = self._returned()
        labels = output_labels(returned)
        if self._scenario.is_example and len(self._scenario.gradients_of) == len(flat):
            labels = [f"the gradient of `{name}`" for name in self._scenario.gradients_of]
        for index, (label, item) in enumerate(zip(labels, flat, strict=True)):
            slot = Slot("output", index)
            if not isinstance(item, Node):
                results[slot] = Result(label, item)
            elif self._is_known(item.name):
                results[slot] = Result(label, memory.values[item.name], item.name)
            else:
                blocked.add(slot)
        for slot, initial in self._initial.items():
            if not self._is_known(slot):
                continue
            writers = memory.writers_seen_by(slot)
            is_input = isinstance(slot.key, int)
            label = f"input `{self._inputs.names[int(slot.key)]}`" if is_input else f"`{slot.key}`"
            last = writers[-1] if writers else None
            results[slot] = Result(label, memory.values[slot], last, initial, bool(writers))
        run = Run(self.steps, results, frozenset(blocked), structure=structure_of(returned))
        return run.with_outputs_flattened()

    def _returned(self) -> tuple[list[Any], Any]:
        """What the output node holds: flat, and in the containers that a caller gets it in."""
        output = self.program.nodes[self.program.output or ""]
        returned = output.args[0] if output.args else None
        flat = _torch.pytree.tree_leaves(returned)
        specs = _torch.call_specs(self.program.module.graph)
        if specs and specs[1] is not None and specs[1].num_leaves == len(flat):
            try:
                whole = _torch.pytree.tree_unflatten(range(len(flat)), specs[1])
                if len(output_labels(whole)) == len(flat):
                    return flat, whole
            except Exception as error:  # A user's class may reject stand-in leaves.
                raise_if_ours(error)
        return flat, returned


def _distinct_steps(runs: Sequence[Run]) -> list[NodeRun]:
    """The steps of these runs, less those whose value is that of a step in an earlier one."""
    found: list[NodeRun] = []
    for run in runs:
        known = {id(step.value) for step in found}
        found += [step for step in run.steps.values() if id(step.value) not in known]
    return found


def _detached(value: Any) -> Any:
    if not (isinstance(value, Tensor) and is_plain(value)):
        return value
    detached = value.detach()
    _torch.share_ragged_size(detached, value)
    return detached
