"""Recurrent layers: one large product for all the steps' inputs, then the steps in turn.

for each direction and layer:
    x = sequence @ weights_layer
    for each step: the cell (`cells.py`)
"""

from functools import partial

from tilewright.dsl.lang import Config, View
from tilewright.kernels import rnn_cells
from tilewright.kernels.rnn_cells import GateProduct
from tilewright.problems.drivers.rnn import Recurrent
from tilewright.problems.dtypes import DType
from tilewright.problems.places import Count, Formula
from tilewright.problems.sizes import Size
from tilewright.schedules.composite.composer import Composer, Views
from tilewright.schedules.composite.recurrence import backward
from tilewright.schedules.composite.recurrence.cells import Steps, numbered, sums_of
from tilewright.schedules.composite.recurrence.space import RecurrenceSpace


def plan(space: RecurrenceSpace, kernel: Composer, c: Config) -> None:
    p, given = kernel.problem, kernel.arguments
    assert isinstance(p, Recurrent)
    varies = isinstance(p.steps, Size)
    steps = Steps(kernel, c.blocks, alone=varies)
    if p.prop == "bwd_dw":
        backward.Backward(p, steps).run()
        return
    batch, data, sums = p.src.shape[1], p.src.type, sums_of(p.src.type)
    # Inference keeps the states of two layers, and the cells of two steps.
    states = given.get("states") or kernel.allocate(
        (min(2, p.layers), p.ways, p.steps, batch, p.output), data
    )
    cells = kernel.allocate((2, batch, p.hidden), DType.F32)
    x = kernel.allocate((p.steps, batch, p.gates, p.hidden), sums)
    results = {"z": kernel.allocate((p.gates, batch, p.hidden), sums)}
    results["p"] = kernel.allocate((1, batch, p.output), sums)
    first = kernel.allocate((batch, p.state), data)
    fixed = numbered("z", results["z"]) | numbered("p", results["p"])
    fixed |= dict.fromkeys(("reset", "m"), kernel.allocate((batch, p.hidden), data))
    if scales := given.get("wei_scales"):
        rows = numbered("scales", scales)
        fixed |= {f"scales{k}": rows.get(f"scales{k}", scales) for k in range(p.gates)}

    def operands(at: tuple[int, int], views: Views, op: GateProduct) -> tuple[View, View, View]:
        weights, gates = given[op.weights][at], slice(op.gates.start, op.gates.stop)
        stack = (
            weights.transposed(1, 0, 2)
            if len(weights.shape) == 3
            else weights.transposed(None, 0, 1)
        )
        return results[op.result][gates], views[op.left], stack[gates]

    def own_to(at: tuple[int, int], sequence: View, count: Count) -> Views:
        """What only one step reads and writes, so many steps into its direction."""
        t = p.steps - 1 - count if p.is_reversed(at[1]) else count
        views = numbered("x", x[t].transposed(1, 0, 2)) | {"h": sequence[t]}
        views |= {"c": cells[count % 2]} if p.is_lstm else {}
        views |= {"attention": given["attention"][t]} if p.has_attention else {}
        if workspace := given.get("workspace"):
            views |= {name: workspace[at][t, k] for k, name in enumerate(p.kept)}
        return views

    def step(at: tuple[int, int], views: Views, sequence: View, count: Count) -> None:
        before = {} if count == 0 else own_to(at, sequence, count - 1)
        views = {**views, **{f"{name}_prev": before[name] for name in "hc" if name in before}}
        views |= own_to(at, sequence, count)
        steps.run(cell, views, partial(operands, at, views))

    cell, zero = rnn_cells.forward(p), given.get("src_zero_points")
    for way in range(p.ways):
        sequence = given["src_layer"]
        for layer in range(p.layers):
            at = layer, way
            weights = given["weights_layer"][at].merged(1).transposed(None, 0, 1)
            kernel.append(
                kernel.product(x.merged(2), sequence, weights, zero_point=zero, packed=True)
            )
            sequence = states[layer % states.shape[0], way]
            steps.convert(first, given["src_iter"][at])
            own = fixed | numbered("b", given["bias"][at]) | {"h_prev": first}
            if p.is_lstm:
                own["c_prev"] = cells[1]
                steps.convert(cells[1], given["src_iter_c"][at])
            if p.peephole:
                own |= numbered("peephole", given["weights_peephole"][at])
            take = partial(step, at, own, sequence)
            if varies:
                take(0)
                with steps.repeated(later := Formula("step"), p.steps - 1):
                    take(later + 1)
            else:
                for count in range(p.steps):
                    take(count)
            last = own_to(at, sequence, p.steps - 1)
            steps.convert(given["dst_iter"][at], last["h"])
            if p.is_lstm:
                steps.convert(given["dst_iter_c"][at], last["c"])
    top, dst = states[(p.layers - 1) % states.shape[0]], given["dst_layer"]
    if p.direction == "concat":
        for way in range(2):
            steps.convert(dst[:, :, way * p.output : (way + 1) * p.output], top[way])
    else:
        steps.convert(dst, *(top[way] for way in range(p.ways)))
