"""Seeded random convolutions and deconvolutions, over awkward geometry, layouts and types."""

import random

FLOATS = ("f32", "f32", "bf16", "bf16:bf16:f32", "f16", "f8_e4m3:f8_e5m2:f32")
INTEGERS = ("u8:s8:u8", "s8:s8:s32", "s8:s8:f32", "u8:s8:bf16", "u8:u8:s32")
TAGS = ("axb", "axb", "axb", "abx", "abx", "aBx8b", "aBx16b")
POST_OPS = ("", "relu", "sum:0.5+swish:1", "add:bf16:per_oc", "mul:f32:per_tensor", "prelu:per_oc")
CHANNELS = (  # groups, and the inputs and outputs of one
    *((1, 1, 5), (1, 3, 20), (1, 16, 3), (1, 17, 33), (1, 32, 48), (1, 66, 17), (1, 12, 1)),
    *((19, 1, 1), (32, 1, 1), (6, 1, 3), (5, 4, 4), (4, 8, 8), (3, 5, 7), (2, 16, 18)),
)


def random_conv(rng: random.Random, types=FLOATS + INTEGERS):
    driver, dt = rng.choice(("conv", "conv", "deconv")), rng.choice(types)
    groups, inputs, outputs = rng.choice(CHANNELS)
    src = rng.choice(TAGS)
    options = [
        f"--dir={rng.choice(('FWD_I', 'FWD_B'))} --dt={dt} --attr-post-ops={rng.choice(POST_OPS)}",
        f"--stag={src} --dtag={rng.choice((src, src, *TAGS[2:]))}",
        f"--weights={rng.choice(('constant', 'constant', 'variable'))}",
    ]
    if dt in INTEGERS:
        scales = ("", "wei:per_oc", "src:common:2+wei:common:3+dst:common:64")
        zeros = ("", "src:common:3", "src:per_dim_1+dst:common:2", "src:common:1+wei:common:2")
        options += [f"--attr-scales={rng.choice(scales)} --attr-zero-points={rng.choice(zeros)}"]
    axes = rng.choice(("w", "hw", "hw", "hw", "dhw"))
    geometry = "".join(_axis(rng, axis, driver, 30 // len(axes)) for axis in axes)
    sizes = f"g{groups}mb{rng.randint(1, 3)}ic{groups * inputs}oc{groups * outputs}"
    return f"{driver} {' '.join(options)} {sizes}{geometry}"


def _axis(rng, axis, driver, longest):
    """Either padding may be wider than the kernel, and the right one may be negative."""
    while True:
        size, kernel = rng.randint(1, longest), rng.choice((1, 2, 3, 3, 5))
        stride, gaps = rng.choice((1, 1, 1, 2, 2, 3)), rng.choice((0, 0, 0, 1, 2))
        covered = (kernel - 1) * (gaps + 1) + 1
        left = rng.choice((0, covered // 2, covered // 2, covered + 1))
        right = rng.choice((left, left, 1 - stride, covered))
        if driver == "conv":
            output = (size + left + right - covered) // stride + 1
            right = (output - 1) * stride + covered - size - left
        else:
            output = (size - 1) * stride + covered - left - right
        if output > 0 and right > -stride:
            values = size, output, kernel, stride, left, gaps
            return "".join(f"{key}{axis}{n}" for key, n in zip("iokspd", values, strict=True))
