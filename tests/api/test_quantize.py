import numpy as np
import pytest

import tilewright as tw

WEIGHTS = np.random.default_rng(0).normal(0.3, 1, (64, 24))


def text(type, scales="f32", zeros=None):
    options = f"--attr-scales=wei:per_ocic:{scales}:32x1 --attr-fpmath=strict:true"
    options += f" --attr-zero-points=wei:per_ocic:{zeros}:32x1" if zeros else ""
    return f"matmul --dt=f32:{type}:f32 {options} 64x64:64x24"


@pytest.mark.parametrize(
    ("problem", "steps"),
    [
        (text("s8"), 0.5),
        (text("s4", "bf16"), 0.5),
        (text("u4", "f16", "u4"), 0.5),
        (text("u8", "f32", "u8"), 0.5),
        (text("f4_e2m1", "e8m0"), 1),  # its greatest values are 4 and 6
    ],
)
def test_a_kernel_gives_the_weights_back_within_half_a_step(problem, steps):
    constants = tw.quantize(problem, WEIGHTS)
    found = tw.compile(problem).bind(**constants)(src=np.eye(64, dtype=np.float32))
    scales = constants["wei_scales"].astype(float).repeat(32, 0)
    assert (abs(found - WEIGHTS) <= steps * scales * (1 + 1e-4)).all()
    assert scales.max() < abs(WEIGHTS).max() / 3


def test_a_group_of_zeros_stays_zeros():
    constants = tw.quantize(text("s8"), np.zeros((64, 24)))
    assert not constants["wei"].any() and (constants["wei_scales"] > 0).all()


@pytest.mark.parametrize(
    ("problem", "weights", "message"),
    [
        ("matmul 4x64:64x24", WEIGHTS, "no wei_scales"),
        (text("s8"), WEIGHTS.T, r"\(24, 64\).*\(64, 24\)"),
        (text("s8"), WEIGHTS * np.inf, "infinity"),
        (text("u4"), WEIGHTS, "need zero points"),
        (text("s8").replace("32x1", "48x1"), WEIGHTS, "wei.*48.*64"),
    ],
)
def test_bad_input_is_named(problem, weights, message):
    with pytest.raises(tw.InputError, match=message):
        tw.quantize(problem, weights)


def test_scales_of_the_wrong_shape_are_refused_with_the_right_one():
    constants = tw.quantize(text("s8"), WEIGHTS) | {"wei_scales": np.ones(24, np.float32)}
    with pytest.raises(tw.InputError, match=r"wei_scales.*\(2, 24\)"):
        tw.compile(text("s8")).bind(**constants)
