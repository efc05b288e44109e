"""Random small PyTorch programs, and the range in which honest arithmetic leaves their results."""

import math
import random

import torch

TYPES = ["torch.float32", "torch.float32", "torch.bfloat16", "torch.float16"]
SHAPES = [(2, 3, 4, 6), (1, 4, 6, 17), (2, 5, 8), (6, 20), (1, 33)]
SPECIAL = [math.nan, math.inf, -math.inf, 0.0, -0.0, 257.0, 65504.0, -1e-6, 1e30]
SCALARS = [41, -3, 0.1, 2, 1000.0, 1e-3, 1, 0, -1, 1e6, 257]

# {x} is the value so far: {y} broadcasts against it, {full} has its shape, {w} and {row} its type.
LAYERS = [
    *("{x} @ {w}", "torch.addmm({row}, {x}.flatten(0, -2), {w}, beta={s}, alpha={t})"),
    *("{x}.softmax({d})", "{x}.log_softmax({d})", "F.layer_norm({x}, {x}.shape[-1:], {row})"),
    *("{x}.sum({d})", "{x}.mean({d}, keepdim=True)", "{x}.sum({d}, True, dtype={type})"),
    *("F.max_pool2d({x}, 2)", "F.max_pool2d({x}, 3, 2, 1)", "F.max_pool2d({x}, 2, 1, 0, 2)"),
    *("F.avg_pool2d({x}, 3, 1, 1)", "F.avg_pool2d({x}, 3, 2, 1, count_include_pad=False)"),
]
POINTWISE = [
    *("{x} + {s}", "{x} - {s}", "{x} * {s}", "{x} / {s}", "torch.sub({x}, {s}, alpha={t})"),
    *("{x} + {y}", "{y} - {x}", "{x} * {y}", "{x} / {y}", "torch.add({x}, {y}, alpha={s})"),
    *("torch.sub({y}, {x}, alpha={s})", "torch.maximum({x}, {y})", "torch.minimum({y}, {x})"),
    *("-{x}", "{x}.abs()", "{x}.relu()", "F.leaky_relu({x}, {s})", "F.hardtanh({x}, -0.3, 257)"),
    *("{x}.exp()", "{x}.log()", "{x}.sqrt()", "{x}.rsqrt()", "{x} ** {p}", "{x}.tanh()"),
    *("{x}.sigmoid()", "F.silu({x})", "F.mish({x})", "F.hardswish({x})", "F.hardsigmoid({x})"),
    *("F.gelu({x}, approximate='tanh')", "{x} * {x}"),
]
EXACT = [
    *["{x}.to({type})", "{x}.to({type}).float()"] * 4,
    *("torch.cat([{x}, {full}], {d})", "torch.cat([{full}, {x}], {d})", "{x}.clone()"),
    *("{x}.transpose({d}, -1)", "{x}.flatten(0, 1)", "{x}.unsqueeze({d})", "{x}.squeeze({d})"),
    *("{x}[..., 1:]", "{x}[:, -1]", "{x}[-2:]", "{x}.reshape(-1, 2, {x}.shape[-1])"),
]
_NAMES = {"torch": torch, "F": torch.nn.functional}


class Program:
    """A layer, then some more `steps`: each is an expression in `x` and the `inputs`, `t`."""

    def __init__(self, seed):
        self._rng, self._numbers = random.Random(seed), torch.Generator().manual_seed(seed)
        self.inputs, self.steps, self._kinds = [], [], []
        self._input(self._rng.choice(SHAPES))
        x = self.inputs[0]
        while len(self.steps) < 3 + seed % 4:
            kind = self._rng.choice([LAYERS, *[POINTWISE, POINTWISE, EXACT] * 2 * bool(self.steps)])
            count, step = len(self.inputs), self._filled(self._rng.choice(kind), x)
            try:
                y = eval(step, _NAMES, {"x": x, "t": self.inputs})
            except (RuntimeError, IndexError):
                y = None
            if y is None or y.dim() < 2 or not y.numel():
                del self.inputs[count:]
            else:
                self.steps.append(step)
                self._kinds.append((kind is EXACT, (x := y).dtype))

    def __str__(self):
        return "; ".join([*(f"{t.dtype}{list(t.shape)}" for t in self.inputs), *self.steps])

    def _input(self, shape, dtype=None):
        values = torch.randn(shape, generator=self._numbers) * self._rng.choice([1, 1, 3, 100])
        for special in self._rng.sample(SPECIAL, self._rng.choice([0, 0, 1, 3])):
            values.view(-1)[self._rng.randrange(values.numel())] = special
        if len(shape) > 1 and self._rng.random() < 0.2:
            values = values.mT.contiguous().mT
        self.inputs.append(values.to(dtype or eval(self._rng.choice(TYPES))))
        return f"t[{len(self.inputs) - 1}]"

    def _filled(self, template, x):
        rng, n = self._rng, x.shape[-1]
        fewer = [rng.choice([1, size, size]) for size in x.shape][rng.randrange(x.dim()) :]
        tensors = {"y": [fewer], "full": [x.shape], "w": [(n, n), x.dtype], "row": [(n,), x.dtype]}
        names = {key: self._input(*how) for key, how in tensors.items() if f"{{{key}}}" in template}
        s, t = rng.choices(SCALARS, k=2)
        p, d = rng.choice([2, 3, -1, -2, 0.5, -0.5, 1.5, 0]), rng.randrange(-x.dim(), x.dim())
        return template.format(x="x", s=s, t=t, p=p, d=d, type=rng.choice(TYPES), **names)

    def shaken(self):
        """The result in f32, where any step may be a little off, and may or may not round."""

        def shake(values, by):
            return values * (1 + by * (2 * torch.rand(values.shape, generator=self._numbers) - 1))

        x = self.inputs[0].float()
        for step, (exact, dtype) in zip(self.steps, self._kinds, strict=True):
            x, *inputs = (shake(t.float(), 0 if exact else 2**-20) for t in (x, *self.inputs))
            x = eval(step, _NAMES, {"x": x, "t": inputs}).float()
            if not exact:
                x = shake(x, max(torch.finfo(dtype).eps, 2**-20))
                rounds = torch.rand(x.shape, generator=self._numbers) < 0.5
                x = torch.where(rounds, x.to(dtype).float(), x)
        return x

    def wrong(self, found, eager):
        """Where `found` is further from `eager` than shaking the program explains."""
        runs = torch.stack([self.shaken().to(eager.dtype) for _ in range(24)]).double()
        found, eager = found.double(), eager.double()
        spread = (runs - eager).abs().where(~_same(runs, eager), 0).amax(0)
        near = (found - eager).abs() <= 4 * spread + 1e-30
        return ~(_same(found, eager) | near | ~spread.isfinite())


def _same(a, b):
    return (a == b) | (a.isnan() & b.isnan())


def together(programs):
    """One function of all the programs' inputs, since each compilation has a fixed cost."""
    lines = ["def run(inputs):", "results = []"]
    for i, program in enumerate(programs):
        steps = (f"x = {step}" for step in program.steps)
        lines += [f"t = inputs[{i}]", "x = t[0]", *steps, "results.append(x)"]
    exec("\n    ".join([*lines, "return results"]), names := dict(_NAMES))
    return names["run"]
