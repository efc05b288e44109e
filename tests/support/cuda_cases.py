"""Awkward problems for each GPU schedule, with the knobs that take them down each of its paths."""

from support import line_operators  # noqa: F401

INT4 = "--attr-scales=wei:per_ocic:bf16:128x1 --attr-zero-points=wei:per_ocic:u4:128x1"
BF16, F16 = "--attr-fpmath=bf16:true", "--attr-fpmath=f16:true"

_QUANTIZED = "--attr-scales=src:common+wei:per_oc --attr-zero-points=src:common"

BLOCKS = "--attr-scales=src:per_tensor:f32:1x128+wei:per_tensor:f32:128x128"
_FP8 = "--dt=f8_e4m3:f8_e4m3:bf16"


def grouped(sizes, k, n, options):
    groups = f"0:{len(sizes)}:{'+'.join(map(str, sizes))}"
    return f"matmul {options} --grouped={groups} {sum(sizes)}x{k}:{len(sizes)}x{k}x{n}"


_UNEVEN = (0, 301, 1, 0, 0, 17, 128, 70, 0)
_MANY = [i * 7 % 11 * (i % 3) for i in range(70)]

_TEAMS = [
    {"team": "cooperative", "rows": 128, "columns": 256, "split": 1, "down": 2, "across": 1},
    {"team": "cooperative", "rows": 256, "columns": 168, "split": 1, "down": 1, "across": 2},
    {"team": "cooperative", "rows": 192, "columns": 96, "split": 1, "down": 2, "across": 2},
    {"team": "cooperative", "rows": 64, "columns": 64, "split": 3},
    {"team": "cooperative", "rows": 128, "columns": 128, "split": 4},
    {"team": "pingpong", "rows": 64, "columns": 32, "down": 1, "across": 1, "band": 4},
    {"team": "pingpong", "rows": 128, "columns": 128, "down": 2, "across": 1},
]
_TWO_BLOCKS = {"rows": 128, "columns": 192, "split": 1}
_PARTS = [
    {"team": "cooperative", "rows": 64, "columns": 64, "split": 99, "down": 1, "across": 1},
    {"team": "cooperative", "rows": 128, "columns": 64, "split": 99, "down": 2, "across": 2},
]
_STREAMS = [
    {"team": "stream", "rows": 128, "columns": 256, "down": 1, "across": 1},
    {"team": "stream", "rows": 64, "columns": 32, "down": 2, "across": 1},
    {"team": "stream", "rows": 256, "columns": 64, "down": 1, "across": 2},
]
_RESIDUAL = "--bia-dt=f32 --attr-post-ops=add:bf16"
_WEIGHTS = "--dir=BWD_WB --dt=f16"
_SPLITS = [{"warpgroups": 1, "split": 1, "stages": 2}, {"warpgroups": 3, "split": 3}]

GEMM = [
    ("matmul --dt=bf16 --wtag=ba 333x456:456x520", _TEAMS),
    ("matmul --dt=f16 --stag=ba --wtag=ab 328x451:451x520", _TEAMS),
    ("matmul --dt=bf16 --wtag=acb 37x300x136:37x136x520", [_TEAMS[0], *_TEAMS[-2:]]),
    ("matmul --dt=bf16:bf16:f32 --bia-dt=f32 --attr-post-ops=gelu_erf 77x131:131x93", []),
    ("matmul --dt=bf16 --attr-post-ops=add:bf16:per_tensor+sum+swish:1 2x3x70x64:1x3x64x72", []),
    ("matmul --dt=f16 --dtag=ba --strides=:1x40: 8x33:33x17", []),
    ("matmul --dt=bf16 1x4000:4000x1", []),
    ("matmul --dt=bf16 --wtag=ba --attr-post-ops=sum 333x456:456x517", _TEAMS[::2]),
    ("matmul --dt=f16 --strides=::1001x1 70x64:64x200", _TEAMS[1:2]),
    ("matmul --dt=s8:s8:s8 --wtag=ba 70x128:128x301", _TEAMS[:1]),
    ("matmul --dt=s8:s8:u8 --wtag=ba 70x128:128x302", _TEAMS[6:]),
    ("conv --dt=f16 g3mb2ic192ih9oc36kh3ph1", []),
    ("matmul --dt=bf16 --wtag=ab --bia-dt=bf16 22001x24:24x144", _TEAMS[6:]),
    ("conv --dt=f16 --weights=variable --attr-post-ops=mul:f32:2 mb5ic72ih49oc264kh1", []),
    (f"matmul --dt=bf16 --wtag=acb {_RESIDUAL}:7 2x333x776:2x776x416", _TEAMS),
    (f"matmul --dt=f16 --wtag=ba {_RESIDUAL}:3 333x776:776x384", _TEAMS[::2]),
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
    ("conv --dt=f16 --attr-post-ops=relu mb3ic72ih13iw11oc200kh3kw3ph1pw1", _TEAMS),
    ("conv --dt=bf16 --stag=abx --dtag=abx mb2ic20ih17iw9oc24kh3kw2sh2sw3dh1ph2pw0", []),
    ("conv --dt=bf16 mb2ic3ih20oc32kh7sh2ph3", []),
    ("conv --dt=f16 --attr-post-ops=sum mb5ic40ih7oc48kh1", []),
    ("conv --dt=f16 mb5ic64ih14oc48kh1sh2", []),
    ("conv --dt=f16 g2mb2ic128iw50oc48kw5pw2", []),
    ("conv --dt=f16 g3mb2ic30ih9oc48kh3ph1", []),
    ("conv --attr-fpmath=tf32 mb2ic16id5ih6iw7oc16kd2kh3kw3pd0ph1pw1", []),
    (
        "conv --dt=u8:s8:s8 --attr-scales=wei:per_oc+dst:common --attr-zero-points=src:common "
        "mb2ic48ih9oc32kh3ph0",
        [],
    ),
    ("deconv --dt=bf16 mb2ic32ih7oc24kh3sh2ph1", []),
    ("conv --dir=BWD_D --dt=f16 mb3ic72ih13iw11oc200kh3kw3ph1pw1", _TEAMS[::2]),
    ("conv --dir=BWD_D --dt=f16 mb9ic72ih41iw38oc136kh3kw3sh2sw2ph1pw1", [*_TEAMS, _STREAMS[1]]),
    ("conv --dir=BWD_D --dt=bf16 g2mb3ic48ih14oc128kh1sh2", _TEAMS[5:6]),
    ("deconv --attr-fpmath=tf32 mb2ic20id3ih5iw6oc12kd2kh4kw5sd1sh2sw3dh1pd0ph1pw2", _TEAMS[5:6]),
    ("deconv --dt=s8:s8:s8 --attr-post-ops=sum mb2ic48iw70oc48kw5sw4pw1", _TEAMS[5:6]),
    (f"conv {_WEIGHTS} mb3ic72ih23iw21oc200kh3kw3ph1pw1", [*_TEAMS, *_PARTS, *_STREAMS]),
    (f"conv {_WEIGHTS} --wtag=acdb mb3ic64ih17iw9oc72kh3kw2sh2sw3dh1ph2pw0", _TEAMS[:4:3]),
    (f"conv {_WEIGHTS} --stag=abx --dtag=abx mb2ic20ih17oc27kh3ph1", []),
    (f"conv {_WEIGHTS} g2mb2ic48id4ih5iw6oc48kd2kh1kw3pd0ph0pw1", []),
    (f"conv {_WEIGHTS} mb7ic120ih9oc250kh3ph1", [_TEAMS[0], _TEAMS[3], _STREAMS[0]]),
    (f"conv {_WEIGHTS} mb5ic40ih7oc48kh1", []),
    (f"conv {_WEIGHTS} mb2ic3ih20oc32kh7sh2ph3", []),
    (f"deconv {_WEIGHTS} mb2ic32ih7oc24kh3sh2ph1", []),
    ("conv --dir=BWD_W --attr-fpmath=tf32 mb2ic16ih9oc24kh3ph1", []),
    (f"ip {_WEIGHTS} mb333ic24ih3iw3oc56", _TEAMS[:1]),
    ("ip --dir=BWD_WB --dt=bf16:f32:bf16 --stag=abx mb37ic24ih3iw3oc50", []),
    ("matmul --dt=bf16 --wtag=ba --attr-post-ops=gate:swish:1 333x456:456x520", _TEAMS),
    ("matmul --dt=f16 --bia-dt=f32 --attr-post-ops=gelu_tanh+gate+sum 2x70x131:2x131x96", _TEAMS),
    ("matmul --attr-fpmath=tf32 --attr-post-ops=gate:relu 9x200:200x37", []),
    (grouped(_UNEVEN, 456, 520, "--dt=bf16 --wtag=acb --attr-post-ops=gate:swish:1"), _TEAMS[::3]),
    ("matmul --dt=bf16 --wtag=ba --attr-post-ops=sum 1333x1000:1000x520", _STREAMS),
    ("matmul --dt=s8:s8:s32 --wtag=acb 2x70x9000:2x9000x72", _STREAMS[:2]),
    (f"matmul {_FP8} --wtag=ba {BLOCKS} 333x2432:2432x384", _STREAMS[:1]),
    (f"matmul {_FP8} --wtag=ba {BLOCKS} 333x1152:1152x384", [*_TEAMS[:5], _TWO_BLOCKS]),
    ("matmul --dt=s8:s8:f32 --attr-scales=src:per_tensor:bf16:1x256 --wtag=ba 9x1280:1280x50", []),
    (f"matmul {_FP8} --attr-scales=src:common+wei:per_tensor:f32:128x32 2x70x640:2x640x96", []),
    ("matmul --dt=bf16 --bia-dt=f32 --attr-post-ops=sum 2x130x4001:2x4001x72", _PARTS),
    ("matmul --dt=u8:s8:f32 --wtag=ba --attr-zero-points=src:common 7x6000:6000x37", _PARTS[:1]),
    (f"matmul {_FP8} --wtag=ba {BLOCKS} 70x6400:6400x128", _PARTS[:1]),
    ("conv --dt=f16 g2mb1ic512ih5oc48kh3ph1", _PARTS[:1]),
    (grouped(_UNEVEN, 456, 520, "--dt=bf16 --wtag=acb"), _TEAMS),
    (grouped(_UNEVEN, 131, 93, "--dt=f16:f16:f32 --bia-dt=f32 --attr-post-ops=sum"), _TEAMS[3:6]),
    (grouped(_MANY, 72, 200, "--dt=f16 --bia-dt=f16 --attr-post-ops=mul:f32:1+sum"), _TEAMS[5:6]),
    (grouped([5], 40, 24, "--attr-fpmath=tf32"), []),
    (grouped(_UNEVEN, 640, 256, f"{_FP8} --wtag=acb {BLOCKS}"), _TEAMS[:5:2]),
    (
        grouped(
            _UNEVEN,
            144,
            176,
            "--dt=u8:s8:s8 --attr-scales=src:1+wei:per_oc+dst:common "
            "--attr-zero-points=src:common+wei:common",
        ),
        [],
    ),
]

MIXED = [
    (f"matmul --dt=bf16:u4:bf16 {BF16} {INT4} 5x640:640x200", _SPLITS),
    (f"matmul --dt=bf16:u4:bf16 {BF16} {INT4} --bia-dt=bf16 150x640:640x200", _SPLITS),
    (f"matmul --dt=bf16:u4:bf16 {BF16} {INT4} --attr-post-ops=sum 1100x384:384x2120", _SPLITS[:1]),
    (f"matmul --dt=f16:s8:f16 {F16} --attr-scales=wei:per_oc 700x300:300x136", _SPLITS),
    (f"matmul --dt=f16:s4:f32 {F16} --attr-scales=wei:per_ocic:f32:32x1 17x416:416x70", _SPLITS),
    (f"matmul --dt=bf16:s8:bf16 {BF16} --attr-scales=wei:per_oc 16x1001:1001x130", _SPLITS),
    (f"matmul --dt=bf16:u8:f32 {BF16} --attr-zero-points=wei:per_oc:u8 2x9x300:2x300x66", []),
    (f"matmul --dt=f16:s8:f16 {F16} --attr-scales=wei:per_ocic:f16:64x1 300x256:256x130", []),
    ("matmul --dt=bf16:f8_e4m3:bf16 --weights=variable --attr-post-ops=relu 3x333:333x77", []),
    ("matmul --dt=f16:f8_e5m2:f16 --attr-scales=wei:per_oc 33x256:256x64", []),
    (grouped(_UNEVEN, 640, 200, f"--dt=bf16:u4:bf16 {BF16} {INT4} --bia-dt=f32"), _SPLITS),
    (grouped(_MANY, 200, 70, f"--dt=f16:s8:f16 {F16} --attr-scales=wei:per_oc"), []),
]

_WARPS = [
    {"warp_rows": 64, "warp_columns": 64, "down": 2, "across": 2, "depth": 128, "split": 1},
    {"warp_rows": 16, "warp_columns": 48, "down": 1, "across": 3, "depth": 64, "split": 99},
    {"warp_rows": 32, "warp_columns": 16, "down": 4, "across": 2, "stages": 2, "split": 1},
]

MULTISTAGE = [
    ("conv --dt=f16 --attr-post-ops=relu g3mb2ic48ih19oc72kh3ph1", _WARPS),
    ("matmul --dt=bf16 --wtag=ba --attr-post-ops=sum 333x1456:1456x520", _WARPS),
    ("matmul --dt=f16 --stag=ba --wtag=ab 328x451:451x520", _WARPS),
    ("matmul --dt=bf16:bf16:f32 --bia-dt=f32 --attr-post-ops=gelu_erf 2x77x131:1x131x93", []),
    ("matmul --dt=bf16 1x4000:4000x1", []),
    ("matmul --attr-fpmath=tf32 --wtag=ba 130x200:200x140", _WARPS[:1]),
    (f"matmul --dt=u8:s8:u8 {_QUANTIZED} --bia-dt=f32 3x99x1300:3x1300x176", _WARPS),
    (f"conv --dt=u8:s8:s8 {_QUANTIZED} mb2ic20ih9oc32kh3ph0", []),
    ("conv --dt=bf16 --stag=abx --weights=variable mb2ic3ih20oc32kh7sh2ph3", _WARPS[:1]),
    ("conv --dir=BWD_D --dt=f16 g2mb3ic32ih15iw12oc60kh3kw3sh2sw2ph1pw1", _WARPS[:1]),
    (f"conv {_WEIGHTS} g3mb5ic48ih19oc72kh3ph1", _WARPS),
    (f"conv {_WEIGHTS} g6mb5ic48ih19oc48kh3sh2ph1", _WARPS[1:2]),
    (f"conv {_WEIGHTS} --wtag=acdb mb2ic3ih40oc32kh7sh2ph3", _WARPS[:1]),
    ("conv --dir=BWD_WB --attr-fpmath=tf32 mb3ic20ih17iw9oc76kh3kw2sh2sw3dh1ph2pw0", _WARPS),
    (f"deconv {_WEIGHTS} --stag=abx --dtag=abx mb2ic32ih7oc24kh3sh2ph1", []),
    ("ip --dir=BWD_WB --attr-fpmath=tf32 mb333ic24ih3iw3oc56", []),
    (grouped(_UNEVEN, 456, 520, "--dt=bf16 --wtag=acb"), _WARPS),
    ("matmul --dt=bf16 --attr-post-ops=gate:swish:1 333x456:456x520", _WARPS),
]

_WALKS = [
    {"warpgroups": 2, "columns": 176, "split": 1, "team": "free"},
    {"warpgroups": 2, "columns": 64, "split": 1, "stages": 4, "team": "pingpong"},
    {"warpgroups": 3, "columns": 96, "split": 1, "team": "pingpong"},
    {"warpgroups": 1, "columns": 64, "split": 3},
]

_HEADS = "1x2x150x32:1x1x32x210:1x1x210x32"

ATTENTION = [
    ("sdpa --dt=bf16 --ktag=abdc 1x3x333x128:1x3x128x407:1x3x407x128", _WALKS),
    ("sdpa --dt=f16 --mask=causal_top_left 2x40x600x64:2x8x64x600:2x8x600x64", _WALKS),
    ("sdpa --dt=bf16 --mask=causal_bottom_right 1x2x300x40:1x2x40x203:1x2x203x24", _WALKS[1:]),
    ("sdpa --dt=bf16 --ktag=abdc 3x8x1x128:3x2x128x1001:3x2x1001x128", _WALKS[3:]),
    ("sdpa --dt=f16 --mask=causal_bottom_right --qtag=acbd 2x6x5x80:2x2x80x260:2x2x260x80", []),
    ("sdpa --dt=f16 --ktag=abdc --keys=variable 2x8x1x64:2x2x64x700:2x2x700x64", _WALKS[3:]),
    ("sdpa --dt=bf16:bf16:bf16:f32 --mask=buffer --vtag=abdc 2x2x77x33:2x2x33x152:2x2x152x35", []),
    (
        "sdpa --dt=f16 --mask=buffer_1d --mdt=f16 --dtag=acbd 1x4x130x256:1x1x256x150:1x1x150x256",
        [],
    ),
    *(
        (f"sdpa --dt=bf16 --sm-scale={scale} --mask=causal_top_left {_HEADS}", _WALKS[3:])
        for scale in (1, 0, -0.2, 9, "runtime")
    ),
    (
        "sdpa --dt=f16 --ktag=abdc --keys=variable --sm-scale=-1 1x4x1x64:1x2x64x99:1x2x99x64",
        [],
    ),
    (f"sdpa --dt=bf16 --attr-dropout=0.2 {_HEADS}", _WALKS[3:]),
    ("sdpa --dt=bf16 --mask=batch_2d --mdt=bf16 2x3x70x128:2x3x128x384:2x3x384x128", _WALKS[3:]),
    ("sdpa --dt=f16 --mask=batch_1d 2x3x70x64:2x3x64x430:2x3x430x64", _WALKS[3:]),
    ("sdpa --dt=bf16 --mask=causal_bottom_right 3x25x300x40:3x5x40x50:3x5x50x35", _WALKS[2:3]),
    ("sdpa --dt=f16 --ktag=abdc --keys=variable 150x4x1x64:150x2x64x200:150x2x200x64", []),
    ("sdpa --dt=bf16 1x1x4x1:1x1x1x1:1x1x1x8", []),
    ("sdpa --dt=f16 1x1x1x1:1x1x1x1:1x1x1x1", []),
]

_FP8 = "sdpa --dt=f8_e4m3:f8_e4m3:f8_e4m3:bf16"
_SCALED = "--attr-scales=query:common:0.5+key:3+value:common:2"
ATTENTION_FP8 = [
    (f"{_FP8} --ktag=abdc {_SCALED} 2x4x333x128:2x2x128x407:2x2x407x128", _WALKS[::3]),
    (f"{_FP8} --mask=causal_bottom_right 1x2x300x40:1x2x40x203:1x2x203x24", _WALKS[2:3]),
    (f"{_FP8} --ktag=abdc --keys=variable 2x8x1x64:2x2x64x700:2x2x700x64", []),
]

_SLABS = [
    {"slabs": 2, "warpgroups": 2, "columns": 32, "stages": 3, "split": 1},
    {"slabs": 1, "warpgroups": 1, "columns": 128, "stages": 2, "split": 3},
]
ATTENTION_MMA = [
    ("sdpa --ktag=abdc 1x3x333x64:1x3x64x407:1x3x407x64", _SLABS),
    (
        "sdpa --mask=causal_bottom_right --qtag=abdc --vtag=abdc 1x2x300x40:1x2x40x204:1x2x204x136",
        [],
    ),
    ("sdpa --attr-fpmath=tf32 --mask=causal_top_left 2x4x150x33:2x2x33x150:2x2x150x35", _SLABS[:1]),
    (
        "sdpa --dt=bf16 --ktag=abdc --mask=causal_top_left 1x4x333x128:1x2x128x407:1x2x407x128",
        _SLABS,
    ),
    ("sdpa --dt=f16 --mask=causal_bottom_right --qtag=acbd 2x6x5x80:2x2x80x520:2x2x520x80", []),
    ("sdpa --dt=f16 --keys=variable --mask=buffer_1d 2x8x1x64:2x2x64x704:2x2x704x64", _SLABS[:1]),
    ("sdpa --dt=bf16:bf16:bf16:f32 --mask=buffer --dtag=acbd 1x4x70x256:1x1x256x75:1x1x75x256", []),
    (f"sdpa --attr-dropout=0.2 --sm-scale=runtime {_HEADS}", []),
    (f"{_FP8} --ktag=abdc {_SCALED} 2x4x70x64:2x2x64x99:2x2x99x64", []),
    ("sdpa 1x1x1x1:1x1x1x1:1x1x1x1", []),
]

_STEPS = [
    {"warpgroups": 2, "key_step": 128, "query_step": 128, "stages": 2, "split": 1},
    {"warpgroups": 2, "key_step": 32, "query_step": 32, "stages": 4, "split": 3},
]
ATTENTION_BACKWARD = [
    (f"sdpa --dir=BWD_D {text}", configs)
    for text, configs in [
        ("--dt=bf16 --ktag=abdc 1x3x333x128:1x3x128x407:1x3x407x128", _STEPS),
        ("--dt=f16 --mask=causal_top_left 2x20x600x64:2x10x64x904:2x10x904x64", _STEPS[1:]),
        ("--dt=bf16 --mask=causal_bottom_right 1x2x300x40:1x2x40x103:1x2x103x24", _STEPS[:1]),
        ("--dt=bf16 --mask=buffer --qtag=abdc --vtag=abdc 2x2x72x33:2x2x33x152:2x2x152x35", []),
        ("--dt=f16 --mask=buffer_1d --dtag=acbd 1x4x130x256:1x1x256x150:1x1x150x200", []),
        ("--dt=bf16 --qtag=acbd --ktag=adbc 2x2x70x192:2x2x192x90:2x2x90x128", []),
        (f"--dt=bf16 --attr-dropout=0.2 --mask=causal_top_left {_HEADS}", _STEPS[:1]),
        *((f"--dt=bf16 --sm-scale={scale} {_HEADS}", []) for scale in (1, -0.2, "runtime")),
        ("--dt=f16 1x1x1x1:1x1x1x1:1x1x1x1", []),
    ]
]

ROWS = [
    ("softmax --sdt=bf16 --ddt=bf16 --axis=1 37x4104", [{"team": 1024}, {"team": 128}]),
    ("softmax --alg=LOGSOFTMAX --axis=2 5x7x17", [{"team": 1}, {"team": 32}]),
    ("softmax --stag=axb --dtag=abx --ddt=u8 --attr-scales=dst:common 3x24x5x5", []),
    ("lnorm --dir=FWD_D --dt=f16 --flags=CH 3x50x776", [{"team": 64, "threads": 512}]),
    ("lnorm --dir=FWD_I --dt=bf16 --flags=CM --inplace=true 9x4096", []),
    ("lnorm --dir=FWD_I --flags=GC 9x1", []),
    ("lnorm 5x1", []),
]

_LOOPS = [{"walk": "loop", "threads": 128}, {"walk": "prefetch", "team": 512}]

GRADIENT_ROWS = [
    ("lnorm --dir=BWD_DW --dt=bf16 --flags=CH 3x401x776", _LOOPS),
    ("softmax --dir=BWD_D --sdt=f16 --ddt=f16 --axis=1 601x1000", _LOOPS),
    ("softmax --dir=BWD_D --alg=LOGSOFTMAX --axis=2 5x7x17", [{"team": 2}]),
    ("softmax --dir=BWD_D --stag=axb --dtag=axb 3x24x5x5", []),
    ("lnorm --dir=BWD_DW --flags=CM --inplace=true 301x2050", _LOOPS[:1]),
    ("lnorm --dir=BWD_DW --flags=GCH 77x13", [{"team": 1}]),
    ("lnorm --dir=BWD_D --dt=f16 --flags=C 1x16384", []),
]

_STRIPS = [{"width": 128, "threads": 128, "parts": 1}, {"width": 8, "unroll": 2, "parts": 999}]

COLUMNS = [
    ("reduction --alg=sum 3001x332:1x332", _STRIPS),
    ("reduction --alg=mean --sdt=bf16 --ddt=bf16 --attr-post-ops=sum 3x1501x72:3x1x72", _STRIPS),
    ("reduction --alg=max --sdt=s8 --ddt=s32 70x5x31x3:1x5x1x3", _STRIPS[1:]),
    ("reduction --alg=sum --sdt=s32 --ddt=f32 2000x40:1x40", []),
    ("reduction --alg=norm_lp_sum --p=2 --stag=axb 9x20x3x7:1x20x3x1", []),
    ("bnorm --dir=FWD_D --dt=f16 --tag=axb --flags=CHR mb3ic40ih23", []),
    ("bnorm --dir=BWD_DW --tag=axb --flags=CH mb3ic19ih7", _STRIPS[1:]),
    ("lnorm --dir=BWD_DW --flags=CH 70x8200", []),
]

_PATCHES = [{"rows": 32, "columns": 128, "threads": 512}]

TRANSPOSE = [
    ("reorder --sdt=bf16 --ddt=bf16 --stag=ab --dtag=ba 200x136", _PATCHES),
    ("reorder --stag=abx --dtag=axb --attr-post-ops=sum 3x37x7x7", _PATCHES),
    ("reorder --sdt=s4 --ddt=u8 --attr-scales=src:per_dim_1 --stag=axb --dtag=abx 2x24x5x12", []),
    ("reorder --sdt=u8 --ddt=f16 --stag=abcd --dtag=dcba 18x3x5x8", []),
]

_TILES = [{"lanes": 2, "pixels": 4, "lines": 4}, {"lanes": 8, "pixels": 3, "lines": 1}]

DEPTHWISE = [
    ("conv --dt=f16 --attr-post-ops=relu g40mb3ic40ih13iw17oc40kh7kw7ph3pw3", _TILES),
    ("conv --dt=bf16 --attr-post-ops=sum+mul:f32:per_oc g6mb2ic24ih9iw11oc24kh3kw3sh2sw2", _TILES),
    ("conv --weights=variable g7mb2ic7ih17iw19oc7kh3kw2sh2sw3dh1dw2ph2pw0", _TILES[:1]),
    ("conv --dt=f16 g3mb2ic24ih9oc24kh3ph1", _TILES[1:]),
    ("conv --dt=f16 g8mb2ic8iw50oc16kw4pw3ow50", _TILES[1:]),
    ("conv --dt=f16 g8mb2ic8id5ih6iw7oc8kd2kh3kw3pd0ph1pw1", _TILES[:1]),
    ("conv --dt=f16 g4mb1ic4ih20oc4kh31ph15", _TILES[1:]),
    ("conv --dt=f16 --stag=abx --dtag=axb mb2ic3ih21oc24kh3sh2ph1", _TILES[1:]),
    (f"conv --dt=u8:s8:u8 {_QUANTIZED} g16mb2ic16ih9oc16kh3ph1", _TILES),
    ("conv --dt=u8:s8:s32 --attr-zero-points=src:per_dim_1 g8mb2ic8ih9oc8kh3ph1", _TILES[:1]),
    ("conv --dir=BWD_D --dt=f16 g24mb2ic24ih9oc24kh5ph2", _TILES[1:]),
    ("conv --dir=BWD_D --dt=bf16 g12mb2ic12ih11oc24kh3sh2ph1", _TILES[:1]),
    ("deconv --attr-post-ops=add:f32:per_tensor g8mb2ic8ih7oc8kh3sh2ph1", _TILES[:1]),
]

_RUNS = [{"lanes": 2, "pixels": 4, "width": 8, "threads": 128}, {"lanes": 8, "pixels": 1}]

DEPTHWISE_GRADIENT = [
    (f"conv {_WEIGHTS} g40mb3ic40ih13iw17oc40kh7kw7ph3pw3", _RUNS),
    ("conv --dir=BWD_W --dt=bf16 g6mb2ic24ih9iw11oc24kh3kw3sh2sw2", _RUNS),
    ("conv --dir=BWD_WB g7mb2ic21ih17iw19oc7kh3kw2sh2sw3dh1dw2ph2pw0", _RUNS[:1]),
    (f"conv {_WEIGHTS} g8mb2ic8iw50oc16kw4pw3ow50", _RUNS[:1]),
    (f"conv {_WEIGHTS} g8mb2ic8id5ih6iw7oc8kd2kh3kw3pd0ph1pw1", []),
    (f"conv {_WEIGHTS} g32mb1ic32ih20oc32kh31ph15", _RUNS[:1]),
    ("conv --dir=BWD_WB --stag=abx mb2ic3ih21oc24kh3sh2ph1", []),
    (f"deconv {_WEIGHTS} g8mb2ic8ih7oc8kh3sh2ph1", []),
]

_SIDES = [{"rows": 128, "columns": 128, "depth": 8}]

TILED = [
    ("matmul --bia-dt=f32 --bia_mask=2 --attr-post-ops=relu 130x1001:1001x70", _SIDES),
    ("matmul --bia-dt=f32 --attr-post-ops=tanh+sum 2x133x47:2x47x219", _SIDES),
    ("matmul --stag=ba --wtag=ba --dtag=ba 133x47:47x219", _SIDES),
    (f"matmul --dt=bf16:u4:bf16 {BF16} --attr-zero-points=wei:per_oc 70x130:130x66", []),
    ("matmul --dt=u8:s8:f32 --attr-scales=wei:per_ocic:f32:32x1 70x96:96x66", []),
    (f"conv --dt=u8:s8:f32 {_QUANTIZED} g2mb2ic16ih9oc18kh3ph1", []),
    ("conv --dir=BWD_WB g2mb5ic20ih17iw9oc26kh3kw2sh2sw1ph1pw0", _SIDES),
    ("ip --dir=BWD_WB mb777ic24oc50", []),
    ("deconv --stag=abx mb2ic8ih7oc9kh3sh2ph1", []),
]

GENERAL = [
    ("matmul --bia-dt=f32 --attr-post-ops=tanh 33x47:47x19", []),
    ("matmul 16x0:0x16", []),
    ("matmul --attr-post-ops=gate:swish:1 33x47:47x19", []),
    ("matmul 0x4:4x3", []),
    ("matmul --wtag=ba 2x5000:5000x3", [{"threads": 512}]),
    ("matmul --dt=f32:u4:f32 --attr-fpmath=strict:true 9x64:64x30", []),
    ("matmul --dt=f8_e4m3:f8_e4m3:f32 --attr-acc-mode=f32 20x300:300x20", []),
    ("conv --dt=f16 g24mb2ic24ih9oc24kh3ph1", []),
    (f"conv --dt=u8:s8:f32 {_QUANTIZED} mb2ic16ih9oc8kh3ph1", []),
    (f"conv --dt=s8:s8:f32 {_QUANTIZED} g16mb2ic16ih5oc16kh3ph1", []),
    ("sdpa --mask=causal_bottom_right 1x4x33x20:1x2x20x29:1x2x29x12", []),
    ("sdpa --sm-scale=runtime 1x2x5x1:1x2x1x1:1x2x1x3", []),
    ("sdpa --sm-scale=0 1x2x5x4:1x2x4x7:1x2x7x3", []),
    (
        "sdpa --dt=f16:s8:s8:f16 --attr-scales=key:common+value:common 1x2x9x16:1x2x16x9:1x2x9x16",
        [],
    ),
    ("deconv mb2ic8ih7oc6kh3sh2ph1", []),
    ("gnorm --dir=FWD_D --dt=f16 --tag=axb --flags=CH g32mb2ic320ih41", []),
    ("bnorm --dir=FWD_D --flags=CHR mb3ic19ih7", []),
    ("softmax --sdt=bf16 --ddt=bf16 --axis=1 3x1001x7", []),
    ("softmax --sdt=f64 --ddt=f64 2x40000", []),
    ("pool --dir=FWD_I --dt=f16 --tag=axb --alg=avg_np mb2ic24ih9oh5kh3sh2ph1", []),
    ("reduction --alg=max --sdt=s8 --ddt=s32 5x300x77:5x1x1", []),
    ("binary --sdt=bf16:f32 --ddt=u8 --alg=div 4x33x16:1x33x1", []),
    ("reorder --sdt=s4 --ddt=bf16 --stag=abx --dtag=aBx8b 2x13x5x6", []),
    ("concat --axis=1 2x5x8:2x0x8:2x7x8", []),
    ("eltwise --alg=gelu_tanh 1000x1024", [{"vectors": 4}]),
    ("eltwise --alg=swish --alpha=1.5 --inplace=true 1001x1001", []),
    ("eltwise --alg=logistic 1000x1024", []),
    ("eltwise --alg=soft_relu --alpha=1 --dt=f16 --tag=aBx16b 3x19x5x7", []),
    ("eltwise --alg=exp --dt=f8_e5m2 64x66", []),
    ("eltwise --alg=linear --alpha=2 --beta=1 --dt=s8 64x48", []),
]

ONLINE = [
    ("sdpa --mask=causal_bottom_right 1x4x70x20:1x2x20x90:1x2x90x72", [{"columns": 64}]),
    ("sdpa --dt=f16 --attr-dropout=0.2 --mask=buffer_2d 2x4x5x24:2x2x24x70:2x2x70x8", []),
]

LINES = [
    ("decayed 5x4100", [{"threads": 32}, {"threads": 8, "vectors": 1}, {"lanes": "across"}]),
    ("decayed --dt=bf16 --tag=ba 70x37", [{"lanes": "along"}]),
    ("decayed 2x20001", []),
    ("decayed 2x20000", []),
    ("looked_up --dt=f16:s64 300x72:2001x5", [{"lanes": "along"}]),
]

CASES = {
    "gemm": GEMM,
    "mixed": MIXED,
    "multistage": MULTISTAGE,
    "attention": ATTENTION,
    "attention_fp8": ATTENTION_FP8,
    "attention_mma": ATTENTION_MMA,
    "attention_backward": ATTENTION_BACKWARD,
    "rows": ROWS,
    "gradient_rows": GRADIENT_ROWS,
    "columns": COLUMNS,
    "transpose": TRANSPOSE,
    "depthwise": DEPTHWISE,
    "depthwise_gradient": DEPTHWISE_GRADIENT,
    "tiled": TILED,
    "online": ONLINE,
    "lines": LINES,
    "general": GENERAL,
}
