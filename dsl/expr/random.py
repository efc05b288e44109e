"""Random numbers that are functions of a seed and a position."""

from collections.abc import Callable, Sequence

from tvm import tirx

from tilewright.dsl.expr import Expr, cast, let, type_of

_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_ROUNDS = 10
_SPREAD = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB  # SplitMix64's multipliers
# MurmurHash3's finalizer. Its last shift changes only the low bits.
_MURMUR = (16, 0x85EBCA6B), (13, 0xC2B2AE35), (16, 1)


def uniform(seed: Expr, offset: Expr, position: Expr) -> Expr:
    """In [0, 1), with 24 bits, by Philox 4x32-10 (Salmon et al., 2011). The counter is (offset,
    position), less the two bits that pick one of its four words. The seed and offset are uint64."""

    def word(value: int) -> Expr:
        return tirx.const(value % 2**32, "uint32")

    def halves(value: Expr) -> list[Expr]:
        return [
            cast(part & tirx.const(2**32 - 1, type_of(part)), "uint32")
            for part in (value, value >> 32)
        ]

    def rounds(c: Sequence[Expr], done: int) -> Expr:
        if done == _ROUNDS:
            pairs = (tirx.Select(tirx.EQ(pick & 1, 0), *c[i : i + 2]) for i in (0, 2))
            return tirx.Select(pick < 2, *pairs)
        k = [half + word(step * done) for half, step in zip(halves(seed), _KEY_STEPS, strict=True)]

        def mixed(first: Expr, second: Expr) -> Expr:
            (low0, high0), (low1, high1) = halves(first), halves(second)
            return rounds([high1 ^ c[1] ^ k[0], low1, high0 ^ c[3] ^ k[1], low0], done + 1)

        first, second = (
            cast(x, "uint64") * tirx.const(m, "uint64")
            for x, m in zip(c[::2], _MULTIPLIERS, strict=True)
        )
        return let(first, lambda a: let(second, lambda b: mixed(a, b)))

    pick = cast(position, "int32") & 3
    bits = rounds([*halves(offset), *halves(cast(position & -4, "uint64"))], 0)
    return cast(cast(bits >> 8, "int32"), "float32") * 2.0**-24


def hashed(seed: Expr, offset: Expr, row: Expr, column: Expr) -> Expr:
    """An int32 of 24 random bits, for an element of a matrix that is never stored.

    It takes two multiplications an element, along rows or columns alike. Philox would take twenty.
    """
    first, second = (tirx.const(factor, "uint64") for factor in _SPREAD)
    key = (seed * first + offset + tirx.const(1, "uint64")) * second
    low, high = (
        cast(half & tirx.const(2**32 - 1, "uint64"), "uint32") for half in (key, key >> 32)
    )
    step = cast(column, "uint32") * tirx.const(_KEY_STEPS[0], "uint32")

    def mixed(x: Expr, rounds: Sequence[tuple[int, int]], then: Callable[[Expr], Expr]) -> Expr:
        if not rounds:
            return then(x)
        shift, factor = rounds[0][0], tirx.const(rounds[0][1], "uint32")
        return let(x, lambda x: mixed((x ^ x >> shift) * factor, rounds[1:], then))

    def from_row(start: Expr) -> Expr:
        return mixed((start + step) ^ high, _MURMUR[:2], lambda x: cast(x >> 8, "int32"))

    return mixed(cast(row, "uint32") ^ low, _MURMUR, from_row)
