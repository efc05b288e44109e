"""A compiled kernel as data: what the compiler hands to the runtime, the tuner and export."""

from dataclasses import asdict, dataclass
from typing import Self

from tilewright.problems import sizes
from tilewright.problems.problem import Problem
from tilewright.runtime.config import Config
from tilewright.runtime.portable.manifest import JsonObject
from tilewright.targets.target import Target

NARROW_LIMIT = 1 << 30
"""Below this, an index still fits 32 bits once it is rounded up to whole blocks or made bytes."""
_COUNTS = ("shared_bytes", "own_bytes", "shares", "narrow_extent")


@dataclass(frozen=True)
class ParallelRegion:
    """One function of the object code:

        void symbol(void* const* arguments, void* shared, void* own, int64_t part, int64_t parts);

    It is called once for each `part` in [0, parts), in any order or at once, with any `parts`
    from 1 up; `threads` is the number that it was tuned for, and more gain nothing. All the
    calls of one region end before the next starts. It cannot fail and never allocates.
    """

    symbol: str
    threads: int


@dataclass(frozen=True)
class Routine:
    """Parallel regions to run in order, over pointers to the named arguments.

    Scratch memory is 64-byte aligned and uninitialised: `shared_bytes` for the whole call, and
    `own_bytes` for each part that is running. An argument needs only its element's alignment.
    These may be sizes, and so may `shares`: unless that is positive, one thread runs the call.
    A GPU's routine refuses a call in which its `narrow_extent` reaches `NARROW_LIMIT`.
    """

    arguments: tuple[str, ...]
    regions: tuple[ParallelRegion, ...]
    shared_bytes: int = 0
    own_bytes: int = 0
    shares: int = 1
    narrow_extent: int = 0

    @property
    def needs(self) -> list[int]:
        """The runtime's program for what depends on a call's sizes; empty if nothing does."""
        counts = self.shared_bytes, self.own_bytes, self.shares
        return sizes.postfix(counts, self.arguments) if sizes.ranges_in(counts) else []


@dataclass(frozen=True)
class CompiledModule:
    """`code` is a position-independent ELF object that needs libc and libm at most.

    Where there is a `pack` routine, it turns constants into the `packed_bytes` that `run` reads:
    the argument `packed`, which is opaque and 64-byte aligned.
    `instructions` names what does the arithmetic, such as `vdpbf16ps`.
    """

    problem: Problem
    target: Target
    config: Config
    instructions: str
    code: bytes
    run: Routine
    pack: Routine | None = None
    packed_bytes: int = 0

    def outline(self) -> JsonObject:
        """What `restore` needs beside the code and what it was built from, ready for JSON."""
        return {
            "instructions": self.instructions,
            "run": _outline(self.run),
            "pack": self.pack and _outline(self.pack),
            "packed_bytes": self.packed_bytes,
        }

    @classmethod
    def restore(
        cls, problem: Problem, target: Target, config: Config, code: bytes, outline: JsonObject
    ) -> Self:
        run, pack = (outline[k] and _routine(outline[k], problem) for k in ("run", "pack"))
        instructions, packed_bytes = outline["instructions"], outline["packed_bytes"]
        return cls(problem, target, config, instructions, code, run, pack, packed_bytes)


def _outline(routine: Routine) -> dict[str, object]:
    """Bundles store the regions under the key "phases"."""
    counts = {name: getattr(routine, name) for name in _COUNTS}
    if routine.shares == 1:
        del counts["shares"]
    if not routine.narrow_extent:
        del counts["narrow_extent"]
    return {
        "arguments": routine.arguments,
        "phases": tuple(map(asdict, routine.regions)),
        **{name: str(n) if isinstance(n, sizes.Size) else n for name, n in counts.items()},
    }


def _routine(fields: JsonObject, problem: Problem) -> Routine:
    regions = tuple(ParallelRegion(**region) for region in fields["phases"])
    counts = {n: sizes.read(str(fields[n]), problem.ranges) for n in _COUNTS if n in fields}
    return Routine(tuple(fields["arguments"]), regions, **counts)
