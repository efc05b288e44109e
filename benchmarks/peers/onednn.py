"""oneDNN at its best: weights in the layout that it picks, packed beforehand, and user scratch."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from peers.onednn_library import Handle, Library, Step
from peers.onednn_plans import argument_number, plan
from peers.side import Buffers, Side, compared, copy, values
from tilewright.problems import Problem
from tilewright.problems.dtypes import DType
from tilewright.problems.options import tag_text
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.portable.memory import Array, lasting


def sides(dnnl: Library, problem: Problem, sets: Sequence[Buffers]) -> list[Callable[[], Side]]:
    """The ways to run a problem. A convolution may also convert its activations on every call."""
    if problem.driver in ("sdpa", "backward.sdpa", "sparse"):
        return []  # Attention is not among the primitives of the C API; SciPy is the sparse peer.
    ways = [partial(_side, dnnl, problem, sets, ())]
    if problem.driver in ("conv", "deconv") and "dst" not in problem.inputs:
        activations = problem.inputs["src"], problem.outputs["dst"]
        if any(tag_text(spec, "axb") for spec in activations):
            ways.append(partial(_side, dnnl, problem, sets, ("src", "dst")))
    return list(ways)


def _side(
    dnnl: Library, problem: Problem, sets: Sequence[Buffers], converted: Sequence[str]
) -> Side:
    numeric = getattr(getattr(problem, "forward", problem), "runtime_parameters", {})
    specs = {
        n: spec for n, spec in {**problem.inputs, **problem.outputs}.items() if n not in numeric
    }
    packed = [name for name in problem.constants if not name.endswith(("scales", "zero_points"))]
    own_layout = {"diff_wei"} & specs.keys()  # It is left in that, and converted only to compare.
    numbers = {name: argument_number(dnnl, problem, name) for name in specs}
    given = {name: dnnl.describe(spec) for name, spec in specs.items()}
    free = {
        name: dnnl.describe(specs[name], any_layout=True)
        for name in (*packed, *converted, *own_layout)
    }
    descriptor = plan(dnnl, problem, given | free)
    primitive = dnnl.create("primitive_create", descriptor)
    chosen = {name: dnnl.chosen(descriptor, numbers[name]) for name in free}
    kept: list[Array] = []

    def memory(layout: Handle, data: Array) -> Handle:
        kept.append(data)
        return dnnl.memory(layout, data)

    def reorder(source: Handle, read: Array, destination: Handle, written: Array) -> Step:
        ends = {"ARG_SRC": memory(source, read), "ARG_DST": memory(destination, written)}
        return dnnl.reorder(source, destination), {dnnl[end]: ends[end] for end in ends}

    weights = {name: lasting(dnnl.size(chosen[name])) for name in packed}
    for name, data in weights.items():
        spec, plain = specs[name], sets[0][name]
        if spec.type.bits == 4:  # oneDNN makes 4-bit tensors only from floats.
            plain = np.ascontiguousarray(values(spec, plain))
            spec = TensorSpec.plain(spec.shape, DType.F32)
        step = reorder(dnnl.describe(spec), plain, chosen[name], data)
        dnnl.timer([[step]])(1)
    staged = {name: lasting(dnnl.size(chosen[name])) for name in (*converted, *own_layout)}
    scratchpad = dnnl.chosen(descriptor, dnnl["ARG_SCRATCHPAD"])
    shared = {dnnl["ARG_SCRATCHPAD"]: memory(scratchpad, lasting(dnnl.size(scratchpad)))}

    def steps(buffers: Buffers) -> list[Step]:
        data = buffers | staged | {name: copy(each) for name, each in weights.items()}
        arguments = {numbers[name]: memory((given | chosen)[name], data[name]) for name in specs}
        if not converted:
            return [(primitive, arguments | shared)]
        return [
            reorder(given["src"], buffers["src"], chosen["src"], staged["src"]),
            (primitive, arguments | shared),
            reorder(chosen["dst"], staged["dst"], given["dst"], buffers["dst"]),
        ]

    def result() -> Array:
        if (name := compared(problem)) in own_layout:
            dnnl.timer([[reorder(chosen[name], staged[name], given[name], sets[0][name])]])(1)
        return values(specs[name], sets[0][name])

    return Side(
        name="oneDNN",
        kernel=dnnl.implementation(descriptor) + (" with reorders" if converted else ""),
        time=dnnl.timer([steps(buffers) for buffers in sets], kept),
        result=result,
    )
