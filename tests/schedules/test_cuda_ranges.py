"""One GPU kernel is right at every size of its ranges. Also run under compute-sanitizer."""

import pytest

from support.kernels import assert_right_at_sizes, machine_or_skip
from tilewright.dsl.cuda import nvcc
from tilewright.problems import parse
from tilewright.runtime.config import Config
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config, for_target, space_of
from tilewright.targets import host

HOPPER = host.resolve("cuda:sm_90a", runnable=False)

LINEAR = "matmul --size=m=0:700@300 --dt=bf16 --wtag=ba --bia-dt=bf16 {m}x2560:2560x200"
MIXED = "matmul --dt=bf16:u4:bf16 --attr-fpmath=bf16:true --attr-scales=wei:per_ocic:bf16:128x1"
BLOCKS = "--attr-scales=src:per_tensor:f32:1x128+wei:per_tensor:f32:128x128"
NHWC, IMAGES = "--dt=f16 --stag=axb --dtag=axb", "--size=n=0:5@2+h=3:30@14+w=3:30@14"

# Each is one part, which must serve sizes far from its sample point too.
PARTS = [
    ("gemm", LINEAR, {"team": "cooperative", "rows": 128, "split": 1, "down": 2}),
    ("gemm", LINEAR, {"team": "pingpong", "rows": 64, "split": 1, "across": 2}),
    ("gemm", LINEAR, {"team": "cooperative", "rows": 192, "columns": 64, "split": 3}),
    ("gemm", LINEAR, {"team": "cooperative", "rows": 128, "columns": 128, "split": 10}),
    ("gemm", LINEAR, {"team": "stream", "rows": 128, "columns": 64}),
    ("gemm", "matmul --size=b=0:4@2+l=1:200@64 --dt=f16 {b}x{l}x72:1x72x40", {}),
    ("gemm", "matmul --size=l=0:200@64 --dt=f16 --weights=variable 3x{l}x64:3x64x{l}", {}),
    (
        "gemm",
        "matmul --size=l=1:300@256 --dt=f16 --weights=variable 3x{l}x{l}:3x{l}x64",
        {"team": "cooperative", "split": 4},
    ),
    (
        "gemm",
        "matmul --size=m=0:300@99 --dt=u8:s8:f32 --attr-zero-points=src:common+wei:common "
        "{m}x256:256x72",
        {},
    ),
    ("gemm", f"matmul --size=m=1:300@99 --dt=f8_e4m3:f8_e4m3:bf16 {BLOCKS} {{m}}x512:512x256", {}),
    ("gemm", f"conv {IMAGES} {NHWC} mb{{n}}ic64ih{{h}}iw{{w}}oc64kh3kw3sh2sw2ph1pw1", {}),
    ("gemm", f"conv {IMAGES} --dt=f16 mb{{n}}ic32ih{{h}}iw{{w}}oc24kh1kw1", {}),
    ("gemm", f"deconv {IMAGES} {NHWC} mb{{n}}ic64ih{{h}}iw{{w}}oc64kh3kw3sh2sw2ph1pw1", {}),
    ("mixed", f"{MIXED} --size=m=0:150@16 {{m}}x512:512x256", {}),
    ("multistage", LINEAR, {"split": 3}),
    ("multistage", "matmul --size=l=0:200@64 --dt=f16 --weights=variable 3x{l}x{l}:3x{l}x64", {}),
    ("multistage", f"conv {IMAGES} {NHWC} mb{{n}}ic3ih{{h}}iw{{w}}oc40kh3kw3sh2sw2ph1pw1", {}),
    (
        "gemm",
        "matmul --size=m=0:300@99 --dt=bf16 --wtag=ba --attr-post-ops=gate:swish:1 {m}x256:256x256",
        {},
    ),
    ("tiled", "matmul --size=m=0:300@99+k=0:70@32 --weights=variable {m}x{k}:{k}x50", {}),
    ("tiled", f"conv {IMAGES} mb{{n}}ic8ih{{h}}iw{{w}}oc24kh3kw3ph1pw1", {}),
    ("depthwise", f"conv {IMAGES} {NHWC} g32mb{{n}}ic32ih{{h}}iw{{w}}oc32kh3kw3ph1pw1", {}),
    ("rows", "lnorm --size=n=0:4@2+l=1:50@9 --dt=bf16 --flags=CH {n}x{l}x200", {}),
    ("rows", "softmax --size=n=0:9@4+l=0:700@64 --sdt=bf16 --ddt=bf16 --axis=1 {n}x{l}", {}),
    ("columns", "reduction --size=n=0:3000@2000 --alg=sum {n}x256:1x256", {}),
    ("columns", "bnorm --size=n=1:4@2+h=2:30@14 --tag=axb --flags=CH mb{n}ic32ih{h}", {}),
    ("transpose", f"reorder {IMAGES} --stag=abx --dtag=axb {{n}}x40x{{h}}x{{w}}", {}),
    ("general", "binary --size=n=1:6@2+l=0:40@9 --alg=add {n}x3x{l}x{l}:{n}x1x1x{l}", {}),
    ("general", "concat --size=a=0:20@4+b=0:20@4 --axis=1 2x{a}:2x{b}", {}),
    ("general", "reduction --size=n=0:30@4+l=1:200@64 --alg=mean {n}x{l}:{n}x1", {}),
    ("general", "softmax --size=n=0:40@4+l=0:600@64 --axis=1 {n}x{l}x70", {}),
    ("general", f"reorder {IMAGES} --stag=abx --dtag=aBx16b {{n}}x40x{{h}}x{{w}}", {}),
    ("general", f"pool {IMAGES} --alg=avg_np mb{{n}}ic8ih{{h}}iw{{w}}kh3kw3sh2sw2ph1pw1", {}),
    ("general", f"gnorm {IMAGES} --tag=axb --flags=CH g4mb{{n}}ic32ih{{h}}iw{{w}}", {}),
    ("general", "resampling --size=h=1:19@4 --alg=linear mb2ic8ih{h}oh{2*h+1}", {}),
]
WHOLE = [
    "matmul --size=m=0:1500 --dt=bf16 --wtag=ba --attr-post-ops=relu {m}x1024:1024x1000",
    "matmul --size=b=0:4+l=1:90 --attr-post-ops=add:f32:per_tensor {b}x{l}x24:1x24x20",
    "eltwise --size=n=0:9+x=1:50 --dt=bf16 --alg=relu {n}x{x}",
]


def config_of(schedule, text, knobs, machine):
    space = space_of(for_target(parse(text), "cuda"), machine, {"schedule": schedule})
    return space.nearest({**space.default(), **knobs})


@pytest.mark.gpu
@pytest.mark.parametrize(("schedule", "text", "knobs"), PARTS)
def test_a_part_is_right_at_the_ends_and_between(schedule, text, knobs):
    config = config_of(schedule, text, knobs, machine_or_skip("cuda"))
    assert_right_at_sizes(text, target="cuda", config=config)


@pytest.mark.gpu
@pytest.mark.parametrize("text", WHOLE)
def test_a_whole_range_is_right(text):
    assert_right_at_sizes(text, target="cuda")


@pytest.mark.gpu
def test_rows_of_every_length_find_a_team():
    lengths = [1, 7, 8, 128, 129, 136, 1023, 4096, 8193, 32768, 32769, 40000]
    text = "softmax --size=l=1:40000 --sdt=bf16 --ddt=bf16 --axis=1 3x{l}"
    assert_right_at_sizes(text, [{"l": length} for length in lengths], "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "text",
    [
        "matmul --dt=bf16 --bia-dt=bf16 {b}x{l}x72:1x72x40",
        f"conv {NHWC} mb{{b}}ic64ih{{l}}oc64kh3ph1",
        "lnorm --flags=CH {b}x{l}x200",
    ],
)
def test_wide_indices_are_right(text):
    text = text.replace(" ", " --size=b=1:65536@2+l=1:65536@20 ", 1)
    config = default_config(for_target(parse(text), "cuda"), machine_or_skip("cuda"))
    points = [{"b": 1, "l": 1}, {"b": 3, "l": 37}]
    assert_right_at_sizes(text, points, "cuda", Config({**config, "index_bits": 64}))


@pytest.mark.parametrize(("schedule", "text", "knobs"), PARTS[::7])
def test_a_part_takes_its_sizes_as_parameters(schedule, text, knobs):
    problem, config = for_target(parse(text), "cuda"), config_of(schedule, text, knobs, HOPPER)
    grids = compiler.schedule(problem, HOPPER, config).run
    passed = {name for grid in grids for scalar in grid.scalars for name in scalar.size.ranges}
    assert passed == problem.ranges.keys()


@pytest.mark.skipif(nvcc.find() is None, reason="needs nvcc")
def test_only_a_range_that_overflows_32_bits_gets_a_wide_part():
    def built(high):
        problem = parse(f"eltwise --size=n=1:{high} --alg=relu {{n}}x1024")
        return compiler.schedule(problem, HOPPER, default_config(problem, HOPPER))

    assert [module.config.get("index_bits") for module in built(1 << 20).modules] == [None, 64]
    assert [module.config.get("index_bits") for module in built(1 << 19).modules] == [None]
