"""Symbolic sizes as trees of plain data. Torch's own way to read one back calls `eval`."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any

import sympy
import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._sympy import functions
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges

_CONSTANTS = {"int_oo": int_oo, "-int_oo": -int_oo, "oo": sympy.oo, "-oo": -sympy.oo}
_CONSTANTS |= {"True": sympy.true, "False": sympy.false}
_ASSUMPTIONS = ("integer", "real", "positive", "nonnegative")
_KINDS = {torch.SymInt: "int", torch.SymFloat: "float", torch.SymBool: "bool"}
_MOST_BITS, _MOST_TERMS = 1100, 2000  # A float64 has up to 1024 bits before the point.
_GROWS_BY_ITS_LAST = re.compile("Pow|LShift|RShift|RoundDecimal|exp|sinh|cosh")


@functools.cache
def _functions() -> dict[str, Any]:
    own = [item for item in vars(functions).values() if isinstance(item, type)]
    found = [sympy.Add, sympy.Mul, sympy.Pow, sympy.Mod, sympy.Abs, sympy.floor, sympy.ceiling]
    found += [sympy.Eq, sympy.Ne, sympy.Lt, sympy.Le, sympy.Gt, sympy.Ge]
    found += [sympy.And, sympy.Or, sympy.Not, sympy.Piecewise]
    found += [sympy.functions.elementary.piecewise.ExprCondPair]
    found += [item for item in own if item.__module__ == functions.__name__]
    return {item.__name__: item for item in found}


class SymbolWriter:
    """A writer of sizes, with the table of the symbols that they mention."""

    def __init__(self) -> None:
        self.table: dict[str, dict[str, Any]] = {}

    def write(self, size: Any) -> Any:
        if type(size) not in _KINDS:
            return size
        env = size.node.shape_env
        for symbol in size.node.expr.free_symbols if env else ():
            if symbol.name not in self.table:
                hints = getattr(env, "backed_var_to_val", None)
                hint = (env.var_to_val if hints is None else hints).get(symbol)
                bounds = env.var_to_range.get(symbol, ValueRanges.unknown())
                self.table[symbol.name] = {
                    "is": [name for name in _ASSUMPTIONS if symbol.assumptions0.get(name)],
                    "example": None if hint is None else self.tree(sympy.sympify(hint)),
                    "range": [self.tree(bounds.lower), self.tree(bounds.upper)],
                }
        return {_KINDS[type(size)]: self.tree(size.node.expr)}

    def tree(self, expression: Any) -> Any:
        if expression.is_Integer or expression.is_Float:
            return int(expression) if expression.is_Integer else float(expression)
        if expression.is_Rational:
            return ["Rational", expression.p, expression.q]
        if not expression.args:
            return str(expression)
        return [type(expression).__name__, *map(self.tree, expression.args)]


class SymbolReader:
    """A reader of sizes, with the fake mode in which they live."""

    def __init__(self, table: dict[str, dict[str, Any]]) -> None:
        self._env = env = ShapeEnv()
        self.mode = FakeTensorMode(shape_env=env, allow_non_fake_inputs=True)
        self._symbols: dict[str, Any] = dict(_CONSTANTS)
        self._examples: dict[Any, Any] = {}
        self._sizes: dict[str, Any] = {}
        self._bits: dict[str, float] = {}  # Of each symbol's example.
        for name, row in table.items():
            if not (named := re.fullmatch(r"([a-z]{1,3})(\d{1,9})", name)):
                raise ValueError(f"{name!r:.40} is not a symbol")
            facts = {fact: True for fact in _ASSUMPTIONS if fact in row["is"]}
            symbol = self._symbols[name] = sympy.Symbol(name, **facts)
            env.var_to_range[symbol] = ValueRanges(*map(self.expression, row["range"]))
            env.var_to_sources[symbol] = []
            if row["example"] is not None:
                self._examples[symbol] = self.expression(row["example"])
                self._bits[name] = self._extent(row["example"])[0]
                add = getattr(env, "add_backed_var_to_val", None) or env.add_var_to_val
                add(symbol, self._examples[symbol])
            else:  # Sizes that later passes find out from data need names of their own.
                counter = f"unbacked_sym{'int' if named[1] == 'u' else 'float'}_counter"
                setattr(env, counter, max(getattr(env, counter), int(named[2]) + 1))

    def read(self, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        if (key := repr(data)) not in self._sizes:
            [(kind, tree)] = data.items()
            expression = self.expression(tree)
            example = expression.xreplace(self._examples)
            convert = {"int": int, "float": float, "bool": bool}[kind]
            hint = None if getattr(example, "free_symbols", None) else convert(example)
            if kind == "bool":
                self._sizes[key] = self._env.create_symboolnode(expression)
            elif kind == "int":
                self._sizes[key] = self._env.create_symintnode(expression, hint=hint)
            else:
                self._sizes[key] = self._env.create_symfloatnode(expression, hint=hint)
        return self._sizes[key]

    def expression(self, tree: Any) -> Any:
        self._extent(tree)
        return self._evaluated(tree)

    def _extent(self, tree: Any) -> tuple[float, float]:
        """Bounds on the bits of a size and on its terms. SymPy would work out `9 ** 9 ** 9`."""
        if isinstance(tree, str):
            return self._bits.get(tree, 1), 1
        if not isinstance(tree, list):
            bits, terms = math.log2(max(abs(tree), 2)), 1.0
        else:
            each_bits, each_terms = zip(*map(self._extent, tree[1:]), strict=True)
            bits, terms = max(each_bits) + math.log2(len(tree)), sum(each_terms)
            if _GROWS_BY_ITS_LAST.search(tree[0]):
                power = 2 ** min(each_bits[-1], 12)
                bits = each_bits[0] + power if "Shift" in tree[0] else each_bits[0] * power
                terms = each_terms[0] ** min(power, 12)
            elif tree[0] == "Mul":
                bits, terms = sum(each_bits), math.prod(each_terms)
        if not (bits <= _MOST_BITS and terms <= _MOST_TERMS):
            raise ValueError("a symbolic size is too large to work out")
        return bits, terms

    def _evaluated(self, tree: Any) -> Any:
        if isinstance(tree, str):
            return self._symbols[tree]
        if not isinstance(tree, list):
            return sympy.Integer(tree) if isinstance(tree, int) else sympy.Float(float(tree))
        name, *given = tree
        arguments = list(map(self._evaluated, given))
        return sympy.Rational(*arguments) if name == "Rational" else _functions()[name](*arguments)

    def ranges(self, rows: Sequence[Sequence[Any]]) -> dict[Any, Any]:
        """The `range_constraints` of a program."""
        return {
            self.expression(key): ValueRanges(*map(self.expression, ends)) for key, *ends in rows
        }


def meta_view(
    storage: torch.Tensor, dtype: torch.dtype, offset: Any, shape: Any, strides: Any, mode: Any
) -> torch.Tensor:
    """A tensor on a meta storage. The sizes may be symbols, on which nothing is to be assumed."""
    with mode.shape_env.suppress_guards(), enable_python_dispatcher():
        empty = torch.empty(0, dtype=dtype, device="meta")
        return empty.set_(storage.untyped_storage(), offset, shape, strides)
