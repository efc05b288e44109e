"""What runs on a serving machine. Imports neither TVM nor XGBoost.

`load` and `query` arrive on first use: a bundle loads in less time than SQLite takes to import.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tilewright.deploy.loader import load
    from tilewright.deploy.lookup import Match, query

__all__ = ["Match", "load", "query"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{'loader' if name == 'load' else 'lookup'}"), name)
