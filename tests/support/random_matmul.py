"""Seeded random matmul problems, over awkward sizes, layouts, types and attributes."""

import random

SIZES = (1, 2, 3, 7, 15, 16, 17, 31, 33, 48, 63, 65, 100, 129)
FLOATS = ("f32", "bf16", "f16", "f32:bf16:f32", "bf16:bf16:f32", "f8_e4m3:f8_e5m2:f32", "f64")
INTEGERS = ("u8:s8:f32", "s8:s8:s8", "u8:u8:s32", "s8:u8:bf16", "u8:s4:f32", "s8:u4:u8")
MIXED = ("bf16:s8:bf16", "bf16:u4:f32", "f32:s4:f32", "f16:u8:f16", "bf16:f4_e2m1:bf16")
POST_OPS = (
    *("", "", "relu", "sum", "gelu_tanh+sum:0.5", "add:bf16:per_oc", "mul:f32:per_tensor+abs"),
    *("prelu:per_oc", "max:s8:1+linear:2:1", "select:f32"),
)


def random_matmul(rng: random.Random, types=FLOATS + INTEGERS + MIXED):
    dt = rng.choice(types)
    m, k, n = (rng.choice(SIZES) for _ in range(3))
    options = [f"--dt={dt}", f"--attr-post-ops={rng.choice(POST_OPS)}"]
    if dt in INTEGERS + MIXED:
        group = rng.choice((0, 0, 2, 16, 32, 64))
        k = group * rng.randint(1, 5) if group else k
        options += _quantization(rng, dt, group)
    if "4" in dt.split(":")[min(1, dt.count(":"))][:2]:
        k, n = k + k % 2, n + n % 2
    batches = rng.choice([("", ""), ("", ""), ("3x", "3x"), ("2x", "1x"), ("2x1x", "1x3x")])
    outer = "ab"[: batches[0].count("x")]
    row, column = "abcd"[len(outer) : len(outer) + 2]
    for tag, turned in (("stag", 0.2), ("wtag", 0.5), ("dtag", 0.15)):
        options.append(f"--{tag}={outer}{column + row if rng.random() < turned else row + column}")
    if rng.random() < 0.3:
        options.append("--weights=variable")
    if rng.random() < 0.4:
        options.append(f"--bia-dt={'f64' if dt == 'f64' else 'f32'} --bia_mask={rng.randrange(4)}")
    return f"matmul {' '.join(options)} {batches[0]}{m}x{k}:{batches[1]}{k}x{n}"


def _quantization(rng, dt, group):
    wei = ["", "wei:common:2", "wei:per_oc", *[f"wei:per_ocic:TYPE:{group}x1"] * (3 * bool(group))]
    src = ["", "src:common:3", *[f"src:per_ocic:TYPE:1x{group}"] * bool(group)]
    scales = [rng.choice(wei), rng.choice(src), rng.choice(["", "dst:common:2"])]
    zeros = [rng.choice(wei) * ("f4" not in dt), rng.choice(src) * (dt in INTEGERS)]
    scale_type, zero_type = (
        rng.choice(["f32", "bf16", "f16", "e8m0"]),
        rng.choice(["s32", "u8", "s4"]),
    )
    return [
        "--attr-scales=" + "+".join(filter(None, scales)).replace("TYPE", scale_type),
        "--attr-zero-points=" + "+".join(filter(None, zeros)).replace("TYPE", zero_type),
        *(["--attr-fpmath=strict:true"] if dt in MIXED else []),
    ]
