"""The spaces of schedules that call other kernels, and so serve every target."""

from tilewright.schedules.composite.attention_gradient.space import AttentionGradientSpace
from tilewright.schedules.composite.network.space import NetworkSpace
from tilewright.schedules.composite.recurrence.space import RecurrenceSpace
from tilewright.schedules.space import Space

SPACES: tuple[type[Space], ...] = (NetworkSpace, RecurrenceSpace, AttentionGradientSpace)
