"""Weights that are a function of narrow codes stay narrow when packed, and give right results."""

import pytest

import tilewright as tw
from support import assert_right, assert_sampled_configs_right, qemu
from support.kernels import assert_right_at_sizes
from tilewright import lang
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config
from tilewright.targets import host
from tilewright.tuner.check.case import Case


def product(weight, m, n, k, types, *shapes, first="f32"):
    """x times the weights that `weight(j, k, a, b, c)` gives, for constants of these shapes."""

    @lang.operator("contraction", constants=["a", "b", "c"])
    def coded_product(x, a, b, c):
        rows, length = lang.shape(x)
        return lang.reduce((rows, n), length, lambda i, j, k: x[i, k] * weight(j, k, a, b, c))

    unused = 3 - len(shapes)
    dtype = (first, *types.split(), *["f32"] * unused)
    return coded_product((m, k), *shapes, *[(1,)] * unused, dtype=dtype)


def nf4(j, k, codes, scales, table):
    return lang.take(table, codes[j, k]) * scales[j, k // 64]


def flat_nibbles(j, k, codes, scales, table):
    """Two to a byte, the first in the high half, in blocks that run over all the weights."""
    at = j * 192 + k
    return table[codes[at // 2] >> (1 - at % 2) * 4 & 15] * scales[at // 64]


def ternary(j, k, packed, scales, _):
    return lang.real((packed[j, k // 4] >> k % 4 * 2 & 3) - 1) * scales[j]


def signs(j, k, packed, scales, _):
    return lang.where(packed[j, k // 8] >> k % 8 & 1 > 0, 1.0, -1.0) * scales[j, k // 32]


def with_minimum(j, k, codes, pairs, _):
    return lang.real(codes[j, k]) * pairs[j, k // 32, 0] + pairs[j, k // 32, 1]


def two_planes(j, k, sizes, signs, _):
    size = lang.real(sizes[j, k // 4] >> k % 4 * 2 & 3)
    return lang.where(signs[j, k // 8] >> k % 8 & 1 > 0, lang.exp(size), -size)


def scaled_scales(j, k, codes, scales, outer):
    return lang.tanh(codes[j, k] * 0.01) * (lang.real(scales[j, k // 16]) * outer[j // 8])


def codebooks(j, k, codes, books, _):
    return books[j, codes[j, k]]


def centred(j, k, codes, scales, zeros):
    return lang.real(codes[j, k] - zeros[j, k // 32]) * scales[j, k // 32]


def microscaled(j, k, values, scales, _):
    return values[j, k] * scales[j, k // 32]


FORMATS = {
    "nf4": (4, nf4, 200, "u4 bf16 f32", (37, 200), (37, 4), (16,)),
    "flat": (4, flat_nibbles, 192, "u8 f32 f32", (37 * 96,), (37 * 3,), (16,)),
    "ternary": (2, ternary, 203, "u8 f32", (37, 51), (37,)),
    "signs": (1, signs, 96, "u8 f16", (37, 12), (37, 3)),
    "minimum": (4, with_minimum, 96, "u4 f16", (37, 96), (37, 3, 2)),
    "planes": (4, two_planes, 40, "u8 u8", (37, 10), (37, 5)),
    "scales": (8, scaled_scales, 48, "s8 u8 f32", (37, 48), (37, 3), (5,)),
    "codebooks": (4, codebooks, 24, "u4 f32", (37, 24), (37, 16)),
    "fp4": (4, microscaled, 64, "f4_e2m1 bf16", (37, 64), (37, 2)),
    "centred": (4, centred, 256, "u4 bf16 u4", (37, 256), (37, 8), (37, 8)),
}


def problem_of(name, rows=3, first="f32"):
    _, weight, k, *rest = FORMATS[name]
    return product(weight, rows, 37, k, *rest, first=first)


@pytest.mark.parametrize("name", FORMATS)
def test_codes_keep_their_width_and_are_right(name):
    problem = problem_of(name)
    assert problem.like.code_bits == FORMATS[name][0]
    assert_right(problem, config={"vectors": 2, "rows": 2})


@pytest.mark.parametrize("name", ["nf4", "ternary"])
def test_tables_on_avx2(name):
    assert_right(problem_of(name, 1), "avx2")


@pytest.mark.parametrize("name", ["nf4", "ternary"])
def test_tables_on_arm(name):
    qemu.require()
    problem, machine = problem_of(name, 1), host.resolve("neon", 1, runnable=False)
    module, case = compiler.build(problem, machine, default_config(problem, machine)), Case(problem)
    case.check(lambda: qemu.run(module, case))


def test_any_config_and_any_number_of_rows():
    assert_sampled_configs_right(problem_of("nf4", 40), 2)
    assert_right_at_sizes(problem_of("ternary", tw.Size("m", 1, 2)), [{"m": 1}, {"m": 2}])


def test_an_affine_format_beside_16_bits_is_the_built_in_one():
    problem = problem_of("centred", first="bf16")
    hopper = host.resolve("cuda:sm_90a", runnable=False)
    assert default_config(problem, host.resolve("amx", runnable=False))["dot"] != "fma"
    assert default_config(problem, hopper)["schedule"] == "mixed"
    assert "wgmma" in compiler.schedule(problem, hopper, default_config(problem, hopper)).source()
    assert_right(problem)


def test_factors_and_summed_axes_may_be_written_in_any_way():
    @lang.operator("contraction", constants=["codes", "scales"])
    def by_blocks(x, codes, scales):
        (m, _), (n, groups, size) = lang.shape(x), lang.shape(codes)

        def term(i, j, g, r):
            return x[i, g * size + r] * lang.real(codes[j, g, r]) * scales[j, g]

        return lang.reduce((m, n), (groups, size), term)

    problem = by_blocks((2, 96), (20, 3, 32), (20, 3), dtype=("f32", "s4", "f32"))
    assert problem.like.code_bits == 4
    assert_right(problem)


def test_packing_is_within_a_tenth_of_the_nominal_bytes():
    problem = product(nf4, 1, 1024, 1024, "u4 bf16 f32", (1024, 1024), (1024, 16), (16,))
    machine = host.resolve("avx512", runnable=False)
    program = compiler.schedule(problem, machine, config := default_config(problem, machine))
    module = program.compile(config, "kernel")
    assert module.packed_bytes <= 1.1 * sum(problem.inputs[name].nbytes for name in "abc")
    assert not {"a", "b", "c"} & {*module.run.arguments}
    assert "vpermps" in program.assembly()


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "first"), [("nf4", "f32"), ("centred", "bf16"), ("fp4", "bf16")])
def test_on_a_gpu(name, first):
    assert_right(problem_of(name, 20, first), "cuda")
