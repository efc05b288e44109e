"""The spaces of schedules that call other kernels, and so serve every target."""

from tilewright.spaces.chained.network import Sequence
from tilewright.spaces.space import Space

SPACES: tuple[type[Space], ...] = (Sequence,)
