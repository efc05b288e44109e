"""The axes along which a problem falls into smaller problems of its own kind.

As in `einsum`, a letter names each dimension of each tensor, and `_` stands for one that is never
cut. An output can be cut along its own letters, unless they are `coupled`.
"""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from string import ascii_uppercase
from typing import Any

from tilewright.problems.drivers.conv import Convolution
from tilewright.problems.drivers.pool import Pooling
from tilewright.problems.drivers.window import extent

_ELEMENTWISE = ("eltwise", "binary", "sum", "prelu", "reorder", "reduction")
_WINOGRAD_REACH = 8
_RECURRENT = {"attention": "_n", "states": "___n", "workspace": "____n"} | {
    f"{side}{part}": letters
    for side in ("src", "dst")
    for part, letters in (("", "_n"), ("_layer", "_n"), ("_iter", "__n"), ("_iter_c", "__n"))
}


@dataclass(frozen=True)
class CutAxes:
    """`letters` are by tensor, and the `others` serve for all that are not named there.

    Along a window, a unit is `strides[letter]` elements of src and of dst, and a result depends
    on `halos[letter]` units to either side. The letters of a `row` are cut only as a last resort,
    as its totals then take passes of their own.
    """

    letters: Mapping[str, str] = field(default_factory=dict)
    others: str = ""
    coupled: str = ""
    row: str = ""
    strides: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    halos: Mapping[str, int] = field(default_factory=dict)

    def of(self, name: str) -> str:
        return self.letters.get(name, self.letters.get(role(name), self.others))


def role(name: str) -> str:
    """The tensor whose dimensions an argument has."""
    name = re.sub("^diff_|_(scales|zero_points|precomputed_reductions)$", "", name)
    if name.startswith(("post_op", "dropout_mask")):
        return "dst"
    return "wei" if name == "gate" else name


def axes_of(p: Any) -> CutAxes:
    """Those of a forward primitive, which are those of its gradients too."""
    if not hasattr(p, "dst"):
        return CutAxes()
    every = ascii_uppercase[: len(p.dst.shape)]
    match p.driver:
        case driver if driver in _ELEMENTWISE:
            return CutAxes(others=every)
        case "softmax":
            return CutAxes(others=every, row=every[p.axis])
        case "dynamic_quantize":
            return CutAxes(others="".join("_" if d in p.axes else c for d, c in enumerate(every)))
        case "shuffle" | "concat":
            return CutAxes(others=every, coupled=every[p.axis])
        case "lnorm":
            return CutAxes(dict.fromkeys(("scale", "shift"), every[-1]), every, row=every[-1])
        case "gnorm":
            row = every[2 if p.groups > 1 else 1 :]
            return CutAxes(dict.fromkeys(("scale", "shift"), "B"), every, row=row)
        case "bnorm":
            by_channel = dict.fromkeys(("scale", "shift", "mean", "variance"), "B")
            return CutAxes(by_channel, every, row="" if "G" in p.flags else every.replace("B", ""))
        case "lrn":
            return CutAxes(
                others=every, halos=dict.fromkeys("B" if p.alg == "across" else every[2:], p.size)
            )
        case "resampling":
            return CutAxes(others=every, halos=dict.fromkeys(every[2:], 2))
        case "pool":
            return _windowed(p, dict.fromkeys(("src", "dst"), every))
        case "conv" | "deconv":
            return _convolution(p, every[2:])
        case "matmul":
            ends = {"src": "m_", "wei": "_n", "dst": "mn", "bia": "mn"}
            return CutAxes({name: every[:-2] + end for name, end in ends.items()})
        case "ip":
            return CutAxes({"src": "mijkl", "wei": "nijkl", "dst": "mn", "bia": "n"})
        case "brgemm":
            return CutAxes({"src": "_m", "wei": "__n", "dst": "mn", "bia": "mn"})
        case "grouped":
            return CutAxes({"src": "m", "wei": "__n", "dst": "mn", "bia": "_n"})
        case "sdpa" if not (p.attributes.dropout or p.by_sequence):
            letters = dict.fromkeys(("src", "query", "mask", "dst"), "bhq")
            letters |= dict.fromkeys(("key", "value"), "bh")
            return CutAxes(letters, coupled="q" * p.mask.startswith("causal"))
        case "rnn" if p.prop != "bwd_dw":
            return CutAxes(_RECURRENT)
    return CutAxes()


def _convolution(p: Convolution, pixels: str) -> CutAxes:
    if p.depthwise:
        weights = f"post_op{p.depthwise[0]}"
        own = dict.fromkeys((weights, f"{weights}_bias", f"{weights}_scales"), "")
        return CutAxes({"src": "n", "dst": "n", **own})
    if p.groups > 1:
        return _windowed(p, {"src": f"ng{pixels}", "dst": f"ng{pixels}", "wei": "g", "bia": "g"})
    wei = "_oi" if p.has_group_dimension else "oi"
    return _windowed(p, {"src": f"ni{pixels}", "dst": f"no{pixels}", "wei": wei, "bia": "o"})


def _windowed(p: Convolution | Pooling, letters: Mapping[str, str]) -> CutAxes:
    strides, halos = {}, {}
    windows = zip(letters["dst"][2:], p.kernel, p.dilations, p.strides, p.padding, strict=True)
    for letter, kernel, dilation, stride, (left, _) in windows:
        strides[letter] = (1, stride) if p.driver == "deconv" else (stride, 1)
        halos[letter] = -(-max(extent(kernel, dilation), left) // stride)
        halos[letter] += _WINOGRAD_REACH * getattr(p, "may_use_winograd", False)
    return CutAxes(letters, strides=strides, halos=halos)
