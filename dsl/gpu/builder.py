"""A GPU kernel under construction: its device memory, and one launch after another."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import reduce
from math import gcd, prod
from typing import TYPE_CHECKING, Generic, TypeVar

import tvm_ffi

from tilewright.dsl.expr import INDEX, Tensor, is_argument, shape_of
from tilewright.dsl.expr.declaration import Declaration
from tilewright.dsl.gpu.evaluate import Evaluator
from tilewright.dsl.gpu.grid import SCRATCH, GlobalTensor, Grid
from tilewright.problems import sizes
from tilewright.problems.dtypes import DType
from tilewright.problems.errors import InputError, UnsupportedError
from tilewright.problems.places import PACKED
from tilewright.problems.tensor import TensorSpec
from tilewright.runtime.config import Config
from tilewright.runtime.module import NARROW_LIMIT
from tilewright.targets.machine import Machine

if TYPE_CHECKING:
    import typing_extensions

    G = typing_extensions.TypeVar("G", bound=Grid, default=Grid)
else:
    G = TypeVar("G", bound=Grid)

STORED = {"float32": DType.F32, "float64": DType.F64, "int32": DType.S32, INDEX: DType.S64}

_ALIGNMENT = 256


class Builder(Generic[G]):
    """`run` has the launches of each call, and `pack` those that run once, when weights are bound.

    `places` has each argument by name, and each computed tensor that a launch stores.
    Indices have 32 bits if they fit at the sample point, unless the config says `index_bits=64`.
    """

    grid_type: type[G]
    max_threads: int

    def __init__(self, declaration: Declaration, machine: Machine, c: Config) -> None:
        self.declaration, self.problem, self.machine = declaration, declaration.problem, machine
        specs = {**self.problem.inputs, **self.problem.outputs}
        self.places: dict[Tensor | str, GlobalTensor] = {
            name: GlobalTensor(name, spec) for name, spec in specs.items()
        }
        self.pack: list[G] = []
        self.run: list[G] = []
        self.sizes = {PACKED: 0, SCRATCH: 0}
        extents = [spec.span for spec in specs.values()]
        extents += [prod(shape_of(tensor)) for tensor in declaration.tensors()]
        self._largest = reduce(sizes.larger, dict.fromkeys(extents))
        self._is_wide = c.get("index_bits") == 64
        self._is_wide |= getattr(self.problem, "needs_wide_integers", False)
        self._is_open = False
        self._wanted = 1  # or a size that is 1 or 0: see `only_if`
        self._rounded: dict[str, int] = {}

    @property
    def max_cluster(self) -> int:
        """The most blocks that a cluster may have on this GPU."""
        return 1

    @property
    def overlaps(self) -> bool:
        """Whether a launch on this GPU can begin before the one before it has ended."""
        return False

    def place(self, tensor: Tensor | str) -> GlobalTensor:
        """Where an argument, which may be given by name, or a stored tensor lies."""
        key = tensor.name if not isinstance(tensor, str) and is_argument(tensor) else tensor
        if key not in self.places:
            raise InputError(
                f"{getattr(key, 'name', key)} is no argument, and no step has stored it"
            )
        return self.as_known(self.places[key])

    def as_known(self, place: GlobalTensor) -> GlobalTensor:
        """A place whose strides show what this case of `vector_widths` knows of them."""
        if not self._rounded:
            return place
        strides = tuple(sizes.evaluated(n, self._rounded) for n in place.spec.layout.strides)
        layout = replace(place.spec.layout, strides=strides)
        return replace(place, spec=replace(place.spec, layout=layout))

    @contextmanager
    def only_if(self, size: int) -> Iterator[None]:
        """What is launched and allocated within serves only calls in which a size is positive."""
        before = self._wanted
        self._wanted *= sizes.smaller(sizes.larger(size, 0), 1)
        yield
        self._wanted = before

    def vector_widths(self, length: int, widest: int) -> Iterator[int]:
        """The most lanes, up to the `widest`, whose vectors tile a line of that length.

            for lanes in loops.vector_widths(length, 8): ...    # add launches

        That is one number, unless it depends on a call's sizes. The launches of each turn then
        serve only the calls in which it holds.
        """
        lanes, ranges = gcd(sizes.factor(length), widest), sizes.ranges_in([length])
        names = [n for n in ranges if sizes.evaluated(length, {n: 0}) == 0]
        if lanes == widest or not names or ranges[names[-1]].high < widest:
            yield lanes
            return
        size, step, before = sizes.named(ranges[names[-1]]), widest // lanes, self._rounded
        with self.only_if(size % step):
            yield lanes
        with self.only_if(1 - size % step):
            self._rounded = before | {names[-1]: size // step * step}
            yield widest
            self._rounded = before

    def allocate(self, spec: TensorSpec, constant: bool = False) -> GlobalTensor:
        """Device memory that lasts for one call or, if `constant`, among the packed weights."""
        base = PACKED if constant else SCRATCH
        place = GlobalTensor(base, spec, self.sizes[base])
        wanted = 1 if constant else self._wanted
        self.sizes[base] += -(-spec.nbytes // _ALIGNMENT) * _ALIGNMENT * wanted
        self._largest = sizes.larger(self._largest, spec.span)
        return place

    def reserve(self, tensor: Tensor, constant: bool = False) -> GlobalTensor:
        """`allocate` for a computed tensor. Once that is among the `places`, it is read there."""
        spec = TensorSpec.plain(shape_of(tensor), STORED[str(tensor.dtype)])
        return self.allocate(spec, constant)

    @contextmanager
    def launch(
        self,
        blocks: int,
        threads: int,
        *,
        cluster: int = 1,
        resident: int = 1,
        persistent: bool = False,
        early: bool = False,
        packing: bool = False,
    ) -> Iterator[G]:
        """Add a launch of `blocks` of `threads`. The body of the `with` writes one thread's code.

            with loops.launch(blocks, threads) as grid: ...    ->  kernel<<<blocks, threads>>>(...)

        Blocks form clusters of `cluster`, and registers are limited so that `resident` blocks fit
        a multiprocessor. A `persistent` launch is cut down to the blocks that fit at once. An
        `early` one begins while the launch before it still runs, so each thread must call
        `grid.await_inputs()` before it touches device memory. One that is for `packing` reads only
        constants, and runs when they are bound. `blocks` may be a size, and where that is 0
        nothing is launched.
        """
        if self._is_open:
            raise InputError("this step adds a launch, so it must come before `with launch()`")
        if not 0 < threads <= self.max_threads or threads % self.grid_type.warp_size:
            raise UnsupportedError(
                f"a block has whole warps of {self.grid_type.warp_size} threads, and at most "
                f"{self.max_threads} threads, not {threads}"
            )
        if not 0 < cluster <= self.max_cluster or blocks % cluster or sizes.greatest(blocks) < 1:
            raise UnsupportedError(
                f"a launch has one or more whole clusters, of at most {self.max_cluster} blocks on "
                f"{self.machine.target}, not {blocks} blocks in clusters of {cluster}"
            )
        name, overlaps = f"grid{len(self.pack + self.run)}", self.overlaps and not packing
        grid = self.grid_type(name, blocks, threads, cluster, resident, persistent, overlaps)
        grid.wanted = self._wanted
        self._is_open = True
        with grid.trace(self._evaluator):
            grid.missing["inputs"] = "grid.await_inputs(), which an early launch needs"
            if not early:
                grid.admit_next()
                grid.await_inputs()
            yield grid
        self._is_open = False
        if grid.shared_bytes > self.machine.l1:
            raise UnsupportedError(
                f"the launch takes {grid.shared_bytes} bytes of shared memory, and a block has "
                f"{self.machine.l1} on {self.machine.target}; use smaller tiles or fewer stages"
            )
        (self.pack if packing else self.run).append(grid)

    def _evaluator(self, grid: Grid) -> Evaluator:
        if self._is_wide or sizes.typical(self._largest) >= NARROW_LIMIT:
            return Evaluator(grid, self.place, INDEX)
        if sizes.greatest(self._largest) >= NARROW_LIMIT:
            grid.narrow_extent = self._largest
        return Evaluator(grid, self.place, "int32")

    def steps(self) -> list[str]:
        """A description of all that has been asked for, which changes if the code does."""
        return [f"{tvm_ffi.structural_hash(g.function)} {g}" for g in (*self.pack, *self.run)]
