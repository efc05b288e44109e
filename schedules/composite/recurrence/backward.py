"""Back-propagation through time.

for each direction, and each layer from the top:
    for each step from the last: the cell's gradients (`cells.py`), kept for all the steps
    one large product each for the gradients of the weights and of the layer's input
"""

from collections.abc import Mapping, Sequence
from functools import partial, reduce
from operator import mul

from tilewright.dsl.lang import Tensor, View, along, compute, shape
from tilewright.kernels import rnn_cells
from tilewright.kernels.rnn_cells import GateProduct
from tilewright.problems.drivers.rnn import Recurrent
from tilewright.problems.dtypes import DType
from tilewright.schedules.composite.recurrence.cells import Steps, numbered

Layer = tuple[int, int]


class Backward:
    """Each of the `sequences` has a matrix for every step. `dx` differs from `dz` in one gate of a
    linear-before-reset cell, and only that one is kept."""

    def __init__(self, p: Recurrent, steps: Steps) -> None:
        self.p, self.steps, self.kernel, self.given = p, steps, steps.kernel, steps.kernel.arguments
        allocate, (count, batch, channels), data = self.kernel.allocate, p.src.shape, p.src.type
        self.dz = allocate((count, batch, p.gates, p.hidden), data)
        self.dp = allocate((count, batch, 1, p.output * p.projection), data)
        wanted = {
            "h_prev": (True, p.state, data),
            "c_prev": (p.is_lstm, p.hidden, DType.F32),
            "m": (p.projection, p.hidden, data),
            "reset": (p.alg in ("vanilla_gru", "vanilla_augru"), p.hidden, data),
            "dx2": ("lbr" in p.alg, p.hidden, data),
            "dattention": (p.has_attention, p.hidden, DType.F32),
        }
        self.sequences = {
            name: allocate((count, batch, width), type)
            for name, (needed, width, type) in wanted.items()
            if needed
        }
        self.input = allocate((count, batch, channels), data)
        self.below = allocate((p.ways, count, batch, channels), DType.F32)
        self.carried = allocate((2, 2, batch, max(p.state, p.hidden, p.output)), DType.F32)
        self.de = allocate((batch, p.hidden), DType.F32)
        self.results = {"w": allocate((1, batch, p.state), DType.F32)}
        self.results["q"] = allocate((1, batch, p.hidden), DType.F32)

    def run(self) -> None:
        p, top = self.p, self.given["diff_dst_layer"]
        self.steps.convert(self.input, self.given["src_layer"])
        for way in range(p.ways):
            start = way * p.output * (p.direction == "concat")
            dy = top[:, :, start : start + p.output]
            for layer in reversed(range(p.layers)):
                self._walk((layer, way), dy)
                self._weights((layer, way))
                dy = self.below[way]
        self.steps.convert(self.given["diff_src_layer"], *(self.below[w] for w in range(p.ways)))

    def _walk(self, at: Layer, dy: View) -> None:
        p, given, convert = self.p, self.given, self.steps.convert
        kept, cell = given["workspace"][at], rnn_cells.backward(p)
        self._shift(at, "h_prev", given["src_iter"][at], given["states"][at])
        widths = {"dh": (p.output, p.state, "iter")}
        own = numbered("w", self.results["w"]) | numbered("q", self.results["q"]) | {"de": self.de}
        if p.is_lstm:
            widths["dc"] = p.hidden, p.hidden, "iter_c"
            self._shift(at, "c_prev", given["src_iter_c"][at], kept[:, p.kept.index("c")])
        if p.peephole:
            own |= numbered("peephole", given["weights_peephole"][at])
        for i, (name, (width, _, argument)) in enumerate(widths.items()):
            own[name] = self.carried[i, 1, :, :width]
            convert(own[name], given[f"diff_dst_{argument}"][at])
        for count, t in enumerate(reversed(p.times(at[1]))):
            views = own | numbered("dz", self.dz[t].transposed(1, 0, 2)) | {"dy": dy[t]}
            views |= {name: sequence[t] for name, sequence in self.sequences.items()}
            views |= {name: kept[t, k] for k, name in enumerate(p.kept)}
            views |= {"dp0": self.dp[t, :, 0]} if p.projection else {}
            views |= {"attention": given["attention"][t]} if p.has_attention else {}
            for i, (name, (_, width, _)) in enumerate(widths.items()):
                views[f"{name}_prev"] = own[name] = self.carried[i, count % 2, :, :width]
            self.steps.run(cell, views, partial(self._operands, at, t))
        for name, (*_, argument) in widths.items():
            convert(given[f"diff_src_{argument}"][at], own[name])

    def _shift(self, at: Layer, name: str, first: View, results: View) -> None:
        """Give each step the result of the one before it."""
        times, sequence = self.p.times(at[1]), self.sequences[name]
        self.steps.convert(sequence[times[0]], first)
        if len(times) > 1:
            to, source = (slice(1, None), slice(-1))[:: times.step]
            self.steps.convert(sequence[to], results[source])

    def _operands(self, at: Layer, t: int, op: GateProduct) -> tuple[View, View, View]:
        weights, gates = self.given[op.weights][at], slice(op.gates.start, op.gates.stop)
        flat = weights[:, gates].merged(1) if len(weights.shape) == 3 else weights
        a = (self.dz if op.left == "dz" else self.dp)[t, :, gates].merged(1)
        return self.results[op.result], a, flat.transposed(None, 1, 0)

    def _weights(self, at: Layer) -> None:
        p, given, kernel = self.p, self.given, self.kernel
        rows = {name: sequence.merged(0) for name, sequence in self.sequences.items()}
        dz = self.dz.merged(0)

        def outer(name: str, gates: slice, a: View, b: View) -> None:
            diff = given[f"diff_weights_{name}"][at]
            diff = diff[:, gates].merged(1) if len(diff.shape) == 3 else diff
            b = b[:, gates].merged(1)
            kernel.append(kernel.product(diff, a.transposed(), b, add=not p.overwrites))

        outer("iter", slice(2 if "reset" in rows else None), rows["h_prev"], dz)
        if "reset" in rows:
            outer("iter", slice(2, 3), rows["reset"], dz)
        if p.projection:
            outer("projection", slice(None), rows["m"], self.dp.merged(0))
        bias = given["diff_bias"][at].transposed(None, 0, 1)
        if "dx2" in rows:
            self._total(bias[:, 3:], [0], dz[:, 2:])
            self.steps.convert(dz[:, 2], rows["dx2"])
        self._total(bias[:, : p.gates], [0], dz)
        for k, gate in enumerate((0, 1, 3) if p.peephole else ()):
            cells = self.sequences["c_prev"] if k < 2 else given["workspace"][at][:, 4]
            diff = given["diff_weights_peephole"][at][k].transposed(None, None, 0)
            self._total(diff, [0, 1], self.dz[:, :, gate], cells)
        if p.has_attention:
            self._total(given["diff_attention"], [2], self.sequences["dattention"])
        x = given["states"][at[0] - 1, at[1]] if at[0] else self.input
        outer("layer", slice(None), x.merged(0), dz)
        weights = given["weights_layer"][at].merged(1).transposed()
        kernel.append(
            kernel.product(self.below[at[1]].merged(0), dz.merged(1), weights, packed=True)
        )

    def _total(self, diff: View, dims: Sequence[int], *factors: View) -> None:
        """The product of the factors, summed along `dims`, and added to `diff` if that is read."""
        views = {f"factor{i}": factor for i, factor in enumerate(factors)}

        def define(inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
            sizes, terms = shape(inputs["factor0"]), [inputs[name] for name in views]
            total = along(sizes, dims, lambda *i: reduce(mul, (t(*i) for t in terms)), "total")
            old = inputs.get("old")
            value = total if old is None else lambda *i: total(*i) + old(*i)
            return {"diff": compute(diff.shape, value, "result")}

        old = {"old": diff} if diff.at.base in self.p.inputs else {}
        self.kernel.append(
            self.kernel.elementwise(f"sum {dims}", {"diff": diff}, views | old, define)
        )
