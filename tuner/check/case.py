"""A case: one problem's inputs, buffers and expected outputs, which every candidate must meet."""

import copy
from collections.abc import Callable, Mapping

import numpy as np
from numpy.typing import ArrayLike

from tilewright.kernels.reference.bounds import Array
from tilewright.kernels.reference.pieces import Box, Piece, pieces, shape_of
from tilewright.problems.custom import Custom
from tilewright.problems.errors import InputError
from tilewright.problems.problem import Problem
from tilewright.problems.tensor import TensorSpec
from tilewright.tuner.check.buffers import NAN_BYTE, GuardedBuffer
from tilewright.tuner.check.errors import WrongResultError
from tilewright.tuner.check.inputs import random_blocks
from tilewright.tuner.check.results import Expectation

_CANARY_BYTE = 0xA5
_PIECE_ELEMENTS = 1 << 21
_KEPT_BYTES = 256 << 20
_DRAWS, _LOUDER = 16, 64
"""A primitive that gives only NaN on so many draws, half of them louder, has no other result."""


class VacuousCheckError(InputError):
    """An operator gives only NaN on the inputs of its check, which any kernel could pass."""


class Case:
    """Inputs are seeded, read-only, and have NaN in their gaps; `inputs` replaces some of them.

    If `guarded`, every buffer ends at an unmapped page, and so is aligned only to its element.
    A problem with ranges is taken at these `sizes`, by default its sample point.
    A large problem is compared in pieces. Their expectations are kept while the case stays within
    twice its tensors plus `_KEPT_BYTES`, and the rest are computed again for each check.
    """

    def __init__(
        self,
        problem: Problem,
        seed: int = 0,
        guarded: bool = False,
        inputs: Mapping[str, ArrayLike] | None = None,
        sizes: Mapping[str, int] | None = None,
    ) -> None:
        given, self.sizes = inputs or {}, {**problem.sample_point, **(sizes or {})}
        problem = problem.at(self.sizes)
        if unknown := given.keys() - problem.inputs.keys():
            raise InputError(f"no input named {min(unknown)}; use {', '.join(problem.inputs)}")
        self.problem = problem
        self.buffers = {
            name: GuardedBuffer(
                spec, _CANARY_BYTE if name in problem.outputs else NAN_BYTE, guarded
            )
            for name, spec in {**problem.inputs, **problem.outputs}.items()
        }
        self._written = {name: name for name in problem.outputs if name in problem.inputs}
        for source, result in _in_place(problem):
            self.buffers[source], self._written[source] = self.buffers[result], result
        size = sum(buffer.spec.nbytes for buffer in set(self.buffers.values()))
        self._pieces = pieces(problem, _PIECE_ELEMENTS + min(size // 128, _PIECE_ELEMENTS))
        budget = size - sum(spec.nbytes for spec in problem.outputs.values())
        budget += _KEPT_BYTES // 8 if guarded else _KEPT_BYTES  # The tuner checks at every trial.
        self._blank: dict[str, Array] = {}
        for attempt in range(1 if given else _DRAWS):
            self._draw(seed + attempt, 1 if attempt < _DRAWS // 2 else _LOUDER, given)
            if not (vacuous := self._expect(budget)):
                break
            if isinstance(problem, Custom) and not given:
                raise VacuousCheckError(
                    f"the check of {problem} compares nothing: on its inputs, every value of "
                    f"{min(vacuous)} is NaN; give the operator `inputs` that lie in its domain"
                )
        for name in problem.inputs.keys() - self._written.keys():
            self.buffers[name].freeze()
        self._blank = {name: self.buffers[name].memory.copy() for name in problem.outputs}

    def _draw(self, seed: int, factor: int, given: Mapping[str, ArrayLike]) -> None:
        for name, spec in self.problem.inputs.items():
            buffer = self.buffers[name]
            if name in given:
                buffer.write(
                    np.broadcast_to(np.asarray(given[name]).astype(spec.dtype), spec.shape)
                )
                continue
            louder = factor != 1 and name.startswith("src") and not spec.type.is_integer
            for box, values in random_blocks(self.problem, name, seed):
                buffer.write(np.asarray(values * factor, spec.dtype) if louder else values, box)

    def _expect(self, budget: int) -> set[str]:
        """Write the sentinels, and keep the expectations that fit. Returns the vacuous outputs."""
        self._kept: dict[int, list[Expectation]] = {}
        self._largest = dict.fromkeys(self.problem.outputs, 0.0)
        vacuous = {name for name, spec in self.problem.outputs.items() if spec.span}
        for number, piece in enumerate(self._pieces):
            expectations = self._expectations(piece)
            for each in expectations:
                self._largest[each.name] = max(self._largest[each.name], each.largest)
                if not each.vacuous:
                    vacuous.discard(each.name)
                if each.name not in self._written.values():
                    self.buffers[each.name].write(each.sentinel(), piece.box(each.name))
                budget -= each.shrink() if piece.ranges else 0
            if budget >= 0 or not piece.ranges:
                self._kept[number] = expectations
        return vacuous

    def _expectations(self, piece: Piece) -> list[Expectation]:
        def read(name: str, box: Box) -> Array:
            return self.buffers[name].read(box, self._blank.get(self._written.get(name, "")))

        found = []
        for name, bounds in piece.reference(read):
            box = piece.box(name)
            spec = TensorSpec.plain(shape_of(box), self.problem.outputs[name].type)
            found.append(Expectation(name, spec, bounds, tuple(side.start for side in box)))
        return found

    @property
    def nbytes(self) -> int:
        """About how much memory the case holds."""
        kept = sum(each.nbytes for expectations in self._kept.values() for each in expectations)
        memory = *self._blank.values(), *(buffer.memory for buffer in self.buffers.values())
        return kept + sum(each.size for each in memory)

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
        for name, blank in self._blank.items():
            if self.buffers[name].strayed_from(blank):
                raise WrongResultError(f"memory outside the elements of {name} was written")
        error = 0.0
        for number, piece in enumerate(self._pieces):
            for each in self._kept.get(number) or self._expectations(piece):
                stored = self.buffers[each.name].read(piece.box(each.name))
                error = max(error, each.compare(stored) / (self._largest[each.name] or 1))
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
