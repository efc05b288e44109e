"""Awkward problems for each GPU schedule, with the knobs that take them down each of its paths."""

INT4 = "--attr-scales=wei:per_ocic:bf16:128x1 --attr-zero-points=wei:per_ocic:u4:128x1"
BF16, F16 = "--attr-fpmath=bf16:true", "--attr-fpmath=f16:true"

_TEAMS = [
    {"team": "cooperative", "rows": 128, "columns": 256, "split": 1, "down": 2, "across": 1},
    {"team": "cooperative", "rows": 256, "columns": 168, "split": 1, "down": 1, "across": 2},
    {"team": "cooperative", "rows": 192, "columns": 96, "split": 1, "down": 2, "across": 2},
    {"team": "cooperative", "rows": 64, "columns": 64, "split": 3},
    {"team": "cooperative", "rows": 128, "columns": 128, "split": 4},
    {"team": "pingpong", "rows": 64, "columns": 32, "down": 1, "across": 1, "band": 4},
    {"team": "pingpong", "rows": 128, "columns": 128, "down": 2, "across": 1},
]
_SPLITS = [{"warpgroups": 1, "split": 1, "stages": 2}, {"warpgroups": 3, "split": 3}]

GEMM = [
    ("matmul --dt=bf16 --wtag=ba 333x456:456x520", _TEAMS),
    ("matmul --dt=f16 --stag=ba --wtag=ab 328x451:451x520", _TEAMS),
    ("matmul --dt=bf16 --wtag=acb 37x300x136:37x136x520", [_TEAMS[0], *_TEAMS[-2:]]),
    ("matmul --dt=bf16:bf16:f32 --bia-dt=f32 --attr-post-ops=gelu_erf 77x131:131x93", []),
    ("matmul --dt=bf16 --attr-post-ops=add:bf16:per_tensor+sum+swish:1 2x3x70x64:1x3x64x72", []),
    ("matmul --dt=f16 --dtag=ba --strides=:1x40: 8x33:33x17", []),
    ("matmul --dt=bf16 1x4000:4000x1", []),
    ("matmul --attr-fpmath=tf32 --wtag=ba 130x200:200x140", _TEAMS[:1]),
    ("matmul --attr-fpmath=tf32 130x201:201x140", []),
    ("matmul --dt=s8:s8:s32 --wtag=ba 333x912:912x520", _TEAMS),
    (
        "matmul --dt=u8:s8:u8 --attr-scales=src:common+wei:per_oc+dst:common --bia-dt=f32 "
        "--attr-zero-points=src:common+wei:common+dst:common --attr-post-ops=relu 99x300:300x176",
        _TEAMS[:1],
    ),
    ("matmul --dt=s8:s8:bf16 --attr-scales=wei:per_ocic:f32:128x1 --wtag=ba 99x512:512x176", []),
    (
        "matmul --dt=f8_e4m3:f8_e4m3:bf16 --wtag=ba --attr-scales=src:common+wei:common "
        "333x912:912x520",
        _TEAMS[:5],
    ),
    ("matmul --dt=f8_e5m2:f8_e4m3:f8_e4m3 70x100:100x48", []),
    ("ip --dir=FWD_B --dt=bf16 mb37ic24ih3iw3oc50", []),
]

MIXED = [
    (f"matmul --dt=bf16:u4:bf16 {BF16} {INT4} 5x640:640x200", _SPLITS),
    (f"matmul --dt=bf16:u4:bf16 {BF16} {INT4} --bia-dt=bf16 150x640:640x200", _SPLITS),
    (f"matmul --dt=f16:s4:f32 {F16} --attr-scales=wei:per_ocic:f32:32x1 17x416:416x70", _SPLITS),
    (f"matmul --dt=bf16:s8:bf16 {BF16} --attr-scales=wei:per_oc 16x1001:1001x130", _SPLITS),
    (f"matmul --dt=bf16:u8:f32 {BF16} --attr-zero-points=wei:per_oc:u8 2x9x300:2x300x66", []),
    (f"matmul --dt=f16:s8:f16 {F16} --attr-scales=wei:per_ocic:f16:64x1 300x256:256x130", []),
    ("matmul --dt=bf16:f8_e4m3:bf16 --weights=variable --attr-post-ops=relu 3x333:333x77", []),
    ("matmul --dt=f16:f8_e5m2:f16 --attr-scales=wei:per_oc 33x256:256x64", []),
]

GENERAL = [
    ("matmul --bia-dt=f32 --attr-post-ops=tanh 33x47:47x19", []),
    ("matmul 16x0:0x16", []),
    ("matmul 0x4:4x3", []),
    ("matmul --wtag=ba 2x5000:5000x3", [{"threads": 512}]),
    ("matmul --dt=f32:u4:f32 --attr-fpmath=strict:true 9x64:64x30", []),
    ("matmul --dt=f8_e4m3:f8_e4m3:f32 --attr-acc-mode=f32 20x300:300x20", []),
    ("eltwise --alg=gelu_tanh 1000x1024", [{"vectors": 4}]),
    ("eltwise --alg=swish --alpha=1.5 --inplace=true 1001x1001", []),
    ("eltwise --alg=logistic 1000x1024", []),
    ("eltwise --alg=soft_relu --alpha=1 --dt=f16 --tag=aBx16b 3x19x5x7", []),
    ("eltwise --alg=exp --dt=f8_e5m2 64x66", []),
    ("eltwise --alg=linear --alpha=2 --beta=1 --dt=s8 64x48", []),
]

CASES = {"gemm": GEMM, "mixed": MIXED, "general": GENERAL}
