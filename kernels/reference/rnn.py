"""Recurrent layers."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from tilewright.kernels.reference.attributes import parameter
from tilewright.kernels.reference.backward.rnn import gradients
from tilewright.kernels.reference.bounds import EPSILON, Array, Bounds, wide
from tilewright.kernels.reference.noise import Noise, settled
from tilewright.problems.drivers.rnn import Recurrent


def reference(problem: Recurrent, inputs: Mapping[str, Array]) -> dict[str, Bounds]:
    # Float weights are widened a part at a time, in each product.
    stored = () if "src_scales" in inputs else ("weights_layer", "weights_iter")
    given = {name: x if name in stored else wide(x) for name, x in inputs.items()}
    if "src_scales" in given:
        for name in ("src_layer", "src_iter"):
            if problem.inputs[name].type.is_integer:
                given[name] = (given[name] - given["src_zero_points"]) * given["src_scales"]
        for name in problem.constants:
            given[name] *= given["projection_scales" if "projection" in name else "wei_scales"]
    problem = replace(problem, alpha=parameter(problem, inputs, "alpha"))
    compute = gradients if problem.prop == "bwd_dw" else _forward
    return settled(partial(compute, problem, given), problem.attributes.fpmath)


def _forward(p: Recurrent, given: Mapping[str, Array], noise: Noise) -> dict[str, Array]:
    stack, batch = (p.layers, p.ways), p.src.shape[1]
    states = np.zeros((*stack, p.steps, batch, p.output))
    workspace = np.zeros((*stack, p.steps, len(p.kept), batch, p.hidden))
    last_h, last_c = np.zeros((*stack, batch, p.output)), np.zeros((*stack, batch, p.hidden))
    for at in np.ndindex(*stack):
        layer, way = at
        own = {n: given[n][at] for n in given if n.startswith(("weights", "bias", "src_iter"))}
        sequence = states[layer - 1, way] if layer else given["src_layer"]
        ahead = _by_gate(noise, sequence, own["weights_layer"]) + own["bias"][: p.gates]
        h, c = _state(p, given, noise, own["src_iter"]), own.get("src_iter_c", np.zeros(()))
        for t in p.times(way):
            step = own | {"h": h, "c": c, "open": 1 - given.get("attention", np.zeros(p.steps))[t]}
            h, kept = _cell(p, ahead[t], step, noise, partial(_state, p, given, noise))
            h, c = _state(p, given, noise, h), kept[-1]
            states[at][t], workspace[at][t] = h, kept
        last_h[at], last_c[at] = h, c
    top = states[-1].sum(0) if p.direction == "sum" else np.concatenate(states[-1], -1)
    results = {"dst_layer": top, "dst_iter": last_h, "dst_iter_c": last_c}
    results |= {"states": states, "workspace": workspace}
    return {
        name: results[name] / given["src_scales"] + given["src_zero_points"]
        if spec.type.is_integer
        else results[name]
        for name, spec in p.outputs.items()
    }


def _state(p: Recurrent, given: Mapping[str, Array], noise: Noise, h: Array) -> Array:
    """A value as it is kept for a product: in the type of src_layer."""
    if not p.src.type.is_integer:
        return noise.add(noise.stored(h, p.src.type), 4 * EPSILON)
    step, zero = given["src_scales"], given["src_zero_points"]
    return noise.add(np.clip(h, *((end - zero) * step for end in p.src.type.limits)), step / 2)


def _by_gate(noise: Noise, rows: Array, weights: Array) -> Array:
    flat = noise.product(rows.reshape(-1, len(weights)), weights.reshape(len(weights), -1))
    return flat.reshape(*rows.shape[:-1], *weights.shape[1:])


def _cell(
    p: Recurrent, x: Array, s: Mapping[str, Array], noise: Noise, state: Callable[[Array], Array]
) -> tuple[Array, list[Array]]:
    """The new state, and what the workspace keeps."""

    def sigmoid(a: Array) -> Array:
        return noise.stored(1 / (1 + np.exp(-noise.stored(a))))

    def tanh(a: Array) -> Array:
        return noise.stored(np.tanh(noise.stored(a)))

    z = _by_gate(noise, s["h"], s["weights_iter"])
    a = np.moveaxis(x + z, 1, 0)
    if p.alg == "vanilla_rnn":
        o = np.where(a[0] > 0, a[0], p.typical("alpha") * a[0])
        o = {"tanh": tanh, "logistic": sigmoid}[p.activation](a[0]) if p.activation != "relu" else o
        return o, [noise.stored(o)]
    if p.is_lstm:
        peep = s.get("weights_peephole", np.zeros(3))
        i, f, g = sigmoid(a[0] + peep[0] * s["c"]), sigmoid(a[1] + peep[1] * s["c"]), tanh(a[2])
        c = noise.stored(f * s["c"]) + i * g
        o = sigmoid(a[3] + peep[2] * c)
        h = o * tanh(c)
        h = noise.product(state(h), s["weights_projection"]) if p.projection else h
        return h, [i, f, g, o, c]
    u, r = sigmoid(a[0]), sigmoid(a[1])
    if "lbr" in p.alg:
        inner = [noise.stored(z[:, 2] + s["bias"][3])]
        o = tanh(x[:, 2] + r * inner[0])
    else:
        inner, o = [], tanh(x[:, 2] + noise.product(state(r * s["h"]), s["weights_iter"][:, 2]))
    return s["open"] * u * s["h"] + (1 - s["open"] * u) * o, [u, r, o, *inner]
