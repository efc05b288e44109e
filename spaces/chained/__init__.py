"""The spaces of schedules that call other kernels, and so serve every target."""

from tilewright.spaces.chained.attention_gradient import AttentionGradient
from tilewright.spaces.chained.network import Sequence
from tilewright.spaces.chained.recurrence import Recurrence
from tilewright.spaces.space import Space

SPACES: tuple[type[Space], ...] = (Sequence, Recurrence, AttentionGradient)
