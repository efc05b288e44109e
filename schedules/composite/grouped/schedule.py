"""Grouped matmul: for each group, a matmul whose number of rows is set in the call."""

from tilewright import kernels
from tilewright.dsl import lang
from tilewright.problems.places import At, Count
from tilewright.schedules.composite.composer import Composer
from tilewright.schedules.space import Space


def plan(space: Space, kernel: Composer, c: lang.Config) -> None:
    """The space is that of one group's matmul."""
    declared = lang.one_group(kernels.declare(kernel.problem), space.ranged)
    matmul = kernel.build(space.ranged, c, declared)
    rows, groups = kernel.arguments["src"].shape[0], kernel.arguments["wei"].shape[0]
    offsets = (kernel.element("offsets", group) for group in range(groups - 1))
    ends: list[Count] = [0, *(lang.most(0, lang.least(end, rows)) for end in offsets), rows]
    for group in range(groups):
        where: dict[str, At | Count] = {"rows": lang.most(0, ends[group + 1] - ends[group])}
        for name, view in kernel.arguments.items():
            first = group if name.startswith(("wei", "bia")) else ends[group]
            where[name] = view.at.element(view.spec, first if view.shape[0] != 1 else 0)
        kernel.append(lang.Call(matmul, where))
