"""The language: all that a schedule may take from the compiler, be it built in or a user's.

`tilewright.lang` is this, and the three names by which users register what they write.
"""

# ruff: noqa: F403
from tilewright.dsl.lang import cuda as cuda
from tilewright.dsl.lang import gpu as gpu
from tilewright.dsl.lang import opencl as opencl
from tilewright.dsl.lang.compose import *
from tilewright.dsl.lang.contraction import *
from tilewright.dsl.lang.expressions import *
from tilewright.dsl.lang.stages import *
from tilewright.dsl.lang.streaming import *
