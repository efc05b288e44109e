"""The built-in schedules are written in `tilewright.lang`, and the manual explains all of it."""

import ast
import re
import runpy
from pathlib import Path

import pytest

from tilewright import lang
from tilewright.schedules.registry import SPACES

TOP = Path(__file__).parents[2]
COMPILER = ("tilewright.dsl", "tvm", "tvm_ffi")
DEVICES = ("gpu", "cuda", "opencl")
PUBLIC = {
    "tilewright.dsl.lang": lang,
    **{f"tilewright.dsl.lang.{n}": getattr(lang, n) for n in DEVICES},
}
REFERENCE = runpy.run_path(str(TOP / "docs" / "reference.py"))


def private_uses(source):
    """What the source takes from the compiler that `tilewright.lang` does not export."""
    nodes = list(ast.walk(ast.parse(source)))
    taken = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    for node in nodes:
        if isinstance(node, ast.ImportFrom):
            taken += [f"{node.module}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            if owner.removeprefix("lang.") in ("lang", *DEVICES):
                taken.append(
                    f"tilewright.dsl.lang.{owner}.{node.attr}".replace("lang.lang", "lang")
                )
            elif re.match("_[a-z]", node.attr) and owner not in ("self", "cls"):
                yield f"{owner}.{node.attr}"
    exported = {name for part in REFERENCE["exports"]().values() for name in part}
    for name in taken:
        module, _, last = name.rpartition(".")
        is_public = module in PUBLIC and last in exported and hasattr(PUBLIC[module], last)
        if (
            name not in PUBLIC
            and not is_public
            and any(f"{name}.".startswith(f"{c}.") for c in COMPILER)
        ):
            yield name


def test_schedules_take_only_public_names_from_the_compiler():
    files = sorted((TOP / "schedules").rglob("*.py"))
    found = {str(file.relative_to(TOP)): list(private_uses(file.read_text())) for file in files}
    assert len(found) > 50
    assert {file: names for file, names in found.items() if names} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import tvm",
        "from tvm import tirx",
        "from tilewright.dsl import expr",
        "from tilewright.dsl.cpu.plan import Plan",
        "from tilewright.dsl.lang import stages",
        "lang.stages",
        "p._schedule",
    ],
)
def test_a_private_name_is_noticed(source):
    assert list(private_uses(source))


def test_every_step_and_knob_is_explained():
    values = {name: v for part in REFERENCE["exports"]().values() for name, v in part.items()}
    described = {name: v for name, v in values.items() if REFERENCE["is_described"](v)}
    assert [n for n, v in described.items() if (v.__doc__ or f"{n}(").startswith(f"{n}(")] == []
    knobs = [
        (space, name) for spaces in SPACES.values() for space in spaces for name in space.knobs
    ]
    assert [(s.name, name) for s, name in knobs if not REFERENCE["meaning"](s, name)] == []


@pytest.mark.parametrize("file", REFERENCE["PAGES"])
def test_the_reference_is_current(file):
    page = REFERENCE["PAGES"][file]()
    assert (TOP / "docs" / file).read_text() == page, "run `python docs/reference.py`"
