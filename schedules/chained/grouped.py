"""Grouped matmul: for each group, a matmul whose number of rows is set in the call."""

from tilewright.deploy.image import Image
from tilewright.deploy.portable.kernel import ROWS
from tilewright.dsl.chain import Call, Chain, least, most
from tilewright.problems.drivers.grouped import Grouped
from tilewright.problems.places import At, Count
from tilewright.spaces.machine import Machine


def schedule(problem: Grouped, machine: Machine, matmul: Image) -> Chain:
    chain, rows, groups = Chain(problem, machine), problem.src.shape[0], len(problem.sizes)
    inner = [most(0, least(chain.word("offsets", g), rows)) for g in range(groups - 1)]
    ends: list[Count] = [0, *inner, rows]
    for group in range(groups):
        where: dict[str, At | Count] = {ROWS: most(0, ends[group + 1] - ends[group])}
        for name, spec in {**problem.inputs, **problem.outputs}.items():
            first = group if name.startswith(("wei", "bia")) else ends[group]
            where[name] = At(name).element(spec, first if spec.shape[0] > 1 else 0)
        chain.append(Call(matmul, where))
    return chain
