"""Arithmetic on sizes agrees with arithmetic on numbers, and their text reads back."""

import pickle
import random

import pytest

import tilewright as tw
from tilewright.problems import parse, sizes

A, B = tw.Size("a", 0, 40), tw.Size("max_len", 3, 17)


def expression(rng, depth):
    """A function that serves on numbers and on sizes."""
    if not depth:
        number = rng.randint(-5, 9)
        return rng.choice([lambda a, b: a, lambda a, b: b, lambda a, b: number])
    x, y, n = expression(rng, depth - 1), expression(rng, depth - 1), rng.randint(1, 6)
    return rng.choice(
        [
            lambda *v: x(*v) + y(*v),
            lambda *v: x(*v) - y(*v),
            lambda *v: x(*v) * y(*v),
            lambda *v: x(*v) // n,
            lambda *v: x(*v) % n,
            lambda *v: -(-x(*v) // n),
            lambda *v: sizes.larger(x(*v), y(*v)),
            lambda *v: sizes.smaller(x(*v), y(*v)),
        ]
    )


def test_values_bounds_and_text_agree():
    rng = random.Random(0)
    for _ in range(300):
        function = expression(rng, 3)
        size = function(A, B)
        assert sizes.read(sizes.spelled(size), sizes.ranges_in([A, B])) == size
        assert pickle.loads(pickle.dumps(size)) == size
        for a, b in ((0, 3), (40, 17), (rng.randint(0, 40), rng.randint(3, 17))):
            value = sizes.evaluated(size, {"a": a, "max_len": b})
            assert sizes.least(size) <= value == function(a, b) <= sizes.greatest(size)


def test_equal_sizes_compare_equal():
    assert (A + B) * 12 // 4 == 3 * B + A * 3
    assert (A * B * 6 + B * 6) // (B * 2) == 3 * A + 3
    assert ((A + 1) // 2 + 1) // 2 == (A + 3) // 4
    assert A * B != A


def test_a_size_is_never_taken_for_a_number():
    assert B > 2
    for use in (int, range, lambda size: size > 5):
        with pytest.raises(tw.UnsupportedError, match="max_len"):
            use(B)


def test_a_constructor_and_its_text_agree():
    problem = tw.matmul((A * B, 8), (8, 4))
    assert problem == parse("matmul --size=a=0:40+max_len=3:17 --bia_mask=2 {max_len*a}x8:8x4")
    assert parse(problem.text) == problem
    assert problem.at({"a": 2, "max_len": 5}).text == parse("matmul 10x8:8x4").text


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("matmul {m}x8:8x4", "the size m has no range"),
        ("matmul --size=m=9:1 {m}x8:8x4", "9 to 1 is not a range"),
        ("matmul --size=m {m}x8:8x4", "not a range such as"),
        ("matmul --size=m=1:9 {m**2}x8:8x4", "not a size such as"),
        ("matmul --size=m=1:9 {m-2}x8:8x4", "can be -1"),
        ("matmul --size=src=1:9 {src}x8:8x4", "both a size and a tensor"),
        ("matmul --size=n=1:9 2x8:8x{n}", "wei is a constant"),
    ],
)
def test_bad_sizes_are_named(text, message):
    with pytest.raises(tw.TilewrightError, match=message):
        parse(text)
