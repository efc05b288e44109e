"""The spaces of the CPU schedules, in order of preference for an untuned kernel."""

from tilewright.spaces.space import Space

SPACES: tuple[type[Space], ...] = ()
