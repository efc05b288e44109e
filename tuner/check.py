"""A case: one problem's inputs, buffers and expected outputs, which every candidate must meet."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilewright import kernels
from tilewright.kernels.bounds import Array
from tilewright.problems.custom import Custom
from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.tuner.check_buffers import NAN_BYTE, Buffer
from tilewright.tuner.check_inputs import random_input
from tilewright.tuner.check_results import Expectation
from tilewright.tuner.errors import WrongResultError

_CANARY_BYTE = 0xA5
_DRAWS, _LOUDER = 16, 64
"""A primitive that gives only NaN on so many draws, half of them louder, has no other result."""


class VacuousCheckError(InputError):
    """An operator gives only NaN on the inputs of its check, which any kernel could pass."""


class Case:
    """Inputs are seeded, read-only, and have NaN in their gaps; `inputs` replaces some of them.

    If `guarded`, every buffer ends at an unmapped page, and so is aligned only to its element.
    """

    def __init__(
        self,
        problem: Problem,
        seed: int = 0,
        guarded: bool = False,
        inputs: Mapping[str, Any] | None = None,
    ) -> None:
        given = inputs or {}
        if unknown := given.keys() - problem.inputs.keys():
            raise InputError(f"no input named {min(unknown)}; use {', '.join(problem.inputs)}")
        self.problem = problem
        self.buffers = {
            name: Buffer(spec, _CANARY_BYTE if name in problem.outputs else NAN_BYTE, guarded)
            for name, spec in {**problem.inputs, **problem.outputs}.items()
        }
        written = set(problem.outputs)
        for source, result in _in_place(problem):
            self.buffers[source] = self.buffers[result]
            written.add(source)
        for attempt in range(1 if given else _DRAWS):
            self._draw(seed + attempt, 1 if attempt < _DRAWS // 2 else _LOUDER, given)
            if not (vacuous := [name for name, each in self._expected.items() if each.vacuous]):
                break
            if isinstance(problem, Custom):
                raise VacuousCheckError(
                    f"the check of {problem} compares nothing: on its inputs, every value of "
                    f"{vacuous[0]} is NaN; give the operator `examples` that lie in its domain"
                )
        for name in problem.inputs.keys() - written:
            self.buffers[name].freeze()
        for name, expected in self._expected.items():
            if all(self.buffers[name] is not self.buffers[source] for source in problem.inputs):
                self.buffers[name].write(expected.sentinel())
        self._blank = {name: self.buffers[name].memory.copy() for name in problem.outputs}

    def _draw(self, seed: int, factor: int, given: Mapping[str, Any]) -> None:
        problem = self.problem
        for name, spec in problem.inputs.items():
            values = np.asarray(given[name]) if name in given else random_input(problem, name, seed)
            if factor != 1 and name.startswith("src") and not spec.type.is_integer:
                values = values * factor
            self.buffers[name].write(np.broadcast_to(values.astype(spec.dtype), spec.shape))
        stored = {name: self.buffers[name].read() for name in problem.inputs}
        bounds = kernels.reference(problem, stored)
        self._expected = {
            name: Expectation(name, spec, bounds[name]) for name, spec in problem.outputs.items()
        }

    @property
    def nbytes(self) -> int:
        """About how much memory the case holds."""
        expected = sum(4 * each.value.nbytes for each in self._expected.values())
        return expected + sum(buffer.memory.size for buffer in self.buffers.values())

    def replica(self) -> "Case":
        """The same inputs and expectations, in memory of its own."""
        other = copy.copy(self)
        other.buffers = {name: buffer.replica() for name, buffer in self.buffers.items()}
        return other

    def outputs(self) -> dict[str, Array]:
        return {name: self.buffers[name].read().copy() for name in self.problem.outputs}

    def refill(self) -> None:
        """Put back the outputs' sentinels, or their old values under a sum post-op."""
        for name, blank in self._blank.items():
            self.buffers[name].memory[:] = blank

    def check(self, run: Callable[[], None]) -> float:
        """Refill the outputs, run, and return the error. Raises `WrongResultError`."""
        self.refill()
        run()
        error = 0.0
        for name, expected in self._expected.items():
            buffer = self.buffers[name]
            if buffer.strayed_from(self._blank[name]):
                raise WrongResultError(f"memory outside the elements of {name} was written")
            error = max(error, expected.compare(buffer.read()))
        return error


def _in_place(problem: Problem) -> list[tuple[str, str]]:
    """The input and output that share memory, if the problem says `--inplace=true`."""
    inputs, outputs = problem.inputs, problem.outputs
    return [
        (source, result)
        for source, result in (("src", "dst"), ("src0", "dst"), ("diff_dst", "diff_src"))
        if getattr(problem, "inplace", False)
        and result not in inputs
        and result in outputs
        and inputs.get(source) == outputs[result]
    ]
