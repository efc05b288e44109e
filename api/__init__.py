"""Tilewright: declare, schedule, tune and export deep-learning primitives.

Names load on first use, so that importing this package never imports TVM or XGBoost.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.compiler import compile as compile
    from tilewright.constructors import attention as attention
    from tilewright.constructors import conv as conv
    from tilewright.constructors import layer_norm as layer_norm
    from tilewright.constructors import linear as linear
    from tilewright.constructors import matmul as matmul
    from tilewright.constructors import rms_norm as rms_norm
    from tilewright.constructors import softmax as softmax
    from tilewright.deploy.layers import explain as explain
    from tilewright.exporter.bundle import export as export
    from tilewright.frontends.graph.builder import Graph as Graph
    from tilewright.frontends.model.load import model as model
    from tilewright.problems.errors import InputError as InputError
    from tilewright.problems.errors import TilewrightError as TilewrightError
    from tilewright.problems.errors import UnsupportedError as UnsupportedError
    from tilewright.problems.parser import parse
    from tilewright.problems.ranges import row_range as row_range
    from tilewright.problems.sizes import Size as Size
    from tilewright.profiler import profile as profile
    from tilewright.quantization import quantize as quantize
    from tilewright.tuner.tune import tune as tune

    problem = parse

# Each public name, and where it is: a module, with the name there if it differs.
_HOMES = {
    "Graph": "frontends.graph.builder",
    "InputError": "problems.errors",
    "Size": "problems.sizes",
    "TilewrightError": "problems.errors",
    "UnsupportedError": "problems.errors",
    "attention": "constructors",
    "compile": "compiler",
    "conv": "constructors",
    "explain": "deploy.layers",
    "export": "exporter.bundle",
    "layer_norm": "constructors",
    "linear": "constructors",
    "matmul": "constructors",
    "model": "frontends.model.load",
    "problem": "problems.parser:parse",
    "profile": "profiler",
    "quantize": "quantization",
    "rms_norm": "constructors",
    "row_range": "problems.ranges",
    "softmax": "constructors",
    "tune": "tuner.tune",
}

__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in ("deploy", "lang", "pytorch"):
        return import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module, _, other = _HOMES[name].partition(":")
    globals()[name] = value = getattr(import_module(f"{__name__}.{module}"), other or name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
