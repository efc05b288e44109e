"""One module for each benchdnn driver. A new driver is a `Primitive`, listed in DRIVERS."""

from tilewright.problems.drivers.eltwise import Eltwise
from tilewright.problems.drivers.ip import InnerProduct
from tilewright.problems.drivers.matmul import Matmul
from tilewright.problems.primitive import Primitive

_CLASSES: tuple[type[Primitive], ...] = (Matmul, InnerProduct, Eltwise)

DRIVERS = {each.driver: each for each in _CLASSES}

# oneDNN has these too. Their problems are reported as unsupported, not as mistakes.
OTHER_DRIVERS = tuple(
    "conv deconv pool reorder softmax lnorm gnorm bnorm binary reduction sdpa prelu resampling "
    "concat sum shuffle lrn brgemm rnn zeropad graph".split()
)
