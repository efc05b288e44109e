"""Hashes of generated code, which prove that a change to the compiler changes no kernel.

    python -m support.code_hashes [--update] [--only REGEX] [--add TARGET PROBLEM]

Run it in tests/. It builds every pair of a problem and a config in code_hashes.jsonl, and lists
those whose code differs. `--update` stores new hashes, but only under a raised version of their
schedule. The machines are generic, so every host gives the same hashes.
"""

import argparse
import hashlib
import json
import os
import re
import runpy
import struct
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path
from unittest import mock

from support import line_operators  # noqa: F401
from support.graphs import gated_mlp
from tilewright.dsl.compose.composite import CompositeKernel
from tilewright.dsl.cuda import nvcc
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.runtime.config import Config
from tilewright.schedules import compiler
from tilewright.schedules.registry import for_target, space_of, spaces_for
from tilewright.targets import host
from tilewright.targets.backend import backend_of
from tilewright.targets.machine import Machine
from tilewright.targets.target import CPU_TARGETS

STORED = Path(__file__).with_suffix(".jsonl")
_OPERATORS = Path(__file__).parents[2] / "examples" / "operators.py"
_DECLARED = re.compile(r"[\w*>] +(?:__restrict__ )?([A-Za-z_]\w*) *[=\[;,)]")
_SHF_ALLOC = 2


def stored():
    return [json.loads(line) for line in STORED.read_text().splitlines()]


def machine_of(target):
    if target in CPU_TARGETS:
        return Machine(f"generic {target}", CPU_TARGETS[target], 4)
    with (
        mock.patch("tilewright.targets.cuda.driver.refusal", return_value="none is wanted"),
        mock.patch("tilewright.targets.opencl.driver.devices", side_effect=UnsupportedError),
    ):
        return host.resolve(target, runnable=False)


def problem_of(text, target):
    _define_operators()
    return for_target(gated_mlp()[0] if text == "graph mlp" else parse(text), target)


def rebuilt(pair):
    """The pair with today's hash and version. A config that is no longer legal has moved."""
    machine, problem = machine_of(pair["target"]), problem_of(pair["problem"], pair["target"])
    space = space_of(problem, machine, pair["config"])
    config = space.nearest(pair["config"])
    code = _code(compiler.schedule(problem, machine, config), config, pair["target"])
    digest = hashlib.sha256(code).hexdigest()[:12]
    return pair | {"version": space.version, "hash": digest, "config": dict(config)}


def schedule_of(pair):
    return f"{backend_of(pair['target']).name}.{pair['config']['schedule']}"


@cache
def _define_operators():
    runpy.run_path(str(_OPERATORS))


def _code(program, config, target):
    """All that decides what runs, without the names of variables."""
    if isinstance(program, CompositeKernel):  # Its kernels have hashes of their own.
        return _renumbered(program.script(), r"_part[0-9a-f]+").encode()
    if target in CPU_TARGETS:
        module = program.compile(Config(config), "kernel")
        return _loaded_sections(module.code) + repr(module.outline()).encode()

    def device(source, _):
        names = "|".join(set(_DECLARED.findall(source)))
        return _renumbered(source, rf"\b(?:{names})\b").encode(), ""

    if target.startswith("opencl"):
        launches = [(grid.blocks, grid.wanted) for grid in getattr(program, "program", program).run]
        return device(program.assembly(), target)[0] + repr(launches).encode()
    with mock.patch.multiple(nvcc, cubin=device, host_object=lambda c, grids: c.encode() + grids):
        module = program.compile(Config(config), "kernel")
    return module.code + repr(module.outline()).encode()


def _renumbered(text, pattern):
    numbers = {}
    return re.sub(pattern, lambda name: f"_{numbers.setdefault(name[0], len(numbers))}", text)


def _loaded_sections(elf):
    """The code and constants of an object file, without its debugging information."""
    (table,), (size, count) = struct.unpack_from("<Q", elf, 40), struct.unpack_from("<2H", elf, 58)
    headers = (struct.unpack_from("<8xQ8x2Q", elf, table + i * size) for i in range(count))
    return b"".join(elf[at : at + n] for flags, at, n in headers if flags & _SHF_ALLOC)


def _label(pair):
    return f"{schedule_of(pair)} {pair['target']} {pair['problem']} # {Config(pair['config'])}"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--update", action="store_true")
    parser.add_argument("--only", default="", metavar="REGEX", help="as in: cpu.gemm amx")
    parser.add_argument("--add", nargs=2, metavar=("TARGET", "PROBLEM"), help="its defaults")
    parser.add_argument("--jobs", type=int)
    given, pairs = parser.parse_args(), stored()
    chosen = [pair for pair in pairs if re.search(given.only, _label(pair))]
    if given.add:
        target, text = given.add
        spaces = spaces_for(problem_of(text, target), machine_of(target))
        chosen = [{"target": target, "problem": text, "config": dict(s.default())} for s in spaces]
        pairs += chosen
    unannounced = 0
    with ProcessPoolExecutor(given.jobs) as pool:
        for old, new in zip(chosen, pool.map(rebuilt, chosen), strict=True):
            if "hash" in old and old != new:
                print("changed:", _label(old), flush=True)
            if old.get("version") == new["version"] and old != new:
                unannounced += 1
            else:
                old |= new
    if given.update or given.add:
        STORED.write_text("".join(json.dumps(p, separators=(",", ":")) + "\n" for p in pairs))
    print(f"{len(chosen)} built, {unannounced} changed under the same version")
    return bool(unannounced)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["TILEWRIGHT_CACHE"]:
        sys.exit(main())
