"""The elementwise, row and window schedules, over layouts, ragged sizes and random configs."""

import pytest

from support import assert_right, assert_sampled_configs_right, machine_or_skip
from tilewright.problems import parse
from tilewright.problems.errors import UnsupportedError
from tilewright.schedules import compiler
from tilewright.schedules.registry import default_config

CHAIN = "--attr-post-ops=mul:s8:per_oc+sum:0.25+relu:0.1+add:bf16:per_tensor"

ELEMENTWISE = [
    "eltwise --alg=gelu_erf --dt=bf16 --inplace=true 67x1031",
    "eltwise --alg=exp --tag=aBx16b 2x19x5x3",
    f"binary --sdt=u8:s8 --ddt=s8 --stag=axb:abx {CHAIN} 5x37x1x9:1x37x21x9",
    "binary --alg=select --stag=aBx8b:abx 3x17x7:3x1x7",
    "binary --alg=ge --attr-scales=src:common:2+src1:common:3 1x1:1x1",
    "prelu --sdt=bf16:f32 --stag=axb:any 2x35x31x33:1x35x1x1",
    "sum --sdt=f32:bf16:s8 --stag=abx:axb:axb --scales=0.5:2:3 3x21x37",
    "concat --stag=aBx16b:abx:axb --dtag=aBx16b 2x19x5:2x32x5:2x3x5",
    "concat --axis=2 --sdt=s8 --attr-scales=msrc1:common:2 33x31x30:33x31x1:33x31x70",
    "shuffle --tag=aBx16b --group=3 --dt=u8 2x36x5",
    "shuffle --tag=axb --group=4 2x72x5",
    f"resampling --alg=linear --tag=aBx16b {CHAIN} ic19id3od5ih7oh4iw5ow11",
    "resampling --alg=linear --sdt=bf16 ic3ih9oh20iw23ow50",
    "resampling --alg=nearest --sdt=s8 --ddt=s8 ic3iw100ow37",
    "reorder --dtag=axb 3x67x19x23",
    "reorder --stag=axb --sdt=u8 --ddt=bf16 2x3x33x35",
    "reorder --sdt=f64 --dtag=ba 33x17",
    "reorder --ddt=s8 --dtag=ABx4b16a4b --attr-scales=dst:per_dim_0 35x19x3x3",
    "reorder --stag=aBx8b --dtag=aBx16b --attr-post-ops=sum:0.5 2x27x5",
    "reorder --strides=1x40:50x1 33x17",
    "reorder --ddt=u4 --dtag=ba 201x199",
    "reorder --sdt=s4 --ddt=f4_e2m1 --dtag=BA16a16b 19x22",
    "reorder --sdt=u4 --attr-scales=src:3:f16:32x1 --attr-zero-points=src:3:u8:32x1 64x24",
    "gnorm --flags=GCH --tag=axb g3ic30ih9",
]
ROWS = [
    "softmax --inplace=true 131x197",
    "softmax --alg=logsoftmax --sdt=bf16 --ddt=f16 1x70001",
    "softmax --axis=1 --ddt=f8_e4m3 --attr-scales=dst:common:0.25 3x21x17x33",
    "softmax --axis=2 --stag=axb --dtag=abx --sdt=f64 --ddt=f64 2x5x7x3",
    f"softmax --stag=aBx16b {CHAIN} 2x35x9",
    "softmax --stag=aBx16b --axis=2 2x32x9",
    "softmax --axis=0 2500x19",
    "softmax 5x1",
    "lnorm --flags=CH --stat_tag=ba --inplace=true 7x9x771",
    "lnorm --dir=FWD_I --flags=CM --dt=bf16:s8 --ss_dt=f16 --attr-scales=dst:common:0.1 33x4097",
    "lnorm --tag=axb --flags=H 3x19x33",
    "lnorm 1x1",
    "gnorm --flags=CH --tag=axb --attr-post-ops=swish:1 g4mb3ic40ih23",
    "gnorm --flags=CH g3mb1ic12ih37",
    "gnorm --flags=C --tag=aBx16b g2ic24ih5",
    "gnorm --flags=CH --tag=axb g1mb1ic6iw70",
    "bnorm --flags=CHA --tag=axb mb5ic67ih19",
    "bnorm --flags=CHR --dt=bf16 mb9ic7ih13",
    "bnorm --tag=aBx16b mb70ic19iw7",
    f"reduction --alg=norm_lp_sum --p=2 --eps=0.5 {CHAIN} 5x37x3x41:1x37x3x1",
    "reduction --alg=max --sdt=s8 --stag=axb 33x17x129:1x1x1",
    "reduction --alg=mul 7x5x4100:7x1x4100",
    "reorder --ddt=s8 --dtag=xba --oflag=zp_comp:1+s8s8_comp:3 --attr-post-ops=sum 17x19x3",
]
WINDOWS = [
    "pool --tag=axb --dt=bf16 ic70ih23kh3sh2ph1",
    f"pool --tag=axb --alg=avg_np --dt=u8 {CHAIN} ic19id5ih7iw19kd2kh3kw5pd1ph1pw3dw1",
    "pool --alg=avg_p ic3ih37kh3sh3ph2",
    "pool --dt=s8 ic2iw331kw4sw2pw3",
    "pool --tag=aBx16b ic19ih9oh4kh2sh2ph0",
    "pool --tag=axb --alg=avg_np ic200ih9kh9",
    "pool mb1ic1ih3kh1ph1",
    "lrn --tag=axb ic37ih5",
    "lrn --tag=aBx16b ic37ih5ls4beta0.6",
    "lrn --alg=within ic2ih19ls3",
    "lrn --alg=within ic15",
    "conv --stag=abx --dtag=abx --attr-post-ops=relu g5ic5oc10ih19kh3sh2ph1",
    "conv --stag=abx --dtag=abx --dt=u8:s8:s8 --attr-scales=wei:per_oc"
    " --attr-zero-points=src:common:3 g3ic3oc3ih21kh5ph2",
]


@pytest.mark.parametrize("text", [*ELEMENTWISE, *ROWS, *WINDOWS])
def test_the_default_and_random_configs_are_right(text):
    assert_right(text)
    assert_sampled_configs_right(text, 1, threads=3)


@pytest.mark.parametrize("text", [*ELEMENTWISE, *ROWS, *WINDOWS][::3])
def test_avx2_is_right(text):
    assert_right(text, "avx2")


@pytest.mark.parametrize("rows", ["keep", "whole", "split"])
@pytest.mark.parametrize("text", ["softmax 37x65", "softmax --axis=0 37x65", "lnorm 37x65"])
def test_every_way_through_rows_is_right(text, rows):
    assert_right(text, config={"rows": rows, "tile": 4, "prefetch": 1})


@pytest.mark.parametrize(
    "text",
    [
        *("softmax 0x4", "softmax 4x0", "lnorm 0x4", "bnorm mb0ic3iw2", "gnorm g1mb0ic3iw2"),
        *("binary 0x4:1x4", "reduction 3x0:3x1", "pool mb0ic3iw4kw2", "reorder --ddt=s4 0x3"),
    ],
)
def test_empty_tensors(text):
    assert_right(text)


def test_a_single_long_row_is_shared_among_threads():
    problem, machine = parse("softmax 1x100000"), machine_or_skip(threads=2)
    module = compiler.build(problem, machine, default_config(problem, machine))
    assert sum(region.threads == 2 for region in module.run.regions) == 3
    assert module.run.shared_bytes + module.run.own_bytes < 4096


def test_four_bits_with_gaps_are_refused():
    with pytest.raises(UnsupportedError, match="gaps"):
        default_config(parse("reorder --ddt=s4 --strides=:9x1 4x6"), machine_or_skip())
