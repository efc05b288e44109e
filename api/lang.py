"""The language in which operators, schedules and intrinsics are written. It imports TVM."""

from tilewright.dsl.lang import *  # noqa: F403
from tilewright.frontends.custom.gradients import gradient as gradient
from tilewright.frontends.custom.nests import loop_nest as loop_nest
from tilewright.frontends.custom.operator import operator as operator
from tilewright.schedules.space import knob as knob
from tilewright.schedules.written import Schedule as Schedule
