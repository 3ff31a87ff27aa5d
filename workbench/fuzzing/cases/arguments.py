"""Drawing a call's arguments from its schema. Eager torch then says whether the call is valid.

A schema gives types and names. The names follow conventions, which make a good guess likely.
"""

import math
import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from workbench.fuzzing.cases.case import SIZED, Case, OpCall, Parameter, Ref, Values, parameters
from workbench.fuzzing.cases.inputs import Input

T = TypeVar("T")
OMITTED = object()

DTYPES = (
    *(torch.float32, torch.int64, torch.float16, torch.bfloat16, torch.float64, torch.int32),
    *(torch.bool, torch.int8, torch.uint8, torch.int64),
)
_NUMBERS = (1, 1.0, 2, 2.0, 0.5, 0, 0.0, -1, -1.0, 3, -0.5, 2.5, 6.0, -2)
_WORDS = ("tanh", "none", "floor", "trunc", "constant", "reflect", "sum", "mean", "amax")
_FORMATS = (torch.contiguous_format, torch.channels_last, torch.preserve_format)
_WEIGHTS = ("weight", "bias", "running_mean", "running_var")
_WINDOWS = {"padding": (0, 0, 1), "output_padding": (0,), "kernel_size": (2, 3, 1)}
_WINDOWS |= {"stride": (1, 1, 2), "dilation": (1, 1, 1, 2)}
_USUAL: dict[str, Sequence[Any]] = {
    "eps": (1e-5, 1e-3, 0.1),
    "groups": (1, 1, 1, 2, 3),
    "step": (1, 2),
    "p": (0.5, 0.0, 2.0, 1.0),
    "dropout_p": (0.0, 0.5),
    "momentum": (0.1,),
    "scale": (0.1, 0.5, 1.0),
    "quant_min": (-128, -127, 0),
    "quant_max": (127, 127, 255),
    "training": (False, False, True),
    "transposed": (False, False, False, True),
}


@dataclass(frozen=True)
class Hole:
    """An argument of a pattern that is left open. Holes of one name get one value."""

    name: str


class Drawer:
    """A source of arguments. The inputs that it makes up gather in `nodes`."""

    def __init__(
        self, rng: random.Random, constants: Sequence[Any], values: Values, next_key: int
    ) -> None:
        """`constants` are those in the pass's code, and `values` the tensors that may be read."""
        self._rng, self._constants, self._next_key = rng, constants, next_key
        self.values, self.nodes = dict(values), dict[int, Input | OpCall]()
        self.holes: dict[str, Any] = {}
        self.shapes: Sequence[tuple[int, ...]] = ()  # Those that a pattern's inputs likely have.

    def new_key(self) -> int:
        self._next_key += 1
        return self._next_key - 1

    def call(self, op: str, given: Mapping[str, Any], is_closed: bool = False) -> OpCall:
        """With the arguments that are not given. `is_closed` leaves out those with defaults."""
        arguments = {k: v for k, v in given.items() if not _has_holes(v)}
        for parameter in parameters(op):
            name = parameter.name
            if name in given and name not in arguments:
                arguments[name] = self._filled(given[name], parameter, OpCall(op, arguments))
            elif name not in given and not (parameter.has_default and self._skips(is_closed)):
                value = self.argument(parameter, OpCall(op, arguments))
                if value is not OMITTED:
                    arguments[name] = value
        return OpCall(
            op, {p.name: arguments[p.name] for p in parameters(op) if p.name in arguments}
        )

    def _skips(self, is_closed: bool) -> bool:
        return is_closed or self._chance(0.7)

    def _filled(self, value: Any, parameter: Parameter, call: OpCall) -> Any:
        if isinstance(value, Hole):
            if value.name not in self.holes:
                drawn = self.argument(parameter._replace(has_default=False), call)
                self.holes[value.name] = drawn
            return self.holes[value.name]
        if "Tensor" in parameter.kind:
            single = parameter._replace(kind="Tensor", is_nullable=False)
            return [self._filled(v, single, call) if isinstance(v, Hole) else v for v in value]
        lists = (self.argument(parameter._replace(has_default=False), call) for _ in range(12))
        drawn = next((each for each in lists if len(each or ()) == len(value)), [1] * len(value))
        return [new if isinstance(v, Hole) else v for v, new in zip(value, drawn, strict=True)]

    def argument(self, parameter: Parameter, call: OpCall) -> Any:
        """A value for a parameter, or `OMITTED` for its default, which export leaves out."""
        value = self._value(parameter, call)
        is_default = parameter.has_default and repr(value) == repr(parameter.default)
        return OMITTED if is_default else value

    def _value(self, parameter: Parameter, call: OpCall) -> Any:
        name, kind, like = parameter.name, parameter.kind, self._like(call)
        shape = tuple(like.shape) if like is not None else self.shape()
        if parameter.is_nullable and not parameter.has_default and self._chance(0.3):
            return None
        if name in _USUAL and "Tensor" not in kind and "List" not in kind and self._chance(0.85):
            return self._typed(self._pick(_USUAL[name]), kind)
        if name in _WEIGHTS and (size := self._channels(name, call)) and self._chance(0.85):
            return self.input((size,), like.dtype if like is not None else torch.float32, name)
        match kind:
            case "Tensor":
                return self._tensor(name, like)
            case "List[Tensor]":
                first = self._tensor(name, like)
                more = (self._tensor(name, self.values[first], 0.8) for _ in range(3))
                return [first, *more][: self._pick((1, 2, 2, 2, 3))]
            case "List[Optional[Tensor]]":
                skipped = [None] * self._pick((0, 0, 0, 1))
                return [*skipped, self.input((self._pick((1, 1, 2)),), torch.int64, name)]
            case "int":
                return self._integer(name, shape)
            case "List[int]":
                return self._integers(parameter, shape, call)
            case "number" | "float":
                return self._typed(self.number(), kind)
            case "List[float]":
                return [self._pick((2.0, 1.5, 0.5))] * max(len(shape) - 2, 1)
            case "bool":
                return self._chance(0.5)
            case "List[bool]":
                return [self._chance(0.7) for _ in range(parameter.length or 3)]
            case "str":
                return self._pick([*_WORDS, *self._known(str)])
            case "ScalarType":
                return self._pick([*DTYPES, *self._known(torch.dtype)])
            case "MemoryFormat":
                return self._pick(_FORMATS)
        return parameter.default

    def _channels(self, name: str, call: OpCall) -> int:
        """The length of a norm's vectors, or of the bias that goes with a filter. Else 0."""
        like, weight = self._like(call), self.values.get(call.arguments.get("weight"))  # type: ignore[arg-type]
        if any(parameter.name == "running_mean" for parameter in parameters(call.op)):
            return like.shape[1] if like is not None and like.dim() > 1 else 0
        return len(weight) if name == "bias" and weight is not None and weight.dim() > 1 else 0

    def _like(self, call: OpCall) -> Tensor | None:
        """The call's first tensor that holds its data, as opposed to a mask."""
        tensors = [self.values[ref] for ref in call.reads if ref in self.values]
        return next((t for t in tensors if t.dtype != torch.bool), next(iter(tensors), None))

    # Tensors

    def shape(self) -> tuple[int, ...]:
        """Mostly with equal sizes, which suit any operator. Mutation tells them apart later."""
        rank = self._pick((1, 2, 2, 2, 3, 3, 4, 4))
        if self._chance(0.6):
            return (self._pick((3, 3, 4)),) * rank
        return tuple(self._pick((2, 3, 4, 5, 1)) for _ in range(rank))

    def input(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, name: str = ""
    ) -> Ref:
        role: Any = "input"
        if name in _WEIGHTS and self._chance(0.85):
            role = "buffer" if name.startswith("running") else "parameter"
        fill = "index" if name.startswith("ind") else "positive" if "var" in name else "normal"
        node = Input(tuple(shape), dtype, role, fill, seed=self._rng.randrange(1000))
        ref = Ref(self.new_key())
        self.nodes[ref.node], self.values[ref] = node, node.shared()
        return ref

    def _tensor(self, name: str, like: Tensor | None, sameness: float = 0.35) -> Any:
        if name.startswith("ind"):
            dtype = torch.int64
        elif name == "condition" or (name.endswith("mask") and self._chance(0.8)):
            dtype = torch.bool
        elif like is not None and like.dtype != torch.bool:
            dtype = like.dtype
        else:
            dtype = torch.float32 if self._chance(0.85) else self._pick(DTYPES)
        if self.shapes and (like is None or self._chance(0.5)):
            return self.input(self._pick(self.shapes), dtype, name)
        if like is None:
            return self.input(self.shape(), dtype, name)
        if name == "other" and self._chance(0.4):  # Graphs hold numbers where schemas say Tensor.
            return self.number()
        if self._chance(0.1):
            return self._pick(list(self.values))
        is_same = self._chance(sameness) and name not in ("bias", "running_mean", "running_var")
        return self.input(like.shape if is_same else self._companion(like.shape), dtype, name)

    def _companion(self, shape: Sequence[int]) -> Sequence[int]:
        sizes = list(shape) or [3]
        return self._pick(
            (
                sizes[-1:],
                sizes[1:2] or sizes,
                sizes[1:2] or sizes,
                sizes[self._rng.randrange(len(sizes) + 1) :],
                [size if self._chance(0.6) else 1 for size in sizes],
                [*sizes[:-2], sizes[-1], self._pick(sizes)],
                [self._pick(sizes), sizes[-1]],
                [*sizes[1:2] * 2, *[self._pick((1, 2, 3))] * (len(sizes) - 2)],
                [self._pick(sizes) for _ in range(self._rng.randrange(5))],
            )
        )

    # Numbers

    def number(self) -> Any:
        known = self._known(int, float)
        value = self._pick(known if known and self._chance(0.4) else _NUMBERS)
        return value if self._chance(0.97) else self._pick((True, 1e-7, 1e5, 2**24 + 1, math.inf))

    def _typed(self, value: Any, kind: str) -> Any:
        return float(value) if kind == "float" else value

    def _dim(self, rank: int) -> int:
        return self._rng.randrange(-max(rank, 1), rank + 1)

    def _integer(self, name: str, shape: Sequence[int]) -> int:
        if "dim" in name or name == "axis":
            return self._dim(len(shape))
        size = self._pick(shape or (1,))
        small = [number for number in self._known(int) if abs(number) <= 64]
        whole = [2**63 - 1, size + 2] if name == "end" else []
        return self._pick((0, 1, 1, 2, -1, size, size - 1, *whole, *small[:8]))

    def _integers(self, parameter: Parameter, shape: Sequence[int], call: OpCall) -> list[int]:
        name, rank, rng = parameter.name, len(shape), self._rng
        lists = [list(each) for each in self._known(tuple)]
        if lists and self._chance(0.25):
            return self._pick(lists)
        if name.startswith("dim"):
            count = (
                rank if name != "dim" and self._chance(0.8) else self._pick((1, 1, 1, 2, 0, rank))
            )
            dims = rng.sample(range(rank), min(count, rank))
            return [dim - rank for dim in dims] if self._chance(0.25) else dims
        if name == "stride" and isinstance(size := call.arguments.get("size"), list):
            return [max(math.prod(size[dim + 1 :]), 0) for dim in range(len(size))]
        if name in _WINDOWS:
            return [self._pick(_WINDOWS[name]) for _ in range(parameter.length or max(rank - 2, 1))]
        if name == "pad":
            return [self._pick((0, 1, 1, 2, -1)) for _ in range(2 * rng.randint(1, max(rank, 1)))]
        if name.startswith("split"):
            size = self._pick(shape or (1,))
            return [cut := rng.randint(0, size), size - cut]
        if name == "normalized_shape":
            return list(shape[-self._pick((1, 1, 2)) :])
        if name in ("size", "shape", "sizes"):
            return self._reshaped(list(shape))
        length = parameter.length or (max(rank - 2, 1) if name == "output_size" else rank)
        return [self._pick((1, 2, 3, 6)) for _ in range(length)]

    def _reshaped(self, shape: list[int]) -> list[int]:
        at = self._rng.randrange(len(shape) + 1)
        choices = (
            shape,
            [math.prod(shape)],
            [*shape[:at], math.prod(shape[at:])],
            [math.prod(shape[:at]), *shape[at:]],
            [*shape[:at], 1, *shape[at:]],
            [size for size in shape if size != 1],
            self._rng.sample(shape, len(shape)),
            [2, *shape],
            [3 if size == 1 else size for size in shape],
            [*shape[:-1], 2, shape[-1] // 2] if shape else [1],
        )
        sizes = list(self._pick(choices))
        if sizes and self._chance(0.2):
            sizes[self._rng.randrange(len(sizes))] = -1
        return sizes

    def _known(self, *kinds: type) -> list[Any]:
        return [constant for constant in self._constants if type(constant) in kinds]

    def _pick(self, options: Sequence[T]) -> T:
        return self._rng.choice(options)

    def _chance(self, probability: float) -> bool:
        return self._rng.random() < probability


def shapes_for(sketch: Case, rng: random.Random) -> list[tuple[int, ...]]:
    """The sizes that a pattern spells out, or else one shape with a size that it hints at."""
    arguments = [pair for call in sketch.calls.values() for pair in call.arguments.items()]
    lists = [value for name, value in arguments if name in SIZED and type(value) is list]
    spelled = [tuple(each) for each in lists if all(type(s) is int and s > 0 for s in each)]
    if spelled and rng.random() < 0.7:
        return [*spelled, *((*each[:-2], *each[:-3:-1]) for each in spelled)]
    hints = (value for name, value in arguments if name in ("start", "end", "split_size"))
    size = rng.choice([4, *(2 * hint for hint in hints if type(hint) is int and 0 < hint <= 64)])
    rank = rng.choice((2, 3, 4, 4))
    return [(size,) * rank if size <= 8 else (*(2,) * (rank - 1), size)]


def _has_holes(value: Any) -> bool:
    return any(isinstance(item, Hole) for item in (value if type(value) is list else [value]))
