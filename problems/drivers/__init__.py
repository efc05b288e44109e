"""One module for each benchdnn driver. A new driver is a `Primitive`, listed in DRIVERS."""

from collections.abc import Mapping
from typing import Protocol

from tilewright.problems.drivers.binary import Binary
from tilewright.problems.drivers.brgemm import BatchReduceGemm
from tilewright.problems.drivers.concat import Concat
from tilewright.problems.drivers.conv import Convolution, Deconvolution
from tilewright.problems.drivers.dynamic_quantize import DynamicQuantize
from tilewright.problems.drivers.eltwise import Eltwise
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.drivers.lrn import LocalResponseNormalization
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.drivers.normalization import (
    BatchNormalization,
    GroupNormalization,
    LayerNormalization,
)
from tilewright.problems.drivers.pointwise import Pointwise
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.prelu import PRelu
from tilewright.problems.drivers.reduction import Reduction
from tilewright.problems.drivers.reorder import Reorder
from tilewright.problems.drivers.resampling import Resampling
from tilewright.problems.drivers.rnn import Recurrent
from tilewright.problems.drivers.sdpa import AttentionProblem
from tilewright.problems.drivers.shuffle import Shuffle
from tilewright.problems.drivers.softmax import Softmax
from tilewright.problems.drivers.sum import Sum
from tilewright.problems.options import Options
from tilewright.problems.primitive import Primitive
from tilewright.problems.problem import Problem

_CLASSES: tuple[type[Primitive], ...] = (
    *(Matmul, InnerProduct, BatchReduceGemm, Convolution, Deconvolution, AttentionProblem),
    *(Eltwise, Binary, PRelu, Sum, Concat, Reorder, Shuffle, Pooling, Resampling, Reduction),
    *(Softmax, LayerNormalization, GroupNormalization, BatchNormalization),
    *(LocalResponseNormalization, Recurrent, Pointwise, DynamicQuantize),
)


class Driver(Protocol):
    """A user's operator."""

    @property
    def defaults(self) -> Mapping[str, str]: ...

    def build(self, options: Options, descriptor: str, name: str = "") -> Problem: ...


DRIVERS: dict[str, type[Primitive] | Driver] = {each.driver: each for each in _CLASSES}

# oneDNN has these too. Their problems are reported as unsupported, not as mistakes.
OTHER_DRIVERS = ("zeropad", "graph")
