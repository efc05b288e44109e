"""The spaces of the CUDA schedules, in order of preference for an untuned kernel."""

from tilewright.schedules.cuda.attention.space import CudaAttentionSpace
from tilewright.schedules.cuda.gemm.space import CudaGemmSpace
from tilewright.schedules.cuda.general.space import GeneralSpace
from tilewright.schedules.cuda.mixed.space import MixedSpace
from tilewright.schedules.cuda.rows.space import CudaRowsSpace
from tilewright.schedules.cuda.tiled.space import TiledSpace
from tilewright.schedules.space import Space

SPACES: tuple[type[Space], ...] = (
    CudaGemmSpace,
    MixedSpace,
    CudaAttentionSpace,
    CudaRowsSpace,
    TiledSpace,
    GeneralSpace,
)
