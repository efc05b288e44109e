"""What problem text means: arguments, layouts, geometry and keys."""

import numpy as np
import pytest

from tilewright.problems import parse, tags
from tilewright.problems.attributes import BinaryOp, EltwiseOp, PReluOp, SelectOp, SumOp


def shapes(specs):
    return {name: spec.shape for name, spec in specs.items()}


@pytest.mark.parametrize(
    ("text", "inputs", "outputs"),
    [
        (
            "matmul --bia-dt=f32 --bia_mask=4 2x3x4:1x4x5",
            {"src": (2, 3, 4), "wei": (1, 4, 5), "bia": (1, 1, 5)},
            {"dst": (2, 3, 5)},
        ),
        (
            "matmul --dt=u8:s4:f32 --attr-scales=src:per_ocic:f16:1x32+wei:per_oc "
            "--attr-zero-points=wei:per_tensor:u4:16x1 "
            "--attr-precomputed-reductions=src:per_tensor:s32:1x16 3x64:64x5",
            {
                "src": (3, 64),
                "wei": (64, 5),
                "src_scales": (3, 2),
                "wei_scales": (1, 5),
                "wei_zero_points": (4, 5),
                "src_precomputed_reductions": (3, 4),
            },
            {"dst": (3, 5)},
        ),
        (
            "matmul --attr-scales=wei:per_oc --attr-post-ops=add:f32:per_oc+sum 2x3x4:2x4x5",
            {
                "src": (2, 3, 4),
                "wei": (2, 4, 5),
                "wei_scales": (1, 1, 5),
                "post_op0": (1, 3, 1),
                "dst": (2, 3, 5),
            },
            {"dst": (2, 3, 5)},
        ),
        ("matmul 0x1x4:1x4x0", {"src": (0, 1, 4), "wei": (1, 4, 0)}, {"dst": (0, 1, 0)}),
        ("ip ic3ih4oc5", {"src": (2, 3, 4, 4), "wei": (5, 3, 4, 4), "bia": (5,)}, {"dst": (2, 5)}),
        ("brgemm --bs=3 4x5:5x6", {"src": (3, 4, 5), "wei": (3, 5, 6)}, {"dst": (4, 6)}),
        (
            "conv --dir=FWD_I --mb=7 --attr-scales=wei:per_oc g2ic4oc6iw9kw3",
            {"src": (7, 4, 9), "wei": (2, 3, 2, 3), "wei_scales": (2, 3, 1, 1)},
            {"dst": (7, 6, 7)},
        ),
        (
            "conv --attr-post-ops=dw:k3s2p1+add:f32:per_tensor "
            "--attr-scales=attr_post_op_dw_wei:per_oc mb1ic4oc8ih5kh1",
            {
                "src": (1, 4, 5, 5),
                "wei": (8, 4, 1, 1),
                "bia": (8,),
                "post_op0": (8, 1, 1, 3, 3),
                "post_op0_bias": (8,),
                "post_op0_scales": (8, 1, 1, 1, 1),
                "post_op1": (1, 8, 3, 3),
            },
            {"dst": (1, 8, 3, 3)},
        ),
        ("binary 8x3x5:8", {"src0": (8, 3, 5), "src1": (8, 1, 1)}, {"dst": (8, 3, 5)}),
        (
            "binary --alg=SELECT --attr-scales=src:common 2x1:1x3",
            {"src0": (2, 1), "src1": (1, 3), "src2": (2, 3), "src0_scales": (1, 1)},
            {"dst": (2, 3)},
        ),
        (
            "concat --attr-scales=msrc1:common:2 2x0:2x3",
            {"src0": (2, 0), "src1": (2, 3), "src1_scales": (1, 1)},
            {"dst": (2, 3)},
        ),
        (
            "lnorm --flags=CH 2x3x4",
            {"src": (2, 3, 4), "scale": (4,), "shift": (4,)},
            {"dst": (2, 3, 4), "mean": (2, 3), "variance": (2, 3)},
        ),
        ("lnorm --flags=GM 3x4", {"src": (3, 4), "variance": (3,)}, {"dst": (3, 4)}),
        ("gnorm g2mb3ic4", {"src": (3, 4)}, {"dst": (3, 4), "mean": (3, 2), "variance": (3, 2)}),
        ("bnorm --dir=FWD_I --flags=A ic4", {"src": (2, 4), "src1": (2, 4)}, {"dst": (2, 4)}),
        (
            "sdpa --mask=buffer_2d 1x4x5x8:1x2x8x7:1x2x7x6",
            {
                "query": (1, 4, 5, 8),
                "key": (1, 2, 8, 7),
                "value": (1, 2, 7, 6),
                "mask": (1, 1, 5, 7),
            },
            {"dst": (1, 4, 5, 6)},
        ),
        ("resampling ic3ih4oh6", {"src": (2, 3, 4, 4)}, {"dst": (2, 3, 6, 6)}),
        (
            "reorder --ddt=s8 --oflag=zp_comp:1 4x3",
            {"src": (4, 3)},
            {"dst": (4, 3), "zp_comp": (4, 1)},
        ),
    ],
)
def test_arguments(text, inputs, outputs):
    problem = parse(text)
    assert (shapes(problem.inputs), shapes(problem.outputs)) == (inputs, outputs)
    assert parse(problem.text) == problem


@pytest.mark.parametrize(
    ("text", "output", "padding"),
    [
        ("conv ic1oc1ih224kh7sh2ph3", (112, 112), ((3, 2), (3, 2))),
        ("conv ic1oc1ih224oh112kh7sh2", (112, 112), ((2, 3), (2, 3))),
        ("conv ic1oc1ih8oh4kh1sh2", (4, 4), ((0, -1), (0, -1))),
        ("conv ic1oc1iw10kw3dw1", (6,), ((0, 0),)),
        ("conv ic1oc1iw2kw3sw2", (1,), ((0, 1),)),  # division truncates toward zero
        ("conv ic1oc1ih10iw20kh3kw3ph1", (10, 18), ((1, 1), (0, 0))),
        ("conv ic1oc1id4kd3pd1", (4, 4, 4), ((1, 1),) * 3),
        ("deconv ic1oc1ih4kh3sh2ph1", (7, 7), ((1, 1), (1, 1))),
        ("deconv ic1oc1ih4oh8kh3sh2ph1", (8, 8), ((1, 0), (1, 0))),
        ("pool ic1ih5oh3kh2sh2", (3, 3), ((0, 1), (0, 1))),
    ],
)
def test_geometry(text, output, padding):
    problem = parse(text)
    assert (problem.dst.shape[2:], problem.padding) == (output, padding)


@pytest.mark.parametrize(
    ("tag", "letters"),
    [
        ("abx", "abcd"),
        ("axb", "acdb"),
        ("xba", "cdba"),
        ("xcab", "dcab"),
        ("nhwc", "acdb"),
        ("hwio", "cdba"),
        ("nChw16c", "aBcd16b"),
        ("aBx16b", "aBcd16b"),
        ("OIhw8i16o2i", "ABcd8b16a2b"),
    ],
)
def test_tags(tag, letters):
    assert tags.tag_of(parse(f"eltwise --tag={tag} 40x40x3x5").src) == letters


def test_a_dimension_blocked_twice_is_padded_and_placed():
    spec = parse("eltwise --tag=BA2a3b2a 5x4").src
    assert spec.storage_shape == (2, 2, 2, 3, 2)
    stored = np.arange(spec.span).reshape(spec.storage_shape)
    for a, b in np.ndindex(5, 4):
        assert spec.layout.offset((a, b)) == stored[b // 3, a // 4, a % 4 // 2, b % 3, a % 2]


def test_post_ops():
    chain = "Eltwise_Relu_dst:0.5+linear:1e+3:-2+binary_add:s8:3:ba+sum:2:1:u8+prelu:per_oc"
    problem = parse(f"matmul --dt=s8 --attr-post-ops={chain}+select:f32.per_oc 2x3:3x4")
    assert problem.attributes.post_ops == (
        EltwiseOp("relu", 0.5),
        EltwiseOp("linear", 1000, -2),
        BinaryOp("add", "s8", 3, "ba"),
        SumOp(2, 1, "u8"),
        PReluOp(2),
        SelectOp("f32", mask=2, condition_mask=3),
    )
    assert problem.inputs["post_op2"].layout.strides == (1, 2)


def test_a_value_in_the_text_is_the_arguments_default():
    problem = parse("matmul --dt=u8:s8:u8 --attr-scales=dst:common:0.25+wei:per_oc 2x3:3x4")
    assert problem.inputs["dst_scales"].default == 0.25
    assert problem.inputs["wei_scales"].default is None


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("matmul 2x3:3x4", '--MATMUL --dt=f32:f32:f32 --stag=abx --wtag=ba 2x3:3x4_n"a*3"'),
        ("matmul 2x3:3x4", "matmul --attr-scratchpad=user --impl=brg --strides=3x1:: 2x3:3x4"),
        ("matmul 1x3:3x4", "matmul --stag=ba --bia_mask=1 1x3:3x4"),
        ("matmul --attr-scales=src:common:2 2x3:3x4", "matmul --attr-scales=src0:0:4:f32 2x3:3x4"),
        (
            "matmul --attr-post-ops=add:f32:per_tensor+tanh:3 1x2x3:1x3x4",
            "matmul --attr-post-ops=binary_add:f32:6:abc+eltwise_tanh 1x2x3:1x3x4",
        ),
        ("conv ic3oc4ih5kh3", "conv --dir=FWD_D --bia-dt=f32 --stag=nhwc mb2_ic3oc4_ih5kh3_iw5kw3"),
        ("eltwise --dir=FWD_D --inplace=true 4", "eltwise --dir=fwd_i --alg=RELU 4"),
        ("sum --scales=1:-1 4x4", "sum 4x4"),
    ],
)
def test_spellings_of_one_kernel_share_a_key(first, second):
    assert parse(first).key == parse(second).key


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("matmul 2x3:3x4", "matmul --stag=ba 2x3:3x4"),
        ("matmul 2x3:3x4", "matmul --strides=8x1:: 2x3:3x4"),
        ("matmul 2x3:3x4", "matmul --weights=variable 2x3:3x4"),
        ("matmul 2x3:3x4", "matmul --runtime_dims_masks=1:0 2x3:3x4"),
        ("matmul 2x3:3x4", "matmul --attr-fpmath=bf16 2x3:3x4"),
        ("matmul --weights=variable 2x3:3x4", "matmul --weights=variable --wtag=ba 2x3:3x4"),
        ("matmul --attr-post-ops=sum 2x3:3x4", "matmul --attr-post-ops=sum:2 2x3:3x4"),
        ("lnorm --dir=FWD_D 2x3", "lnorm --dir=FWD_I 2x3"),
        ("lnorm 2x3", "lnorm --eps=1e-5 2x3"),
    ],
)
def test_different_kernels_have_different_keys(first, second):
    assert parse(first).key != parse(second).key


def test_weights_in_place_are_not_constants_and_keep_their_tag():
    problem = parse("matmul --wtag=ba --attr-scales=wei:per_oc 2x3:3x4")
    assert problem.constants == ("wei", "wei_scales")
    assert problem.in_place_weights().constants == ()
    assert parse(problem.in_place_weights().key).wei == problem.wei


@pytest.mark.parametrize("mask", ["causal_top_left", "causal_bottom_right"])
@pytest.mark.parametrize(("queries", "keys"), [(4, 4), (3, 7), (7, 3)])
def test_causal_attention_counts_only_the_scores_that_it_keeps(mask, queries, keys):
    problem = parse(f"sdpa --mask={mask} 1x1x{queries}x2:1x1x2x{keys}:1x1x{keys}x3")
    kept = np.tri(queries, keys, 0 if mask == "causal_top_left" else keys - queries).sum()
    assert problem.operations == 2 * kept * (2 + 3)
