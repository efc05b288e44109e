"""The spaces of the CPU schedules, in order of preference for an untuned kernel."""

from tilewright.schedules.cpu.attention.space import AttentionSpace
from tilewright.schedules.cpu.conv.space import ConvSpace
from tilewright.schedules.cpu.depthwise.space import DepthwiseSpace
from tilewright.schedules.cpu.depthwise_gradient.space import DepthwiseGradientSpace
from tilewright.schedules.cpu.elementwise.space import ElementwiseSpace
from tilewright.schedules.cpu.gemm.space import GemmSpace
from tilewright.schedules.cpu.gradient_passes.space import GradientPassesSpace
from tilewright.schedules.cpu.gradient_rows.space import GradientRowsSpace
from tilewright.schedules.cpu.lengthwise.space import LengthwiseSpace
from tilewright.schedules.cpu.merged.space import MergedSpace
from tilewright.schedules.cpu.rows.space import RowsSpace
from tilewright.schedules.cpu.separable.space import SeparableSpace
from tilewright.schedules.cpu.sparse.space import SparseSpace
from tilewright.schedules.cpu.split_gemm.space import SplitGemmSpace
from tilewright.schedules.cpu.weight_gradient.space import WeightGradientSpace
from tilewright.schedules.cpu.window.space import WindowSpace
from tilewright.schedules.cpu.winograd.space import WinogradSpace
from tilewright.schedules.space import Space

SPACES: tuple[type[Space], ...] = (
    WindowSpace,
    AttentionSpace,
    WinogradSpace,
    ConvSpace,
    GemmSpace,
    DepthwiseSpace,
    MergedSpace,
    SeparableSpace,
    LengthwiseSpace,
    SplitGemmSpace,
    RowsSpace,
    ElementwiseSpace,
    SparseSpace,
    WeightGradientSpace,
    DepthwiseGradientSpace,
    GradientRowsSpace,
    GradientPassesSpace,
)
