"""Editing a declaration by wrapping its expressions, and evaluating one with NumPy."""

import operator
from dataclasses import replace
from functools import cache, reduce

import numpy as np
from tvm import tirx

from tilewright.dsl import expr
from tilewright.dsl.expr.reductions import extents_of, reduced, reducer_of

DATA = {"src", "wei", "query", "key", "value", "diff_dst", "src_data", "wei_data"}


def edited(declaration, edits):
    """Each edit is a kind, and the name of the tensor that it applies to."""
    if parts := getattr(declaration, "parts", None):
        parts = tuple(edited(part, edits) for part in parts)
        return replace(declaration, outputs=parts[-1].outputs, parts=parts)

    def wrapped(tensor, name):
        if ("scaled", name) in edits:
            tensor = _mapped(tensor, lambda t, at: t(*at) * _like(t, 3))
        if ("bent", name) in edits:
            tensor = _mapped(tensor, lambda t, at: t(*at) + tirx.abs(t(*at)) + _like(t, 1))
        if ("flipped", name) in edits:
            tensor = _mapped(tensor, lambda t, at: t(*at[:-1], t.shape[-1] - 1 - at[-1]))
        return tensor

    @cache
    def rebuilt(tensor):
        if expr.is_argument(tensor):
            return wrapped(tensor, tensor.name)
        shape, name = expr.shape_of(tensor), tensor.name

        def moved(value):
            return expr.map_reads(value, lambda t, at: rebuilt(t)(*at))

        if not expr.is_reduction(tensor):
            return expr.compute(shape, lambda *at: moved(expr.element(tensor, at)), name)

        def term(at, k):
            node = expr.element(tensor, at)
            steps = dict(zip(extents_of(node), k, strict=True))
            value = moved(expr.substitute(node.source[0], steps))
            return value + _like(tensor, 1) if ("terms", name) in edits else value

        *outer, last = extents_of(tensor.op.body[0]).values()
        reducer = reducer_of(tensor.op.body[0])
        if ("reducer", name) in edits:
            reducer = tirx.Max if reducer is tirx.Add else tirx.Min
        over = [*outer, last - 1 if ("shorter", name) in edits else last]
        return wrapped(reduced(shape, over, term, name, reducer), name)

    outputs = {name: wrapped(rebuilt(t), name) for name, t in declaration.outputs.items()}
    return replace(declaration, outputs=outputs)


def edits_of(declaration):
    """Those of each operand, each reduction and each result."""
    if parts := getattr(declaration, "parts", None):
        return edits_of(parts[0])
    values = [*(n for n in declaration.problem.inputs if n in DATA), *declaration.outputs]
    edits = [(kind, name) for name in values for kind in ("scaled", "bent", "flipped")]
    for tensor in filter(expr.is_reduction, declaration.tensors()):
        edits += [(kind, tensor.name) for kind in ("terms", "reducer", "shorter")]
        edits += [("bent", tensor.name)] * (tensor.dtype != "int32")  # An integer is an index.
    return edits


def _mapped(tensor, value):
    return expr.compute(expr.shape_of(tensor), lambda *at: value(tensor, at), f"{tensor.name}_edit")


def _like(tensor, number):
    return tirx.const(number, str(tensor.dtype))


_OPERATORS = {
    **{name: getattr(operator, name.lower()) for name in ("Add", "Sub", "Mul")},
    **{name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")},
    "Div": np.divide,
    "FloorDiv": np.floor_divide,
    "FloorMod": np.mod,
    "Min": np.minimum,
    "Max": np.maximum,
    "And": np.logical_and,
    "Or": np.logical_or,
    "if_then_else": np.where,
    "fabs": np.abs,
    "exp": np.exp,
    "sqrt": np.sqrt,
}


def evaluated(declaration, inputs):
    """Each output in float64. A read out of range, as under a guard, is clamped."""

    def value(node, known):
        if isinstance(node, tirx.IntImm | tirx.FloatImm):
            return node.value
        if isinstance(node, tirx.Var):
            return known[node]
        if isinstance(node, tirx.Cast):
            return value(node.value, known)
        if isinstance(node, tirx.Let):
            return value(node.body, known | {node.var: value(node.value, known)})
        if isinstance(node, tirx.Select):
            parts = node.condition, node.true_value, node.false_value
            return np.where(*(value(part, known) for part in parts))
        if read := expr.as_read(node):
            whole, at = array(read[0]), [value(i, known) for i in read[1]]
            return whole[tuple(np.clip(i, 0, n - 1) for i, n in zip(at, whole.shape, strict=True))]
        operands = node.args if expr.called(node) else (node.a, node.b)
        apply = _OPERATORS[expr.called(node) or type(node).__name__]
        return apply(*(value(operand, known) for operand in operands))

    @cache
    def array(tensor):
        if expr.is_argument(tensor):
            return inputs[tensor.name].astype(int if tensor.dtype == "int32" else float)
        node, shape = tensor.op.body[0], expr.shape_of(tensor)
        steps = extents_of(node) if expr.is_reduction(tensor) else {}
        sizes = steps | dict(zip((axis.var for axis in tensor.op.axis), shape, strict=True))
        known = dict(zip(sizes, np.indices(sizes.values(), sparse=True), strict=True))
        terms = np.broadcast_to(value(node.source[0] if steps else node, known), [*sizes.values()])
        if not steps:
            return terms
        (x,), (y,), (step,) = node.combiner.lhs, node.combiner.rhs, node.combiner.result
        return reduce(lambda a, b: value(step, {x: a, y: b}), terms.reshape(-1, *shape))

    with np.errstate(all="ignore"):
        return {name: array(tensor) for name, tensor in declaration.outputs.items()}
