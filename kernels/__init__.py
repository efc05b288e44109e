"""The primitives as tensor expressions. `reference/` has each once more, in NumPy."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from tilewright.problems.problem import Problem

if TYPE_CHECKING:  # so that importing a reference loads no TVM
    from tilewright.dsl.expr.declaration import Declaration

_SHARED_MODULES = {
    **dict.fromkeys(("bnorm", "gnorm", "lnorm"), "normalization"),
    **{f"backward.{name}": "backward.normalization" for name in ("bnorm", "gnorm", "lnorm")},
    "backward.deconv": "backward.conv",
}


def module_of(problem: Problem) -> ModuleType:
    """The module with a problem's `declare`. Most are named after their driver."""
    return import_module(f"{__name__}.{_SHARED_MODULES.get(problem.driver, problem.driver)}")


def declare(problem: Problem) -> "Declaration":
    declaration: Declaration = module_of(problem).declare(problem)
    return declaration
