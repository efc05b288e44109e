"""A user's operator that no faster schedule takes runs on the general one."""

from tilewright.schedules.gpu.general.schedule import plan as plan
