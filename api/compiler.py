"""From a problem to a kernel that can be called, through caches that keep TVM out of a restart."""

import json
import os
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib import import_module, util
from pathlib import Path

from tilewright.deploy import cache as disk
from tilewright.deploy.executable import Executable, link
from tilewright.deploy.image import Image
from tilewright.deploy.lookup import query
from tilewright.deploy.portable.kernel import Kernel
from tilewright.deploy.records import COMPILER, FilePath
from tilewright.problems import Problem, parse
from tilewright.problems.errors import InputError
from tilewright.spaces import default_config, for_target, host, space_of
from tilewright.spaces.machine import Machine
from tilewright.spaces.space import Config, Value

_COMPILER_PACKAGES = ("problems", "spaces", "deploy", "dsl", "kernels", "schedules")


def compile(
    problem: Problem | str,
    db: FilePath | None = None,
    target: str = "host",
    threads: int | None = None,
    config: Mapping[str, Value] | None = None,
) -> Kernel:
    """A kernel with this machine's winner in `db`, or else the default config.

    `config` forces one instead. Knobs that it leaves out stay as near their defaults as is legal.
    """
    problem, machine = for_target(parse(problem), target), host.resolve(target, threads)
    if config is not None:
        chosen, match = _completed(problem, machine, config), "given"
    elif db is not None and (found := query(db, problem, machine=machine, strict=True).config):
        chosen, match = found, "exact"
    else:
        chosen, match = default_config(problem, machine), "default"
    image = _linked_image(problem, machine, chosen)
    if machine.target.is_gpu:
        kernel: Kernel = import_module("tilewright.deploy.cuda").CudaKernel(image, match)
        return kernel
    return Executable(image, machine.threads, match, linked=True).kernel


def _completed(problem: Problem, machine: Machine, given: Mapping[str, Value]) -> Config:
    if not isinstance(given, Mapping):
        raise InputError(f"config must map knobs to values, not be a {type(given).__name__}")
    space = space_of(problem, machine, {**default_config(problem, machine), **given})
    if unknown := given.keys() - space.knobs.keys() - {"schedule"}:
        raise InputError(f"{space.name} has no knob {min(unknown)!r}; use {', '.join(space.knobs)}")
    config = space.nearest({**space.default(), **given})
    for name, knob in space.knobs.items():
        if name in given and config[name] != given[name]:
            legal = ", ".join(map(str, knob.values(space, config)))
            raise InputError(f"{name}={given[name]!r} is not legal here; use {legal}")
    return config


@lru_cache(maxsize=256)
def _linked_image(problem: Problem, machine: Machine, config: Config) -> Image:
    sizes = machine.threads, machine.l1, machine.l2, machine.l3
    key = repr((problem.text, machine.model, machine.target.name, sizes, config, _compiler_stamp()))
    if stored := disk.read(key):
        outline, _, code = stored.partition(b"\n")
        return Image.restore(problem, machine.target, config, code, json.loads(outline))
    image = link(import_module("tilewright.schedules").build(problem, machine, config))
    disk.write(key, json.dumps(image.outline()).encode() + b"\n" + image.code)
    return image


@cache
def _compiler_stamp() -> list[object]:
    """Changes with any source file that shapes the code, so the cache never hides an edit."""
    stamp: list[object] = [COMPILER, os.confstr("CS_GNU_LIBC_VERSION")]
    for package in _COMPILER_PACKAGES:
        spec = util.find_spec(f"tilewright.{package}")
        for path in sorted(Path(str(spec and spec.origin)).parent.rglob("*.py")):
            status = path.stat()
            stamp.append((str(path), status.st_size, status.st_mtime_ns))
    return stamp
