"""One step of each recurrent cell, forward and backward, as products and equations.

An equation gives one element of a [batch, width] matrix from the same element of others, which it
reads as attributes of `v`. For gate k, `xk` is the product with the layer's input, `zk` that with
the state, and `bk` the bias; `dxk` and `dzk` are their gradients. `dh` and `dc` come from the next
step, and `dy` from the layer above. Equations in one group do not read one another.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple, Protocol

from tvm import tirx

from tilewright.dsl.expr import Expr, let
from tilewright.dsl.expr.activations import activation
from tilewright.problems.drivers.rnn import Recurrent


class Values(Protocol):
    """What an equation may use, as attributes: inputs, products and other equations' results."""

    def __getattr__(self, name: str) -> Expr: ...


Equations = Mapping[str, Callable[[Values], Expr]]


class GateProduct(NamedTuple):
    """Forward, `result<k> = left @ weights[k]` for each of the gates. Backward, `result0` is the
    sum over them of `left[k] @ weights[k].T`."""

    result: str
    left: str
    weights: str
    gates: range


Cell = list[GateProduct | Equations]


def _sigmoid(x: Expr) -> Expr:
    return activation("logistic", x)


def _slope_of_sigmoid(y: Expr) -> Expr:
    return y * (1.0 - y)


def _slope_of_tanh(y: Expr) -> Expr:
    return let(y, lambda y: 1.0 - y * y)


def _update(p: Recurrent) -> Equations:
    """`open` is how far attention lets a GRU's update gate act, and `keep` the gate after it."""
    return {
        "open": lambda v: 1.0 - v.attention if p.has_attention else tirx.const(1, "float32"),
        "keep": lambda v: v.open * v.u,
    }


def _activated(p: Recurrent, v: Values, total: Expr) -> Expr:
    if p.alpha is None:
        return let(total, lambda x: tirx.Select(x > 0, x, x * v.alpha))
    return activation(p.activation, total, p.alpha)


def forward(p: Recurrent) -> Cell:
    every = GateProduct("z", "h_prev", "weights_iter", range(p.gates))
    if p.is_lstm:
        return [every, *_lstm(p)]
    if p.alg == "vanilla_rnn":
        gate = {"o": lambda v: _activated(p, v, v.x0 + v.z0 + v.b0)}
        return [every, gate, {"h": lambda v: v.o}]
    gates = {
        "u": lambda v: _sigmoid(v.x0 + v.z0 + v.b0),
        "r": lambda v: _sigmoid(v.x1 + v.z1 + v.b1),
    }
    mixed = {"h": lambda v: let(v.o, lambda o: o + v.keep * (v.h_prev - o))}
    if "lbr" in p.alg:
        inner = {"inner": lambda v: v.z2 + v.b3}
        candidate = {"o": lambda v: tirx.tanh(v.x2 + v.r * v.inner + v.b2)}
        return [every, gates | inner, candidate, _update(p), mixed]
    return [
        every._replace(gates=range(2)),
        gates,
        {"reset": lambda v: v.r * v.h_prev},
        GateProduct("z", "reset", "weights_iter", range(2, 3)),
        {"o": lambda v: tirx.tanh(v.x2 + v.z2 + v.b2)},
        _update(p),
        mixed,
    ]


def _lstm(p: Recurrent) -> Cell:
    def peep(v: Values, k: int, c: Expr, total: Expr) -> Expr:
        return _sigmoid(total + getattr(v, f"peephole{k}") * c if p.peephole else total)

    cell: Cell = [
        {
            "i": lambda v: peep(v, 0, v.c_prev, v.x0 + v.z0 + v.b0),
            "f": lambda v: peep(v, 1, v.c_prev, v.x1 + v.z1 + v.b1),
            "g": lambda v: tirx.tanh(v.x2 + v.z2 + v.b2),
        },
        {"c": lambda v: v.f * v.c_prev + v.i * v.g},
        {"o": lambda v: peep(v, 2, v.c, v.x3 + v.z3 + v.b3)},
        {"m" if p.projection else "h": lambda v: v.o * tirx.tanh(v.c)},
    ]
    if p.projection:
        cell += [GateProduct("p", "m", "weights_projection", range(1)), {"h": lambda v: v.p0}]
    return cell


def backward(p: Recurrent) -> Cell:
    arriving: Equations = {"e": lambda v: v.dy + v.dh}
    back = GateProduct("w", "dz", "weights_iter", range(p.gates))
    if "gru" in p.alg:
        return [arriving, _update(p), *_gru_backward(p, back)]
    gates = _lstm_backward(p) if p.is_lstm else [{"dz0": lambda v: v.e * _slope(p, v)}]
    return [arriving, *gates, back, {"dh_prev": lambda v: v.w0}]


def _slope(p: Recurrent, v: Values) -> Expr:
    y = v.o
    if p.activation == "relu":
        alpha = v.alpha if p.alpha is None else tirx.const(p.alpha, "float32")
        return tirx.Select(y > 0, tirx.const(1, "float32"), alpha)
    return _slope_of_tanh(y) if p.activation == "tanh" else _slope_of_sigmoid(y)


def _lstm_backward(p: Recurrent) -> Cell:
    def through_cell(v: Values) -> Expr:
        total = v.dc + v.dm * v.o * _slope_of_tanh(v.squashed)
        return total + v.peephole2 * v.dz3 if p.peephole else total

    def to_previous(v: Values) -> Expr:
        total = v.de * v.f
        return total + v.peephole0 * v.dz0 + v.peephole1 * v.dz1 if p.peephole else total

    cell: Cell = [{"dm": lambda v: v.e}]
    if p.projection:
        projection = GateProduct("q", "dp", "weights_projection", range(1))
        cell = [{"dp0": lambda v: v.e}, projection, {"dm": lambda v: v.q0}]
    return [
        *cell,
        {"squashed": lambda v: tirx.tanh(v.c)},
        {
            "m": lambda v: v.o * v.squashed,
            "dz3": lambda v: v.dm * v.squashed * _slope_of_sigmoid(v.o),
        },
        {"de": through_cell},
        {
            "dz0": lambda v: v.de * v.g * _slope_of_sigmoid(v.i),
            "dz1": lambda v: v.de * v.c_prev * _slope_of_sigmoid(v.f),
            "dz2": lambda v: v.de * v.i * _slope_of_tanh(v.g),
        },
        {"dc_prev": to_previous},
    ]


def _gru_backward(p: Recurrent, back: GateProduct) -> Cell:
    shared: Equations = {
        "dkeep": lambda v: v.e * (v.h_prev - v.o),
        "do": lambda v: v.e * (1.0 - v.keep) * _slope_of_tanh(v.o),
    }
    update: Equations = {
        "dz0": lambda v: v.dkeep * v.open * _slope_of_sigmoid(v.u),
        "dattention": lambda v: -v.dkeep * v.u,
    }
    if "lbr" in p.alg:
        others: Equations = {
            "dz1": lambda v: v.do * v.inner * _slope_of_sigmoid(v.r),
            "dz2": lambda v: v.do * v.r,
            "dx2": lambda v: v.do,
        }
        return [shared, {**update, **others}, back, {"dh_prev": lambda v: v.w0 + v.e * v.keep}]
    return [
        shared,
        {**update, "dz2": lambda v: v.do, "reset": lambda v: v.r * v.h_prev},
        GateProduct("q", "dz", "weights_iter", range(2, 3)),
        {"dz1": lambda v: v.q0 * v.h_prev * _slope_of_sigmoid(v.r)},
        back._replace(gates=range(2)),
        {"dh_prev": lambda v: v.w0 + v.e * v.keep + v.q0 * v.r},
    ]
