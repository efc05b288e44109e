"""A graph's steps in a form that does not depend on how its model was traced.

Dynamo traces a model again for a batch of 1, and for each phase of decoding. The rows of a layer
are then `b*l`, `l` or 1. Here they all become one size, so the traces share kernels, tuning records
and the layout of packed weights.
"""

from collections.abc import Collection
from dataclasses import replace

from tilewright.frontends.graph.texts import has_gaps
from tilewright.problems import sizes
from tilewright.problems.attributes import BinaryOp
from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.network import Network, Step
from tilewright.problems.places import PACKED
from tilewright.problems.tensor import Layout, TensorSpec

_ROWS = sizes.Size("rows", 1, 1 << 30)


def canonical(network: Network) -> Network:
    constants = {*network.constants, PACKED}
    steps = (
        s if s.constant or s.problem.driver == "custom" else _layer(s, constants) or _renamed(s)
        for s in network.steps
    )
    return replace(network, steps=tuple(steps))


def _layer(step: Step, constants: Collection[str]) -> Step | None:
    """One with weights, for any number of rows or images."""
    problem, places = step.problem, dict(step.places)
    if not (isinstance(problem, ContractionProblem) and problem.constants):
        return None
    if problem.driver == "matmul" and len(problem.dst.shape) > 2:
        return None
    rows, post_ops = problem.dst.shape[0], list(problem.attributes.post_ops)
    for i, op in enumerate(post_ops):
        # With one row, a residual looks like a bias.
        if rows == 1 and isinstance(op, BinaryOp) and places[f"post_op{i}"].base not in constants:
            post_ops[i] = replace(op, mask=op.mask | 1)
    attributes = replace(problem.attributes, post_ops=tuple(post_ops))
    src, dst = _with_rows(problem.src), _with_rows(problem.dst)
    general = replace(problem, src=src, dst=dst, attributes=attributes)
    return _renamed(replace(step, problem=general, sizes=(("rows", rows),)))


def _with_rows(spec: TensorSpec) -> TensorSpec:
    shape = (_ROWS, *spec.shape[1:])
    if has_gaps(spec):
        return replace(spec, shape=shape)
    order = sorted(spec.order, key=bool) if spec.shape[0] == 1 else spec.order
    return replace(spec, shape=shape, layout=Layout.dense(shape, order))


def _renamed(step: Step) -> Step:
    """A matrix's sizes become `rows` if only their product counts. Others are named in order."""
    problem = step.problem
    specs = (*problem.outputs.values(), *problem.inputs.values())
    dims = [n for spec in specs for n in spec.shape if isinstance(n, sizes.Size) and n != _ROWS]
    names = [*(name for n in dims for name in n.ranges), *problem.ranges]
    names = [name for name in dict.fromkeys(names) if name != "rows"]
    if dims and not step.sizes and len(specs[0].shape) == 2:
        merged = problem.at(dict.fromkeys(problem.ranges, 1) | {names[0]: _ROWS})
        if merged.at({"rows": dims[0]}) == problem:
            return replace(step, problem=merged, sizes=(("rows", dims[0]),))
    old = {f"n{i}": problem.ranges[name] for i, name in enumerate(names)}
    renamed = problem.at({r.name: sizes.named(r._replace(name=new)) for new, r in old.items()})
    given = tuple((new, sizes.named(r)) for new, r in old.items())
    return replace(step, problem=renamed, sizes=step.sizes + given)
