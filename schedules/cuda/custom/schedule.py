"""A user's operator, on the general schedule."""

from tilewright.schedules.cuda.general.schedule import plan as plan
