"""The language in which operators, schedules and intrinsics are written. It imports TVM."""

from tilewright.dsl import lang as _steps
from tilewright.dsl.lang import *  # noqa: F403
from tilewright.frontends.custom.operator import operator
from tilewright.schedules.space import knob
from tilewright.schedules.written import Schedule

__all__ = ["Schedule", "knob", "operator"]
__all__ += _steps.__all__
