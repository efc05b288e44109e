"""Loading a bundle where Tilewright is installed, so that any spelling of a problem serves."""

import os
from typing import Any

from tilewright.problems.errors import InputError
from tilewright.runtime.portable.bundle import Bundle
from tilewright.runtime.portable.kernel import Kernel


def load(directory: str | os.PathLike[str]) -> Bundle:
    """Open an exported bundle, after checking that its library and manifest are intact."""
    return _ParsingBundle(directory)


class _ParsingBundle(Bundle):
    def kernel(self, problem: Any, *, threads: int | None = None, strict: bool = False) -> Kernel:
        if isinstance(problem, str) and problem in self._entries and not self._on_device:
            return self._kernel(problem, threads, strict, {})
        # The parser takes longer to import than a bundle takes to load.
        from tilewright.problems.parser import parse
        from tilewright.problems.ranges import whole_of
        from tilewright.runtime.signature import signature

        problem = parse(problem)
        if self._on_device:
            from tilewright.deploy.loader_gpu import gpu_kernel

            return gpu_kernel(problem, self._manifest, self._code, strict)
        if problem.is_part and (whole := whole_of(problem)).text in self._entries:
            problem = whole.near(problem.sample_point)
        alike = [entry for entry in self._entries.values() if entry["key"] == problem.key]
        if problem.text in self._entries or not alike:
            return self._kernel(problem.text, threads, strict, {})
        # The key leaves out the values of defaults, and the layout of weights. Conversion from the
        # logical shape makes up for a layout, but a blocked array is passed as it lies.
        wanted = signature(problem)
        blocked = any(problem.inputs[name].layout.blocks for name in problem.constants)
        for entry in alike:
            pairs = zip(entry["arguments"], wanted, strict=True)
            if not blocked and all(has["shape"] == asks["shape"] for has, asks in pairs):
                defaults = {fields["name"]: fields["default"] for fields in wanted}
                return self._kernel(entry["problem"], threads, strict, defaults)
        raise InputError(f"the bundle has {problem} only in another layout: {alike[0]['problem']}")
