"""Types `c.rows` by the knob `rows` of its space: set `plugins = ["tilewright.mypy_plugin"]`.

In a method of a space, a config is that space's. Elsewhere it belongs to the spaces that stand in
the same file or in the `space.py` beside it, and failing those, to the ones that they import.
An abstract space may also read knobs that only its subclasses have.
"""

from collections.abc import Callable, Iterator
from functools import partial

from mypy.checker import TypeChecker
from mypy.errorcodes import NAME_DEFINED
from mypy.nodes import Decorator, TypeInfo
from mypy.plugin import AttributeContext, Plugin
from mypy.types import Instance, Type, get_proper_type

_CONFIG = "tilewright.runtime.config.Config"
_SPACE = "tilewright.schedules.space.Space"
_KNOB = "tilewright.schedules.space.Knob"
_DELEGATING = "tilewright.schedules.space.DelegatingSpace"


class _Knobs(Plugin):
    def get_attribute_hook(self, fullname: str) -> Callable[[AttributeContext], Type] | None:
        owner, _, name = fullname.rpartition(".")
        is_knob = owner == _CONFIG and not name.startswith("_")
        return partial(_type_of, name) if is_knob else None


def _type_of(name: str, context: AttributeContext) -> Type:
    checker = context.api
    assert isinstance(checker, TypeChecker)
    if name == "schedule":
        return checker.named_type("builtins.str")
    spaces = list(_spaces(checker))
    for space in spaces:
        method = getattr(space.get(name), "node", None)
        if isinstance(method, Decorator) and _is_knob(method):
            values = get_proper_type(method.var.type or getattr(method.func.type, "ret_type", None))
            return values.args[0] if isinstance(values, Instance) else context.default_attr_type
    if spaces and not (spaces[0].is_abstract and spaces[0] is checker.scope.enclosing_class()):
        message = f'{spaces[0].name} has no knob named "{name}"'
        checker.fail(message, context.context, code=NAME_DEFINED)
    return context.default_attr_type


def _is_knob(method: Decorator) -> bool:
    """One from mypy's cache has only its type, and one that is not yet checked has none."""
    names = [getattr(each, "name", "") for each in method.original_decorators]
    return str(method.var.type).startswith(_KNOB) or "knob" in names or "packing_knob" in names


def _spaces(checker: TypeChecker) -> Iterator[TypeInfo]:
    inside = checker.scope.enclosing_class()
    if inside and inside.has_base(_SPACE):
        yield inside
        if "knobs" not in inside.names and not inside.has_base(_DELEGATING):
            return
    beside = checker.modules.get(checker.tree.fullname.rpartition(".")[0] + ".space")
    for module in filter(None, (beside, checker.tree)):
        found = [s.node for s in module.names.values() if isinstance(s.node, TypeInfo)]
        found.sort(key=lambda kind: kind.module_name != module.fullname)
        yield from (kind for kind in found if kind.has_base(_SPACE))


def plugin(version: str) -> type[Plugin]:
    return _Knobs
