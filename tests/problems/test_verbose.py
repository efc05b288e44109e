"""Logs of oneDNN, new and old, and Tilewright's own."""

import tracemalloc

import pytest

from tilewright.problems import parse, read_workload

NEW = "onednn_verbose,v1,primitive,exec,cpu,"
MATMUL = (
    NEW
    + "matmul,brg_matmul:avx512_core,undef,src:f32::blocked:ab::f0 wei:f32:a:blocked:BA16a64b::f0 "
    "dst:f32::blocked:ab::f0,attr-scratchpad:user,,8x16:16x32,0.01"
)
PLAIN = "src:f32::blocked:ab::f0 dst:f32::blocked:ab::f0"
PRODUCT = f"{PLAIN} wei:f32::blocked:ab::f0"
HEADS = " ".join(f"{name}:f16::blocked:abcd::f0" for name in ("query", "key", "val", "dst"))
SCORES = "1x2x4x8:1x2x8x6:1x2x6x8"

LINES = {
    NEW + "matmul,brg,undef,src:u8::blocked:abc:640x80x1:f0 wei:s4::blocked:acb::f0 "
    "bia:f32::blocked:abc::f0_mask4 dst:f8_e4m3::blocked:abc::f0,"
    "attr-scales:src0:0:f16+wei:6:bf16:32x1 attr-zero-points:src0:0:s32 "
    "attr-post-ops:eltwise_clip:0:3.40282e+38+binary_add:f32:6:abc,runtime_dims_masks:2:0,"
    "2x8x64:1x64x4,0.2": (
        "matmul --dt=u8:s4:f8_e4m3 --strides=640x80x1:: --wtag=acb --bia-dt=f32 --bia_mask=4 "
        "--attr-scales=src:common:runtime:f16+wei:per_ocic:bf16:32x1 "
        "--attr-zero-points=src:common:runtime "
        "--attr-post-ops=clip:0:3.40282e38+add:f32:6 --runtime_dims_masks=2:0 2x8x64:1x64x4"
    ),
    "onednn_verbose,v1,1693533460193.346924,primitive,exec,cpu,convolution,jit,forward_training,"
    "src:bf16:a:blocked:aBcd16b::f0 wei:bf16:a:blocked:Abcde16a::f0 bia:undef::undef::: "
    "dst:bf16:a:blocked:aBcd16b::f0,,alg:convolution_direct,"
    "g32mb1_ic32oc32_ih9oh7kh3sh1dh0ph0_iw9ow7kw3sw1dw0pw0,0.3": (
        "conv --dir=FWD_I --dt=bf16 g32mb1ic32oc32ih9kh3"
    ),
    "onednn_verbose,primitive,exec,cpu,inner_product,gemm,forward_inference,"
    "src_f32::blocked:ab::f0 "
    "wei_f32::blocked:ab::f0 bia_f32::blocked:a::f0 dst_f32::blocked:ab::f0,,,mb4ic8oc2,0.1": (
        "ip mb4ic8oc2"
    ),
    "onednn_verbose,exec,cpu,matmul,gemm:jit,undef,src_f32::blocked:abc:f0 wei_f32::blocked:abc:f0 "
    "dst_f32::blocked:abc:f0,,,6x20x16:6x16x20:6x20x20,0.1": "matmul 6x20x16:6x16x20",
    "dnnl_verbose,exec,cpu,convolution,jit:avx2,forward_training,src_f32::blocked:aBcd8b:f0 "
    "wei_f32::blocked:abcd:f0 bia_undef::undef::f0 dst_f32::blocked:aBcd8b:f0,"
    "scratchpad_mode:user;post_ops:'sum;eltwise_relu;';,alg:convolution_direct,"
    "mb2_ic16oc16_ih7oh7kh5sh1dh0ph2_iw7ow7kw5sw1dw0pw2,0.02": (
        "conv --dir=FWD_I --stag=nChw8c --dtag=nChw8c --attr-post-ops=sum+relu ic16oc16ih7kh5ph2"
    ),
    "mkldnn_verbose,exec,cpu,eltwise,jit:avx2,forward_training,data_f32::blocked:acdb:f0 "
    "diff_undef::undef::f0,,alg:eltwise_relu alpha:0.5 beta:0,2x16x7x7,0.01": (
        "eltwise --tag=axb --alpha=0.5 2x16x7x7"
    ),
    NEW + "pooling,jit,forward_training,src:f32::blocked:acdb::f0 dst:f32:a:blocked:acdb::f0 "
    "ws:undef::undef:::,,alg:pooling_avg_exclude_padding,"
    "mb1ic8_ih8oh4kh2sh2dh0ph0_iw8ow4kw2sw2dw0pw0,0.1": (
        "pool --tag=axb --alg=avg_np mb1ic8ih8kh2sh2"
    ),
    NEW + "layer_normalization,jit,forward_inference,src:bf16::blocked:ab::f0 "
    "dst:bf16::blocked:ab::f0 stats:undef::undef::: scale:bf16::blocked:a::f0,,flags:CM,4x8,0.1": (
        "lnorm --dir=FWD_I --dt=bf16 --ss_dt=bf16 --flags=CM --eps=runtime 4x8"
    ),
    NEW + "binary,jit,undef,src:f32::blocked:ab::f0 src:bf16::blocked:ab::f0 "
    "src:s8::blocked:ab::f0 dst:f32::blocked:ab::f0,,alg:binary_select,4x8:1x8:4x8,0.1": (
        "binary --sdt=f32:bf16 --alg=select 4x8:1x8"
    ),
    NEW
    + "reorder,jit,undef,src:f32::blocked:ab::f0 dst:s8:p:blocked:Ab16a::f9:s8m1:zpm1,,,4x8,0.1": (
        "reorder --ddt=s8 --dtag=Ab16a --oflag=s8s8_comp:1+zp_comp:1 4x8"
    ),
    NEW + "sdpa,ocl,forward_inference,query:f16::blocked:abcd::f0 key:s8::blocked:abdc::f0 "
    "val:f16::blocked:abcd::f0 msk:f16::blocked:abcd::f0 dst:f16::blocked:abcd::f0,"
    "attr-scales:key:0:f16,alg:softmax_accurate msk:1d scl:div:f16:device,"
    "1x2x4x8:1x2x8x6:1x2x6x8,0.1": (
        "sdpa --dt=f16:s8:f16:f16 --ktag=abdc --mask=buffer_1d --mdt=f16 "
        "--attr-scales=key:common:runtime:f16 --sm-scale=runtime 1x2x4x8:1x2x8x6:1x2x6x8"
    ),
    NEW + f"sdpa,ocl,forward_inference,{HEADS},,msk:causal:top_left,{SCORES},0.1": (
        f"sdpa --dt=f16 --mask=causal_top_left {SCORES}"
    ),
    NEW + f"sdpa,ocl,forward_inference,{HEADS},,msk:causal_bottom_right,{SCORES},0.1": (
        f"sdpa --dt=f16 --mask=causal_bottom_right {SCORES}"
    ),
    NEW + f"group_normalization,jit,backward,{PLAIN},,flags:CH,g2mb2ic8,0.1": (
        "gnorm --dir=BWD_DW --flags=CH --eps=runtime g2mb2ic8"
    ),
    "dnnl_verbose,exec,cpu,batch_normalization,jit,forward_inference,data_f32::blocked:ab:f0,,"
    "flags:GS,mb2ic8,0.1": "bnorm --dir=FWD_I --flags=GCH --eps=runtime mb2ic8",
    NEW + "lrn,jit,forward_inference,data:f32::blocked:abcd::f0,,alg:lrn_across_channels,"
    "mb2ic8ih5iw5ls3beta0.5,0.1": "lrn --alpha=runtime --k=runtime mb2ic8ih5ls3beta0.5",
    NEW + f"sum,jit,undef,src:f32::blocked:ab::f0 {PLAIN},,,4x8,0.1": "sum --scales=runtime 4x8",
    NEW + f"reorder,jit,undef,{PLAIN},attr-scales:src0:0:0.25+dst:0:*,,4x8,0.1": (
        "reorder --attr-scales=src:common:0.25+dst:common:runtime 4x8"
    ),
    NEW + f"matmul,ref,undef,{PRODUCT},attr-dropout:ab:s64:0:0,,4x16:16x8,0.1": (
        "matmul --attr-dropout=runtime:runtime:ab:0 4x16:16x8"
    ),
    NEW + "reorder,ref,undef,src:f32::blocked:a::f0 dst:bf16::blocked:a::f0,"
    "attr-rounding-mode:dst:stochastic,,8,0.1": (
        "reorder --ddt=bf16 --attr-rounding-mode=dst:stochastic:runtime 8"
    ),
    NEW + f"matmul,ref,undef,{PRODUCT},attr-post-ops:binary_select:f32:2+eltwise_relu:0:0:3"
    "+binary_add:f32:3:ba:0x1,,4x16:16x8,0.1": (
        "matmul --attr-post-ops=select:f32.2:3+relu+linear:3+add:f32:2 4x16:16x8"
    ),
    "onednn_verbose,exec,cpu,gemm_api,,undef,src_f32::blocked:ba:f0 wei_f32::blocked:ab:f0 "
    "dst_f32::blocked:ab:f0,lda:6 ldb:9 attr-scales:src:common:2 attr-post-ops:sum:0.5 ,,"
    "4x16:16x8,0.1": (
        "matmul --strides=1x6:9x1: --attr-scales=src:common:2 --attr-post-ops=sum:0.5 4x16:16x8"
    ),
    f"onednn_verbose,exec,cpu,gemm_api,,undef,{PRODUCT},attr-oscale:common:2 ,4x16:16x8,0,1": (
        "matmul --attr-scales=src:common:2 4x16:16x8"
    ),
    NEW + "gemm_api,,undef,src_u8::blocked:ab:f0 wei_s8::blocked:ab:f0 dst_s32::blocked:ab:f0,,,"
    "4x16:16x8,0.1": (
        "matmul --dt=u8:s8:s32 --bia-dt=s32 --bia_mask=3 "
        "--attr-zero-points=src:common:runtime+wei:common:runtime 4x16:16x8"
    ),
    f"onednn_verbose,v1,ukernel,exec,cpu,brgemm,,undef,{PRODUCT},,bs:3 beta:1,4x16:16x8,0.1": (
        "brgemm --bs=3 --beta=1 4x16:16x8"
    ),
    "onednn_verbose,v1,ukernel,exec,cpu,brgemm,,undef,src:bf16::blocked:ab:64x1:f0 "
    "wei:bf16::blocked:ab:32x1:f0 dst:f32::blocked:ab::f0,,bs:1 beta:1,4x16:16x8,0.1": (
        "matmul --dt=bf16:bf16:f32 --strides=64x1:: --attr-post-ops=sum 4x16:16x8"
    ),
    NEW + "rnn,ref,backward,src_layer:bf16::blocked:bac::f0 wei_layer:bf16:a:opaque:::f0 "
    "wei_peephole:f32::blocked:abcd::f0 bias:f32::blocked:abcd::f0 dst_layer:bf16::blocked:abc::f0,"
    ",alg:vanilla_lstm direction:bidirectional_sum activation:undef flags:O,"
    "l1t5mb3sic8slc4dhc8dic8,0.1": (
        "rnn --prop=BWD_DW --cfg=bf16f32 --alg=VANILLA_LSTM --direction=sum --tag=ntc:any:tnc "
        "--with-peephole=true --flags=O t5mb3sic8slc4"
    ),
    NEW + "rnn,ref,forward_inference,src_layer:u8::blocked:abc::f0 wei_layer:s8::rnn_packed:::f0 "
    "dst_layer:f32::blocked:abc::f0,rnn_data_qparams:64:128;,alg:vanilla_gru "
    "direction:unidirectional_right2left activation:undef flags:,l1t5mb3sic8slc8dhc8dic8,0.1": (
        "rnn --cfg=u8u8u8f32 --alg=VANILLA_GRU --direction=right2left --scaling=per_oc "
        "--zero-point=runtime t5mb3sic8"
    ),
    NEW + "rnn,ref,forward_inference,src_layer:f32::blocked:abc::f0 "
    "wei_layer:f32::blocked:abdec::f0 dst_layer:f32::blocked:abc::f0,,alg:vanilla_rnn "
    "direction:unidirectional_left2right activation:eltwise_relu,l1t5mb3sic8slc8dhc8dic8,0.1": (
        "rnn --tag=any:ldgoi:any --alpha=runtime t5mb3sic8"
    ),
    NEW + "matmul,ref,undef,src:f32::blocked:bca:0x20x1:f0 wei:f32::blocked:abc::f0 "
    "dst:f32::blocked:abc::f0,,,3x4x16:3x16x8,0.1": "matmul --strides=0x20x1:: 1x4x16:3x16x8",
    NEW + "matmul,ref,undef,src:f32::blocked:bca:0x16x1:f0 wei:f32::blocked:bca:0x8x1:f0 "
    "dst:f32::blocked:abc::f0,,,3x4x16:3x16x8,0.1": "matmul 1x4x16:3x16x8",
    NEW + "binary,ref,undef,src:f32::blocked:ab::f0 src:f32::blocked:ba:0x1:f0 "
    "dst:f32::blocked:ab::f0,,alg:binary_mul,4x8:4x8,0.1": "binary --alg=mul 4x8:1x8",
    NEW + "reorder,ref,undef,src:f32::blocked:ba:0x1:f0 dst:f32::blocked:ab::f0,,,4x8,0.1": (
        "reorder 4x8"
    ),
    "onednn_verbose,v1,1693533460193,346924,primitive,exec,cpu,eltwise,jit,forward_inference,"
    "data:f32::blocked:a::f0,,alg:eltwise_relu alpha:0.25 beta:0,128,27,1069": (
        "eltwise --alpha=0.25 128"
    ),
    "tilewright_verbose,matmul --dt=bf16 2x3:3x4 # avx512 rows=6,vectors=4 0.01 ms": (
        "matmul --dt=bf16 2x3:3x4"
    ),
}


def read(tmp_path, *lines):
    path = tmp_path / "run.log"
    path.write_bytes("\r\n".join(lines).encode())
    return read_workload([str(path)])


@pytest.mark.parametrize(("line", "text"), LINES.items(), ids=LINES.values())
def test_a_line_is_the_problem_that_one_would_type(tmp_path, line, text):
    assert read(tmp_path, line).problems == [problem := parse(text)]
    assert parse(problem.text) == problem


def test_only_calls_count_among_other_programs_lines(tmp_path):
    workload = read(
        tmp_path,
        "\ufeffLoading the model",
        "café",
        "onednn_verbose,v1,info,cpu,isa:Intel AVX-512",
        "onednn_verbose,v1,primitive,create:dispatch,matmul,cpu,matmul,bad, very bad,file.cpp:1",
        "onednn_verbose,v1,graph,exec,cpu,100,matmul_post_ops,a;b,,,,,,0.1",
        MATMUL.replace("exec", "create:cache_miss"),
        MATMUL,
        " 40%|####      | " + MATMUL.replace("0.01", "0.02"),
    )
    assert [(entry.problem, entry.weight) for entry in workload.entries] == [
        (parse("matmul 8x16:16x32"), 2)
    ]
    assert not workload.skipped


def test_creations_count_in_a_log_without_calls(tmp_path):
    assert len(read(tmp_path, MATMUL.replace("exec", "create:cache_miss")).entries) == 1


def test_the_rest_go_on_past_unsupported_and_damaged_lines(tmp_path):
    unknown = MATMUL.replace("matmul", "gated_mlp")
    workload = read(tmp_path, unknown, unknown, MATMUL, MATMUL[:-9])
    assert len(workload.entries) == 1
    assert [(s.reason, s.where[-1], s.rejected, s.weight) for s in workload.skipped] == [
        ("the primitive 'gated_mlp' is not supported", "1", False, 2),
        ("the line is cut short, or mixed with other output", "4", True, 1),
    ]


def test_a_log_is_streamed(tmp_path):
    path = tmp_path / "long.log"
    path.write_text("".join(f"{MATMUL}{call}\n" for call in range(20_000)))
    tracemalloc.start()
    (entry,) = read_workload([str(path)]).entries
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entry.weight == 20_000
    assert peak < path.stat().st_size / 10
