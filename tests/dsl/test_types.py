"""What mypy refuses, by the stubs of TVM and by the plugin that types configs."""

import ast
import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
STUBS = ROOT / "stubs"

PROGRAM = """
from collections.abc import Iterable
from tilewright.dsl.expr import Expr, Stmt, Tensor, Var, cast, sequence, substitute
from tilewright.runtime.config import Config
from tilewright.schedules.space import Space, knob

def expressions(value: Expr, tensor: Tensor, statement: Stmt, var: Var) -> None:
    cast(tensor(var + 1) * 2.0, "float32")
    sequence(substitute(statement, {var: value}))
    cast(tensor, "float32")  # error
    cast(statement, "float32")  # error
    sequence(value)  # error
    substitute(value, {value: var})  # error
    value.indices  # error

class Tiles(Space):
    @knob
    def rows(self, c: Config) -> Iterable[int]:
        return [1, 2]

    @knob
    def order(self, c: Config) -> Iterable[str]:
        return ["rows"] * c.rows * c.row  # error

def plan(c: Config) -> None:
    range(c.rows), c.order.upper()
    range(c.order)  # error
    c.rows == "all"  # error
    c.columns  # error
    c.default  # error
"""


def test_mypy_refuses_the_marked_lines_and_no_others(tmp_path):
    # An editable install hides the package from mypy, so it is laid out here.
    (tmp_path / "tilewright").mkdir()
    for folder in ("dsl", "problems", "runtime", "schedules", "targets"):
        (tmp_path / "tilewright" / folder).symlink_to(ROOT / folder)
    (tmp_path / "stubs").symlink_to(STUBS)
    (tmp_path / "program.py").write_text(PROGRAM)
    options = ["--config-file", ROOT / "pyproject.toml", "--follow-imports", "silent"]
    command = [Path(sys.executable), "-P", "-m", "mypy", *options, "program.py"]
    output = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    refused = {int(line) for line in re.findall(r"program.py:(\d+): error", output.stdout)}
    marked = {n for n, line in enumerate(PROGRAM.split("\n"), 1) if line.endswith("# error")}
    assert refused == marked, output.stdout + output.stderr


@pytest.mark.parametrize("stub", sorted(str(p.relative_to(STUBS)) for p in STUBS.rglob("*.pyi")))
def test_tvm_has_every_class_and_function_of_the_stubs(stub):
    name = stub.removesuffix(".pyi").removesuffix("/__init__").replace("/", ".")
    nodes = ast.parse((STUBS / stub).read_text()).body
    named = (n for n in nodes if isinstance(n, ast.ClassDef | ast.FunctionDef))
    stubbed = {n.name for n in named if not n.decorator_list} - {"__getattr__"}
    assert {each for each in stubbed if not hasattr(import_module(name), each)} == set()
