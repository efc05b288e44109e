"""The matmul example, and what becomes of it when its author changes a step or makes a mistake."""

import itertools
from pathlib import Path

import pytest

from support import assert_right
from support.emulation import counting_tile_instructions, is_native
from tilewright.problems.errors import UnsupportedError

EXAMPLE = (Path(__file__).parents[2] / "examples" / "matmul.py").read_text()
TYPES = {"f32": "f32", "bf16": "bf16", "int8": ("u8", "s8")}

ORDER, AT = "op.batch, mo, no, ko, nt, mt, kt, ki, mi, ni", "at=mt if ko.extent == 1 else no"
TENSORIZE, UNROLL = "p.tensorize(acc, acc.intrinsic())", "p.unroll(acc, ki, mi, ni)"
REGISTERS, PACK = "p.keep_in_registers(acc)", "op.pack(op.b, width)"
COPY = "op.cache_read(op.a, at=ko)"

_numbers = itertools.count()


def edited(dtype, edits):
    """The text of a ragged problem of the example's operator, once its source has these edits."""
    name = f"edited_product{next(_numbers)}"
    source, names = EXAMPLE.replace("def product(", f"def {name}("), {"__name__": name}
    for old, new in edits.items():
        assert source.count(old) == 1
        source = source.replace(old, new)
    exec(compile(source, "edited.py", "exec"), names)
    return str(names[name]((37, 150), (150, 77), dtype=TYPES[dtype]))


@pytest.mark.parametrize("dtype", TYPES)
def test_the_example_is_right_on_the_host(dtype):
    assert_right(edited(dtype, {}), threads=2)


@pytest.mark.parametrize("dtype", TYPES)
def test_the_example_is_right_on_amx(dtype):
    with counting_tile_instructions() as count:
        assert_right(edited(dtype, {}), "amx", threads=2)
    assert is_native("amx") or bool(count["multiply"]) == (dtype != "f32")


@pytest.mark.parametrize(
    ("target", "edits"),
    [
        ("host", {TENSORIZE: "pass"}),
        ("host", {UNROLL: "pass"}),
        ("host", {"kt, ki, mi, ni]": "mi, ni, kt, ki]"}),
        ("amx", {TENSORIZE: "pass", UNROLL: "pass", REGISTERS: "pass"}),
        ("amx", {"(2, 2) if": "(1, 5) if"}),
    ],
    ids=str,
)
def test_a_schedule_that_is_merely_slow_is_right(target, edits):
    assert_right(edited("int8", edits), target, threads=2)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("nt, mt, kt,", "kt, nt, mt,", r"loops over tiles \(batch, .*within a tile \(kt,"),
        (ORDER, ORDER.removeprefix("op.batch, "), r"loops over tiles \(batch, "),
        (ORDER, f"{ORDER}, op.batch", "each once"),
        ("mo, no, ko, nt", "op.m, no, ko, nt", "three axes of m"),
        ("ki, mi, ni]", "ki, ni, mi]", "the order must end in mi, ni"),
        (UNROLL, f"p.reorder(acc, mi, ki); {UNROLL}", "the order must end in mi, ni"),
        ("ni=mma.n", "ni=1", "ni=mma.n"),
        ("no=wide", "no=wide + 8", "nt=32 must divide no="),
        ("vectors * mma.n", "vectors * mma.n + 4", "ni=16 must divide nt=36"),
        (PACK, "op.pack(op.b, vectors)", "a multiple of mma.n=16"),
        (PACK, "op.pack(op.b, 2 * width)", "packed 64 wide, but nt is 32"),
        (PACK, "op.b", "loads whole tiles of B"),
        (COPY, "op.a", "loads whole tiles of A"),
        (AT, "at=mi", "at= takes a loop outside the register tile"),
        (COPY, "op.cache_read(op.a, at=ki)", "at= takes a loop outside the register tile"),
        (REGISTERS, "pass", r"tensorize needs keep_in_registers\(acc\)"),
        (UNROLL, "p.unroll(acc, ki, mi)", r"tensorize needs unroll\(acc, mi, ni\)"),
        ("(2, 2) if", "(2, 3) if", "take 10 tile registers, and there are 8"),
        ("(a, b, [", "(a, a, [", "B must be op.b"),
        ("(a, b, [", "(b, b, [", "accumulate takes op.a first"),
        (COPY, f"op.cache_read({COPY}, at=mt)", "not copied already"),
        ("result = op", f"op.accumulate(a, b, [{ORDER}]); result = op", "one accumulate"),
        ("p = loops", f"op.epilogue(acc, {AT}); p = loops", "one epilogue"),
        (TENSORIZE, "p.tensorize(acc, mma)", "tensorize takes a TensorIntrinsic"),
    ],
)
def test_a_mistake_is_refused_in_its_authors_terms(old, new, reason):
    with pytest.raises(UnsupportedError, match=rf"^edited\.py:\d+: .*{reason}"):
        assert_right(edited("bf16", {old: new}), "amx", threads=2)
