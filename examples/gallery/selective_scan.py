"""Mamba's selective scan. Its state, 16 times the size of the input, stays in registers."""

import torch
import torch.nn.functional as F

import tilewright as tw
from tilewright import lang


@lang.operator(inputs=lambda a, **_: {"a": -abs(a)})
def selective_scan(u, delta, a, b, c, skip, z):
    (batch, length, width), (_, states) = lang.shape(u), lang.shape(a)

    def softplus(x):
        return lang.maximum(x, 0) + lang.log1p(lang.exp(-lang.absolute(x)))

    def step(previous, i, t, d, n):
        return lang.exp(dt[i, t, d] * a[d, n]) * previous + dt[i, t, d] * u[i, t, d] * b[i, t, n]

    def gated(i, t, d):
        return (y[i, t, d] + skip[d] * u[i, t, d]) * z[i, t, d] / (1 + lang.exp(-z[i, t, d]))

    dt = lang.compute((batch, length, width), lambda i, t, d: softplus(delta[i, t, d]))
    h = lang.scan((batch, length, width, states), 1, 0, step)
    y = lang.reduce((batch, length, width), states, lambda i, t, d, n: h[i, t, d, n] * c[i, t, n])
    state = lang.compute((batch, width, states), lambda i, d, n: h[i, length - 1, d, n])
    return {"out": lang.compute((batch, length, width), gated), "state": state}


def one_step(h, u, delta, b, c, z, a, skip):
    dt = F.softplus(delta)[..., None]
    h = torch.exp(dt * a) * h + dt * u[..., None] * b[:, None]
    return h, ((h * c[:, None]).sum(-1) + skip * u) * F.silu(z)


def in_pytorch(u, delta, a, b, c, skip, z, step=one_step):
    h, outs = u.new_zeros(len(u), *a.shape), []
    for now in zip(*(each.unbind(1) for each in (u, delta, b, c, z)), strict=True):
        h, out = step(h, *now, a, skip)
        outs.append(out)
    return torch.stack(outs, 1), h


def case(batch, length, width, states, target, device):
    u, delta, z = torch.randn(3, batch, length, width, device=device)
    b, c = torch.randn(2, batch, length, states, device=device)
    a, skip = -torch.rand(width, states, device=device), torch.randn(width, device=device)
    given = {"u": u, "delta": delta, "a": a, "b": b, "c": c, "skip": skip, "z": z}
    given = {name: tensor.clone() for name, tensor in given.items()}
    kernel = tw.compile(selective_scan(*(each.shape for each in given.values())), target=target)
    return lambda: kernel(**given), given


def check(target, device):
    ours, given = case(2, 19, 37, 5, target, device)
    torch.testing.assert_close(tuple(ours()), in_pytorch(**given), atol=1e-4, rtol=1e-4)


def cases(target, device):
    """Inductor compiles one step, since it would unroll a loop over all of them."""
    ours, given = case(1, 1024, 1536, 16, target, device)
    step = torch.compile(one_step, dynamic=False)
    peers = {
        "eager": lambda: in_pytorch(**given),
        "Inductor": lambda: in_pytorch(**given, step=step),
    }
    yield "1024 tokens of Mamba-130M", ours, peers


if __name__ == "__main__":
    import timing

    timing.main(check, cases)
