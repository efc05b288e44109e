"""Back-propagation through time. It takes the workspace as it is given."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tilewright.kernels.reference.bounds import Array
from tilewright.kernels.reference.noise import Noise
from tilewright.problems.drivers.rnn import Recurrent


def gradients(p: Recurrent, given: Mapping[str, Array], noise: Noise) -> dict[str, Array]:
    diffs = {name: given.get(name, np.zeros(s.shape)).copy() for name, s in p.outputs.items()}
    for way in range(p.ways):
        top = given["diff_dst_layer"]
        dy = np.split(top, 2, -1)[way] if p.direction == "concat" else top
        for layer in reversed(range(p.layers)):
            dy = _layer(p, given, diffs, noise, (layer, way), dy)
        diffs["diff_src_layer"] += dy
    return {name: noise.stored(diff) for name, diff in diffs.items()}


def _layer(
    p: Recurrent,
    given: Mapping[str, Array],
    diffs: Mapping[str, Array],
    noise: Noise,
    at: tuple[int, int],
    dy: Array,
) -> Array:
    """Adds one layer's gradients to `diffs`, and returns that of its input."""
    narrow, times = partial(noise.stored, type=p.src.type), list(p.times(at[1]))
    w, u = (given[name][at] for name in ("weights_layer", "weights_iter"))
    kept = given["workspace"][at]
    dh = given["diff_dst_iter"][at]
    dc = given["diff_dst_iter_c"][at] if p.is_lstm else dh
    dx, dz = np.zeros((2, p.steps, p.src.shape[1], p.gates, p.hidden))
    left = np.zeros((p.gates, p.steps, p.src.shape[1], p.state))  # what each gate multiplied

    def back(gates: Array, weights: Array) -> Array:
        return noise.product(gates.reshape(len(gates), -1), weights.reshape(len(weights), -1).T)

    for t, before in reversed(list(zip(times, [None, *times], strict=False))):
        left[:, t] = h = given["src_iter"][at] if before is None else given["states"][at][before]
        e = noise.stored(dy[t] + dh)
        if p.alg == "vanilla_rnn":
            y = kept[t, 0]
            slopes = {
                "relu": np.where(y > 0, 1, p.typical("alpha")),
                "tanh": 1 - y * y,
                "logistic": y - y * y,
            }
            dx[t, :, 0] = dz[t, :, 0] = narrow(e * slopes[p.activation])
            dh = back(dz[t], u)
        elif p.is_lstm:
            i, f, g, o, c = kept[t]
            old = given["src_iter_c"][at] if before is None else kept[before, 4]
            peep, squashed = (
                given["weights_peephole"][at] if p.peephole else np.zeros(3),
                np.tanh(c),
            )
            if p.projection:
                e = narrow(e)
                diffs["diff_weights_projection"][at] += noise.product(narrow(o * squashed).T, e)
                e = back(e, given["weights_projection"][at])
            do = narrow(e * squashed * o * (1 - o))
            dc = noise.stored(dc + e * o * (1 - squashed**2) + peep[2] * do)
            di, df = narrow(dc * g * i * (1 - i)), narrow(dc * old * f * (1 - f))
            dx[t] = dz[t] = np.stack([di, df, narrow(dc * i * (1 - g * g)), do], 1)
            dh, dc = back(dz[t], u), dc * f + peep[0] * di + peep[1] * df
            if p.peephole:
                diffs["diff_weights_peephole"][at] += np.stack([di * old, df * old, do * c]).sum(1)
        else:
            update, r, o = kept[t, :3]
            opened = 1 - given["attention"][t] if p.has_attention else 1
            if p.has_attention:
                terms = noise.stored(e * (h - o) * update)
                diffs["diff_attention"][t] -= terms.sum(1, keepdims=True)
            du = narrow(e * (h - o) * opened * update * (1 - update))
            do, dh = narrow(e * (1 - opened * update) * (1 - o * o)), e * opened * update
            if "lbr" in p.alg:
                dr = narrow(do * kept[t, 3] * r * (1 - r))
                dx[t], dz[t] = np.stack([du, dr, do], 1), np.stack([du, dr, narrow(do * r)], 1)
                dh = dh + back(dz[t], u)
            else:
                reset, left[2, t] = back(do, u[:, 2]), narrow(r * h)
                dx[t] = dz[t] = np.stack([du, narrow(reset * h * r * (1 - r)), do], 1)
                dh = dh + reset * r + back(dz[t, :, :2], u[:, :2])
    diffs["diff_src_iter"][at] = dh
    if p.is_lstm:
        diffs["diff_src_iter_c"][at] = dc
    x = given["states"][at[0] - 1, at[1]] if at[0] else given["src_layer"]
    x, dx, dz = (each.reshape(-1, *each.shape[2:]) for each in (x, dx, dz))
    for k in range(p.gates):
        diffs["diff_weights_layer"][at][:, k] += noise.product(x.T, dx[:, k])
        diffs["diff_weights_iter"][at][:, k] += noise.product(np.concatenate(left[k]).T, dz[:, k])
    biased = np.concatenate([dx, dz[:, 2:]], 1) if "lbr" in p.alg else dx
    sums = noise.product(np.ones((1, len(x))), biased.reshape(len(x), -1))
    diffs["diff_bias"][at] += sums.reshape(-1, p.hidden)
    return back(dx, w).reshape(p.steps, -1, len(w))
