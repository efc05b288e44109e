"""Machines: where a kernel runs, and so what its default config is derived from."""

from dataclasses import dataclass, field

from tilewright.targets.target import Target

KIB = 1024


@dataclass(frozen=True)
class Machine:
    """A processor model, used through one target with a number of threads.

    Cache sizes are in bytes: L1 data and L2 of one core, and the whole L3. On a GPU, `threads`
    counts multiprocessors, and `l1` is the shared memory that one block may have.
    """

    model: str
    target: Target
    threads: int
    l1: int = 0
    l2: int = 0
    l3: int = 0
    ordinal: int = field(default=0, compare=False, repr=False)
    """Which of the host's OpenCL devices it is. Two of one model are the same machine."""

    def __post_init__(self) -> None:
        # Virtual machines often report no cache sizes.
        for cache, usual in (("l1", 32 * KIB), ("l2", 1024 * KIB), ("l3", 16384 * KIB)):
            if getattr(self, cache) <= 0:
                object.__setattr__(self, cache, usual)

    @property
    def _is_zen_3_or_4(self) -> bool:
        return "(family 25 " in self.model

    @property
    def streams_unaided(self) -> bool:
        """Whether it reads a long run faster without prefetch instructions, as Zen 4 does."""
        return self._is_zen_3_or_4

    @property
    def halves_vectors(self) -> bool:
        """Whether it takes a vector in two halves, one after the other, as Zen 4 does AVX-512's."""
        return self._is_zen_3_or_4 and self.target.vector_bits == 512
