"""What a space needs to know of a contraction, worked out without its tensor expression."""

from dataclasses import dataclass
from functools import singledispatch
from math import gcd, prod

from tilewright.problems.drivers.brgemm import BatchReduceGemm
from tilewright.problems.drivers.contraction import ContractionProblem
from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.drivers.window import widest
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.problem import Problem
from tilewright.problems.quantization import REDUCTIONS
from tilewright.problems.sizes import ranges_in
from tilewright.targets.instructions import Mma, mmas_for
from tilewright.targets.target import Target


@dataclass(frozen=True)
class GemmShape:
    """`batch` products of m x k by k x n, each summed over `taps` as well.

    `group` is the run of K over which all scales and zero points hold; 0 if over all.
    """

    problem: ContractionProblem
    batch: int
    m: int
    n: int
    k: int
    taps: int = 1
    scale_group: int = 0
    zero_group: int = 0
    a_along_k: bool = True
    b_along_k: bool = False
    is_flat: bool = False
    """Whether the rows are a convolution's windows, copied one by one."""
    evenly_spaced: bool = True
    """Whether one stride leads from each row of A to the next, and none of them has padding."""
    interleaved: bool = False
    """Whether each row lies beside the same row of the other products, as groups' channels do."""

    @property
    def group(self) -> int:
        # What changes at every step is applied to the operands instead of the sums.
        return gcd(*(run for run in (self.scale_group, self.zero_group) if run != 1))

    def mmas(self, target: Target) -> list[Mma]:
        """The instructions that give the declared result, the fastest first."""
        p = self.problem
        groups = self.scale_group, self.zero_group
        return mmas_for(target, p.src.type, p.wei.type, p.attributes.fpmath, *groups)


@singledispatch
def gemm_shape(problem: ContractionProblem) -> GemmShape:
    raise UnsupportedError(f"{problem.driver} is not a contraction")


def runs(problem: ContractionProblem, axes: dict[str, list[int]]) -> dict[str, int]:
    """Over how many steps the scales, and the zero points, of the summed `axes` stay the same."""

    def run(kind: str) -> int:
        lengths = [
            problem.inputs[name].shape[axis] // spec.shape[axis]
            for name, summed in axes.items()
            if (spec := problem.inputs.get(f"{name}_{kind}"))
            for axis in summed
            if spec.shape[axis] > 1
        ]
        return 1 if lengths and len(axes["src"]) > 1 else gcd(*lengths)

    return {"scale_group": run("scales"), "zero_group": run("zero_points")}


def n_varies(problem: Problem) -> bool:
    """Whether the number of columns is known only at run time."""
    is_product = problem.driver in ("matmul", "brgemm")
    return is_product and bool(ranges_in(problem.outputs["dst"].shape[-1:]))


def k_varies(problem: Problem) -> bool:
    """Whether the length of the sum is known only at run time."""
    src = problem.inputs["src"].shape
    summed = {"matmul": src[-1:], "brgemm": src[-1:], "ip": src[1:]}
    return bool(ranges_in(summed.get(problem.driver, ())))


def refuse_varying(ranged: Problem, shape: GemmShape) -> None:
    """Refuse the sizes for which code that suits this `shape` would not always be right."""
    if isinstance(ranged, Convolution) and not shape.is_flat:
        if max(map(widest, ranged.padding)) > 0:
            raise UnsupportedError("a pointwise convolution cannot have padding at only some sizes")
    elif k_varies(ranged):
        for name, spec in ranged.inputs.items():
            operand, _, kind = name.partition("_")
            along = {"src": spec.shape[-1:], "wei": spec.shape[-2:-1]}.get(operand, ())
            along = spec.shape[1:] if along and ranged.driver == "ip" else along
            if kind and (prod(along) != 1 or kind == REDUCTIONS.field):
                raise UnsupportedError(f"{name} goes by groups of K, which must then be fixed")


@gemm_shape.register
def _(problem: Matmul) -> GemmShape:
    src, wei = problem.src, problem.wei
    *batch, rows, columns = problem.dst.shape
    groups = runs(problem, {"src": [-1], "wei": [-2]})
    # Batches that share their weights are just more rows.
    shared = prod(size for size, own in zip(batch, wei.shape, strict=False) if own == 1)
    return GemmShape(
        problem,
        batch=prod(batch) // (shared or 1),
        m=rows * shared,
        n=columns,
        k=src.shape[-1],
        scale_group=groups["scale_group"],
        zero_group=groups["zero_group"],
        a_along_k=src.layout.strides[-1] == 1 and not src.layout.blocks,
        b_along_k=wei.layout.strides[-2] == 1 < wei.layout.strides[-1],
    )


@gemm_shape.register
def _(problem: InnerProduct) -> GemmShape:
    features = list(range(1, len(problem.src.shape)))
    groups = runs(problem, {"src": features, "wei": features})
    return GemmShape(
        problem,
        batch=1,
        m=problem.dst.shape[0],
        n=problem.dst.shape[1],
        k=prod(problem.src.shape[1:]),
        scale_group=groups["scale_group"],
        zero_group=groups["zero_group"],
        a_along_k=problem.src.order[0] == 0 and not problem.src.layout.blocks,
        b_along_k=problem.wei.order[0] == 0,
    )


@gemm_shape.register
def _(problem: BatchReduceGemm) -> GemmShape:
    blocks, _, k = problem.src.shape
    groups = runs(problem, {"src": [0, 2], "wei": [0, 1]})
    return GemmShape(
        problem,
        batch=1,
        m=problem.dst.shape[0],
        n=problem.dst.shape[1],
        k=k,
        taps=blocks,
        scale_group=groups["scale_group"],
        zero_group=groups["zero_group"],
        a_along_k=problem.src.layout.strides[2] == 1 and not problem.src.layout.blocks,
        b_along_k=problem.wei.layout.strides[1] == 1 < problem.wei.layout.strides[2],
    )
