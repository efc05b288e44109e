"""Awkward problems of the primitives that both kinds of target take."""

LAYERS = [
    "conv --dir=BWD_D mb2ic9oc17ih9kh3sh2ph1",
    "conv --dir=BWD_WB --dt=bf16:f32:bf16 mb3ic18oc33ih7kh3ph1",
    "conv --dir=BWD_W g5mb2ic5oc5iw19kw4pw1dw1",
    "ip --dir=BWD_WB mb19ic7ih2oc33",
    "conv --dir=BWD_W --dt=bf16 mb3ic16oc24ih7kh3ph1",
    "deconv --dir=BWD_D --dt=bf16 mb2ic8oc16ih5kh4sh2ph1",
    "deconv --dir=BWD_WB mb2ic5oc7id3kd2sd2",
    "ip --dir=BWD_D --dt=bf16 mb19ic70oc33",
]
OTHERS = [
    "softmax --dir=BWD_D --axis=1 5x37x3",
    "softmax --dir=BWD_D --sdt=bf16 --ddt=bf16 --alg=logsoftmax --axis=1 5x137",
    "lnorm --dir=BWD_DW --flags=CH 7x3x45",
    "lnorm --dir=BWD_DW --dt=bf16 --flags=CM 9x70",
    "gnorm --dir=BWD_DW --flags=CH --tag=axb g3mb2ic12ih5",
    "bnorm --dir=BWD_DW --flags=CHR mb3ic19ih5",
    "lrn --dir=BWD_D mb2ic19ih3",
    "pool --dir=BWD_D --alg=max mb2ic19ih9kh3sh2ph1",
    "pool --dir=BWD_D --alg=avg_np --dt=bf16 mb2ic19ih9kh3sh2ph1",
    "eltwise --dir=BWD_D --alg=gelu_erf 3x37",
    "prelu --dir=BWD_DW 3x19x5:1x19x1",
    "resampling --dir=BWD_D --alg=linear mb2ic5ih5oh8",
    "shuffle --dir=BWD_D --group=3 2x12x5",
]
ATTENTION = [
    "sdpa --dir=BWD_D --mask=buffer 2x4x70x16:2x2x16x50:2x2x50x24",
    "sdpa --dir=BWD_D --dt=bf16 --mask=causal_bottom_right --ktag=abdc "
    "1x2x300x16:1x1x16x290:1x1x290x24",
]
RECURRENT = [
    "rnn --activation=TANH --direction=right2left l2t3mb4sic20",
    "rnn --alg=VANILLA_LSTM --with-peephole=true --with-projection=true --direction=concat "
    "l2t3mb4sic32dhc64dic32",
    "rnn --alg=VANILLA_GRU --direction=sum --cfg=bf16 l2t3mb3sic17",
    "rnn --alg=LBR_AUGRU --trivial-strides=false --tag=bac:abdec:bac t3mb3sic17slc5",
]
GROUPED = [
    "matmul --grouped=0:4:3+0+20+9 --bia-dt=f32 32x64:4x64x48",
    "matmul --grouped=0:3:30+2+50 --dt=bf16:s4:bf16 --attr-fpmath=bf16:true "
    "--attr-scales=wei:7:bf16:32x1 --attr-post-ops=mul:f32:1 82x64:3x64x48",
    "matmul --grouped=0:2:30+2 --dt=u8:s8:f32 --attr-scales=src:1+wei:1 32x64:2x64x48",
]
STAGED = [
    "matmul --attr-dropout=0.3:5 --attr-post-ops=sum+relu 33x64:64x50",
    "softmax --attr-dropout=0.25:843921:any:1238976:true 3x7x5",
    "eltwise --dt=bf16 --alg=exp --attr-dropout=0.75:12345678:undef 3x7x5",
    "matmul --dt=f32:f32:bf16 --attr-rounding-mode=dst:stochastic 33x64:64x50",
    "matmul --dt=f32:f32:f8_e4m3 --attr-rounding-mode=dst:stochastic "
    "--attr-scales=dst:mx:e8m0:1x32 33x64:64x64",
    "matmul --dt=f4_e2m1 --attr-scales=src:per_tensor:f8_e4m3:1x16+wei:per_oc:f16"
    "+dst:dynamic_fp:f8_e4m3:1x16 --attr-post-ops=prelu 9x96:96x48",
]
