"""The spaces of the CUDA schedules, in order of preference for an untuned kernel."""

from tilewright.spaces.cuda.attention import Attention
from tilewright.spaces.cuda.gemm import Gemm
from tilewright.spaces.cuda.general import General
from tilewright.spaces.cuda.mixed import Mixed
from tilewright.spaces.cuda.rows import Rows
from tilewright.spaces.cuda.tiled import Tiled
from tilewright.spaces.space import Space

SPACES: tuple[type[Space], ...] = (Gemm, Mixed, Attention, Rows, Tiled, General)
