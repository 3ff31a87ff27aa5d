"""Making every graph of a compile draw the random numbers that Inductor's code draws.

That code takes all its seeds from torch's generator at once, with `inductor_seeds`, and computes
each tensor of random numbers from one seed. Graphs from before `replace_random` are given the same
`inductor_seeds` node, and each of their draws the seed that it ends up with. A draw that cannot be
followed that far stays with torch's generator, and the judge reports a `random` gap.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

from workbench import _torch
from workbench.errors import NotTried, summarize
from workbench.execution.randomness import seeded
from workbench.graph import dialects
from workbench.graph.modules import graph_modules
from workbench.graph.program import op_name
from workbench.integrations.inductor import internals
from workbench.integrations.inductor.kernels import kernels_only
from workbench.recording.hooks.recorder import Frame

aten, prims = torch.ops.aten, torch.ops.prims

NAME_IN_BODY = "workbench_name_in_body"  # A key of `meta`, for a node taken out of a body.
_REPLACED = {aten.rand: "rand", aten.randn: "randn", aten.randint: "randint"}
_LIKE = {aten.rand_like: "rand", aten.randn_like: "randn", aten.randint_like: "randint"}
_COMPARISONS = (aten.gt.Scalar, aten.ge.Scalar, aten.lt.Scalar, aten.le.Scalar)
_CAST = prims.convert_element_type.default
_RANDOM = "prims.inductor_random.default"
_SEED, _LOOKUP = "prims.inductor_seed.default", "prims.inductor_lookup_seed.default"


class _Seed(NamedTuple):
    """Where a seed is found: `inductor_seeds(count, device)[position]`."""

    source: tuple[int, torch.device]
    position: int


class _Use(NamedTuple):
    """What a traced graph does with a draw. Only literals, so that a node can hold them."""

    dtype: str
    dims: tuple[int, ...]  # The permutation that gives the numbers a tensor's layout.
    comparison: str  # That which makes a mask of them, if any.


def uses_own_generator(frames: Sequence[Frame]) -> bool:
    """Whether a compile has moved any draw to Inductor's generator."""
    modules = (each for root in {f.module for f in frames} for _, each in graph_modules(root))
    return any(dialects.computes_draws(node.target) for m in modules for node in m.graph.nodes)


class Draws:
    """The seed of each draw in the frames of one compile."""

    def __init__(self, frames: Sequence[Frame]) -> None:
        self._seeds: dict[GraphModule, dict[str, _Seed | None]] = {}
        self._traced: list[Node] = []  # The nodes of AOTAutograd's graph.
        self._by_source: dict[Hashable, dict[int, list[Any]]] = defaultdict(dict)
        modules = list(dict.fromkeys(f.module for f in frames if f.level != "dynamo"))
        # Where backward draws the seeds again, the partitioner hands their operator to another one.
        given = (arg for module in modules[-1:] for n in module.graph.nodes for arg in n.args[:1])
        self._has_eager_seeds = any(map(dialects.draws_seeds, given))
        fused = next((i for i, module in enumerate(modules) if _looked_up(module)), 0)
        later = _looked_up(modules[fused]) if fused else {}
        for module in reversed(modules[:fused]):
            later = _inherited(list(filter(_is_replaced, module.graph.nodes)), later)
            self._seeds[module] = {node.name: seed for node, seed in later.items()}
            self._traced = list(module.graph.nodes)
        for node, seed in later.items():
            for source in node.meta.get("from_node", ())[-1:]:
                calls = self._by_source[_key(source.name, node)]
                calls.setdefault(source.graph_id, []).append((seed, _use_of(node)))

    def give_to(self, module: GraphModule, frame: Frame) -> None:
        """Edit a copy of a frame's graph."""
        if frame.level != "dynamo":
            self._give_to_traced(module, frame)
        elif self._traced:
            self._give_to_dynamo(module)
        for node in module.graph.nodes:
            if self._has_eager_seeds and dialects.draws_seeds(node.target):
                node.target = inductor_seeds

    def _give_to_traced(self, module: GraphModule, frame: Frame) -> None:
        seeds, sources = self._seeds.get(frame.module, {}), dict[Hashable, Node]()
        for node in list(module.graph.nodes):
            if seed := seeds.get(node.name):
                _draw_from(node, _seeds_for(node, seed, sources), seed.position)
        for _, each in graph_modules(module):
            for node in list(each.graph.nodes):
                _compare_unrounded(node)
            give_dtypes(each)

    def _give_to_dynamo(self, module: GraphModule) -> None:
        calls = (n for n in module.graph.nodes if n.op in ("call_function", "call_method"))
        names = {node: node.meta.get(NAME_IN_BODY, node.name) for node in calls}
        alike: dict[Hashable, list[Node]] = defaultdict(list)
        for node, name in names.items():
            alike[_key(name, node)].append(node)
        traced = {_key(name, n) for n in self._traced if (name := _source_name(n))}
        sources: dict[Hashable, Node] = {}
        for node, name in names.items():
            key = _key(name, node)
            found = list(self._by_source.get(key, {}).values())
            draws = found[alike[key].index(node)] if len(found) == len(alike[key]) else []
            if draws and all(seed for seed, _ in draws):
                _wrap(node, [(_seeds_for(node, s, sources), s.position, *use) for s, use in draws])
            elif key not in traced and _is_named_as_random(node) and _is_dead(node):
                _wrap(node, [])  # The compiled code has no such draw.


# Following draws from graph to graph


def _looked_up(module: GraphModule) -> dict[Node, _Seed | None]:
    lookups: list[Any] = [node for node in module.graph.nodes if op_name(node) == _LOOKUP]
    return {node: _Seed(node.args[0].args, node.args[1]) for node in lookups if node.args[0].args}


def _is_replaced(node: Node) -> bool:
    """Whether `replace_random` gives a node a seed, or it is such a seed."""
    stays = node.kwargs.get("generator") is not None or node.kwargs.get("pin_memory")
    is_draw = getattr(node.target, "overloadpacket", None) in _REPLACED
    return op_name(node) == _SEED or (is_draw and not stays)


def _inherited(nodes: list[Node], later: dict[Node, _Seed | None]) -> dict[Node, _Seed | None]:
    """The seed of each draw: that of its namesake or its replacement in the next graph."""
    by_name, names = {n.name: seed for n, seed in later.items()}, {n.name for n in nodes}
    olds = [n for n in nodes if n.name not in by_name]
    news = [n for n in later if n.name not in names]
    for old, new in zip(olds, news, strict=True) if len(olds) == len(news) else ():
        if op_name(new) in (_SEED, _LOOKUP) or _form_of(old) == _form_of(new):
            by_name[old.name] = later[new]
    return {node: by_name.get(node.name) for node in nodes}


def _form_of(node: Node) -> Hashable:
    return node.target, str(node.args), _use_of(node)


def _use_of(draw: Node) -> _Use:
    node: Any = draw
    dims, comparison = (), ""
    while len(node.users) == 1:
        node = next(iter(node.users))
        if _source_name(node) != _source_name(draw):
            break
        if node.target is aten.permute.default:
            dims = tuple(node.args[1])
        elif node.target is not aten.clone.default:
            comparison = node.target.__name__ if node.target in _COMPARISONS else ""
            break
    return _Use(str(draw.meta["val"].dtype).removeprefix("torch."), dims, comparison)


def _source_name(node: Node) -> str | None:
    return next((source.name for source in node.meta.get("from_node", ())[-1:]), None)


def _key(name: str, node: Node) -> Hashable:
    """What a node of Dynamo's shares with those traced from it. Names alone repeat in bodies."""
    return name, node.meta.get("stack_trace") or "", tuple(node.meta.get("nn_module_stack") or ())


def _is_named_as_random(node: Node) -> bool:
    packet = getattr(aten, op_name(node), None)
    overloads = (getattr(packet, name) for name in getattr(packet, "overloads", tuple)())
    return any(torch.Tag.nondeterministic_seeded in each.tags for each in overloads)


def _is_dead(node: Node) -> bool:
    """Whether no output is computed from a node."""
    reached = {node}
    for each in node.graph.nodes:
        if not reached.isdisjoint(each.all_input_nodes):
            reached.add(each)
    return node.graph.output_node() not in reached


# Editing graphs


def _seeds_for(node: Node, seed: _Seed, made: dict[Hashable, Node]) -> Node:
    """The graph's `inductor_seeds` node, which stands just before its first draw."""
    if seed.source not in made:
        with node.graph.inserting_before(node):
            made[seed.source] = node.graph.call_function(prims.inductor_seeds.default, seed.source)
    return made[seed.source]


def _draw_from(node: Node, seeds: Node, position: int) -> None:
    """Give a node of a traced graph its seed."""
    if op_name(node) == _SEED:
        node.target, node.args = prims.inductor_lookup_seed.default, (seeds, position)
    else:
        _wrap(node, [(seeds, position, *_use_of(node)._replace(dims=()))])


def _compare_unrounded(node: Any) -> None:
    """Make a half-precision mask as generated code does: it rounds the bound, not the draw."""
    if node.target not in _COMPARISONS or isinstance(node.args[1], Node):
        return
    chain = [node.args[0]]
    while chain[-1].target in (aten.permute.default, aten.clone.default):
        chain.append(chain[-1].args[0])
    first, dtype = chain[-1], getattr(chain[-1].meta.get("val"), "dtype", None)
    if dtype not in (torch.float16, torch.bfloat16) or any(len(n.users) > 1 for n in chain):
        return
    if first.kwargs.get("draws"):
        first.update_kwarg("dtype", torch.float32)
    elif first.target is _CAST and dialects.computes_draws(first.args[0].target):
        first.update_arg(1, torch.float32)
    else:
        return
    node.update_arg(1, _rounded(node.args[1], dtype))
    for each in chain:
        each.meta = {k: v for k, v in each.meta.items() if k not in ("val", "tensor_meta")}


def _rounded(number: float, dtype: torch.dtype) -> float:
    with _torch.modes_off():
        return torch.tensor(number, dtype=dtype).item()


def _wrap(node: Node, draws: list[tuple[Any, ...]]) -> None:
    target = getattr(Tensor, str(node.target)) if node.op == "call_method" else node.target
    node.op, node.target = "call_function", _taking_draws(target)
    node.update_kwarg("draws", draws)
    node.update_kwarg("precision", torch.float32)  # A float64 run widens it.


@functools.cache
def _taking_draws(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, with the seeds of its draws as one more argument. With none, it takes none."""

    def call(*args: Any, draws: Sequence[Any], precision: torch.dtype, **kwargs: Any) -> Any:
        devices = [arg.device for arg in args if isinstance(arg, Tensor)]
        with _OwnGenerator(draws, precision) if draws else seeded(devices):
            return function(*args, **kwargs)

    call.__name__ = call.__qualname__ = function.__name__.partition(".")[0]
    return call


# Drawing


class _OwnGenerator(_torch.TorchDispatchMode):
    """A mode that gives random operators their numbers. What is made of those stays eager's."""

    def __init__(self, draws: Sequence[Any], precision: torch.dtype) -> None:
        super().__init__()
        self._is_wide = precision == torch.float64
        self._draws = [(seeds, position, _Use(*use)) for seeds, position, *use in draws]

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, packet = kwargs or {}, func.overloadpacket
        if not self._draws or kwargs.get("generator") is not None or "out" in kwargs:
            return func(*args, **kwargs)
        makes_mask = self._draws[0][2].comparison in ("gt.Scalar", "lt.Scalar")
        if func is aten.bernoulli_.float and makes_mask:  # The mask of a dropout on the CPU.
            return args[0].copy_(self._mask(args[0], args[1] if args[1:] else 0.5))
        if func is aten.native_dropout.default and makes_mask:
            mask = self._mask(args[0], 1 - args[1])
            return args[0] * mask * (1 / (1 - args[1])), mask
        options = {key: value for key, value in kwargs.items() if key != "generator"}
        if packet in _LIKE and not any(isinstance(arg, Tensor) for arg in args[1:]):
            result, mode = torch.empty_like(args[0], **options), _LIKE[packet]
        elif packet in _REPLACED and not options.get("pin_memory"):
            whole: Any = {"dtype": torch.int64} if packet is aten.randint else {}
            result, mode = torch.empty(args[-1], **whole | options), _REPLACED[packet]
        else:
            return func(*args, **kwargs)
        if self._is_wide and result.is_floating_point():
            result = result.double()
        bounds = [0, *(arg for arg in args if isinstance(arg, int))][-2:]
        return result.copy_(self._numbers(result, mode, *bounds))

    def _mask(self, like: Tensor, keep: float) -> Tensor:
        use = self._draws[0][2]
        numbers, dtype = self._numbers(like, "rand"), getattr(torch, use.dtype)
        if use.comparison == "gt.Scalar":
            return numbers.to(_at_least_float32(dtype)) > _rounded(1 - keep, dtype)
        return numbers.to(_at_least_float32(dtype)) < _rounded(keep, dtype)

    def _numbers(self, like: Tensor, mode: str, *bounds: int) -> Tensor:
        seeds, position, use = self._draws.pop(0)
        dims = use.dims or tuple(range(like.dim()))
        size = [like.shape[dims.index(dim)] for dim in range(like.dim())]
        seed = prims.inductor_lookup_seed(seeds, position)
        if mode == "randint":
            return generated_randint(bounds[0], bounds[1], size, seed).permute(dims)
        return generated_random(size, seed, mode).permute(dims)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def inductor_seeds(count: int, device: torch.device) -> Tensor:
    """The seeds of generated code that saves the generator's state, and calls the eager kernel."""
    draw = torch.ops.higher_order.run_and_save_rng_state
    return draw(prims.inductor_seeds.default, count, device)[1]


def draw_seeds(count: int, device: torch.device) -> Tensor:
    if get_proxy_mode():
        return prims.inductor_seeds(count, device)
    limits = torch.iinfo(torch.int64)  # The operator's eager kernel has other bounds.
    return torch.randint(limits.min, limits.max, [count], device=device)


def give_dtypes(module: GraphModule) -> None:
    """Give each of Inductor's draws a dtype among its arguments, for a float64 run to widen."""
    for node in module.graph.nodes:
        if op_name(node) == _RANDOM and not node.kwargs:
            node.update_kwarg("align_dtype", torch.float32)


def generated_random(
    size: Sequence[int], seed: Tensor, mode: str, align_dtype: Any = None
) -> Tensor:
    if get_proxy_mode():
        return prims.inductor_random(size, seed, mode)
    drawn = _generated(prims.inductor_random.default, (), size, seed, (mode,))
    return drawn.double() if align_dtype == torch.float64 else drawn


def generated_randint(low: int, high: int, size: Sequence[int], seed: Tensor) -> Tensor:
    return _generated(prims.inductor_randint.default, (low, high), size, seed, ())


def _generated(op: Any, ahead: Any, size: Sequence[int], seed: Tensor, behind: Any) -> Tensor:
    """Numbers from code that Inductor generates, since the eager kernel ignores the seed."""
    if get_proxy_mode() or seed.is_meta or not math.prod(size):
        return op(*ahead, size, seed, *behind)
    if seed.dim():
        raise NotTried("draws with align_random_eager, which only generated code can do")
    with _torch.modes_off():
        like = seed.new_empty(math.prod(size), dtype=torch.uint8)
        return _kernel(op, ahead, behind, seed.device)(like, seed.clone())[0].view(size).clone()


@functools.cache
def _kernel(op: Any, ahead: Any, behind: Any, device: torch.device) -> Callable[..., Any]:
    """Compiled code that draws as many numbers as a given tensor has elements."""
    trace = make_fx(lambda x, seed: (op(*ahead, x.shape, seed, *behind),), tracing_mode="symbolic")
    like = torch.empty(1000, dtype=torch.uint8, device=device)
    compile_alone = kernels_only(internals.load(), {"fallback_random": False})
    with seeded([device]):
        module = trace(like, like.new_zeros((), dtype=torch.int64))
        examples = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
        try:
            return compile_alone(module, examples)
        except Exception as error:
            text = f"needs Inductor's generator, which does not compile: {summarize(error, 120)}"
            raise NotTried(text) from error
