"""Widening a graph's 8-bit queries and keys, which the fused GPU schedules do not multiply."""

from dataclasses import replace

from tilewright.problems import sizes
from tilewright.problems.attributes import Attributes
from tilewright.problems.drivers.reorder import Reorder
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.dtypes import DType
from tilewright.problems.network import Network, Step
from tilewright.problems.places import SHARED, At, aligned


def with_float_scores(network: Network) -> Network:
    """The f32 copies lie after the network's own scratch memory."""
    steps, total = list[Step](), network.shared_bytes
    for step in network.steps:
        p, places, end = step.problem, dict(step.places), network.shared_bytes
        if isinstance(p, AttentionProblem) and p.src.type is p.keys.type is DType.S8:
            for scale in p.attributes.scales:
                name, spec = scale.argument, p.inputs[scale.argument]
                wide, home = replace(spec, type=DType.F32), At(SHARED, end)
                scaled = Attributes(scales=(replace(scale, argument="src"),))
                where = {
                    "src": places[name],
                    "src_scales": places.pop(f"{name}_scales"),
                    "dst": home,
                }
                copy = Reorder(spec, wide, (), 0, attributes=scaled)
                steps.append(replace(step, problem=copy, places=tuple(where.items())))
                places[name], end = home, end + aligned(wide.nbytes)
            query, key = (replace(spec, type=DType.F32) for spec in (p.src, p.keys))
            p = replace(p, src=query, keys=key, attributes=replace(p.attributes, scales=()))
            total = sizes.larger(total, end)
        steps.append(replace(step, problem=p, places=tuple(places.items())))
    return replace(network, steps=tuple(steps), shared_bytes=total)
