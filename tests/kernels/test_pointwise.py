"""The pointwise primitive: chosen expressions, and seeded random ones, against the reference."""

import random

import numpy as np
import pytest

import tilewright as tw
from support.kernels import assert_right, assert_right_at_sizes

ROTARY = (
    "add(mul(src0;src1);mul(where(lt(i2;4);linear(src0(i0;i1;add(i2;4));-1;0);"
    "src0(i0;i1;sub(i2;4)));src2))"
)
FIXED = [
    "--sdt=bf16:s64:f32 --expr=add(src0(src1(i0;i1);i2);src2) 2x5x40:11x40:2x5:1x5x40",
    "--sdt=f32:s32 --expr=src0(i0;src1) 3x21:3x9:3x21",
    f"--strides=72x24x1:: --expr={ROTARY} 2x3x8:2x3x8:1x3x8:1x3x8",
    "--sdt=s64:s64 --ddt=s64 --expr=add(floordiv(mul(src0;5000000000);src1);mod(src0;src1)) "
    "9x19:9x19:1x19",
    "--sdt=u8:f32 --ddt=u8 --expr=or(and(src0;ge(i0;i1));isnan(sqrt(src1))) 9x19:1x19:9x19",
    "--expr=add(sin(mul(i0;4001.0));cos(power(1.5;i1))) 33x17",
    "--sdt=f32 --ddt=s8 --stag=ba --expr=int(mul(src0;100)) 20x33:20x33",
]
SIZED = [
    "--sdt=f32:s64 --expr=add(src0(src1(i0;i1);i2);src0(i1;i2)) {b}x{n}x24:50x24:{b}x{n}",
    "--expr=where(lt(i1;{b});src0(i0;i1);src1(i0;sub(i1;{b}))) 3x{b+n}:3x{b}:3x{n}",
    "--expr=div(src0(floordiv(i0;{n});mod(i0;{n}));{n+1}) {b*n}:{b}x{n}",
    "--sdt=f32:s64 --expr=src0(src1(i0)) {n}:{b}:{n}",
]
TARGETS = ["host", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("text", FIXED)
def test_an_expression_matches_the_reference_and_parses_back(text, target):
    problem = tw.problem(f"pointwise {text}")
    assert tw.problem(problem.text) == problem
    assert_right(problem.text, target)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("text", SIZED)
def test_sizes_stand_in_shapes_and_in_the_expression(text, target):
    assert_right_at_sizes(f"pointwise --size=b=0:3+n=0:40 {text}", target=target)


def random_expression(rng, kind, depth):
    def of(kinds):
        return ";".join(random_expression(rng, each, depth - 1) for each in kinds)

    if not depth:
        leaves = {"r": ("src0", "src0(i1;i0)", "0.5", "-3.0"), "i": ("src1", "i0", "i1", "2", "-7")}
        return rng.choice(leaves[kind])
    forms = {
        "r": "add:rr sub:ri mul:rr div:rr min:rr max:rr where:irr sin:r tanh:r floor:r src0:ii",
        "i": "add:ii sub:ii mul:ii floordiv:ii mod:ii min:ii lt:ii lt:rr ne:rr eq:ii and:ii not:i "
        "where:iii int:r u8:i s8:i src1:ii",
    }
    name, kinds = rng.choice(forms[kind].split()).split(":")
    return f"{name}({of(kinds)})"


def random_text(seed):
    rng = random.Random(seed)
    real, whole = (random_expression(rng, kind, 3) for kind in "ri")
    types = f"--sdt=f32:{rng.choice(('s64', 's32', 'u8'))}"
    return f"pointwise {types} --expr=add(add(src0;{real});add(src1;{whole})) 7x37:7x37:7x37"


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("seed", range(6))
def test_random_expressions(seed, target):
    assert_right(random_text(seed), target)


def test_an_index_is_clamped_however_far_out_it_is():
    kernel = tw.compile("pointwise --sdt=f32:s64 --expr=src0(src1(i0);i1) 5x16:3x16:5")
    table, ids = np.arange(48, dtype="f4").reshape(3, 16), [-(2**63), -1, 1, 2**32, 2**63 - 1]
    np.testing.assert_array_equal(kernel(src0=table, src1=np.array(ids)), table[[0, 0, 1, 2, 2]])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--expr=tan(src0) 4:4", r"'tan\(src0\)' is not"),
        ("--expr=src0 4:5", "src0 does not broadcast"),
        ("--expr=src0(0.5) 4:5", "index must be an integer"),
        ("--expr=add(i0 4", "expected an expression"),
        ("--expr=i0 4:4", "does not read src0"),
        ("--ddt=s32 --expr=src0 4:4", "needs an integer"),
    ],
)
def test_a_wrong_expression_is_refused(text, cause):
    with pytest.raises(tw.InputError, match=cause):
        tw.problem(f"pointwise {text}")
