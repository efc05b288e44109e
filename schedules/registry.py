"""Every built-in schedule, and which of them take a problem."""

from collections.abc import Mapping

from tilewright.problems.custom import Custom
from tilewright.problems.errors import UnsupportedError
from tilewright.problems.integer_sums import refuse_overflow
from tilewright.problems.mirrors import mirror
from tilewright.problems.network import Network
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config, Value
from tilewright.schedules import stock
from tilewright.schedules.composite.attention_gradient.space import AttentionGradientSpace
from tilewright.schedules.composite.models import model_of
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.composite.range.space import RangeSpace
from tilewright.schedules.composite.recurrence.space import RecurrenceSpace
from tilewright.schedules.cpu.attention.space import AttentionSpace
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.schedules.cpu.depthwise.space import DepthwiseSpace
from tilewright.schedules.cpu.depthwise_gradient.space import DepthwiseGradientSpace
from tilewright.schedules.cpu.direct_gradient.space import DirectGradientSpace
from tilewright.schedules.cpu.elementwise.space import ElementwiseSpace
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.gradient_passes.space import GradientPassesSpace
from tilewright.schedules.cpu.gradient_rows.space import GradientRowsSpace
from tilewright.schedules.cpu.im2col.space import Im2colSpace
from tilewright.schedules.cpu.lengthwise.space import LengthwiseSpace
from tilewright.schedules.cpu.lines.space import LinesSpace
from tilewright.schedules.cpu.merged.space import MergedSpace
from tilewright.schedules.cpu.overlap_add.space import OverlapAddSpace
from tilewright.schedules.cpu.rows.space import RowsSpace
from tilewright.schedules.cpu.separable.space import SeparableSpace
from tilewright.schedules.cpu.sparse.space import SparseSpace
from tilewright.schedules.cpu.split_gemm.space import SplitGemmSpace
from tilewright.schedules.cpu.swapped.space import SwappedSpace
from tilewright.schedules.cpu.weight_gradient.space import WeightGradientSpace
from tilewright.schedules.cpu.window.space import WindowSpace
from tilewright.schedules.cpu.winograd.space import WinogradSpace
from tilewright.schedules.cpu.wrapped.space import WrappedSpace
from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.schedules.cuda.attention_backward.space import AttentionBackwardSpace
from tilewright.schedules.cuda.attention_fp8.space import AttentionFp8Space
from tilewright.schedules.cuda.attention_mma.space import AttentionMmaSpace
from tilewright.schedules.cuda.gemm.space import CudaGemmSpace
from tilewright.schedules.cuda.mixed.space import MixedSpace
from tilewright.schedules.cuda.multistage.space import MultistageSpace
from tilewright.schedules.gpu.columns.space import ColumnsSpace
from tilewright.schedules.gpu.depthwise.space import GpuDepthwiseSpace
from tilewright.schedules.gpu.depthwise_gradient.space import GpuDepthwiseGradientSpace
from tilewright.schedules.gpu.general.space import GeneralSpace
from tilewright.schedules.gpu.gradient_rows.space import GpuGradientRowsSpace
from tilewright.schedules.gpu.lines.space import GpuLinesSpace
from tilewright.schedules.gpu.online.space import OnlineSpace
from tilewright.schedules.gpu.rows.space import GpuRowsSpace
from tilewright.schedules.gpu.tiled.space import TiledSpace
from tilewright.schedules.gpu.transpose.space import TransposeSpace
from tilewright.schedules.opencl.flash.space import FlashSpace
from tilewright.schedules.opencl.gemm.space import XeGemmSpace
from tilewright.schedules.space import Space
from tilewright.targets.backend import CPU, CUDA, OPENCL, backend_of
from tilewright.targets.machine import Machine

_COMPOSITE = (NetworkSpace, RecurrenceSpace, AttentionGradientSpace)
_PORTABLE = (
    GpuRowsSpace,
    GpuGradientRowsSpace,
    ColumnsSpace,
    TransposeSpace,
    TiledSpace,
    GpuDepthwiseSpace,
    GpuDepthwiseGradientSpace,
    GpuLinesSpace,
    OnlineSpace,
    GeneralSpace,
    *_COMPOSITE,
)

SPACES: dict[str, tuple[type[Space], ...]] = {
    CPU.name: (
        WindowSpace,
        AttentionSpace,
        WinogradSpace,
        ConvSpace,
        GemmSpace,
        DepthwiseSpace,
        MergedSpace,
        SeparableSpace,
        SwappedSpace,
        LengthwiseSpace,
        SplitGemmSpace,
        Im2colSpace,
        OverlapAddSpace,
        WrappedSpace,
        RowsSpace,
        ElementwiseSpace,
        LinesSpace,
        SparseSpace,
        WeightGradientSpace,
        DepthwiseGradientSpace,
        DirectGradientSpace,
        GradientRowsSpace,
        GradientPassesSpace,
        *_COMPOSITE,
    ),
    CUDA.name: (
        CudaGemmSpace,
        MixedSpace,
        MultistageSpace,
        CudaAttentionSpace,
        AttentionFp8Space,
        AttentionMmaSpace,
        AttentionBackwardSpace,
        *_PORTABLE,
    ),
    OPENCL.name: (XeGemmSpace, FlashSpace, *_PORTABLE),
}
"""For each back end, in order of preference for an untuned kernel."""


def for_target(problem: Problem, target: object) -> Problem:
    """The problem that kernels and records of a target, or of one by that name, are for."""
    adapt = backend_of(target).adapt
    return adapt(problem) if adapt else problem


def spaces_for(problem: Problem, machine: Machine) -> list[Space]:
    """The space of every schedule that takes the problem. The first gives the default config.

    A problem that has a mirror or a model has the spaces of that.
    """
    if problem.ranges and not problem.is_part and not isinstance(problem, Network):
        return [RangeSpace(problem, machine, spaces_for)]
    if isinstance(problem, Custom):
        kind = stock.kind_for(problem, machine)
        # An author's schedule sees the sizes themselves, so it cannot mistake one for a number.
        if kind in problem.operator.written.values():
            return [kind(problem, machine)]
        own = _space(kind, problem, machine)
        if stock.borrows(problem, machine):
            return stock.borrowed(problem, own, lambda like: spaces_for(like, machine))
        if problem.in_lines:
            on_device = machine.target.backend.on_device
            lines = _space(GpuLinesSpace if on_device else LinesSpace, problem, machine)
            return [stock.following_intrinsics(lines, problem), own]
        return [own]
    refuse_overflow(problem.at({name: each.high for name, each in problem.ranges.items()}))
    if (
        "gate" in problem.inputs
        and problem.driver in ("matmul", "grouped")
        and not machine.target.backend.on_device
    ):
        raise UnsupportedError(
            f"the gate post-op needs a GPU; on {machine.target}, use two matmuls"
        )
    if found := mirror(problem):
        problem = found.problem
    problem = model_of(problem, machine) or problem
    spaces, reasons = [], []
    for kind in SPACES[machine.target.backend.name]:
        if problem.driver in kind.drivers:
            try:
                spaces.append(_space(kind, problem, machine))
            except UnsupportedError as reason:
                reasons.append(str(reason))
    if not spaces:
        why = "; ".join(dict.fromkeys(reasons))
        raise UnsupportedError(why or f"no schedule for {problem.driver} on {machine.target}")
    spaces = [each for each in spaces if not any(s.name in each.rivals for s in spaces)]
    return sorted(spaces, key=lambda space: not space.leads())


def _space(kind: type[Space], problem: Problem, machine: Machine) -> Space:
    if not problem.is_part:
        return kind(problem, machine)
    space = kind(problem.at(problem.sample_point), machine)
    space.ranged = problem
    space.admit(problem)
    return space


def steps_version(problem: Problem, machine: Machine, config: Config) -> int:
    """For a cache's key: a user's schedule is known by the steps that it takes now."""
    if isinstance(problem, Network):
        kernels = NetworkSpace(problem, machine).parted(config).items()
        own = [(p, c) for p, c in kernels if isinstance(p, Custom) and p.operator.written]
        return sum(steps_version(p, machine, c or default_config(p, machine)) for p, c in own)
    is_own = isinstance(problem, Custom)
    return space_of(problem, machine, config).version_of(config) if is_own else 0


def spaces_or_none(problem: Problem, machine: Machine) -> list[Space]:
    try:
        return spaces_for(problem, machine)
    except UnsupportedError:
        return []


def default_config(problem: Problem, machine: Machine) -> Config:
    return spaces_for(problem, machine)[0].default()


def space_of(problem: Problem, machine: Machine, config: Mapping[str, Value]) -> Space:
    """The space that a config names."""
    spaces = {space.name: space for space in spaces_for(problem, machine)}
    name = str(config.get("schedule"))
    if name not in spaces:
        raise UnsupportedError(f"schedule {name} does not take {problem}; use {', '.join(spaces)}")
    return spaces[name]
