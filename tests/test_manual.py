"""The manual's commands and snippets run, and its links lead somewhere.

A page's Python blocks share their names. A comment `<!-- needs ... -->` before a block excuses it.
"""

import os
import re
import runpy
import shutil
import subprocess
import sys
from importlib import util
from pathlib import Path

import pytest

TOP = Path(__file__).parents[1]
PAGES = [TOP / "README.md", *sorted((TOP / "docs").glob("*.md"))]
SLOW = "attention-variants", "operators", "python", "pytorch", "training", "tuning"
BLOCK = re.compile(r"(<!-- needs [^>]*-->\n)?```(\w+)\n(.*?)```", re.DOTALL)
LOG = (
    "onednn_verbose,v1,primitive,exec,cpu,eltwise,jit,forward_inference,"
    "data:f32::blocked:ab::f0,,alg:eltwise_relu,8x8,0.1\n"
)


def blocks(page, language):
    found = BLOCK.findall(page.read_text())
    return [text for excuse, kind, text in found if kind == language and not excuse]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [line for line in lines if line.startswith("tilewright ")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Shared by all pages, so that what one has tuned the next need not."""
    folder = tmp_path_factory.mktemp("manual")
    (folder / "model.log").write_text(LOG)
    (folder / "shapes.txt").write_text("3x5:5x7\n")
    (folder / "logs").mkdir()
    shutil.copytree(TOP / "examples", folder / "examples")
    return folder


def run(command, folder):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command, cwd=folder, env=os.environ | {"PATH": path}, capture_output=True, text=True
    )
    assert done.returncode == 0, f"{command}\n{done.stdout}{done.stderr}"


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.stem, marks=[pytest.mark.slow] * (page.stem in SLOW))
        for page in PAGES
        if commands(page) or blocks(page, "python")
    ],
)
def test_a_page_runs(page, folder):
    program = "".join(blocks(page, "python"))
    if "import torch" in program and not util.find_spec("torch"):
        pytest.skip("it needs PyTorch")
    if not (folder / "tuning.db").exists():
        run(["tilewright", "tune", "--trials", "1", "model.log"], folder)
    if program:
        (folder / f"page_{page.stem}.py").write_text(program)
        run([sys.executable, f"page_{page.stem}.py"], folder)
    run(["sh", "-ec", "\n".join(commands(page))], folder)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        text = (page.parent / file if file else page).read_text()
        titles = re.findall(r"^#+ (.*)", text, re.MULTILINE)
        assert not anchor or anchor in [title.lower().replace(" ", "-") for title in titles], file


def test_the_support_table_is_current():
    page = runpy.run_path(TOP / "docs" / "support.py")["page"]()
    assert (TOP / "docs" / "support.md").read_text() == page
