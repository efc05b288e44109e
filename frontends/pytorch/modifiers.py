"""The `score_mod` and `mask_mod` of `flex_attention`, from ATen's operations to expressions."""

import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from math import log
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import unset_fake_temporarily
from tvm import tirx

from tilewright.dsl import lang
from tilewright.dsl.expr import Expr, Tensor, Var, constant_of, reads_in, simplify, type_of
from tilewright.problems.errors import UnsupportedError


class _Step(NamedTuple):
    """An operation whose result is a "bool", an "int" or a "float". An operand is a number, None,
    or the name of a parameter or of an earlier step."""

    name: str
    op: str
    kind: str
    operands: tuple[str | float | None, ...]


class _Part(NamedTuple):
    """A captured tensor, with as many of its indices as are known."""

    tensor: Tensor
    at: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Modifier:
    """A traced function as plain data. Its last `parameters` are the tensors that it captures."""

    parameters: tuple[str, ...]
    steps: tuple[_Step, ...]
    result: str | float

    @classmethod
    def of(cls, module: torch.fx.GraphModule) -> "Modifier":
        """Raises UnsupportedError, with the name of an operation that has no expression."""
        *nodes, output = module.graph.nodes
        names = {node: f"v{position}" for position, node in enumerate(nodes)}
        parameters = tuple(names[node] for node in nodes if node.op == "placeholder")
        steps = tuple(_step(module, node, names) for node in nodes if node.op != "placeholder")
        (result,) = torch.utils._pytree.tree_leaves(output.args)
        return cls(parameters, steps, names.get(result, result))

    def __call__(self, given: Sequence[Expr | Tensor], extents: Mapping[Var, int]) -> Expr:
        """`extents` has those of the positions. A tensor of no dimensions is given with one."""
        parts = (_Part(x) if isinstance(x, Tensor) else x for x in given)
        values: dict[object, Any] = dict(zip(self.parameters, parts, strict=True))

        def value(operand: str | float | None) -> Any:
            return values[operand] if isinstance(operand, str) else operand

        for name, op, kind, operands in self.steps:
            first, *rest = map(value, operands)
            if op == "index":
                at = (_wrapped(first, d, _element(i), extents) for d, i in enumerate(rest))
                values[name] = _Part(first.tensor, (*first.at, *at))
            else:
                values[name] = _applied(
                    op, kind, [x if x is None else _element(x) for x in (first, *rest)]
                )
        return _element(value(self.result))


def _step(module: torch.fx.GraphModule, node: torch.fx.Node, names: Mapping[Any, str]) -> _Step:
    if node.op == "get_attr":
        with unset_fake_temporarily():
            constant = getattr(module, node.target)
            _require(not constant.ndim, "a constant tensor")
            return _Step(names[node], "to", _kind(constant), (constant.item(),))
    op = getattr(node.target, "overloadpacket", node.target).__name__.strip("_")
    op, traced, operands = _ALIASES.get(op, op), node.meta["val"], list(node.args)
    if op == "select" and operands[1] == 0:
        op, operands = "index", [operands[0], [operands[2]]]
    if op == "index":
        indices = operands[1]
        is_plain = all(i is not None and _kind(_traced(i)) == "int" for i in indices)
        _require(is_plain, "an index that is a slice or a boolean")
        operands = [operands[0], *indices]
    else:
        if op in _FILLS:
            op, operands = "to", [operands[-1] if _FILLS[op] is None else _FILLS[op]]
        elif op == "to":
            del operands[1:]
        elif op in ("add", "sub", "rsub"):
            operands = [*operands, node.kwargs.get("alpha", 1)][:3]
        elif op == "div":
            op = {None: "div", "floor": "floordiv"}.get(node.kwargs.get("rounding_mode"), "")
        _require(op in _RULES, str(node.target))
        tensors = (traced, *map(_traced, operands))
        _require(not any(getattr(x, "ndim", 0) for x in tensors), f"{node.target} of whole tensors")
        wraps = getattr(traced, "dtype", None) in (torch.uint8, torch.int8, torch.int16)
        _require(not wraps, f"{node.target} in fewer than 32 bits")
    return _Step(names[node], op, _kind(traced), tuple(names.get(x, x) for x in operands))


def _traced(operand: Any) -> Any:
    return operand.meta.get("val", 0) if isinstance(operand, torch.fx.Node) else operand


def _kind(value: object) -> str:
    if isinstance(value, torch.Tensor):
        return (
            "bool" if value.dtype == torch.bool else "float" if value.is_floating_point() else "int"
        )
    if isinstance(value, bool | torch.SymBool):
        return "bool"
    return "float" if isinstance(value, float | torch.SymFloat) else "int"


def _require(holds: object, what: str) -> None:
    if not holds:
        raise UnsupportedError(f"its score_mod or mask_mod has {what}, which is not supported")


def _element(value: _Part | Expr | float) -> Expr:
    if isinstance(value, _Part):
        return lang.take(value.tensor, *(value.at or [0]))
    if isinstance(value, bool):
        return tirx.const(value)
    return (
        lang.index(value)
        if isinstance(value, int)
        else lang.real(value)
        if isinstance(value, float)
        else value
    )


def _wrapped(part: _Part, dim: int, position: Expr, extents: Mapping[Var, int]) -> Expr:
    """A negative index counts from the end."""
    position = lang.index(position)
    if not reads_in(position) and constant_of(simplify(position < 0, extents)) == 0:
        return position
    size = lang.shape(part.tensor)[len(part.at) + dim]
    return tirx.Select(position < 0, position + size, position)


def _as(kind: str, x: Expr) -> Expr:
    """Every float is f32. An integer keeps its width, and takes an index's from a float."""
    if kind != "int":
        return lang.real(x) if kind == "float" else lang.cast(x, "bool")
    if "float" in type_of(x):
        return lang.cast(x, "s32")
    return lang.index(x) if type_of(x) == "bool" else x


def _applied(op: str, kind: str, operands: list[Any]) -> Expr:
    """Operands are promoted as in PyTorch: to the result's kind, or to compare them, to one."""
    if op == "masked_fill":
        op, operands = "where", [operands[1], operands[2], operands[0]]
    tests, values = (operands[:1], operands[1:]) if op == "where" else ([], operands)
    _require(
        kind != "float" or op not in ("floordiv", "mod"),
        "a remainder or a floored quotient of floats",
    )
    common = kind
    if kind == "bool" and op not in ("and", "or", "xor", "not", "to", "where"):
        common = "float" if any("float" in type_of(x) for x in values) else "int"
    values = [x if x is None else _as(common, x) for x in values]
    if common == "int" and len({type_of(x) for x in values if x is not None}) > 1:
        values = [x if x is None else _integer(x, values) for x in values]
    return _as(kind, _RULES[op](*(_as("bool", x) for x in tests), *values))


def _integer(x: Expr, others: Sequence[Expr | None]) -> Expr:
    """As an index, or as int32 if all that are not small constants are that."""
    wide = (y for y in others if y is not None and type_of(y) != "int32")
    is_small = all((n := constant_of(y)) is not None and abs(n) < 2**31 for y in wide)
    return lang.cast(x, "int32") if is_small else lang.index(x)


def _power(x: Expr, y: Expr) -> Expr:
    base, exponent = (
        getattr(each, "value", None) if isinstance(each, tirx.IntImm | tirx.FloatImm) else None
        for each in (x, y)
    )
    if exponent in (1, 2, 3, 4):
        return reduce(operator.mul, [x] * int(exponent))
    if exponent in (0.5, -0.5, -1):
        return lang.sqrt(x) if exponent > 0 else 1.0 / (x if exponent == -1 else lang.sqrt(x))
    _require(base is not None and base > 0 and "float" in type_of(x), "that power")
    return lang.exp(y * log(base or 1))


def _scaled(x: Expr, alpha: Expr) -> Expr:
    return x if getattr(alpha, "value", None) == 1 else x * alpha


def _bitwise(logical: Callable[..., Expr], integer: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *x: (logical if type_of(x[0]) == "bool" else integer)(*x)


_ALIASES = {
    **dict.fromkeys(("to_copy", "clone", "alias", "detach", "lift_fresh_copy", "sym_float"), "to"),
    **dict.fromkeys(("view", "expand", "squeeze", "scalar_tensor", "convert_element_type"), "to"),
    **{f"{kind}_{op}": op for kind in ("bitwise", "logical") for op in ("and", "or", "xor", "not")},
    "floor_divide": "floordiv",
    "remainder": "mod",
    "truediv": "div",
    "true_divide": "div",
    "clamp_min": "maximum",
    "clamp_max": "minimum",
    "unsafe_index": "index",
}
_FILLS = {
    form.format(name): number
    for name, number in {"ones": 1, "zeros": 0, "full": None}.items()
    for form in ("{}", "new_{}", "{}_like")
}
_RULES: dict[str, Callable[..., Expr]] = {
    "to": lambda x: x,
    "add": lambda x, y, alpha: x + _scaled(y, alpha),
    "sub": lambda x, y, alpha: x - _scaled(y, alpha),
    "rsub": lambda x, y, alpha: y - _scaled(x, alpha),
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "pow": _power,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "where": tirx.Select,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "masked_fill": tirx.Select,
    "eq": tirx.EQ,
    "ne": tirx.NE,
    "lt": tirx.LT,
    "le": tirx.LE,
    "gt": tirx.GT,
    "ge": tirx.GE,
    "minimum": tirx.Min,
    "maximum": tirx.Max,
    "and": _bitwise(tirx.all, operator.and_),
    "or": _bitwise(tirx.Or, operator.or_),
    "xor": _bitwise(lambda x, y: tirx.NE(lang.index(x), lang.index(y)), operator.xor),
    "not": _bitwise(tirx.Not, operator.invert),
    "abs": lambda x: lang.absolute(x) if "float" in type_of(x) else tirx.Max(x, -x),
    "clamp": lambda x, low=None, high=None: lang.clamp(x, low, high),
    "relu": lambda x: lang.clamp(x, 0),
    **{name: getattr(lang, name) for name in ("exp", "log", "log1p", "sqrt", "tanh", "erf")},
    "floor": lambda x: lang.floor(x) if "float" in type_of(x) else x,
    "ceil": lambda x: -lang.floor(-x) if "float" in type_of(x) else x,
    "exp2": lambda x: lang.exp(x * log(2)),
    "log2": lambda x: lang.log(x) / log(2),
    "rsqrt": lambda x: 1.0 / lang.sqrt(x),
    "reciprocal": lambda x: 1.0 / x,
    "sigmoid": lambda x: 1.0 / (1.0 + lang.exp(-x)),
}
